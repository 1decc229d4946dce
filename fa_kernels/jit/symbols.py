"""Symbols: stand-ins for the numbers and tensors that change from one call to the next.

Arithmetic on a symbol computes nothing. It gives another symbol, which remembers how to compute it,
and a `Script` (script.py) turns such recipes into a function.
"""

import functools
import itertools
import operator
import typing
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _operators(function: Any) -> tuple[Callable[..., "Symbol"], Callable[..., "Symbol"]]:
    return lambda a, b: Symbol(function, a, b), lambda a, b: Symbol(function, b, a)


class Symbol:
    """What `function(*operands)` will return when a script runs: Symbol(operator.add, n, 1)."""

    def __init__(self, function: Any, *operands: Any) -> None:
        self.function, self.operands = function, operands

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __truediv__, __rtruediv__ = _operators(operator.truediv)

    def __neg__(self) -> "Symbol":
        return Symbol(operator.neg, self)

    def _unknown(self, *_: object) -> NoReturn:
        raise TypeError(
            "a symbol has no value until the plan runs, so it cannot be compared or counted; "
            "move this into a function under @per_call"
        )

    __bool__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown
    __hash__ = object.__hash__


class TensorSymbol(Symbol):
    """A tensor whose type and number of dimensions never change. The methods are torch's."""

    def __init__(self, dtype: torch.dtype, ndim: int, function: Any, *operands: Any) -> None:
        super().__init__(function, *operands)
        self.dtype, self.ndim = dtype, ndim
        self.shape: tuple[Any, ...] = tuple(Symbol(Tensor.size, self, i) for i in range(ndim))
        self._strides: tuple[Any, ...] = tuple(Symbol(Tensor.stride, self, i) for i in range(ndim))
        self.base = self  # A tensor that starts at the same address.

    @functools.cached_property
    def address(self) -> Symbol:
        """What a launch gets for it: a number on a GPU, and the tensor in the emulator."""
        return Symbol(ADDRESS, self) if self.base is self else self.base.address

    @functools.cached_property
    def pointer(self) -> Symbol:
        """Its address as a number, also in the emulator."""
        return Symbol(Tensor.data_ptr, self) if self.base is self else self.base.pointer

    def transpose(self, a: int, b: int) -> "TensorSymbol":
        """Its address, sizes and strides come from this tensor, so a run rarely makes the view."""
        view = TensorSymbol(self.dtype, self.ndim, Tensor.transpose, self, a, b)
        order = [{a: b, b: a}.get(dim, dim) for dim in range(self.ndim)]
        view.base, view.shape = self.base, tuple(self.shape[dim] for dim in order)
        view._strides = tuple(self._strides[dim] for dim in order)
        return view

    def laid_out(self, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> "TensorSymbol":
        """The same tensor, with sizes and strides that a run need not read from it."""
        known = TensorSymbol(self.dtype, self.ndim, same, self)
        known.base, known.shape, known._strides = self.base, shape, strides
        return known

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int) -> Any:
        return self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def new_empty(self, shape: Any, dtype: torch.dtype | None = None) -> "TensorSymbol":
        shape, dtype = shape if isinstance(shape, tuple) else (shape,), dtype or self.dtype
        strides = (*itertools.accumulate(shape[:0:-1], operator.mul),)[::-1]
        return empty(shape, (*strides, 1), dtype)

    def new_zeros(self, shape: Any, dtype: torch.dtype | None = None) -> "TensorSymbol":
        x = self.new_empty(shape, dtype)
        return TensorSymbol(x.dtype, x.ndim, Tensor.zero_, x)


GIVEN = Symbol(None)  # The argument of a script.
ALLOCATE, ADDRESS = object(), object()  # For two functions that depend on where a script runs.
requires_grad = operator.attrgetter("requires_grad")


def same(x: Any) -> Any:
    """For a symbol that is another name for its operand."""
    return x


def unless(holds: bool, complain: Callable[..., NoReturn], value: Any, *details: Any) -> Any:
    """`value`, if the condition holds. A script need not call Python to find that out."""
    return value if holds else complain(*details)


def is_dense(x: Tensor) -> bool:
    """Whether `x` has strides, and values that a kernel can read."""
    strided = x.layout is torch.strided and not x.is_nested
    return strided and (x.is_cuda or x.is_cpu) and torch._C._has_storage(x)


def is_like(x: Tensor, example: Tensor, ndim: int) -> bool:
    """Whether `x` is dense, with the example's type and device, and so many dimensions."""
    return is_dense(x) and (x.dtype, x.device, x.ndim) == (example.dtype, example.device, ndim)


def empty(shape: tuple[Any, ...], strides: tuple[Any, ...], dtype: torch.dtype) -> TensorSymbol:
    """A new tensor on the plan's device."""
    made = TensorSymbol(dtype, len(shape), ALLOCATE, shape, strides, dtype)
    made.shape, made._strides = shape, strides
    return made


def either(first: Any, second: Any, which: Any) -> Any:
    """The first of two tensor symbols if `which` is 0, and the second if it is 1."""

    def chosen(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(Symbol(operator.getitem, pair, which) for pair in zip(one, other, strict=True))

    base = TensorSymbol(first.dtype, first.ndim, operator.getitem, (first.base, second.base), which)
    return base.laid_out(chosen(first.shape, second.shape), chosen(first.stride(), second.stride()))


def items(sequence: Symbol, count: int) -> tuple[Any, ...]:
    """A symbol for each item."""
    return tuple(Symbol(operator.getitem, sequence, index) for index in range(count))


def given(name: str | int, example: object = None) -> Any:
    """The value that each run is given under this name.

    For a tensor, pass one like it. For a list, a tuple or a dict, the result is one of symbols.
    """
    return _like(Symbol(operator.getitem, GIVEN, name), example)


def _like(symbol: Symbol, example: Any) -> Any:
    if isinstance(example, Tensor):
        return TensorSymbol(example.dtype, example.dim(), same, symbol)
    if isinstance(example, dict):
        return {key: _like(Symbol(operator.getitem, symbol, key), x) for key, x in example.items()}
    if isinstance(example, (list, tuple)):
        found = map(_like, items(symbol, len(example)), example)
        return getattr(example, "_make", type(example))(found)
    return symbol


def per_call(function: _Function) -> _Function:
    """Lets a plain function take symbols. It then runs in every call, on their values.

    Its result is a symbol, or a tuple of them if it is annotated as in `-> tuple[int, int]`. With
    `-> Tensor`, it is a tensor with the type and the number of dimensions of the first argument.
    """
    results = getattr(function, "__annotations__", {}).get("return")
    count = len(typing.get_args(results)) if typing.get_origin(results) is tuple else 0

    @functools.wraps(function)
    def deferred(*arguments: Any) -> Any:
        if not any(isinstance(x, Symbol) for x in arguments):
            return function(*arguments)
        result = Symbol(function, *arguments)
        if results is Tensor:
            return TensorSymbol(arguments[0].dtype, arguments[0].ndim, same, result)
        return items(result, count) if count else result

    return typing.cast(_Function, deferred)
