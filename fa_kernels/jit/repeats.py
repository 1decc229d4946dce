"""Makes a repeated call cheap on the host, even if its lengths are new.

A call's checks and choices take several times as long as its launch, and nearly all of them come
out as they did last time. So after a call has succeeded, its function runs once more, on stand-ins
(`standins.py`). That leaves one flat script: the guards, then the allocations and the launches.

    require q.size(3) == 128          # the head dim, which chose the kernel
    require k.size(1) == v.size(1)    # a check of the arguments
    out = empty((q.size(0), q.size(1), 16, 128), ...)
    launch(...)

A later call that passes all guards would have taken the same branches, so it runs only the script.
Any other call runs the function itself, which raises its usual errors or gives another script.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from fa_kernels.jit import devices, standins, symbols
from fa_kernels.jit.eager import outside_graphs
from fa_kernels.jit.plan import LaunchPlan
from fa_kernels.jit.standins import Trace, Unrepeatable

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Scripts that a call may have to try. Beyond that, a new one replaces the oldest, but only after a
# pause: writing one takes milliseconds, and a program may go round more kinds of calls than this.
_MOST_SCRIPTS = 24
_PAUSE_SECONDS = 0.5

_in_first_call = ContextVar("in_first_call", default=False)
_tables: list[dict[Hashable, "Scripts"]] = []  # One for each function.
_writing = True


def forget() -> None:
    """Drop all scripts."""
    for table in _tables:
        table.clear()


devices.forget_plans.append(forget)


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Inside this block every call runs its function, as it must if you patch the library."""
    global _writing
    before, _writing = _writing, False
    forget()
    try:
        yield
    finally:
        _writing = before


class Scripts:
    """The scripts of one function, for one device and one way to pass the arguments."""

    def __init__(self) -> None:
        self.plans: list[LaunchPlan] = []  # The newest first.
        self._written_at = 0.0

    def has_room(self) -> bool:
        waited = time.monotonic() - self._written_at > _PAUSE_SECONDS
        return waited or len(self.plans) < _MOST_SCRIPTS

    def add(self, plan: LaunchPlan) -> None:
        self.plans, self._written_at = [plan, *self.plans[: _MOST_SCRIPTS - 1]], time.monotonic()


def repeatable(circumstances: Callable[[], Hashable]) -> Callable[[_Function], _Function]:
    """For a function that takes a tensor first, returns something, and launches `LaunchPlan`s.

    `circumstances` gives all that it depends on beside its arguments, or None to use no script.
    It may have no other effects than its launches and those of `standins.as_step`.
    """

    def decorate(function: _Function) -> _Function:
        known: dict[Hashable, Scripts] = {}
        _tables.append(known)
        is_traced = torch.compiler.is_dynamo_compiling

        @outside_graphs
        def run(arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
            given = (*arguments, *named.values()) if named else arguments
            if not given or (state := circumstances()) is None:
                return function(*arguments, **named)
            key = state, getattr(given[0], "device", None), len(arguments), *named
            if scripts := known.get(key):
                for plan in scripts.plans:
                    if (result := plan.run(given)) is not None:
                        gave_up = type(result) is Unrepeatable
                        return function(*arguments, **named) if gave_up else result
            return first_call(key, arguments, named)

        def first_call(key: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
            scripts = known.get(key) or Scripts()
            # The script of an outer call will hold this one's work too.
            busy = _in_first_call.get() or torch.compiler.is_compiling()
            if busy or not _writing or not scripts.has_room():
                return function(*arguments, **named)
            token = _in_first_call.set(True)
            try:
                result = function(*arguments, **named)
                scripts.add(_write(function, arguments, named, key[1]))
            finally:
                _in_first_call.reset(token)
            known[key] = scripts
            return result

        def call(*arguments: Any, **named: Any) -> Any:
            return function(*arguments, **named) if is_traced() else run(arguments, named)

        # torch.compile limits the compilations of one code object, so each function gets its own.
        call.__code__ = call.__code__.replace(co_name=function.__name__)
        return functools.wraps(function)(call)  # type: ignore[return-value]

    return decorate


def _write(
    function: Callable[..., Any], arguments: tuple[Any, ...], named: Any, device: torch.device
) -> LaunchPlan:
    """If stand-ins cannot follow the call, its script has only guards, and returns the reason."""
    trace, values, count = Trace(), (*arguments, *named.values()), len(arguments)
    token = standins.current.set(trace)
    try:
        given = [trace.stand_in(symbols.given(i), x) for i, x in enumerate(values)]
        with torch._C._EnableTorchFunction(), _NothingElse():
            result = function(*given[:count], **dict(zip(named, given[count:], strict=True)))
        return LaunchPlan(trace.steps, device, trace.guards(), trace.symbolic(result))
    except Exception as reason:  # The real call succeeded, so the stand-ins are to blame.
        return LaunchPlan([], torch.device("cpu"), trace.guards(), Unrepeatable(repr(reason)))
    finally:
        standins.current.reset(token)


class _NothingElse(TorchFunctionMode):
    """Stops a torch function, such as `torch.randint`, whose effect a script would leave out."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if function is not torch._C._set_grad_enabled:
            raise Unrepeatable(f"it calls {getattr(function, '__name__', function)}")
        return function(*arguments)
