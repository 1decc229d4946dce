# One whole column of 6, and 2 of the next: not a rectangle.
eight_offsets = [0, 4, 8, 12, 16, 20, 1, 5]
# Either stay inside the first column (n:4), or take whole columns ((6, n/6):(4, 1)).
legal_extents = [1, 2, 3, 4, 5, 6, 12, 18, 24]
