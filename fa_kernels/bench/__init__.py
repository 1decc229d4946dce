"""Benchmarks beside the peers (`python -m fa_kernels bench`), and the recorded H100 results."""

from fa_kernels.bench.record import Record, Row, recorded
from fa_kernels.bench.timing import compare, seconds

__all__ = ["Record", "Row", "compare", "recorded", "seconds"]
