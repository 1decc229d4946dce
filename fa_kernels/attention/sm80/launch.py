"""The launches of the `mma.sync` kernels, for each phase."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from fa_kernels import jit
from fa_kernels.attention import arguments, groups, schedule
from fa_kernels.attention.append import append, cache_factors
from fa_kernels.attention.arguments import cache_struct, problem_struct, view
from fa_kernels.attention.problem import Problem, Tiles
from fa_kernels.jit.plan import Launch, per_call

_STRIP, _STRIP_THREADS = 16, 128  # as in workspace.cuh
_MERGE_THREADS, _MERGE_COLUMNS = 128, 32
_MAX_SPLITS, _LONGEST_SPLIT = 256, 4096
_SATURATING_BLOCKS = 4  # of decoding, on each SM


def _tiles_in(rows: int, tile: int) -> int:
    return -(-rows // tile)


def _blocks_per_sm(kernel: jit.Kernel, tile: Tiles) -> int:
    return max(kernel.occupancy(32 * tile.warps, tile.shared_bytes).blocks, 1)


def _launch(kernel: jit.Kernel, blocks: int, tile: Tiles, *values: Any) -> Launch:
    return Launch(kernel, blocks, 32 * tile.warps, tile.shared_bytes, *values)


def forward(module: jit.Module, tile: Tiles, p: Problem, *lists: Any) -> Iterator[Launch]:
    """One block for each tile of queries. A kernel that walks `fa::TileLists` is given them."""
    spec, kernel = p.spec, module.attention_forward
    query_tiles = _tiles_in(p.seqlen_q, tile.block_m)
    head_bytes = 4 * spec.head_dim * p.seqlen_k // spec.group
    per_sm = _blocks_per_sm(kernel, tile)
    blocks, order = schedule.balanced(p, spec.heads, query_tiles, head_bytes, per_sm)
    results = view(p.out), p.lse, p.lse_residual
    yield _launch(kernel, blocks, tile, problem_struct(p), order, *results, *lists)


def backward(module: jit.Module, tile: Tiles, p: Problem, *lists: Any) -> Iterator[Any]:
    """One block for each tile of keys, between the two small kernels of `workspace.cuh`."""
    spec, kernel, problem = p.spec, module.attention_backward, problem_struct(p)
    key_tiles, per_sm = _tiles_in(p.seqlen_k, tile.block_n), _blocks_per_sm(kernel, tile)
    parts = groups.count_parts(p, 1 if spec.deterministic else key_tiles, 4 * spec.processors)
    if lists and spec.group > 1:  # The heads of a block must share their mask.
        parts = per_call(max)(parts, lists[0].heads // spec.kv_heads)
    heads, splits = spec.kv_heads * parts, 1
    if spec.deterministic:
        key_tiles = splits = _copies_of_dq(p.batch * heads, key_tiles, per_sm * spec.processors)
    head_bytes = 8 * spec.head_dim * p.seqlen_q * (spec.heads // heads)
    blocks, order = schedule.balanced(p, heads, key_tiles, head_bytes, per_sm)

    strips = p.batch * _tiles_in(p.seqlen_q, _STRIP)
    rows = _STRIP * (p.q.size(0) // _STRIP + p.batch if spec.packed else strips)
    workspace = arguments.struct("workspace.cuh", "Workspace")(
        statistics=p.q.new_empty(2 * spec.heads * rows, dtype=torch.float32),
        dq=p.q.new_empty(tile.head_dim * spec.heads * rows * splits, dtype=torch.float32),
        rows=rows,
        splits=splits,
    )
    around = strips * spec.heads, _STRIP_THREADS, 0, problem, workspace
    yield Launch(module.prepare_backward, *around, view(p.out), view(p.dout), p.lse)
    dk, dv = groups.partials(p, parts)
    views = view(p.dout), view(dk), view(dv)
    yield _launch(kernel, blocks, tile, problem, order, workspace, *views, *lists)
    yield groups.add_up(p, dk, dv)
    yield Launch(module.finish_backward, *around, view(p.dq))


@per_call
def _copies_of_dq(heads: int, key_tiles: int, resident: int) -> int:
    """How many blocks share a head in deterministic mode: few, and in waves that are full."""
    counts = range(1, min(resident // heads + 2, key_tiles) + 1)
    return min(counts, key=lambda n: _tiles_in(n * heads, resident) * _tiles_in(key_tiles, n))


def decode(module: jit.Module, tile: Tiles, p: Problem) -> Iterator[Launch]:
    """One block for each split of a key head's keys, and a merge if there are several."""
    spec, kernel = p.spec, module.attention_decode
    problem = yield from append(p)
    row_tiles = _tiles_in(p.seqlen_q * spec.group, tile.block_m)
    if spec.packed or spec.num_splits == 1:
        count = 1
    elif spec.num_splits:
        count = per_call(min)(spec.num_splits, _tiles_in(p.seqlen_k, tile.block_n), _MAX_SPLITS)
    else:
        blocks, per_sm = p.batch * spec.kv_heads * row_tiles, _blocks_per_sm(kernel, tile)
        key_tiles, fewest = _tiles_in(p.seqlen_k, tile.block_n), p.seqlen_k // _LONGEST_SPLIT
        count = _count_splits(blocks, row_tiles, key_tiles, fewest, per_sm, spec.processors)
    # With one split, there are no rows to merge.
    rows = p.batch * spec.heads * p.seqlen_q * per_call(min)(count - 1, 1)
    splits = arguments.struct("sm80_decode.cu", "Splits")(
        results=p.lse.new_empty(rows * count * (tile.head_dim + 1)), rows=rows, count=count
    )

    # Heads vary fastest, so that blocks running together read the same rows of the cache.
    blocks, order = schedule.across_heads(p.batch, spec.kv_heads, row_tiles * count)
    qv = view(p.qv) if spec.has("qv") else arguments.struct("problem.cuh", "View")()
    results = splits, view(p.out), p.lse
    yield _launch(
        kernel, blocks, tile, problem, cache_struct(p), order, *results, qv, cache_factors(p)
    )
    grid, sizes = (rows, _tiles_in(spec.value_dim, _MERGE_COLUMNS)), (p.seqlen_q, spec.value_dim)
    merged = view(p.out), p.lse, spec.heads, *sizes
    yield Launch(module.merge_splits, grid, _MERGE_THREADS, 0, splits, *merged)


@per_call
@functools.lru_cache(maxsize=16)  # Step after step of decoding asks the same.
def _count_splits(
    blocks: int, row_tiles: int, key_tiles: int, fewest: int, per_sm: int, processors: int
) -> int:
    """Into how many pieces to cut the keys. Lengths are on the GPU, so this goes by capacity."""
    # Enough blocks to saturate the memory, and all of them should run at once. An SM with one block
    # more than the others would end late, and so would a split with one tile more.
    resident = per_sm * processors
    wanted = min(_SATURATING_BLOCKS * processors, resident)
    splits = min(wanted // blocks, key_tiles // 2) or 1
    splits = _tiles_in(key_tiles, _tiles_in(key_tiles, splits))
    if row_tiles == 1:
        # One block reads slowly, so none may be left to finish a long piece alone: not that of a
        # long sequence among short ones, nor the last of too few waves.
        splits = max(splits, fewest)
        if blocks * splits > resident:
            splits = max(splits, min(_tiles_in(4 * resident, blocks), key_tiles // 8))
    return min(splits, _MAX_SPLITS)
