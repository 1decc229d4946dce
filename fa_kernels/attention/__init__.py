"""Attention: the public functions, their checks and autograd, and the kernels behind them."""
