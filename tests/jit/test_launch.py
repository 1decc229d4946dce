import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa_kernels as fa
from fa_kernels import jit


class View(NamedTuple):
    data: jit.Pointer
    stride: jit.Int32


class Job(NamedTuple):
    negate: jit.Bool
    source: View
    out: jit.Pointer
    n: jit.Int32


@pytest.fixture(scope="module")
def m():
    return fa.compile(Path(__file__).with_name("kernels.cu"))


@settings(max_examples=20)
@given(n=st.integers(1, 3000), block=st.integers(1, 1024), offset=st.integers(0, 5))
def test_a_kernel_changes_its_view_and_nothing_else(m, device, n, block, offset):
    x = torch.randn(offset + n + 3, device=device)
    expected = x.clone()
    expected[offset : offset + n] *= 2
    m.scale[-(-n // block), block](x[offset : offset + n], 2, n)
    assert torch.equal(x, expected)


def test_every_scalar_type_arrives(m, device):
    values = [True, -5, 60000, -(2**31), 2**32 - 1, -(2**50), 0.5, 0.1, 1.5, -2.5, 1]
    out = torch.zeros(11, dtype=torch.float64, device=device)
    m.scalars[1, 1](out, *values)
    assert out.tolist() == values


@pytest.mark.parametrize("bytes_left", [0, 19])
def test_the_emulator_refuses_a_tensor_whose_storage_has_shrunk(m, bytes_left):
    x = torch.ones(5)[1:]
    x.untyped_storage().resize_(bytes_left)
    with pytest.raises(ValueError, match="storage of `x` has been freed or shrunk"):
        m.scale[1, 4](x, 2.0, 4)


def test_numpy_arrays_and_scalars(m):
    x = np.arange(4, dtype=np.float32)
    m.scale[np.int64(1), np.int32(4)](x, np.float32(3), np.int64(4))
    assert x.tolist() == [0, 3, 6, 9]
    with pytest.raises(ValueError, match="reversed"):
        m.scale[1, 4](x[::-1], 1.0, 4)
    m.scale[1, 4](x[1:], np.float16(2), np.True_)
    assert x.tolist() == [0, 6, 6, 9]
    for dtype in ("float64", ">f4", "object"):
        with pytest.raises(TypeError, match=f"`x`.*array of {dtype}; convert it with .astype"):
            m.scale[1, 4](x.astype(dtype), 1.0, 4)
    with pytest.raises(TypeError, match=r"job.source.data.*from_numpy"):
        m.gather[1, 4](Job(False, View(x, 1), x, 4))
    with pytest.raises(TypeError, match="not ndarray"):
        jit.TensorMap(x, (4,))


def test_nested_structs_and_null_pointers(m, device):
    x, out = torch.arange(8.0, device=device), torch.zeros(4, device=device)
    m.gather[1, 4](Job(True, View(x, 2), out, 4))
    assert out.tolist() == [0, -2, -4, -6]
    m.gather[1, 4](Job(False, View(None, 0), out, 2))
    assert out.tolist() == [7, 7, -4, -6]


def test_three_dimensional_grids_and_blocks(m, device):
    out = torch.zeros(24, 30, dtype=torch.int32, device=device)
    m.position[(2, 3, 4), (5, 3, 2)](out)
    assert torch.equal(out.cpu(), (1000 * torch.arange(24)[:, None] + torch.arange(30)).int())


def test_dynamic_shared_memory_beyond_48_kib(m, device):
    x = torch.arange(32.0, device=device)
    m.staged[1, 32, 60000](x, 14999)
    assert x.tolist() == [2 * (31 - i) for i in range(32)]
    assert m.staged.resources.shared_bytes == 128


def test_templates_are_found_by_their_arguments(m, device):
    x = torch.zeros(2, dtype=torch.float64, device=device)
    m["outer::fill<double,4>"][1, 2](x)
    assert x.tolist() == [4, 4]
    with pytest.raises(AttributeError, match="outer::fill<int, 3>"):
        m.fill  # noqa: B018


def test_printf_goes_through_python(m, capsys):
    m.hello[1, 2](7)
    assert capsys.readouterr().out == "hello 7 from 0\nhello 7 from 1\n"


def test_pointer_types_match_their_elements(m, device):
    dtypes = [torch.float32, torch.float16, torch.int8, torch.float64, torch.int64, torch.int32]
    good = [torch.zeros(8, dtype=dtype, device=device) for dtype in dtypes]
    m.pointers[1, 1](*good)
    for index in (0, 1, 4, 5):
        bad = [*good[:index], good[index].bfloat16(), *good[index + 1 :]]
        with pytest.raises(TypeError, match=f"arg{index}.*not torch.bfloat16"):
            m.pointers[1, 1](*bad)


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda m, x: m.scale[1, 4](x, 2.0), TypeError, "takes 3 arguments, got 2"),
        (lambda m, x: m.scale[1, 4](x.double(), 2.0, 4), TypeError, "`x`.*torch.float32"),
        (lambda m, x: m.copy[1, 4](x, x.half()), TypeError, "`to`.*torch.float32"),
        (lambda m, x: m.scale[1, 4]([1.0], 2.0, 4), TypeError, "takes a tensor"),
        (lambda m, x: m.scale[1, 4](x, 2.0, 4.0), TypeError, "`n`.*an integer"),
        (lambda m, x: m.scale[1, 4](x, "2", 4), TypeError, "`factor`.*a number"),
        (lambda m, x: m.scale[1, 4](x, x[0], 4), TypeError, r"\.item\(\)"),
        (lambda m, x: m.scale[1, 4](x, 2.0, 2**31), ValueError, "`n`.*cannot hold"),
        (lambda m, x: m.copy[1, 4](x, x.to("meta")), ValueError, "different devices"),
        (lambda m, x: m.scale[1, 4](x.to("meta"), 2.0, 4), ValueError, "not on meta"),
        (lambda m, x: m.gather[1, 4](View(x, 1)), TypeError, "struct of 40 bytes"),
        (lambda m, x: m.gather[1, 4]((x, 1)), TypeError, "NamedTuple"),
        (lambda m, x: m.gather[1, 4](Job(False, View(3, 1), x, 1)), TypeError, "source.data"),
        (lambda m, x: m.scale(x, 2.0, 4), TypeError, "needs a grid"),
        (lambda m, x: m.scale[1](x, 2.0, 4), TypeError, r"kernel\[grid, block\]"),
        (lambda m, x: m.scale[1.5, 4](x, 2.0, 4), TypeError, "round up"),
        (lambda m, x: m.scale[0, 4](x, 2.0, 4), ValueError, "no work"),
        (lambda m, x: m.scale[(1, 65536), 4](x, 2.0, 4), ValueError, "65535"),
        (lambda m, x: m.scale[1, 1025](x, 2.0, 4), ValueError, "1 to 1024 threads"),
        (lambda m, x: m.scale[1, (1, 1, 65)](x, 2.0, 4), ValueError, "1024, 1024, 64"),
        (lambda m, x: m.scale[1, 4, 300_000](x, 2.0, 4), ValueError, "smaller tiles"),
        (lambda m, x: m["outer::fill<int,3>"][1, 65](x.int()), ValueError, "launch_bounds"),
    ],
)
def test_a_wrong_launch_is_refused_and_changes_nothing(m, device, launch, error, message):
    x = torch.ones(4, device=device)
    with pytest.raises(error, match=message):
        launch(m, x)
    assert x.tolist() == [1, 1, 1, 1]


def test_an_overrun_of_a_view_is_a_fault_at_the_users_line(m):
    x = torch.ones(16)
    with pytest.raises(fa.KernelFault, match=r"x\[i\] \*= factor") as fault:
        m.scale[1, 16](x[:8], 2.0, 16)
    assert fault.value.kind == "out of bounds"
    assert x[8:].tolist() == [1] * 8


def test_a_profile_counts_and_leaves_the_result_in_place(m, device):
    x = torch.ones(100, device=device)
    with fa.profile() as p:
        m.scale[2, 32](x[8:72], 3.0, 64)
    assert p.global_sectors == 16
    assert x.tolist() == [1] * 8 + [3] * 64 + [1] * 28


def test_a_launch_from_a_new_thread(m, device):
    x = torch.ones(4, device=device)
    thread = threading.Thread(target=m.scale[1, 4], args=(x, 5.0, 4))
    thread.start()
    thread.join()
    assert x.tolist() == [5] * 4


def test_the_report_and_the_listings(m):
    assert 4 <= m.scale.resources.registers <= 32
    assert "mul.f32" in m.scale.ptx and "mul.f32" not in m.copy.ptx
    assert "FMUL" in m.scale.sass and "FMUL" not in m.copy.sass
    assert m.scale.occupancy(256).fraction == 1


def test_a_launch_inside_torch_compile_runs_between_its_graphs(m, device):
    @torch.compile(backend="eager")
    def work(x):
        y = x + 1
        m.scale[1, 4](y, 3.0, 4)
        return y + 1

    assert work(torch.zeros(4, device=device)).tolist() == [4] * 4


def test_a_launch_is_not_traced_where_torch_compile_gave_up(m, device, monkeypatch):
    """In a function that it gave up on, `is_compiling` is False, yet it traces the calls below."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: False)

    @torch.compile(backend="eager")
    def work(x):
        for factor in (2.0, 3.0):
            m.scale[1, 4](x, factor, 4)
        return x + 1

    assert work(torch.ones(4, device=device)).tolist() == [7] * 4


@pytest.mark.gpu
def test_a_launch_is_ordered_on_the_current_stream(m, device):
    x = torch.zeros(4, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        m.scale[1, 4](x, 3.0, 4)
    torch.cuda.synchronize()
    assert x.tolist() == [3] * 4


@pytest.mark.gpu
def test_a_launch_is_captured_in_a_graph(m, device):
    x, graph = torch.ones(4, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        m.scale[1, 4](x, 2.0, 4)
    graph.replay()
    graph.replay()
    assert x.tolist() == [4] * 4
