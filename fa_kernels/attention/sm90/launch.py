"""The launches of the Hopper kernels, for one tiling."""

import math
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from fa_kernels import jit
from fa_kernels.attention import arguments, groups, mods, rules, schedule, tile_lists
from fa_kernels.attention.append import append
from fa_kernels.attention.problem import Problem, Spec
from fa_kernels.attention.sm90 import tuning
from fa_kernels.attention.sm90.tuning import Backward, Forward
from fa_kernels.jit.plan import Launch, Map, counter, per_call

_WARPGROUP = 128
_SLAB = 64  # columns of a TMA box
_WARP_ROWS = 16  # rows that a warp stores
_WINDOW = 2**30  # `Rows::kWindow`
_SMALL_BLOCK = 256  # threads of `preprocess` and `prepare_packed`
_MOST_EMULATED_JOBS = 64
# What a backward job may stream, so that the job which follows it still finds all that in L2.
_STREAM_BYTES = 16 << 20


def processors_to_plan_for(spec: Spec) -> int:
    """The GPU's SMs. Without a GPU, tiles are chosen as for an H100, which has 132."""
    return spec.processors if spec.device.type == "cuda" else 132


def compiled(tiling: Forward | Backward, spec: Spec, cached: bool = False) -> jit.Module:
    """The kernels for this tiling and the spec's variant of attention."""
    unmasked = spec._replace(rules=tuple(rule for rule in spec.rules if rule != "Mask"))
    variant = rules.defines(unmasked, "forward" if isinstance(tiling, Forward) else "backward")
    if tile_lists.walked(spec):
        variant["TILE_LISTS"] = 1
    if cached:
        variant["CACHED"] = 1
    defines = tuning.macros(tiling) | variant | {"ELEMENT": arguments.C_TYPES[spec.dtype]}
    return arguments.compiled(tiling.source, "sm_90a", defines, mods.source(spec))


def rows_map(x: Tensor, rows: int, columns: int = _SLAB, tokens: int | None = None) -> Map:
    """The map that `fa::Rows` expects, with boxes of this size.

    Given a number of `tokens`, it takes the entries of a cache for one packed tensor of that many.
    """
    (*outer, length, heads, width), (*outer_stride, row, head, _) = x.shape, x.stride()
    if outer and tokens is None:
        view = (1, *outer, heads, length, width), (0, *outer_stride, head, row, 1)
    else:  # Strides cannot be negative, but addresses wrap: _WINDOW steps of 2**34 come to nothing.
        ends = (length if tokens is None else tokens) + 1
        view = (_WINDOW + 1, ends, heads, _WINDOW, width), (2**34 - row, row, head, row, 1)
    return Map(x, (1, 1, 1, rows, columns), x.dtype.itemsize * columns, as_strided=view)


def _list_jobs(
    p: Problem, results: tuple[Tensor, ...], lse: Tensor | None = None, **cut: int
) -> Generator[Launch, None, tuple[int, Tensor, Tensor]]:
    """Packed sequences: lists the jobs that write `results`, and clears the rows that none does.

    Returns how many jobs there can be, how many there are, and the table of `fa::PackedTile`.
    """
    source = "sm90_packed.cu"
    result = arguments.struct(source, "Result")
    cleared = [result(arguments.view(x), x.size(1), x.size(2)) for x in results]
    tiles = results[0].size(0) // cut["tile"] + p.batch
    jobs = p.q.new_empty(1, dtype=torch.int32)
    table = p.q.new_empty((tiles, 6), dtype=torch.int32)
    yield Launch(
        arguments.compiled(source, "sm_90a", {}).prepare_packed,
        p.spec.processors,
        _SMALL_BLOCK,
        0,
        arguments.problem_struct(p),
        arguments.struct(source, "Cut")(**cut),
        *(jobs, table, *(*cleared, result())[:2], lse),
    )
    return schedule.count_blocks(1, cut["heads"], tiles), jobs, table


def _blocks(jobs: int, processors: int, emulated: bool) -> tuple[int, int]:
    """How many blocks (or pairs of blocks) there are, and whether they take job after job."""
    return _emulated_blocks(jobs, processors) if emulated else (per_call(min)(jobs, processors), 1)


@per_call
def _emulated_blocks(jobs: int, processors: int) -> tuple[int, int]:
    """The emulator foresees a launch's cost from its first blocks, so a big one gets one a job."""
    return (jobs, 0) if jobs > _MOST_EMULATED_JOBS else (min(jobs, processors), 1)


def scheduler_for(
    tiling: Any,
    p: Problem,
    heads: int,
    row_bytes: int,
    results: tuple[Tensor, ...],
) -> Generator[Launch, None, tuple[int, Any]]:
    """The number of blocks, and the `fa::Scheduler` of their jobs.

    The jobs of one of the `heads` all read `row_bytes` for each row of the other side.
    Any tiling but a `Backward` is cut by queries, and needs only `block_m` and `persistent`.
    """
    spec, by_keys = p.spec, isinstance(tiling, Backward)
    tile = tiling.block_n if by_keys else tiling.block_m
    sharing = tiling.blocks if by_keys else 1  # blocks of one job
    at_once = max(spec.processors // sharing, 1)
    if spec.packed:
        jobs, count, table = yield from _list_jobs(
            p,
            results,
            None if by_keys else p.lse,
            by_keys=by_keys,
            tile=tile,
            heads=heads,
            rows_in_l2=schedule.L2_BYTES // row_bytes,
            last_jobs=schedule.LAST_WAVES * at_once,
        )
        _, order = schedule.across_heads(1, heads, 1)
        fields: dict[str, Any] = {"packed_jobs": count, "packed_tiles": table}
    else:
        own, other = (p.seqlen_k, p.seqlen_q) if by_keys else (p.seqlen_q, p.seqlen_k)
        # Sections also keep the jobs of one head apart in time, as the sums of dQ need.
        order_of = schedule.in_sections if by_keys or tile_lists.walked(spec) else schedule.balanced
        jobs, order = order_of(
            p, heads, -(-own // tile), other * row_bytes, blocks_per_sm=1 / sharing
        )
        fields = {"jobs": jobs}
    workers, persistent = (
        _blocks(jobs, at_once, spec.capability is None) if tiling.persistent else (jobs, 0)
    )
    kind = arguments.struct("sm90_jobs.cuh", "Scheduler")
    scheduler = kind(schedule=order, persistent=persistent, drawn=counter(p.q), **fields)
    return sharing * workers, scheduler


def _lists(tiling: Forward | Backward, p: Problem) -> Generator[Launch, None, tuple[Any, Problem]]:
    if not tile_lists.walked(p.spec):
        return tile_lists.unused(), p
    sizes = tiling.block_m, tiling.block_n
    return (yield from tile_lists.summarise(p, "sm_90a", *sizes, isinstance(tiling, Backward)))


def forward(tiling: Forward, p: Problem, box_rows: int = 0) -> Iterator[Launch]:
    """Fill `out` and `lse`. Keys in a cache are loaded `box_rows` at a time."""
    spec, m, n = p.spec, tiling.block_m, tiling.block_n
    row_bytes = -(-2 * (spec.head_dim + spec.value_dim) // spec.group)
    blocks, scheduler = yield from scheduler_for(tiling, p, spec.heads, row_bytes, (p.out,))
    lists, p = yield from _lists(tiling, p)
    problem, pages = arguments.problem_struct(p), arguments.struct("sm90_cache.cuh", "Pages")()
    keys = rows_map(p.k, n), rows_map(p.v, n)
    if box_rows:
        problem = yield from append(p)
        entry_rows = p.k.stride(0) // p.k.stride(1)
        pages = pages._make((arguments.cache_struct(p), box_rows, entry_rows))
        slots = (p.k.size(0) - 1) * entry_rows + p.k.size(1)
        keys = rows_map(p.k, box_rows, tokens=slots), rows_map(p.v, box_rows, tokens=slots)
    yield Launch(
        compiled(tiling, p.spec, cached=box_rows > 0).attention_forward,
        blocks,
        _WARPGROUP * (1 + tiling.consumers),
        tiling.shared_bytes,
        *(rows_map(problem.q.data, m), *keys, rows_map(p.out, _WARP_ROWS)),
        *(problem, scheduler, lists, pages, p.lse),
    )


def _preprocess(tiling: Backward, p: Problem, lists: Any) -> Generator[Launch, None, Any]:
    """Makes the `fa::Scratch`, and fills it in."""
    spec, m = p.spec, tiling.block_m
    tiles, count, table = p.batch * -(-p.seqlen_q // m), None, None
    if spec.packed:
        tiles, count, table = yield from _list_jobs(p, (p.dq,), tile=m, heads=1)
    scratch = arguments.struct("sm90_backward.cuh", "Scratch")(
        terms=p.lse.new_empty((spec.heads, tiles, m, tiling.term_bytes // 4)),
        dq=p.lse.new_empty((spec.heads, tiles, m, -(-tiling.head_dim // _SLAB) * _SLAB)),
        added=p.lse.new_empty((spec.heads, tiles, tiling.blocks), dtype=torch.int32),
        tiles_of_head=tiles,
    )
    yield Launch(
        compiled(tiling, spec).preprocess,
        schedule.count_blocks(1, spec.heads, tiles),
        _SMALL_BLOCK,
        0,
        *(arguments.problem_struct(p), scratch, *map(arguments.view, (p.out, p.dout, p.dq))),
        *(p.lse, count, table, lists),
    )
    return scratch


@per_call
def _parts(group: int, jobs: int, jobs_wanted: int, stream_bytes: int) -> int:
    """The fewest equal parts of a group that make enough jobs, whose streams stay in L2."""
    for n in range(1, group):
        if group % n == 0 and n * jobs >= jobs_wanted and stream_bytes <= n * _STREAM_BYTES:
            return n
    return group


def backward(tiling: Backward, p: Problem) -> Iterator[Any]:
    """Fill `dq`, `dk` and `dv`."""
    lists, p = yield from _lists(tiling, p)
    spec, m, n = p.spec, tiling.block_m, tiling.block_n
    scratch = yield from _preprocess(tiling, p, lists)

    query_bytes = 6 * spec.head_dim + 2 * spec.value_dim  # of Q, dO and the sums of dQ
    parts = tiling.parts or 1
    if spec.group > 1 and not tiling.parts:
        key_tiles = p.k.size(0) // n if spec.packed else p.batch * -(-p.seqlen_k // n)
        seen = p.seqlen_q
        if spec.packed:  # Most of the work is in the longer sequences.
            seen = per_call(math.isqrt)(seen * p.q.size(0) // p.batch)
        if spec.left >= 0 and spec.right >= 0:  # In a window, jobs follow each other closely.
            seen = 0
        stream_bytes = spec.group * query_bytes * seen
        jobs_wanted = 4 * spec.processors // tiling.blocks
        parts = _parts(spec.group, spec.kv_heads * key_tiles, jobs_wanted, stream_bytes)
    if spec.group > 1 and tile_lists.walked(spec):  # The heads of a job must share their mask.
        parts = per_call(max)(parts, lists.heads // spec.kv_heads)
    members = spec.group // parts
    dk, dv = groups.partials(p, parts, zeroed=False)
    # Sections twice as wide keep a head's jobs twice as far apart, so they wait less for each
    # other's terms of dQ. That pays if each waits for the one before it, and past head dim 64.
    row_bytes = members * query_bytes // (2 if spec.deterministic or tiling.head_dim > 64 else 1)
    blocks, scheduler = yield from scheduler_for(
        tiling, p, spec.kv_heads * parts, row_bytes, (dk, dv)
    )
    keys = n // tiling.blocks
    strip_rows = m // 2 if tiling.head_dim <= _SLAB else m
    yield Launch(
        compiled(tiling, spec).attention_backward,
        blocks,
        _WARPGROUP * (1 + tiling.consumers),
        tiling.shared_bytes,
        *(rows_map(p.q, m), rows_map(p.k, keys), rows_map(p.v, keys), rows_map(p.dout, m)),
        *(
            rows_map(p.dq, strip_rows, _WARP_ROWS),
            rows_map(dk, _WARP_ROWS),
            rows_map(dv, _WARP_ROWS),
        ),
        *(arguments.problem_struct(p)._replace(group=members), scheduler, scratch),
        *(lists, parts, int(spec.deterministic)),
    )
    yield groups.add_up(p, dk, dv)
