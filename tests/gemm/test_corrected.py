"""Error-corrected FP32."""

import pytest
import torch

import fa_kernels as fa
from fa_kernels import gemm


@pytest.fixture(
    params=[("corrected", "mma"), ("corrected_tf32", "mma"), ("corrected", "wgmma")], ids=str
)
def multiply(request, where):
    mode, instruction = request.param
    device = where(instruction)

    def run(a, b):
        return gemm.matmul(a.to(device), b.to(device), mode=mode, operator=instruction).cpu()

    return run


def error(got, a, b):
    want = a.double() @ b.double()
    return float((got - want).norm() / want.norm())


def assert_as_good_as_float32(got, a, b):
    """Element by element, against the size of the terms: a bound that no scaling can hide in."""
    terms = a.double().abs() @ b.double().abs()
    assert ((got - a.double() @ b.double()).abs() <= 2**-20 * terms + 2**-145).all()


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_the_error_is_that_of_float32(multiply, draw):
    """Values of one sign make rounding toward zero pile up."""
    a, b = draw(32, 4096), draw(4096, 32)
    in_order = torch.zeros(32, 32)
    for k in range(4096):
        in_order = (in_order.double() + a[:, k, None].double() * b[k].double()).float()
    assert error(multiply(a, b), a, b) < min(error(in_order, a, b), 5e-7)


def test_batches_and_ragged_tiles(multiply):
    a, b = torch.randn(2, 1, 100, 132), torch.randn(2, 132, 140)
    assert_as_good_as_float32(multiply(a, b), a, b)


@pytest.mark.full
def test_transposed_and_odd(multiply):
    a, b = torch.randn(67, 131).T, torch.randn(133, 67).T
    assert_as_good_as_float32(multiply(a, b), a, b)
    assert multiply(a[:, :0], b[:0]).eq(0).all()


@pytest.mark.parametrize(
    ("left", "right"),
    [(1e6, 1), (1e-12, 1e-12), (1e37, 1e-37), (1e18, 1e18), (1e-42, 1e30), (0, 1)],
)
def test_values_beyond_halfs_range(multiply, left, right):
    a, b = torch.randn(24, 40) * left, torch.randn(40, 24) * right
    assert_as_good_as_float32(multiply(a, b), a, b)


def test_each_row_and_column_has_its_own_scale(multiply):
    scales = torch.logspace(-18, 18, 24)
    a, b = torch.randn(24, 40) * scales[:, None], torch.randn(40, 24) * scales
    assert_as_good_as_float32(multiply(a, b), a, b)


@pytest.mark.parametrize("decades", [3, 6, 10, 30])
def test_tiny_values_that_meet_huge_ones(multiply, decades):
    """No scaling of rows or columns can bring these into range."""
    scales = torch.logspace(-decades, decades, 40)
    a, b = torch.randn(24, 40) * scales, torch.randn(40, 24) / scales[:, None]
    assert_as_good_as_float32(multiply(a, b), a, b)
    for x, y in ((a, torch.eye(40)), (torch.eye(40), b)):
        assert_as_good_as_float32(multiply(x, y), x, y)


def test_infinities_and_nans_mean_what_they_do_in_torch(multiply):
    a, b = torch.randn(24, 40), torch.randn(40, 24)
    a[1, 2], a[3, 4], b[5, 6], b[2, 7], b[:, 8] = torch.inf, torch.nan, -torch.inf, 0, 0
    a[9, 9] = torch.finfo(torch.float32).max
    want = (a.double() @ b.double()).float()
    torch.testing.assert_close(multiply(a, b), want, equal_nan=True)


@pytest.mark.full
def test_turing_has_the_half_variant(monkeypatch):
    monkeypatch.setattr(fa.jit, "capability", lambda device: 75)
    a, b = torch.randn(130, 100), torch.randn(100, 72)
    assert_as_good_as_float32(gemm.matmul(a, b, mode="corrected"), a, b)
    with pytest.raises(ValueError, match="no TF32"):
        gemm.matmul(a, b, mode="corrected_tf32")
