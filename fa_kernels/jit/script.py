"""Scripts: symbols, put in order as a list of steps without branches or loops.

Each step calls one Python function on constants and on the results of earlier steps. `script.cpp`
runs the list, and has shortcuts for arithmetic on integers, for reading tensors and for launches.
"""

import ctypes
import functools
import operator
import platform
import struct
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_kernels import cache
from fa_kernels.emulator import native
from fa_kernels.jit import symbols
from fa_kernels.jit.symbols import Symbol


class Launcher(NamedTuple):
    """A function of a grid's three sizes and a kernel's values, that launches it on a GPU."""

    in_python: Callable[..., None]  # The rest is for the shortcut.
    function: bytes  # launcher.cpp's `Function`
    format: bytes  # How `struct` packs the values.
    stream: Callable[[], int]
    threads: int
    shared_bytes: int


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


def _dict(keys: tuple[Any, ...], *items: Any) -> dict[Any, Any]:
    return dict(zip(keys, items, strict=True))


# In the order of script.cpp's `Op`. None has an effect, so a script need not repeat a call.
_SHORTCUTS: tuple[Any, ...] = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.or_),
    *(min, max, operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(operator.neg, operator.is_, operator.getitem, _tuple, type, symbols.unless),
    *(Tensor.size, Tensor.stride, Tensor.data_ptr, symbols.requires_grad, Tensor.is_neg),
    symbols.is_like,
)
_OPS = {id(function): op for op, function in enumerate(_SHORTCUTS)}
_LAUNCH, _REQUIRE, _FORBID, _RETURN, _CALL = range(len(_OPS), len(_OPS) + 5)


class Script:
    """A function of one argument, `symbols.GIVEN`, that computes each symbol added to it once.

    `meanings` has the functions that it calls in place of some that the symbols name.
    """

    def __init__(self, meanings: Mapping[Any, Any] | None = None) -> None:
        self._meanings = {id(name): function for name, function in (meanings or {}).items()}
        self._constants: list[Any] = []
        self._steps: list[tuple[int, ...]] = []
        self._variables = 1
        # Where each symbol, constant and step without effects is: see `Operands` in script.cpp.
        self._places: dict[Hashable, int] = {symbols.GIVEN: -1}

    def add(self, value: Any) -> int:
        """Write whatever steps `value` still needs, and return its place."""
        if isinstance(value, Symbol):
            if value not in self._places:
                self._places[value] = self._call(value.function, value.operands)
            return self._places[value]
        if not _changes(value):
            key = ("number", value) if type(value) is int else ("object", id(value))
            if key not in self._places:
                self._places[key] = len(self._constants)
                self._constants.append(value)
            return self._places[key]
        if type(value) is dict:
            return self._call(_dict, (tuple(value), *value.values()))
        makers: dict[type, Any] = {tuple: _tuple, list: _list}
        return self._call(makers.get(type(value), type(value)), value)  # Else it is a NamedTuple.

    def _call(self, function: Any, operands: Any) -> int:
        function = self._meanings.get(id(function), function)
        places = [self.add(x) for x in operands]
        if function is symbols.same:
            return places[0]
        if type(function) is Launcher:
            op, called = _LAUNCH, len(self._constants)
            self._constants += function
        else:
            op, called = _OPS.get(id(function), _CALL), self.add(function)
        step = op, called, len(places), *places
        if op >= _LAUNCH or step not in self._places:
            self._steps.append(step)
            self._variables += 1
            self._places[step] = -self._variables
        return self._places[step]

    def require(self, condition: Symbol, holds: bool) -> None:
        """Write a step that returns None unless the truth of `condition` is `holds`."""
        step = _REQUIRE if holds else _FORBID, 0, 1, self.add(condition)
        if step not in self._places:
            self._places[step] = 0
            self._steps.append(step)

    def function(self, result: Any, gpu: int | None = None) -> Callable[[Any], Any]:
        """The script, ending with `result`. While it runs, `gpu` is torch's current device."""
        place = self.add(result)
        words = [word for step in self._steps for word in step] + [_RETURN, 0, 1, place]
        header = len(self._constants), self._variables, -1 if gpu is None else gpu
        code = struct.pack("3i4x", *header) + b"".join(map(_value, self._constants))
        code += struct.pack(f"{len(words)}i", *words)
        return _library().function_of((code, tuple(self._constants)))


def _changes(value: Any) -> bool:
    """Whether each run needs a value of its own."""
    if isinstance(value, tuple):
        return any(map(_changes, value))
    return isinstance(value, Symbol) or type(value) in (list, dict)


def _value(x: Any) -> bytes:
    """A `Value` of script.cpp."""
    is_number = type(x) is int and -(2**63) <= x < 2**63
    return struct.pack("Pq", *((0, x) if is_number else (id(x), 0)))


@functools.cache
def _library() -> ctypes.PyDLL:
    source, home = Path(__file__).with_name("script.cpp"), Path(torch.__file__).parent
    flags = (
        *("-std=c++2a", "-O2", "-shared", "-fPIC", "-w", f"-I{home / 'include'}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-L{home / 'lib'}", "-lc10"),
    )

    def build(folder: Path) -> None:
        native.compile_library("the runner of scripts", source, folder / "script.so", flags)

    texts = source.read_bytes(), source.with_name("launcher.cpp").read_bytes()
    machine = platform.machine(), *platform.libc_ver(), torch.__version__, torch.version.git_version
    folder = cache.entry(cache.digest("script", *machine, *flags, *texts), build)
    library = ctypes.PyDLL(str(folder / "script.so"))
    library.prepare.argtypes, library.prepare.restype = [ctypes.py_object] * 3, None
    library.function_of.argtypes, library.function_of.restype = [ctypes.py_object], ctypes.py_object
    library.prepare(Tensor, torch.nn.Parameter, "_cdata")
    return library
