"""Gives all of a plan's scratch space one allocation, because each costs the host a microsecond."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from fa_kernels.jit import symbols
from fa_kernels.jit.symbols import Symbol

_ALIGNMENT = 512  # bytes, as in torch's allocator


def pooled(values: Iterable[Any], others: Any) -> dict[Symbol, Symbol]:
    """A new address for each of the launches' `values` that is the address of scratch space.

    That is a new tensor which only kernels see: nothing in `others`, and no other value, needs it.
    """
    new: dict[Symbol, Any] = {}
    needed: set[Symbol] = set()
    for x in values:
        if _calls(x, symbols.ADDRESS) and _calls(x.operands[0], symbols.ALLOCATE):
            new[x] = x.operands[0]
            _collect(new[x].operands, needed)
        else:
            _collect(x, needed)
    _collect(others, needed)

    offsets: dict[Symbol, Any] = {}
    end: Any = 0
    for address, tensor in new.items():
        if tensor not in needed:
            size = functools.reduce(operator.mul, tensor.shape, tensor.dtype.itemsize)
            offsets[address], end = end, end + (size + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT
    start = symbols.empty((end,), (1,), torch.uint8).address
    return {address: start + offset for address, offset in offsets.items()}


def _calls(x: Any, function: Any) -> bool:
    return isinstance(x, Symbol) and x.function is function


def _collect(x: Any, found: set[Symbol]) -> None:
    """Add the symbols that `x` is computed from."""
    if isinstance(x, Symbol) and x not in found:
        found.add(x)
        _collect(x.operands, found)
    elif isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            _collect(item, found)
