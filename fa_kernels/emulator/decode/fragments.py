"""Which lane and register hold each element of a Tensor Core operand, on sm80 to sm90.

Each function gives, for the matrix, every element's index in the fragment: the elements of register
0 in lanes 0 to 31, then those of register 1, and so on.
"""

import numpy as np


def _tiles(rows: int, columns: int, per_lane: int, down_first: bool) -> np.ndarray:
    """Each register holds a tile of 8 rows, and in each row four lanes hold `per_lane` elements."""
    row, column = np.indices((rows, columns))
    width = 4 * per_lane
    down, across = row // 8, column // width
    register = across * (rows // 8) + down if down_first else down * (columns // width) + across
    return (register * 8 + row % 8) * width + column % width


def operand_a(m: int, k: int, bits: int) -> np.ndarray:
    """A, as (m, k)."""
    per_lane = max(1, 32 // bits)
    if m <= 16:
        return _tiles(m, k, per_lane, down_first=True)
    half = _tiles(16, k, per_lane, down_first=True)
    return np.concatenate([half, half + half.size])


def operand_b(k: int, n: int, bits: int) -> np.ndarray:
    """B, as (k, n)."""
    return _tiles(n, k, max(1, 32 // bits), down_first=False).T


def accumulator(m: int, n: int, bits: int) -> np.ndarray:
    """C and D, as (m, n). A lane holds pairs of columns: in one register, or in two."""
    pairs = operand_a(m, n, 16)
    if bits == 16:
        return pairs
    return (pairs // 64 * 2 + pairs % 2) * 32 + pairs // 2 % 32


def wmma(which: str, m: int, n: int, k: int, bits: int) -> np.ndarray:
    """A WMMA fragment. The hardware computes m8n32 as the transpose of m32n8."""
    if (m, n) == (8, 32):
        return wmma({"a": "b", "b": "a"}.get(which, which), n, m, k, bits).T
    if which == "a":
        return operand_a(m, k, bits)
    return operand_b(k, n, bits) if which == "b" else accumulator(m, n, bits)
