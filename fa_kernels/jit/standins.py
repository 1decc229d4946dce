"""Stand-ins for a call's tensors and numbers, which note all that the host's code asks of them.

A stand-in is a symbol that also knows its value in one real call. So it can answer a comparison,
such as `head_dim <= 256`. The answer is then noted as a guard: a condition that a later call must
meet, if it is to take the same branch. See `repeats.py`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from fa_kernels.jit import symbols
from fa_kernels.jit.symbols import Symbol, TensorSymbol

_Function = TypeVar("_Function", bound=Callable[..., Any])

# An argument of one of these types gets no stand-in: a later call must pass the very same object.
constant_kinds: set[type] = {type(None), bool}


class Unrepeatable(Exception):
    """The code has done something that stand-ins cannot note."""


class Trace:
    """What one call did with its stand-ins."""

    def __init__(self) -> None:
        self.kinds: list[Symbol] = []  # Guards on types, which make it safe to try the others.
        self.steps: list[Any] = []  # For a `LaunchPlan`.
        # Numbers that were used as they are, say as a key of a cache. They may not change.
        self.fixed: dict[Symbol, Any] = {}
        self._guards: list[tuple[Symbol, bool, frozenset[Any]]] = []

    def note(self, condition: Symbol, holds: bool, sources: Iterable[Any] = (None,)) -> bool:
        """A later call must agree on `condition`, which was computed from these numbers."""
        self._guards.append((condition, holds, frozenset(sources)))
        return holds

    def guards(self) -> list[tuple[Symbol, bool]]:
        """All conditions and their truths, in the order in which to try them."""
        same = [Symbol(operator.eq, number, value) for number, value in self.fixed.items()]
        rest = [
            (x, holds) for x, holds, sources in self._guards if not sources <= self.fixed.keys()
        ]
        return [(condition, True) for condition in self.kinds + same] + rest

    def stand_in(self, symbol: Symbol, x: Any) -> Any:
        """What takes the place of the argument `x`, which later calls have in `symbol`."""
        kind = type(x)
        if kind in constant_kinds:
            self.kinds.append(Symbol(operator.is_, symbol, x))
            return x
        self.kinds.append(Symbol(operator.is_, Symbol(type, symbol), kind))
        if kind is int or kind is float:
            return Number(self, symbol, x, frozenset([symbol]))
        if kind is str:
            self.kinds.append(Symbol(operator.eq, symbol, x))
            return x
        if kind is Tensor or kind is torch.nn.Parameter:
            return self._tensor(symbol, x)
        if kind is not tuple and not hasattr(kind, "_make"):
            raise Unrepeatable(f"an argument is a {kind.__name__}")
        if kind is tuple:
            self.kinds.append(Symbol(operator.eq, Symbol(len, symbol), len(x)))
        items = map(self.stand_in, symbols.items(symbol, len(x)), x)
        return getattr(kind, "_make", tuple)(list(items))

    def _tensor(self, symbol: Symbol, x: Tensor) -> "TensorStandIn":
        if not symbols.is_dense(x):
            self.kinds.append(Symbol(operator.not_, Symbol(symbols.is_dense, symbol)))
            raise Unrepeatable("an argument is not a dense tensor with values")
        self.kinds.append(Symbol(symbols.is_like, symbol, x.new_empty(0), x.ndim))
        tensor = TensorSymbol(x.dtype, x.ndim, symbols.same, symbol)
        return TensorStandIn.of(self, tensor, x, is_argument=True)

    def symbolic(self, x: Any) -> Any:
        """`x`, with symbols in place of its stand-ins."""
        if type(x) is Number:
            return x.value if x.sources <= self.fixed.keys() else x.symbol
        if type(x) is TensorStandIn:
            return x.symbol.laid_out(self.symbolic(x.shape), self.symbolic(x.strides))
        if isinstance(x, Tensor):
            raise Unrepeatable("a tensor is neither an argument nor made from one")
        if type(x) is dict:
            return {name: self.symbolic(item) for name, item in x.items()}
        if type(x) is tuple or type(x) is list:
            return type(x)(map(self.symbolic, x))
        if not hasattr(x, "_make"):
            return x
        items = list(map(self.symbolic, x))  # A constant stays the very object that it is.
        return x if all(map(operator.is_, items, x)) else x._make(items)


current: ContextVar[Trace | None] = ContextVar("trace", default=None)
# While a function runs on stand-ins, torch refuses all calls outside such a block.
unwatched = torch._C.DisableTorchFunction


def as_step(function: _Function, like: Callable[..., Any] | None = None) -> _Function:
    """Has every repeat of a call run `function`, which is not given stand-ins.

    If it returns tensors, `like` takes the same arguments and gives some with the same layouts.
    """

    @functools.wraps(function)
    def step(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or (trace := current.get()) is None:
            return function(*arguments)
        trace.steps.append(result := Symbol(function, *trace.symbolic(arguments)))
        made = like(*arguments) if like else ()
        return tuple(map(TensorStandIn.under_the_name, made, symbols.items(result, len(made))))

    return step  # type: ignore[return-value]


class Number:
    """Stands in for an int or a float, which depends on the numbers in `sources`."""

    def __init__(self, trace: Trace, symbol: Symbol, value: Any, sources: frozenset[Any]) -> None:
        self.trace, self.symbol, self.value, self.sources = trace, symbol, value, sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # What `isinstance` goes by.
        return type(self.value)

    def _fixed(self) -> Any:
        if self.symbol in self.sources:
            self.trace.fixed[self.symbol] = self.value
        else:
            self.trace.note(Symbol(operator.eq, self.symbol, self.value), True, self.sources)
        return self.value

    def __bool__(self) -> bool:
        return self.trace.note(self.symbol, bool(self.value), self.sources)

    def __index__(self) -> int:
        return operator.index(self._fixed())

    def __float__(self) -> float:
        return float(self._fixed())

    def __hash__(self) -> int:
        return hash(self._fixed())

    def __neg__(self) -> "Number":
        return Number(self.trace, -self.symbol, -self.value, self.sources)


def _operator(name: str, reflected: bool = False) -> Callable[[Number, Any], Any]:
    function, compares = getattr(operator, f"__{name}__"), name in _COMPARISONS

    def method(self: Number, other: Any) -> Any:
        if type(other) is Number:
            symbol, value, sources = other.symbol, other.value, self.sources | other.sources
        elif type(other) in (int, float, bool):
            symbol, value, sources = other, other, self.sources
        else:
            return NotImplemented
        step = -1 if reflected else 1
        result = Symbol(function, *(self.symbol, symbol)[::step])
        value = function(*(self.value, value)[::step])
        if compares:
            return self.trace.note(result, value, sources)
        return Number(self.trace, result, value, sources)

    return method


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_COMPARISONS, "pow"):
    setattr(Number, f"__{_name}__", _operator(_name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "or"):
    setattr(Number, f"__{_name}__", _operator(_name))
    setattr(Number, f"__r{_name}__", _operator(_name, reflected=True))

# Methods that change nothing, and whose results' types and ranks follow from the guards so far.
_PURE = ("clone", "contiguous", "expand", "new_full", "reshape", "resolve_neg")
_IN_PLACE = ("fill_", "zero_")
_NOTHING = torch.empty(0, device="cpu")
_AnyTensor: Any = Tensor  # For mypy: a stand-in's methods take fewer arguments than torch's.


class TensorStandIn(_AnyTensor):
    """Stands in for a dense tensor. Of torch's methods it has only those below."""

    is_nested, is_meta, layout = False, False, torch.strided
    # These hide torch's own properties, so that each instance can have its values.
    shape: Any = None
    dtype: Any = None
    device: Any = None
    ndim: Any = None
    itemsize: Any = None
    is_cuda: Any = None
    is_cpu: Any = None

    def __new__(cls, *_: Any) -> "TensorStandIn":
        with unwatched():
            return Tensor._make_subclass(cls, _NOTHING)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise Unrepeatable(f"a stand-in cannot be given to {function}")

    def __init__(
        self,
        trace: Trace,
        symbol: TensorSymbol,
        real: Tensor | torch.device,  # Only the device, for a tensor that the call has yet to make.
        shape: tuple[Any, ...],
        strides: tuple[Any, ...],
    ) -> None:
        self.trace, self.symbol, self.shape, self.strides = trace, symbol, shape, strides
        self._real = real if isinstance(real, Tensor) else None
        with unwatched():
            self.device = getattr(real, "device", real)
        self.dtype, self.ndim, self.itemsize = symbol.dtype, symbol.ndim, symbol.dtype.itemsize
        self.is_cuda, self.is_cpu = self.device.type == "cuda", self.device.type == "cpu"

    @classmethod
    def of(
        cls, trace: Trace, symbol: TensorSymbol, real: Tensor, is_argument: bool = False
    ) -> "TensorStandIn":
        """For a tensor whose sizes and strides each call reads from it."""

        def numbers(names: tuple[Symbol, ...], values: Iterable[int]) -> tuple[Number, ...]:
            pairs = zip(names, values, strict=True)
            return tuple(
                Number(trace, x, n, frozenset([x if is_argument else None])) for x, n in pairs
            )

        layout = numbers(symbol.shape, real.shape), numbers(symbol.stride(), real.stride())
        return cls(trace, symbol, real, *layout)

    def under_the_name(self, name: Symbol) -> "TensorStandIn":
        """For a tensor like this one, which a step of the call has yet to make."""
        symbol = TensorSymbol(self.dtype, self.ndim, symbols.same, name)
        return TensorStandIn(self.trace, symbol, self.device, self.shape, self.strides)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int) -> Any:
        return self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.numel() * self.itemsize

    def element_size(self) -> int:
        return self.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def data_ptr(self) -> Number:
        return Number(self.trace, self.symbol.pointer, self._ask("data_ptr"), frozenset([None]))

    @property
    def requires_grad(self) -> bool:
        wanted = self._ask("__getattribute__", "requires_grad")
        return self.trace.note(Symbol(symbols.requires_grad, self.symbol.base), wanted)

    def is_neg(self) -> bool:
        if self._real is None:
            return False
        return self.trace.note(Symbol(Tensor.is_neg, self.symbol.base), self._ask("is_neg"))

    def is_contiguous(self) -> bool:
        if self._real is None and self.strides == (1,):
            return True
        condition = Symbol(Tensor.is_contiguous, self.symbol)
        return self.trace.note(condition, self._ask("is_contiguous"))

    def to(self, dtype: torch.dtype) -> "TensorStandIn":
        return self if dtype is self.dtype else self._call("to", dtype)

    def transpose(self, a: int, b: int) -> "TensorStandIn":
        """Costs a repeat nothing, unless the view itself is returned."""
        a, b = a % self.ndim, b % self.ndim
        order = [{a: b, b: a}.get(dim, dim) for dim in range(self.ndim)]
        shape, strides = (tuple(x[dim] for dim in order) for x in (self.shape, self.strides))
        real = self.device if self._real is None else self._ask("transpose", a, b)
        return TensorStandIn(self.trace, self.symbol.transpose(a, b), real, shape, strides)

    def new_empty_strided(self, shape: Any, strides: Any, dtype: torch.dtype) -> "TensorStandIn":
        symbol = symbols.empty(self.trace.symbolic(shape), self.trace.symbolic(strides), dtype)
        return TensorStandIn(self.trace, symbol, self.device, shape, strides)

    def unbind(self) -> tuple["TensorStandIn", ...]:
        views = (
            TensorSymbol(self.dtype, self.ndim - 1, operator.getitem, self.symbol, i)
            for i in range(len(self))
        )
        layout = self.shape[1:], self.strides[1:]
        return tuple(TensorStandIn(self.trace, x, self.device, *layout) for x in views)

    def _ask(self, method: str, *arguments: Any, **named: Any) -> Any:
        """What the real call's tensor answers."""
        if self._real is None:
            raise Unrepeatable("a branch depends on a tensor that the call has yet to make")
        with unwatched():
            return getattr(self._real, method)(*arguments, **named)

    def _call(self, name: str, *arguments: Any, **named: Any) -> "TensorStandIn":
        method, symbolic = getattr(Tensor, name), self.trace.symbolic(arguments)
        method = functools.partial(method, **named) if named else method
        if name in _IN_PLACE:
            self.trace.steps.append(Symbol(method, self.symbol, *symbolic))
            return self
        with unwatched():
            real = self._ask(name, *_values(arguments), **named)
            symbol = TensorSymbol(real.dtype, real.ndim, method, self.symbol, *symbolic)
            return TensorStandIn.of(self.trace, symbol, real)


for _name in _PURE + _IN_PLACE:
    setattr(TensorStandIn, _name, functools.partialmethod(TensorStandIn._call, _name))


def _values(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_values, x))
    return x.value if type(x) is Number else x
