"""A script's shortcuts in C++ must give what Python gives, its errors included."""

import ctypes
import operator
import struct
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

from fa_kernels.jit import driver, scratch, symbols
from fa_kernels.jit.script import Launcher, Script
from fa_kernels.jit.symbols import Symbol


def scripted(function, *values):
    return Script().function(Symbol(function, *symbols.items(symbols.GIVEN, len(values))))(values)


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except Exception as error:
        return type(error)


def agrees(function, *values):
    return outcome(scripted, function, *values) == outcome(function, *values)


EDGES = [sign * 2**n + d for n in (0, 31, 32, 63, 64) for sign in (1, -1) for d in (-1, 0, 1)]
NUMBERS = [*EDGES, 7, -7, 3, 0.0, -2.5, 1e39, float("inf"), float("nan"), True, False, None]
OPERATORS = "add", "sub", "mul", "floordiv", "mod", "or_", "eq", "ne", "lt", "le", "gt", "ge"


@pytest.mark.parametrize("function", [min, max, *operator.attrgetter(*OPERATORS)(operator)])
def test_arithmetic_agrees_at_the_edges_of_64_bits(function):
    assert [(a, b) for a in NUMBERS for b in NUMBERS if not agrees(function, a, b)] == []


class Backwards(tuple):
    def __getitem__(self, i):
        return super().__getitem__(~i)


ROWS = [(5, 2**70, "a"), sys.version_info, Launcher(*range(6)), Backwards((1, 2)), [5], {1: 2}, 4]


def test_the_other_shortcuts_for_plain_values_agree():
    for x in NUMBERS:
        assert agrees(operator.neg, x) and agrees(type, x) and agrees(min, x, 1, -1)
        assert all(agrees(operator.is_, x, y) for y in (None, True, False))
        assert all(agrees(operator.getitem, row, x) for row in ROWS)
        assert all(agrees(symbols.unless, holds, operator.neg, x, x) for holds in (True, False, 2))


@given(st.lists(st.sampled_from([operator.add, operator.sub, operator.floordiv, operator.mod])))
def test_a_symbols_operators_keep_their_operands_in_order(functions):
    value, symbol = 5, symbols.given("n")
    for function in functions:
        value, symbol = (function(-function(100, x * x + 1), 7) for x in (value, symbol))
    assert Script().function(symbol)({"n": 5}) == value


class Liar(Tensor):
    @classmethod
    def __torch_function__(cls, function, *rest):
        return 99 if function is Tensor.size else super().__torch_function__(function, *rest)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_every_kind_of_tensor_is_read_as_torch_reads_it(device):
    x = torch.zeros(4, 6, device=device)
    leaked = []
    torch.func.grad(lambda y: leaked.append(y) or y.sum())(x)
    nested = torch.nested.as_nested_tensor([x, x[:2]])
    kinds = [x, x[1:, ::2].T, x[:0], x[0, 0], x.half(), x.to("meta"), x.to_sparse(), nested]
    kinds += [torch._neg_view(x), torch.nn.Parameter(x), x.as_subclass(Liar), *leaked, 3, None]
    for y in kinds:
        for function in Tensor.data_ptr, Tensor.is_neg, symbols.requires_grad, Tensor.size:
            assert agrees(function, y)
        for dim in (0, 1, 2, -1, -3, None):
            assert agrees(Tensor.size, y, dim) and agrees(Tensor.stride, y, dim)
            assert agrees(symbols.is_like, y, x.new_empty(0), dim)


def test_a_failed_guard_stops_the_script_and_calls_with_effects_are_never_merged():
    n, seen, script = symbols.given("n"), [], Script()
    script.require(Symbol(operator.gt, n, 0), True)
    script.require(n % 2, False)
    note = seen.append
    script.add(Symbol(note, n)), script.add(Symbol(note, n))
    run = script.function({"half": [n // 2, (n, "x")]})
    assert [run({"n": n}) for n in (-2, 3, 4)] == [None, None, {"half": [2, (4, "x")]}]
    assert seen == [4, 4]


def test_a_run_keeps_nothing_however_it_ends():
    made, constant = [], object()

    def make(*_):
        made.append(weakref.ref(x := torch.zeros(1)))
        return x

    script, n = Script(), symbols.given("n")
    script.add(Symbol(Tensor.size, x := Symbol(make, constant, (n, constant)), 0))
    script.require(n, True)
    run = script.function((1 // (n - 1), x, constant))
    before = sys.getrefcount(constant)
    assert [outcome(run, {"n": n}) for n in (0, 1)] == ["None", ZeroDivisionError]
    assert run({"n": 2})[0] == 1
    assert [alive() for alive in made] == [None] * 3 and sys.getrefcount(constant) == before


@given(st.integers(0, 1000))
def test_only_tensors_that_nothing_else_needs_share_an_allocation(n):
    like, length = symbols.given("x", torch.empty(1)), symbols.given("n")
    a, b, result, measured = (like.new_empty((length, columns)) for columns in (3, 1, 1, 1))
    values = [a.address, like.address, result.address, 7, b.address, measured.address, a.address]
    moved = scratch.pooled([*values, Symbol(len, measured)], {"out": [result.transpose(0, 1)]})
    assert list(moved) == [a.address, b.address]

    made = []

    def allocate(shape, strides, dtype):
        made.append(shape[0] * dtype.itemsize)

    script = Script({symbols.ALLOCATE: allocate, symbols.ADDRESS: lambda _: 0})
    first, second = script.function(list(moved.values()))({"n": n})
    assert first == 0 and second % 512 == 0 and 12 * n <= second < 12 * n + 512
    assert len(made) == 1 and 4 * n <= made[0] - second < 4 * n + 512


def launching(layout, status=0):
    """A script of one launch, on a driver that notes what it gets. Python's way gives "Python"."""
    calls, word = [], ctypes.c_uint64

    def launch(handle, *rest):
        *shape, parameters = rest
        calls.append((*shape, ctypes.string_at(parameters[0], struct.calcsize(layout))))
        return status

    types = word, *[ctypes.c_uint32] * 7, word, ctypes.POINTER(ctypes.c_void_p)
    nothing = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    entry_points = [nothing] * 4 + [ctypes.CFUNCTYPE(ctypes.c_int, *types)(launch)]
    parameter = SimpleNamespace(offset=0, size=struct.calcsize(layout), type="Struct")
    signature = SimpleNamespace(parameters=[parameter])
    function = driver.pack_function(driver.pack_driver(entry_points, 90), 0, 11, signature)
    launcher = Launcher(
        lambda *_: calls.append("Python"), function, layout.encode(), lambda: 2**40, 96, 256
    )

    def run(*values):
        calls.clear()
        scripted(launcher, *values)
        return calls if entry_points else None  # The callbacks must outlive the launch.

    return run


@pytest.mark.parametrize("code", "?iIqQfde")
def test_a_launch_packs_a_value_as_struct_does_or_leaves_it_to_python(code):
    layout = f"<3x{code}0x5s2Q2x"
    run, packed = launching(layout), []
    for x in NUMBERS:
        values = x, b"abc", 1, 2**62
        if (calls := run(1, 2, 3, *values)) != ["Python"]:
            assert calls == [(1, 2, 3, 96, 1, 1, 256, 2**40, struct.pack(layout, *values))]
            packed.append(x)
    usual = {"?": [True], "e": [], "f": [7, -2.5], "d": [7, -2.5, 1e39]}.get(code, [7, 2**31 - 1])
    assert set(usual) <= set(packed)


def test_an_empty_grid_launches_nothing_and_python_reports_any_failure():
    assert launching("<i")(4, 0, 1, 5) == []
    assert launching("<i")(2**32, 1, 1, 5) == ["Python"]
    assert launching("<i", status=1)(1, 1, 1, 5)[-1] == "Python"
