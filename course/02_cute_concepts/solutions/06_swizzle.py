"""Checks for lesson 2.6."""

from collections import Counter
from itertools import product

import torch
from tensor_layouts import Swizzle

from fa_kernels.teach import Wrong, checks, exercise


@exercise(
    hints=[
        "M is 3 for all three. Wrap each layout: composition(Swizzle<B, 3, S>{}, Rows<D>{}).",
        "With 32 columns, only 4 of 8 rows collide, and lines of 128 bytes tell them apart.",
        'With 128, a row has 16 chunks. Try cute.banks("Sw<3,3,3> o (8,128):(128,1)").',
    ],
    wrong=[Wrong("Swizzle<3, 3, 4>", "Swizzle<3, 3, 3>", says="With 128 columns")],
)
def three_swizzles(d32, d64, d128, device):
    """Conflict-free tiles for three head dimensions"""
    for kernel, columns in [(d32, 32), (d64, 64), (d128, 128)]:
        x = checks.randn(32, columns, device=device, dtype=torch.half)
        y = checks.blank(32, columns, device=device, dtype=torch.half)
        counters = checks.counted(kernel[1, 32], x, y)
        checks.same(y, x, f"the tile of {columns} columns", atol=0, rtol=0)
        ways = counters.shared_load_wavefronts / (x.nbytes // 128)
        advice = f"With {columns} columns, reading a column of chunks is a {ways:g}-way conflict."
        checks.within(counters.bank_conflicts, 0, "bank conflicts", advice)
        checks.within(kernel.resources.shared_bytes, x.nbytes, "bytes", "Do not pad.")


def _ways(swizzle, element_bytes, columns):
    """The worst conflict when 8 rows of one column of chunks are read together."""
    return max(
        max(Counter(swizzle(row * columns + at) * element_bytes // 16 % 8 for row in rows).values())
        for rows in (range(8), range(8, 16))
        for at in range(0, columns, 16 // element_bytes)
    )


@exercise(
    hints=[
        "2^M elements make 16 bytes.",
        "Let a row have 2^n chunks. S is n, but never less than 3.",
        "B is n, but never more than 3: only 8 rows are read at once.",
    ],
    wrong=[
        Wrong("int(log2(16 // element_bytes))", "4", says="M counts elements"),
        Wrong("max(chunk_bits, 3)", "3", says="2-way conflict"),
        Wrong("min(chunk_bits, 3)", "3", says="smaller B"),
    ],
    gpu=False,
)
def swizzle_for(function, device):
    """The swizzle for any row-major tile"""
    for element_bytes, row_bytes in product((2, 4, 1), (128, 64, 256, 32, 512)):
        columns = row_bytes // element_bytes
        bits, base, shift = answer = function(element_bytes, columns)
        case = f"For {columns} elements of {element_bytes} bytes, you give {answer}."
        checks.require(all(type(n) is int for n in answer), f"{case} They must be ints.")
        checks.require(0 <= bits <= shift < 16, f"{case} CuTe needs S to be at least B.")
        checks.require(
            2**base * element_bytes == 16, f"{case} M counts elements, and 2^M must make 16 bytes."
        )
        ways = _ways(Swizzle(bits, base, shift), element_bytes, columns)
        checks.require(ways == 1, f"{case} That leaves a {ways}-way conflict.")
        fewer = _ways(Swizzle(bits - 1, base, shift), element_bytes, columns)
        checks.require(fewer > 1, f"{case} That works, but so does a smaller B.")
