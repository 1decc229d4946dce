from math import log2


def swizzle_for(element_bytes, columns):
    """(B, M, S) for a row-major tile that has this many elements in a row."""
    chunk_bits = int(log2(columns * element_bytes // 16))
    base = int(log2(16 // element_bytes))  # One chunk stays whole.
    shift = max(chunk_bits, 3)  # The row's number, or the 128-byte line's if rows are shorter.
    bits = min(chunk_bits, 3)  # This many of 8 rows collide.
    return bits, base, shift
