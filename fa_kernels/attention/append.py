"""The first half of a decoding step, for every back end: new rows go into the cache."""

import functools
from typing import NamedTuple

import torch

from fa_kernels import jit
from fa_kernels.attention.arguments import C_TYPES, SOURCES, CacheStruct, ProblemStruct, view
from fa_kernels.attention.problem import Problem

_WARPS = 4


class Rotary(NamedTuple):
    """`Rotary` of `cuda/append.cu`."""

    cos: jit.Pointer = None
    sin: jit.Pointer = None
    positions: jit.Int32 = 0
    pairs: jit.Int32 = 0
    interleaved: jit.Int32 = 0
    queries_advance: jit.Int32 = 0


@functools.cache
def _kernel(dtype: torch.dtype, capability: int | None) -> jit.Kernel:
    defines = {"ELEMENT": C_TYPES[dtype]}
    module = jit.compile(SOURCES / "append.cu", f"sm_{capability or 80}", defines=defines)
    return module.append_to_cache


def append(problem: Problem, struct: ProblemStruct, cache_struct: CacheStruct) -> ProblemStruct:
    """Write the new keys and values, if any. Returns `struct`, with a rotated q if there is one."""
    cache = problem.cache
    if cache is None or cache.new_k is None or cache.new_v is None:
        return struct
    q, rotary, warps = struct.q, Rotary(), cache_struct.new_rows * problem.kv_heads
    if cache.rotary_cos is not None:
        has_band = problem.left >= 0 or problem.right >= 0
        positions, pairs = cache.rotary_cos.shape
        rotary = Rotary(
            cache.rotary_cos, cache.rotary_sin, positions, pairs, cache.rotary_interleaved, has_band
        )
        q = view(torch.empty_like(problem.q, memory_format=torch.contiguous_format))
        warps += problem.seqlen_q * problem.heads
    if warps:
        kernel = _kernel(problem.q.dtype, jit.capability(problem.q.device))
        launch = kernel[-(-problem.batch * warps // _WARPS), 32 * _WARPS]
        launch(struct, cache_struct, rotary, view(cache.new_k), view(cache.new_v), q)
    return struct if q is struct.q else struct._replace(q=q)
