"""Launch plans: a call's allocations and launches, worked out once for all lengths.

Choosing tiles, filling structs and checking a launch take several times as long as the launch. So
a library describes them once, in terms of symbols, and `LaunchPlan` keeps only the arithmetic that
is left when the lengths and addresses are known.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fa_kernels.jit import driver, emulated, scratch, symbols
from fa_kernels.jit.kernel import Kernel
from fa_kernels.jit.script import Launcher, Script
from fa_kernels.jit.symbols import Symbol, TensorSymbol, per_call
from fa_kernels.jit.tensor_map import TensorMap, kind_of

__all__ = ["Launch", "LaunchPlan", "Map", "counter", "per_call"]

# torch.compile's own code allocates with this, in half the time that `torch.empty` takes.
_empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Map:
    """A `TensorMap` of a symbol. The shape and strides may be symbols too."""

    def __init__(
        self,
        tensor: Any,
        box: Sequence[int],
        swizzle: int = 0,
        *,
        as_strided: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
    ) -> None:
        self.tensor, self.box, self.swizzle = tensor, tuple(box), swizzle
        view: tuple[Any, Any] = as_strided or (tensor.shape, tensor.stride())
        self.shape, self.strides = view

    def description(self) -> list[Any]:
        """The fields of launcher.cpp's `Description`, which takes the map's place in a launch."""
        dtype, size = self.tensor.dtype, self.tensor.dtype.itemsize
        head = driver.map_head(size, kind_of(dtype), self.box[::-1], self.swizzle)
        strides = [stride * size for stride in self.strides[-2::-1]]
        return [head, self.tensor.address, *self.shape[::-1], *strides]

    def checked(self, description: Iterator[Any]) -> TensorMap:
        """Takes the values of its `description` in one call, with a tensor for the address."""
        rank, size = len(self.box), self.tensor.dtype.itemsize
        _, tensor, *numbers = itertools.islice(description, 2 * rank + 1)
        shape, strides = tuple(numbers[:rank][::-1]), [n // size for n in numbers[rank:][::-1]]
        return TensorMap(tensor, self.box, self.swizzle, as_strided=(shape, (*strides, 1)))


class Launch:
    """`kernel[grid, block, shared_bytes](*arguments)`. The grid and arguments may hold symbols.

    Nothing is launched in a call whose grid has no blocks.
    """

    def __init__(
        self, kernel: Kernel, grid: Any, block: int, shared_bytes: int, *arguments: Any
    ) -> None:
        self.kernel, self.block, self.shared_bytes = kernel, (block, 1, 1), shared_bytes
        self.grid = (*(grid if isinstance(grid, tuple) else (grid,)), 1, 1)[:3]
        self._packer = kernel._packer(tuple(map(_kind, arguments)))
        self._flat = self._packer.flatten(arguments)
        # Most fields of a kernel's structs are unused, and zero in every call.
        self._slots = [i for i, x in enumerate(self._flat) if isinstance(x, Symbol) or x]
        self.values: list[Any] = []
        for x in (self._flat[slot] for slot in self._slots):
            if isinstance(x, Map):
                self.values += x.description()
            else:
                self.values.append(x.address if isinstance(x, TensorSymbol) else x)

    def direct(self, device: torch.device) -> Launcher | Callable[..., None]:
        """What launches on a GPU, given the grid's sizes and `values` as addresses and numbers."""
        block, shared_bytes = self.block, self.shared_bytes
        function = self.kernel._function(device, block, shared_bytes)
        maps = {i: driver.map_format(len(self._flat[i].box)) for i in self._packer.maps}
        layout = self._packer.struct_of(self._slots, maps)

        def direct(x: int, y: int, z: int, *values: Any) -> None:
            if 0 in (grid := (x, y, z)):
                return
            try:
                parameters = layout.pack(*values)
            except (struct.error, OverflowError):
                self._name_the_misfit(values)
                raise
            function.launch(grid, block, shared_bytes, parameters)

        if function.prints:
            return direct
        known = function.packed, layout.format.encode(), function.stream, block[0], shared_bytes
        return Launcher(direct, *known)

    def checked(self, x: int, y: int, z: int, *values: Any) -> None:
        """Launches as `kernel[...]` does, given `values` as tensors and numbers."""
        if 0 in (grid := (x, y, z)):
            return
        self.kernel._check_grid(grid)
        self.kernel._run(grid, self.block, self.shared_bytes, self._packer, self._all(values))

    def _all(self, values: Sequence[Any], make_map: Any = Map.checked) -> list[Any]:
        """A value for each of the packer's fields."""
        flat, rest = list(self._flat), iter(values)
        for slot in self._slots:
            x = flat[slot]
            flat[slot] = make_map(x, rest) if isinstance(x, Map) else next(rest)
        return flat

    def _name_the_misfit(self, values: Sequence[Any]) -> None:
        """Raises the packer's error, which names the field that cannot hold its value."""

        def skip(described: Map, rest: Iterator[Any]) -> bytes:
            return next(zip(*[rest] * len(described.description()), strict=True))[0]

        self._packer.pack([0 if x is None else x for x in self._all(values, skip)])


def _kind(argument: Any) -> type:
    """The type of what `argument` stands for. An int will do for every kind of number."""
    kinds = (TensorSymbol, torch.Tensor), (Symbol, int), (Map, TensorMap)
    return next((real for kind, real in kinds if isinstance(argument, kind)), type(argument))


class LaunchPlan:
    """Steps for one device: each a `Launch`, or a `per_call` function's result, for its effect.

    The GPU and the emulator run the same script. They differ only in what it calls to allocate, to
    take a tensor's address and to launch. `guards` are conditions, each with the truth that it must
    have. If one fails, a run does nothing and returns None. Otherwise it returns `result`.
    """

    def __init__(
        self,
        steps: Iterable[Any],
        device: torch.device,
        guards: Iterable[tuple[Symbol, bool]] = (),
        result: Any = None,
    ) -> None:
        self._steps, self._device, self._guards, self._result = [*steps], device, [*guards], result
        on_gpu = device.type == "cuda"
        self._usual_run = self._write(direct=True) if on_gpu else self._checked_run

    def run(self, given: Mapping[str, Any] | Sequence[Any]) -> Any:
        """Allocate and launch, with these values for the `symbols.given` of each name."""
        return (self._checked_run if emulated.profiles else self._usual_run)(given)

    @functools.cached_property
    def _checked_run(self) -> Callable[[Any], Any]:
        return self._write(direct=False)

    def _pooled(self) -> dict[Symbol, Symbol]:
        values = [x for step in self._steps if isinstance(step, Launch) for x in step.values]
        rest = [step.grid if isinstance(step, Launch) else step for step in self._steps]
        return scratch.pooled(values, (rest, self._guards, self._result))

    def _write(self, direct: bool) -> Callable[[Any], Any]:
        device = self._device

        def empty(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        meanings = (_empty_on_gpu, torch.Tensor.data_ptr) if direct else (empty, symbols.same)
        script = Script(dict(zip((symbols.ALLOCATE, symbols.ADDRESS), meanings, strict=True)))
        # The emulator keeps the tensors apart, so that it sees a kernel stray from one to the next.
        moved = self._pooled() if direct else {}
        for guard in self._guards:
            script.require(*guard)
        for step in self._steps:
            if isinstance(step, Launch):
                launch = step.direct(device) if direct else step.checked
                values = (moved.get(x, x) if isinstance(x, Symbol) else x for x in step.values)
                step = Symbol(launch, *step.grid, *values)
            script.add(step)
        return script.function(self._result, device.index if direct else None)


def counter(beside: Any) -> Any:
    """One int32, on the device of the tensor `beside`, that is 0 and that a kernel must leave 0."""
    return TensorSymbol(torch.int32, 1, _zero_counter, beside.base)


_counters: dict[tuple[int, int], torch.Tensor] = {}


def _zero_counter(beside: torch.Tensor) -> torch.Tensor:
    """The launches of a stream run in turn, so they can share one. A graph needs its own."""
    index = beside.get_device()
    stream = None if index < 0 else torch._C._cuda_getCurrentRawStream(index)
    # The default stream, which is 0, cannot be captured.
    if stream is None or (stream and torch._C._cuda_isCurrentStreamCapturing()):
        return beside.new_zeros(1, dtype=torch.int32)
    if (key := (index, stream)) not in _counters:
        _counters[key] = driver.lasting_zero(index)
    return _counters[key]
