"""The peak memory of causal attention beyond its inputs, from 16k to 160k tokens.

bf16, one sequence, 4 heads of 128. The results count. At 160k tokens the score matrices alone
would take 200 GiB.
"""

import functools
from collections.abc import Iterator

import torch

from fa_kernels import attention, jit
from fa_kernels.bench.attention import PEERS, Attend, Case, peer
from fa_kernels.bench.record import Row

SOURCES = ("attention",)
LENGTHS = (16384, 32768, 65536, 163840)
_CHECKED_ROWS = 64


def run() -> Iterator[Row]:
    """Two rows for each length: forward alone, and forward with backward."""
    if (jit.capability("cuda") or 0) < 80:
        raise RuntimeError("torch's flash back end, the peer, needs sm_80 or later")
    ours = functools.partial(attention.flash_attn_func, kernel="sm80")
    theirs = functools.partial(peer, PEERS["torch flash"])
    for length in LENGTHS:
        q, k, v, dout = Case(128, True, length, 1, 4, 4).inputs(torch.bfloat16)
        last = ours(q, k, v, causal=True)[:, -_CHECKED_ROWS:]
        attention.check_accuracy(last, q[:, -_CHECKED_ROWS:], k, v, causal=True)
        for group, gradient in (("forward", None), ("forward and backward", dout)):
            mine, peers = (_peak(attend, [q, k, v], gradient) for attend in (ours, theirs))
            yield Row(group, {"seq": length}, "MiB", {"sm80": mine}, {"torch flash": peers})


def _peak(attend: Attend, qkv: list[torch.Tensor], dout: torch.Tensor | None) -> float:
    leaves = [x.detach().requires_grad_(dout is not None) for x in qkv]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attend(*leaves, causal=True)
    if dout is not None:
        torch.autograd.grad(out, leaves, dout)
    return (torch.cuda.max_memory_allocated() - before) / 2**20
