"""Attention off the grid: ragged lengths, a small batch, grouped heads and head dim 256."""

from collections.abc import Iterator

from fa_kernels.bench.attention import SOURCES, Case, measure
from fa_kernels.bench.record import Row

__all__ = ["SOURCES", "run"]

CASES = [
    Case(head_dim=64, causal=False, seq=3000, batch=4, heads=32, kv_heads=32),
    Case(head_dim=128, causal=True, seq=3000, batch=4, heads=16, kv_heads=16),
    Case(head_dim=128, causal=True, seq=4096, batch=1, heads=8, kv_heads=8),
    Case(head_dim=128, causal=True, seq=4096, batch=2, heads=32, kv_heads=8),
    Case(head_dim=128, causal=True, seq=4096, batch=1, heads=32, kv_heads=1),
    Case(head_dim=256, causal=False, seq=4096, batch=4, heads=8, kv_heads=8),
    Case(head_dim=256, causal=True, seq=4096, batch=4, heads=8, kv_heads=8),
]


def run() -> Iterator[Row]:
    """A forward and a backward row for each case."""
    return measure(CASES)
