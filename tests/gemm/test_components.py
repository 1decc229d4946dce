"""The case studies, and components that users write."""

import pytest
import torch

import fa_kernels as fa
from fa_kernels import gemm

FAST = ["mma", "wgmma"]
ALL = [*FAST, *(pytest.param(name, marks=pytest.mark.full) for name in ("fma", "wmma"))]


@pytest.mark.parametrize("instruction", ALL)
def test_everything_fused(instruction, where, whole, exactly):
    """Adding 1 must not reach the zeros that pad a ragged tile."""
    device = where(instruction)
    a, b = whole(136, 72, device=device), whole(72, 264, device=device)
    c, bias = whole(136, 264, device=device, dtype=torch.float32), whole(264, device=device)
    want = ((a.double() + 1) @ (b.double() + 2) + 0.5 * c.relu()).relu() + bias
    transforms = gemm.Transforms(
        a="x + 1", b="x + shift", c="beta * fmaxf(x, 0)", d="fmaxf(x, 0)", beta=0.5, shift=2
    )
    gemm.matmul(
        a, b, c, out=c, operator=instruction, transforms=transforms, epilogue=gemm.bias(bias)
    )
    exactly(c, want)


@pytest.mark.parametrize("instruction", FAST)
def test_an_epilogue_runs_once_for_each_element(instruction, where, whole, exactly):
    device = where(instruction)
    a, b = whole(2, 136, 24, device=device), whole(24, 136, device=device)
    c, sums = whole(136, device=device), torch.zeros(2, 136, device=device)
    epilogue = gemm.Epilogue(
        "atomicAdd(&sums[batch * m + i], x + 1); return j <= i ? x : -1;  // lower triangle",
        sums=sums,
        m=136,
    )
    out = gemm.matmul(a, b, c, operator=instruction, epilogue=epilogue)
    want = a.double() @ b.double() + c
    exactly(out, want.tril() - torch.ones_like(want).triu(1))
    exactly(sums, (want + 1).sum(-1))


def test_bias_then_relu(device, whole, exactly):
    a, b = whole(40, 24, device=device), whole(24, 40, device=device)
    bias = whole(40, 2, device=device)[:, 0]
    out = gemm.matmul(a, b, epilogue=gemm.bias(bias, then="fmaxf(x, 0)"))
    exactly(out, (a.double() @ b.double() + bias).relu())


@pytest.mark.parametrize("instruction", FAST)
def test_a_diagonal_skips_its_empty_tiles(instruction, where, whole, exactly):
    device = where(instruction)
    values, b = whole(2, 512, device=device), whole(512, 128, device=device)
    params = gemm.Params((128, 128, 64))
    plan = gemm.plan(gemm.diagonal(values), b, operator=instruction, params=params)
    exactly(plan(), values[:, :, None] * b)
    with fa.profile() as counters:
        plan()
    assert counters.tensor_flops == 2 * (2 * 512 * 128 * 128)


@pytest.mark.parametrize("instruction", FAST)
def test_bands_on_both_sides(instruction, where, whole, exactly):
    device = where(instruction)
    x, y = whole(300, 200, device=device), whole(270, 200, device=device)
    params = gemm.Params((64, 64, 64), cluster=2 if instruction == "wgmma" else 1)
    for low, high in [(-(10**12), 0), (70, 90), (5, 4)]:  # Some tiles, or all, have no work.
        a = gemm.Layout("data[i * 200 + j]", (300, 200), band=(low, high), data=x)
        b = gemm.Layout("y[j * 200 + i]", (200, 270), band=(-3, 130), row_major=False, y=y)
        want = x.double().triu(max(low, -300)).tril(high) @ y.T.double().triu(-3).tril(130)
        exactly(gemm.matmul(a, b, operator=instruction, params=params), want)


def test_a_transform_reaches_the_zeros_of_a_band(device, whole, exactly):
    values, b = whole(200, device=device), whole(200, 8, device=device)
    out = gemm.matmul(gemm.diagonal(values), b, transforms=gemm.Transforms(a="x + 1"))
    exactly(out, (values.diag().double() + 1) @ b.double())


def test_layouts_gather_generate_and_scatter(device, whole, exactly):
    table, rows = whole(50, 24, device=device), torch.randperm(50, device=device)[:30]
    target = torch.zeros(50, 20, device=device)
    gemm.matmul(
        gemm.Layout("table[rows[i] * 24 + j]", (30, 24), table=table, rows=rows),
        gemm.Layout("i - j", (24, 20), dtype=torch.float16),
        gemm.Layout("0.5f", (30, 20), dtype=torch.float32),
        out=gemm.Layout("target[rows[i] * 20 + j]", (30, 20), target=target, rows=rows),
    )
    b = torch.arange(24.0, device=device)[:, None] - torch.arange(20, device=device)
    want = torch.zeros_like(target).index_copy(0, rows, table[rows].float() @ b + 0.5)
    exactly(target, want)


@pytest.mark.parametrize("instruction", ALL)
@pytest.mark.parametrize("kind", [gemm.Complex, gemm.Dual])
def test_numbers_of_two_parts(kind, instruction, where, whole, exactly):
    device = where(instruction)
    a, b = kind(*whole(2, 136, 200, device=device)), kind(*whole(2, 200, 136, device=device))
    out = gemm.matmul(a, b, operator=instruction)
    (a0, a1), (b0, b1) = ([part.double() for part in x] for x in (a, b))
    assert type(out) is kind
    exactly(out[0], a0 @ b0 - (a1 @ b1 if kind is gemm.Complex else 0))
    exactly(out[1], a0 @ b1 + a1 @ b0)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_interleaved_complex_tensors(dtype, device, whole, exactly):
    """a moves in vectors, and b, of odd width, element by element."""
    a, b = whole(33, 24, 2, device=device, dtype=dtype), whole(24, 9, 2, device=device, dtype=dtype)
    want = torch.view_as_complex(a.double()) @ torch.view_as_complex(b.double()).conj()
    out = gemm.matmul(
        torch.view_as_complex(a),
        torch.view_as_complex(b),
        out_dtype=torch.complex64,
        transforms=gemm.Transforms(b="part ? -x : x"),
    )
    exactly(out, want)
    if dtype == torch.float32:  # torch's conjugate is a flag on the same memory.
        exactly(gemm.matmul(torch.view_as_complex(a), torch.view_as_complex(b).conj()), want)


def test_a_users_numbers(device, whole, exactly):
    a, b = gemm.Dual(*whole(2, 24, 24, device=device)), gemm.Dual(*whole(2, 24, 24, device=device))
    hyperbolic = "mac(0, 0, 0, 1); mac(0, 1, 1, 1); mac(1, 0, 1, 1); mac(1, 1, 0, 1);"
    out = gemm.matmul(a, b, operator=gemm.Operator(products=hyperbolic))
    (a0, a1), (b0, b1) = ([part.double() for part in x] for x in (a, b))
    exactly(out[0], a0 @ b0 + a1 @ b1)
    exactly(out[1], a0 @ b1 + a1 @ b0)


def test_a_users_update_never_sees_the_padding(device, exactly):
    a, b = torch.rand(37, 21, device=device) + 1, torch.rand(21, 5, device=device) + 1
    shortest = gemm.Operator(update="fminf(sum, a + b)", start="INFINITY")
    exactly(gemm.matmul(a, b, operator=shortest), (a[:, :, None] + b).amin(1))


def test_a_variable_changes_without_a_new_kernel(device, whole, exactly):
    a = whole(16, 16, device=device)
    plans = [gemm.plan(a, a, epilogue=gemm.Epilogue("alpha * x", alpha=x)) for x in (0.5, 2.0)]
    assert plans[0].kernel is plans[1].kernel
    exactly(plans[1](), 4 * plans[0]())


def test_a_mistake_in_code_is_quoted(device, whole):
    a = whole(16, 16, device=device)
    with pytest.raises(fa.CompileError, match=r'(?s)"scael" is undefined.*x \* scael'):
        gemm.matmul(a, a, epilogue=gemm.Epilogue("x * scael", scale=2.0))
