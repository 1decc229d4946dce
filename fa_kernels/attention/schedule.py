"""The order in which a launch takes its tiles: the struct of `cuda/schedule.cuh`."""

import operator
from typing import Any, NoReturn

from fa_kernels.attention import arguments
from fa_kernels.attention.problem import Problem
from fa_kernels.jit.plan import per_call
from fa_kernels.jit.symbols import unless

# What the heads of a section may keep in L2. It is a small part of an A100's 40 MiB: each half of
# L2 keeps its own copy, two sections run at once where they meet, and other data streams through.
L2_BYTES = 8 << 20
LAST_WAVES = 2  # With so many tiles for each block, the short ones make up for the long ones.
_MAX_BLOCKS = 2**31 - 1


def count_blocks(batch: int, heads: int, tiles: int) -> int:
    """One for each tile of each head, if a grid can hold them."""
    blocks = batch * heads * tiles
    fits = per_call(operator.le)(blocks, _MAX_BLOCKS)
    return per_call(unless)(fits, _refuse_blocks, blocks, batch, heads, tiles)


def _refuse_blocks(batch: int, heads: int, tiles: int) -> NoReturn:
    raise ValueError(
        f"{batch} sequences of {heads} heads and {tiles} tiles need more than {_MAX_BLOCKS} "
        "thread blocks; split the batch, or pass a tighter max_seqlen"
    )


def _order(tiles: int, heads: int, section: int, last: int) -> Any:
    kind = arguments.struct("schedule.cuh", "Schedule")
    return kind(tiles=tiles, heads=heads, section=section, last=last)


def across_heads(batch: int, heads: int, tiles: int) -> tuple[int, Any]:
    """The number of blocks, and an order that takes one tile of every head, then the next."""
    return count_blocks(batch, heads, tiles), _order(tiles, heads, batch * heads, 0)


def balanced(
    problem: Problem, heads: int, tiles: int, head_bytes: int, blocks_per_sm: float
) -> tuple[int, Any]:
    """The number of blocks, and an order for tiles that share `head_bytes` with their head's."""
    if problem.spec.banded or problem.spec.has("block_lists"):
        return in_sections(problem, heads, tiles, head_bytes, blocks_per_sm)
    order = _order(tiles, heads, 1, problem.batch * heads - 1)  # All cost the same: head by head.
    return count_blocks(problem.batch, heads, tiles), order


def in_sections(
    problem: Problem, heads: int, tiles: int, head_bytes: int, blocks_per_sm: float
) -> tuple[int, Any]:
    """The same, always with as many heads side by side as L2 holds."""
    last_tiles = int(LAST_WAVES * blocks_per_sm * problem.spec.processors)
    sections = _sections(problem.batch * heads, tiles, head_bytes, last_tiles)
    return count_blocks(problem.batch, heads, tiles), _order(tiles, heads, *sections)


def _sections(all_heads: int, tiles: int, head_bytes: int, last_tiles: int) -> tuple[int, int]:
    """The heads of a section, and the first head of the last one."""
    smaller, larger = per_call(min), per_call(max)
    section = smaller(larger(L2_BYTES // larger(head_bytes, 1), 1), all_heads)
    return section, larger(0, all_heads * tiles - last_tiles) // (tiles * section) * section
