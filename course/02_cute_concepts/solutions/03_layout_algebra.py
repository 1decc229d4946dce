"""Checks for lesson 2.3."""

import tensor_layouts as tl

from fa_kernels.teach import Wrong, checks, cute, exercise

from ._layouts import extents, read


@exercise(
    hints=[
        "Both have the shape ((4,3),(2,4)): a tile is 4 × 3, and there are 2 × 4 tiles.",
        "For each leaf, ask how far in memory one step takes you. One row is 12.",
        "In `combs`, a step down within a tile is two rows, and the next tile is one row down.",
    ],
    wrong=[
        Wrong("(48,3)", "(4,3)", says="from one tile to the next one down"),
        Wrong("((24,1),(12,3))", "((24,1),(48,3))", says="combs"),
        Wrong("((4,3),(2,4)):((12,1),(48,3))", "((4,2),(3,4)):((12,48),(1,3))", says="zipped"),
    ],
    gpu=False,
)
def build_tiling(blocks, combs, device):
    """Build a tiling"""
    matrix = tl.Layout((8, 12), (12, 1))
    steps = {
        1: "down within a tile",
        4: "across within a tile",
        12: "from one tile to the next one down",
        24: "from one tile to the next one across",
    }
    for name, text, row_step in [("blocks", blocks, 1), ("combs", combs, 2)]:
        got = read(text, name)
        want = tl.zipped_divide(matrix, (tl.Layout(4, row_step), tl.Layout(3, 1)))
        checks.require(
            extents(got.shape) == (12, 8) and got.shape == want.shape,
            f"The shape of {name} is {cute.printed(got.shape)}. The zipped form has one 4 × 3 "
            "tile in mode 0, and the numbers of tiles down and across in mode 1.",
        )
        for index, step in steps.items():
            checks.require(
                got(index) == want(index), f"In {name}, a step {step} is not {got(index)} elements."
            )


def _is_layout(offsets):
    """Whether some shape:stride lists these offsets: try every extent for its first mode."""
    count = len(offsets)
    return count == 1 or any(
        all(offsets[i] == i % extent * offsets[1] + offsets[i - i % extent] for i in range(count))
        and _is_layout(offsets[::extent])
        for extent in range(2, count + 1)
        if count % extent == 0
    )


@exercise(
    hints=[
        "Index i of A is the coordinate (i % 6, i / 6): it runs down the first column first.",
        "While n is at most 6, the offsets are evenly spaced.",
        "Beyond that, the elements picked must form a full rectangle.",
    ],
    wrong=[
        Wrong("[1, 2, 3, 4, 5, 6,", "[1, 2, 3, 6,", says="n = 4 is legal"),
        Wrong("6, 12,", "6, 8, 12,", says="n = 8 is not"),
        Wrong("20, 1, 5]", "20, 24, 28]", says="Index 6"),
    ],
    gpu=False,
)
def illegal_composition(eight_offsets, legal_extents, device):
    """Explain an illegal composition"""
    if not eight_offsets and not legal_extents:
        raise NotImplementedError
    outer = tl.Layout((6, 4), (4, 1))
    offsets = [outer(i) for i in range(24)]
    checks.require(len(eight_offsets) == 8, f"Give 8 offsets, not {len(eight_offsets)}.")
    for i, got in enumerate(eight_offsets):
        where = f"Index {i} is the coordinate ({i % 6},{i // 6})"
        checks.require(got == offsets[i], f"{where}, and its offset is not {got}.")
    checks.require(set(legal_extents) <= set(range(1, 25)), "n runs from 1 to 24.")
    for n in range(1, 25):
        if _is_layout(offsets[:n]):
            checks.require(n in legal_extents, f"n = {n} is legal too: look at {offsets[:n]}.")
        else:
            stray = f"its last column has {n % 6} of 6 elements"
            checks.require(n not in legal_extents, f"n = {n} is not legal: {stray}.")
