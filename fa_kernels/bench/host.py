"""How long a warm call takes the host, when its length is new and nobody waits for the GPU.

bf16 and 16 query heads of 128. The peer is torch's SDPA on FlashAttention-2, since its cuDNN back
end plans anew for each length.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

from fa_kernels import attention
from fa_kernels.bench.record import Row
from fa_kernels.bench.timing import Work

SOURCES = ("attention",)
HEADS, HEAD_DIM = 16, 128
_ROUNDS, _CALLS = 20, 20  # Many turns, because a host's speed changes from moment to moment.

Case = Callable[[int], Work]  # Gives call number n, whose length no other has.


def run() -> Iterator[Row]:
    """Two rows for each kind of call: the median of its turns, and its fastest turn."""
    q, k, v = _inputs(4, 300, 300)
    attention.check_accuracy(attention.flash_attn_func(q, k, v), q, k, v)
    cases: dict[tuple[str, str], Case] = {
        (name, who): functools.partial(case, sdpa)
        for name, case in _OF_SDPA.items()
        for who, sdpa in _SDPA.items()
    }
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        turns = _turns(cases | {(name, "ours"): case for name, case in _OTHERS.items()})
    for group, pick in _SUMMARIES.items():
        for name in (*_OF_SDPA, *_OTHERS):
            peers = {"torch": pick(turns[name, "torch"])} if name in _OF_SDPA else {}
            yield Row(group, {"call": name}, "µs", {"ours": pick(turns[name, "ours"])}, peers)


def _turns(cases: Mapping[Any, Case]) -> dict[Any, list[float]]:
    """The microseconds of the median call in each turn of each case."""
    turns: dict[Any, list[float]] = {name: [] for name in cases}
    for first in range(0, _ROUNDS * _CALLS, _CALLS):
        for name, case in cases.items():
            calls = [case(n) for n in range(first, first + _CALLS)]
            torch.cuda.synchronize()
            turns[name].append(1e6 * statistics.median(map(_seconds, calls)))
    return turns


def _seconds(call: Work) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _inputs(kv_heads: int, queries: int, keys: int) -> list[Tensor]:
    sizes = (queries, HEADS), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(1, *size, HEAD_DIM, dtype=torch.bfloat16, device="cuda") for size in sizes]


def _prefill(n: int, kv_heads: int = 4) -> list[Tensor]:
    return _inputs(kv_heads, 256 + n, 256 + n)


def _step(n: int) -> list[Tensor]:
    return _inputs(4, 1, 1024 + n)


def _heads_first(tensors: list[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _sdpa(sdpa: Any, n: int, causal: bool, dropout: float = 0.0) -> Work:
    qkv = _heads_first(_prefill(n) if causal else _step(n))
    return functools.partial(sdpa, *qkv, dropout_p=dropout, is_causal=causal, enable_gqa=True)


def _masked(n: int) -> Work:
    q, k, v = _heads_first(_prefill(n))
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device="cuda").tril()
    return lambda: attention.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def _window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return (kv_idx <= q_idx) & (q_idx - kv_idx < 100)


def _flex(n: int) -> Work:
    q, k, v = _heads_first(_prefill(n))
    mask = create_block_mask(_window, None, None, q.shape[2], k.shape[2], "cuda")
    return lambda: attention.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def _trained(sdpa: Any, n: int, kv_heads: int) -> Work:
    qkv = [x.requires_grad_() for x in _heads_first(_prefill(n, kv_heads))]
    dout = qkv[0].detach()
    return lambda: torch.autograd.grad(sdpa(*qkv, is_causal=True, enable_gqa=True), qkv, dout)


def _ints(*numbers: int) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


def _flash(n: int, one_query: bool) -> Work:
    q, k, v = _step(n) if one_query else _prefill(n)
    return lambda: attention.flash_attn_func(q, k, v, causal=True)


def _packed(n: int) -> Work:
    q, k, v = (x[0] for x in _prefill(n))
    offsets, most = _ints(0, 100, len(q)), len(q)
    return lambda: attention.flash_attn_varlen_func(
        q, k, v, offsets, offsets, most, most, causal=True
    )


def _cached(n: int, appends: bool) -> Work:
    (q, k, v), lengths = _step(n), _ints(1000 + n)
    _, new_k, new_v = _inputs(4, 1, 1) if appends else (None,) * 3
    return lambda: attention.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=lengths)


_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "median turn": statistics.median,
    "fastest turn": min,
}
_SDPA = {
    "ours": attention.scaled_dot_product_attention,
    "torch": torch.nn.functional.scaled_dot_product_attention,
}
_OF_SDPA: dict[str, Callable[[Any, int], Work]] = {
    "SDPA, one query": functools.partial(_sdpa, causal=False),
    "SDPA, many queries": functools.partial(_sdpa, causal=True),
    "the same with dropout": functools.partial(_sdpa, causal=True, dropout=0.1),
    "SDPA and its backward": functools.partial(_trained, kv_heads=HEADS),
    "the same with 4 key heads": functools.partial(_trained, kv_heads=4),
}
_OTHERS: dict[str, Case] = {
    "SDPA with a dense mask": _masked,
    "flex_attention, a window": _flex,
    "flash_attn_func, one query": functools.partial(_flash, one_query=True),
    "flash_attn_func, many": functools.partial(_flash, one_query=False),
    "flash_attn_varlen_func": _packed,
    "flash_attn_with_kvcache": functools.partial(_cached, appends=False),
    "the same with new keys": functools.partial(_cached, appends=True),
}
