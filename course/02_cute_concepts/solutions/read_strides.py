answers = {
    "a": "(3,5):(1,4)",  # Column-major, with one element of padding after each column.
    "b": "(4,4):(16,2)",  # Every other row and column of a row-major 8 × 8 matrix.
    "c": "(3,6):(2,0)",  # One strided column, broadcast across.
}
