"""Chooses the tiles of the `mma.sync` kernels from a GPU's limits, and says why.

Larger tiles reuse more of what they load, but shared memory and the accumulators' registers both
grow with the tile and the head dim. So each kernel has a list of shapes for each head dim, fastest
first as measured on an H100, and a GPU gets the first shape that its shared memory holds.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fa_kernels import jit
from fa_kernels.attention.problem import Phase, Tiles

HEAD_DIMS = (32, 64, 96, 128, 192, 256)
KIB = 1024


class Forward(NamedTuple):
    """A shape of `cuda/sm80_forward.cu` or `cuda/sm80_decode.cu`. Fields are their macros."""

    block_m: int
    block_n: int
    warps: int
    blocks_per_sm: int  # that must fit for this shape to be worth it; caps a thread's registers
    stages: int = 1
    q_in_registers: int = 0

    def shared_bytes(self, head_dim: int) -> int:
        """A tile each of Q, K and V."""
        return 2 * head_dim * (self.block_m + 2 * self.stages * self.block_n)

    def accumulators(self, head_dim: int) -> int:
        """A thread's registers for S and O."""
        return self.block_m * (self.block_n + head_dim) // (32 * self.warps)


class Backward(NamedTuple):
    """A shape of `cuda/sm80_backward.cu`. Fields are its macros."""

    block_m: int
    block_n: int
    warps: int
    blocks_per_sm: int
    stages: int  # of Q and dO: with 2, the next tiles load during the whole of this one
    score_warps_down: int  # the height of the grid of warps for S and dP,
    key_warps_down: int  # for dK and dV,
    query_warps_down: int  # and for dQ
    kv_in_registers: int = 0

    def shared_bytes(self, head_dim: int) -> int:
        """K and V; Q, dO and two floats a query for each stage; dS, and P unless it stays put."""
        own_keys = self.score_warps_down == self.key_warps_down == self.warps
        queries = self.stages * self.block_m * (4 * head_dim + 8)
        scores = 2 * self.block_m * self.block_n * (1 if own_keys else 2)
        return 4 * self.block_n * head_dim + queries + scores

    def accumulators(self, head_dim: int) -> int:
        """A thread's registers for S, dP, dK and dV."""
        return 2 * self.block_n * (self.block_m + head_dim) // (32 * self.warps)


Shape = Forward | Backward

_FORWARD = {
    32: [Forward(128, 128, 4, 2)],
    64: [Forward(128, 128, 4, 2), Forward(128, 64, 4, 2)],
    96: [Forward(128, 64, 4, 2), Forward(64, 32, 4, 2)],
    128: [Forward(128, 64, 4, 2), Forward(128, 32, 4, 2), Forward(64, 32, 4, 2)],
    192: [Forward(64, 64, 4, 2), Forward(128, 64, 8, 1), Forward(64, 32, 4, 1)],
    256: [
        Forward(64, 64, 4, 2),
        Forward(128, 64, 8, 1),
        Forward(64, 64, 4, 1),
        Forward(64, 32, 4, 1),
    ],
}

# Dropout and the score options need registers of their own, and decoding has few rows to begin
# with, so here a warp takes 16 rows.
_NARROW = {
    head_dim: [Forward(64, 64, 4, 2), Forward(64, 32, 4, 2), Forward(64, 32, 4, 1)]
    for head_dim in HEAD_DIMS
}

# Up to 16 rows, a block is a single warp, and the splits provide the parallelism.
_FEW_ROWS = {head_dim: [Forward(16, 64 if head_dim <= 128 else 32, 1, 1)] for head_dim in HEAD_DIMS}

_BACKWARD = {
    32: [Backward(64, 128, 8, 1, 2, 8, 8, 4)],
    64: [Backward(64, 128, 8, 1, 2, 8, 8, 4), Backward(64, 64, 4, 1, 2, 4, 4, 2)],
    96: [Backward(64, 128, 8, 1, 2, 8, 8, 4), Backward(64, 64, 4, 1, 1, 4, 4, 2)],
    128: [
        Backward(64, 128, 8, 1, 2, 8, 8, 2),
        Backward(64, 64, 4, 1, 1, 4, 4, 2),
        Backward(32, 64, 4, 1, 1, 4, 4, 1),
    ],
    192: [
        Backward(64, 64, 8, 1, 2, 4, 2, 2),
        Backward(32, 64, 8, 1, 1, 4, 2, 2),
        Backward(32, 32, 4, 1, 1, 2, 1, 1),
    ],
    256: [
        Backward(64, 64, 8, 1, 2, 4, 2, 2),
        Backward(64, 64, 8, 1, 1, 4, 2, 2),
        Backward(32, 32, 4, 1, 1, 2, 1, 1),
        Backward(16, 32, 4, 1, 1, 2, 1, 1),
    ],
}


def padded(head_dim: int) -> int:
    """The width of the tiles that hold this head dim."""
    return next(width for width in HEAD_DIMS if width >= head_dim)


def choose(
    phase: Phase,
    head_dim: int,
    capability: int,
    *,
    options: bool = False,
    few_rows: bool = False,
    overrides: Mapping[str, object] | None = None,
) -> tuple[Shape, Tiles]:
    """The shape for a kernel on an architecture, and its description for callers.

    `options`: with dropout or changed scores. `few_rows`: decoding with at most 16 rows for each
    key head. `overrides` replaces fields of the shape by the macros of their names.
    """
    width, limits = padded(head_dim), jit.limits(capability)
    shapes: Mapping[int, list[Forward]] | Mapping[int, list[Backward]]
    if phase == "backward":
        shapes = _BACKWARD
    elif phase == "decode":
        shapes = _FEW_ROWS if few_rows else _NARROW
    else:
        shapes = _NARROW if options else _FORWARD

    def fitting(shape: Shape) -> int:
        return limits.shared_per_sm // (shape.shared_bytes(width) + limits.shared_reserved)

    def needs(shape: Shape) -> str:
        size = shape.shared_bytes(width) / KIB
        return f"{shape.block_m}×{shape.block_n} takes {size:.4g} KiB of shared memory"

    reasons = []
    for shape in shapes[width]:
        if fitting(shape) >= shape.blocks_per_sm:
            break
        reasons.append(f"{needs(shape)}, too much for {shape.blocks_per_sm} on an SM")
    chosen = {f: overrides[f.upper()] for f in shape._fields if f.upper() in (overrides or ())}
    if chosen:
        shape, reasons = shape._replace(**chosen), ["customized"]
    reasons.append(
        f"{needs(shape)}, so the {limits.shared_per_sm // KIB} KiB of an sm_{capability} SM hold "
        f"{fitting(shape)}, and its accumulators take {shape.accumulators(width)} of a thread's "
        f"{limits.registers_per_thread} registers"
    )
    size = shape.shared_bytes(width)
    return shape, Tiles(shape.block_m, shape.block_n, width, shape.warps, size, "; ".join(reasons))
