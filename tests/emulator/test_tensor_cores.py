"""mma.sync, WMMA and ldmatrix: where the elements lie, and how sums are rounded."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import fa_kernels as fa

F16, BF16, F32, F64, I8, I32 = (
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
    torch.int8,
    torch.int32,
)


@pytest.fixture(scope="module")
def k(build):
    return build("tensor_cores.cu", "sm_80")


def small_integers(m, n, depth, factor, total):
    shapes = (m, depth), (n, depth), (m, n)
    a, b, c = (torch.randint(-5, 6, shape) for shape in shapes)
    device = fa.device(needs="sm80")
    return a.to(device, factor), b.to(device, factor), c.to(device, total), a @ b.T + c


@pytest.mark.parametrize(
    ("name", "depth", "factor"),
    [
        *(("f16_k16", 16, F16), ("f16_k8", 8, F16), ("bf16_k16", 16, BF16)),
        *(("tf32_k8", 8, F32), ("tf32_k4", 4, F32), ("s8_k32", 32, I8)),
    ],
)
def test_mma(k, name, depth, factor):
    a, b, c, expected = small_integers(16, 8, depth, factor, I32 if factor == I8 else F32)
    k[name][1, 32](a, b, c)
    assert torch.equal(c.cpu().long(), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("f16", (16, 16, 16, F16, F32)), ("f16_sum", (16, 16, 16, F16, F16))),
        *(("tall", (32, 8, 16, F16, F32)), ("wide", (8, 32, 16, BF16, F32))),
        *(
            ("tf32", (16, 16, 8, F32, F32)),
            ("f64", (8, 8, 4, F64, F64)),
            ("s8", (16, 16, 16, I8, I32)),
        ),
    ],
)
def test_wmma(k, name, shape, transposed):
    *matrices, expected = small_integers(*shape)
    a, b, c = (each.T.contiguous().T if transposed else each for each in matrices)
    k[f"wmma_{name}"][1, 32](a, b, c, transposed)
    assert torch.equal(c.cpu().long(), expected)


def test_ldmatrix_and_movmatrix(k):
    x = torch.arange(256, dtype=torch.int16, device=fa.device(needs="sm80")).view(4, 8, 8)
    y = x.new_zeros(9, 8, 8)
    k.matrix_loads[1, 32](x, y)
    assert torch.equal(y, torch.cat([x, x.mT, x.mT[:1]]))


def test_stmatrix(run_ptx):
    x, y = np.arange(64, dtype="u2"), np.zeros(64, "u2")
    body = """.reg .b32 t, r, s; .reg .b64 from, to; .shared .align 16 .b8 tile[128];
        mov.u32 t, %tid.x; ld.param.u64 from, [p0]; ld.param.u64 to, [p1];
        mad.wide.u32 from, t, 4, from; mad.wide.u32 to, t, 4, to; ld.b32 r, [from];
        mad.lo.u32 s, t, 16, tile; stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [s], {r};
        mad.lo.u32 s, t, 4, tile; ld.shared.b32 r, [s]; st.b32 [to], r;"""
    run_ptx(body, x, y)
    assert (y.reshape(8, 8) == x.reshape(8, 8).T).all()


def test_a_partial_warp_cannot_multiply(k, fault):
    arguments = torch.zeros(16, 16).half(), torch.zeros(8, 16).half(), torch.zeros(16, 8)
    assert "all 32 lanes" in fault("divergent barrier", k.f16_k16[1, 16], *arguments)


def aligned_sum(a, b, c, lowest):
    """The rule at the top of core/tensor_cores.cpp, in exact arithmetic."""

    def exponent(x, least):
        return max(math.frexp(x)[1] - 1, least)

    pairs = [(x, y) for x, y in zip(a, b, strict=True) if x and y]
    tops = [exponent(x, lowest) + exponent(y, lowest) for x, y in pairs]
    unit = Fraction(2) ** (max([*tops, exponent(c, -126) if c else -999]) - 25)
    terms = [Fraction(c), *(Fraction(x) * Fraction(y) for x, y in pairs)]
    total = sum(math.trunc(term / unit) for term in terms) * unit
    last_place = Fraction(2) ** (exponent(float(total), -126) - 23)
    return float(math.trunc(total / last_place) * last_place)


@pytest.mark.parametrize(
    ("name", "dtype", "scale", "spread"),
    [
        ("f16_k16", F16, 1, 0),
        ("f16_k16", F16, 1e-4, 3),
        ("bf16_k16", BF16, 1, 5),
        ("bf16_k16", BF16, 1e-19, 2),
    ],
)
def test_sums_are_aligned_and_truncated(k, name, dtype, scale, spread):
    def draw(*shape):
        return torch.randn(shape) * (torch.randn(shape) * spread).exp() * (torch.rand(shape) < 0.9)

    a, b, c = (
        (draw(16, 16) * scale).to(dtype),
        (draw(8, 16) * scale).to(dtype),
        draw(16, 8) * scale**2,
    )
    a[0], b[0], c[0, 0] = 1.99 * scale, 1.99 * scale, 1.9 * scale**2  # The largest possible sum.
    lowest = -14 if dtype == F16 else -126
    expected = [
        [
            aligned_sum(row, column, old, lowest)
            for column, old in zip(b.tolist(), olds, strict=True)
        ]
        for row, olds in zip(a.tolist(), c.tolist(), strict=True)
    ]
    k[name][1, 32](a, b, c)
    assert c.tolist() == expected


def test_infinities_and_nans_propagate(k):
    a, b, c = torch.ones(16, 16).half(), torch.ones(8, 16).half(), torch.zeros(16, 8)
    a[0, 0], a[1, 0], b[1, 0], c[2, 2] = torch.inf, torch.nan, 0, -torch.inf
    expected = a.float() @ b.float().T + c
    k.f16_k16[1, 32](a, b, c)
    torch.testing.assert_close(c, expected, rtol=0, atol=0, equal_nan=True)
