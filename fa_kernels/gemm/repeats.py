"""Makes a repeated `matmul` cheap on the host.

Checking the operands, choosing tiles and writing the kernel's source take ten times as long as the
launch. All of that depends only on what `describe` gathers. So a call with the same description as
an earlier one reuses that call's launches, with its own tensors and numbers in their places.

`jit/repeats.py` would not do here: it serves new lengths, but a GEMM's plan depends on its sizes.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from fa_kernels.gemm import checks, indexing
from fa_kernels.gemm.assembly import Plan
from fa_kernels.gemm.components import Complex, Dual, Epilogue, Layout, Transforms, Value
from fa_kernels.gemm.pieces import Given, Step
from fa_kernels.gemm.views import VECTOR_BYTES
from fa_kernels.jit import devices, symbols
from fa_kernels.jit.derivatives import refuse_tangents
from fa_kernels.jit.plan import Launch, LaunchPlan, Map

_MOST = 1024  # Descriptions that are remembered.
_TENSORS = (torch.Tensor, torch.nn.Parameter)
known: dict[Hashable, "Repeat"] = {}
devices.forget_plans.append(known.clear)


class Unusual(Exception):
    """An argument that `describe` cannot vouch for. The call is then planned from the start."""


def describe(
    given: dict[str, Any], a: Any, b: Any, c: Any, out: Any, transforms: Any, epilogue: Any
) -> tuple[Hashable, ...]:
    """All that a plan depends on in these arguments. Adds their tensors and numbers to `given`.

    The names are those that `Pieces` gives them.
    """
    if type(transforms) is Transforms:
        owners = [_variables(given, f"transform{x}", transforms.variables) for x in transforms.code]
        transforms = (*transforms.code.items(), *owners)
    elif transforms is not None:
        raise Unusual
    if type(epilogue) is Epilogue:
        variables = _variables(given, "epilogue", epilogue.variables)
        epilogue = (epilogue.code, epilogue._columns, variables)
    elif epilogue is not None and type(epilogue) is not str:
        raise Unusual
    return (
        _matrix(given, "a", a),
        _matrix(given, "b", b),
        c is None or _matrix(given, "c", c),
        out is None or (_matrix(given, "d", out), c is out),
        transforms,
        epilogue,
        torch.is_grad_enabled(),
    )


def _matrix(given: dict[str, Any], name: str, x: Any) -> Hashable:
    kind = type(x)
    if kind in _TENSORS:
        given[name] = x
        try:
            address, strides = x.data_ptr(), x.stride()
        except RuntimeError:  # A sparse or a nested tensor.
            raise Unusual from None
        if x.dtype.is_complex or x.is_neg():
            raise Unusual
        return x.shape, strides, x.dtype, x.device, address % VECTOR_BYTES, x.requires_grad
    if kind is Layout:
        variables = _variables(given, f"layout{name}", x.variables)
        way = _way(given, name, x) if name in "ab" else None
        return x.code, x.shape, x.dtype, x.band, x.row_major, variables, way
    if kind in (Complex, Dual) and all(type(part) in _TENSORS for part in x):
        parts = _matrix(given, f"{name}0", x[0]), _matrix(given, f"{name}1", x[1])
        return kind is Dual, parts, x[1].data_ptr() - x[0].data_ptr() == x[0].itemsize
    raise Unusual


def _way(given: dict[str, Any], name: str, layout: Layout) -> Hashable:
    """What the values of its variables decide about how A or B travels."""
    if view := indexing.as_view(layout):
        given[name] = view.tensor
        return view[1:]
    return indexing.has_runs(layout, "j" if layout.row_major else "i")


def _variables(given: dict[str, Any], owner: str, variables: Mapping[str, Value]) -> Hashable:
    kinds: list[tuple[Any, ...]] = []
    for name, x in variables.items():
        given[f"{owner}_{name}_"] = x
        if isinstance(x, torch.Tensor):
            kinds.append((name, x.dtype, x.device, x.requires_grad))
        else:
            kinds.append((name, type(x)))
    return tuple(kinds)


def remember(description: Hashable, plan: Plan, given: Mapping[str, Any]) -> None:
    """Keep what `plan` launches, but none of its tensors."""
    if any(isinstance(x, torch.Tensor) for x in given.values()):  # Else no argument has a device.
        if len(known) >= _MOST:
            known.clear()
        known[description] = Repeat(plan, given)


class Repeat:
    """The launches of a `Plan`, with a symbol in place of each tensor and variable."""

    def __init__(self, plan: Plan, given: Mapping[str, Any]) -> None:
        self._device = next(x.device for x in given.values() if isinstance(x, torch.Tensor))
        self._kind = type(plan.result)
        self._new: dict[str, tuple[Any, ...]] = {}  # D, and the partial sums.
        self._steps = [self._with_symbols(step, given) for step in plan._launches]

        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        self._written = [
            name
            for name, x in tensors.items()
            if name.removeprefix("layout")[0] == "d" and x.is_floating_point()
        ]
        read = [name for name in tensors if name.removeprefix("layout")[0] in "abc"]
        self._pairs = [(target, source) for target in self._written for source in read]

    def _with_symbols(self, step: Step, given: Mapping[str, Any]) -> Step:
        def symbol(x: Any) -> Any:
            if not isinstance(x, Given):
                return x
            if x.name not in given:
                self._new[x.name] = tuple(x.value.shape), x.value.stride(), x.value.dtype
            found = made.setdefault(x.name, symbols.given(x.name, x.value))
            return Map(found, *x.map[:2], as_strided=x.map[2]) if x.map else found

        made: dict[str, Any] = {}
        return step._replace(values=[symbol(x) for x in step.values])

    @functools.cached_property
    def _plan(self) -> LaunchPlan:
        return LaunchPlan([Launch(*step[:-1], *step.values) for step in self._steps], self._device)

    def is_safe(self, given: Mapping[str, Any]) -> bool:
        """Whether `out` lies apart from the operands, or is C itself."""
        return not any(
            checks.overlap(given[target], given[source])
            for target, source in self._pairs
            if source[0] != "c" or given[target] is not given[source]
        )

    def __call__(self, given: dict[str, Any], out: Any) -> Any:
        refuse_tangents(*given.values())
        for name, (shape, strides, dtype) in self._new.items():  # torch.empty takes 2 µs longer.
            given[name] = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
        self._plan.run(given)
        if out is None:
            return given["d"] if "d" in given else self._kind(given["d0"], given["d1"])
        torch.autograd.graph.increment_version([given[name] for name in self._written])
        return out
