# A row is 12 apart and a column 1. The next tile is 4 rows down, or 3 columns across.
blocks = "((4,3),(2,4)):((12,1),(48,3))"
# Within a tile, a step down is 2 rows. The next tile starts 1 row down, in the gaps.
combs = "((4,3),(2,4)):((24,1),(12,3))"
