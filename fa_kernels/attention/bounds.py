"""Checks of the values in offsets, lengths and page tables.

Reading a GPU tensor would synchronise and break graph capture, so there these checks run only
under FA_KERNELS_CHECK=1. The kernels guard their accesses either way.
"""

import os

import torch
from torch import Tensor

from fa_kernels.attention.problem import Cache, Problem

# Read once: calls that were recorded without the checks are replayed without them.
ON_GPUS = os.environ.get("FA_KERNELS_CHECK", "0") not in ("", "0")


def wanted(q: Tensor) -> bool:
    if not q.is_cuda:
        return q.is_cpu
    return ON_GPUS and not torch.cuda.is_current_stream_capturing()


def check(problem: Problem) -> None:
    """Raise ValueError, before anything is written, if an index leads outside its tensor."""
    if problem.cache is not None:
        _check_cache(problem, problem.cache)
    elif problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None:
        table = problem.block_table
        _lengths("q", problem.cu_seqlens_q, len(problem.q), problem.seqlen_q)
        tokens = len(problem.k) if table is None else None
        lengths = _lengths("k", problem.cu_seqlens_k, tokens, problem.seqlen_k)
        if table is not None:
            _check_pages(table, lengths, problem.k)


def _require(ok: Tensor, name: str, values: Tensor, rule: str) -> None:
    if not ok.all():
        at = (~ok).nonzero()[0].tolist()
        raise ValueError(f"{name}{at} is {values[tuple(at)].item()}, but {rule}")


def _lengths(side: str, offsets: Tensor, tokens: int | None, longest: int) -> Tensor:
    name, offsets = f"cu_seqlens_{side}", offsets.long()
    ascending = offsets.diff(prepend=offsets.new_zeros(1)) >= 0
    _require(ascending, name, offsets, "offsets must not be negative or decrease")
    if tokens is not None:
        _require(offsets <= tokens, name, offsets, f"{side} has only {tokens} tokens")
    lengths = offsets.diff()
    rule = f"max_seqlen_{side} allows only {longest}"
    _require(lengths <= longest, f"{name}.diff()", lengths, rule)
    return lengths


def _check_pages(table: Tensor, lengths: Tensor, k: Tensor) -> None:
    """Only the entries that a sequence reaches must name a page."""
    pages, page_size = k.shape[:2]
    first_slots = torch.arange(table.shape[1], device=table.device) * page_size
    unused = first_slots >= lengths[:, None]
    valid = (table >= 0) & (table < pages)
    _require(unused | valid, "block_table", table, f"the cache has pages 0 to {pages - 1}")


def _check_cache(problem: Problem, cache: Cache) -> None:
    capacity = problem.seqlen_k
    new = 0 if cache.new_k is None else cache.new_k.shape[1]
    if cache.seqlens is None:
        used = torch.full((problem.batch,), capacity, device=problem.q.device)
    else:
        used = cache.seqlens.long()
    _require(used >= 0, "cache_seqlens", used, "must not be negative")
    _require(used + new <= capacity, "cache_seqlens", used, overflow(capacity, new))

    if cache.leftpad is not None:
        inside = (cache.leftpad >= 0) & (cache.leftpad <= used)
        _require(inside, "cache_leftpad", cache.leftpad, "must be from 0 to cache_seqlens")
    if cache.batch_idx is not None:
        rows = len(problem.k)
        inside = (cache.batch_idx >= 0) & (cache.batch_idx < rows)
        _require(inside, "cache_batch_idx", cache.batch_idx, f"the cache has rows 0 to {rows - 1}")
        if new and len(cache.batch_idx.unique()) < problem.batch:
            raise ValueError("cache_batch_idx repeats a row, so two sequences would append to it")
    if problem.block_table is not None:
        _check_pages(problem.block_table, used + new, problem.k)
    if cache.rotary_cos is not None:
        banded = problem.left >= 0 or problem.right >= 0
        rotated, positions = max(new, problem.seqlen_q if banded else 1), len(cache.rotary_cos)
        rule = f"{rotated} more tokens are rotated and rotary_cos has only {positions} positions"
        _require(used + rotated <= positions, "cache_seqlens", used, rule)


def overflow(capacity: int, new: int) -> str:
    """The end of the message for a sequence that does not fit its cache."""
    holds = f"the cache holds only {capacity} tokens a sequence"
    return f"{holds} and {new} more are to be appended: allocate a larger one" if new else holds
