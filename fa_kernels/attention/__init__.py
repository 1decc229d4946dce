"""Attention: the public functions, their checks and autograd, and the kernels behind them."""

from fa_kernels.attention.accuracy import check_accuracy
from fa_kernels.attention.reference import reference_attention

__all__ = ["check_accuracy", "reference_attention"]
