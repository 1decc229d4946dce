"""foreach_ij and map, and the reflections and rotations that are built on them."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa_kernels as fa
from fa_kernels import gemm

PLANES = [(5, 6), (15, 0), (6, 9)]


@pytest.fixture(scope="module")
def kernels():
    return fa.compile(Path(__file__).with_name("fragments.cu"), "sm_80")


@settings(max_examples=40)
@given(p=st.integers(-1, 16), q=st.integers(-1, 16))
def test_wmma_fragments_are_as_load_matrix_sync_fills_them(kernels, where, p, q):
    values = torch.arange(256.0, device=where("mma"))
    differences = torch.zeros(8, dtype=torch.int32, device=values.device)
    kernels.against_wmma[1, 32](values, p, q, differences)
    assert differences.tolist() == [0] * 8


@settings(max_examples=20)
@given(p=st.integers(0, 31), q=st.integers(0, 15))
def test_cute_fragments_multiply_as_their_matrices(kernels, where, whole, exactly, p, q):
    a, b = whole(2, 32, 16, device=where("mma"), dtype=torch.float32) + 5
    c = torch.full((32, 32), torch.nan, device=a.device)
    kernels.with_cute[1, 128](a, b, p, q, c)
    a[p, q] = b[p, q] = -1
    exactly(c, a.double() @ b.double().T)


def test_map_keeps_a_fragment_in_registers(kernels):
    assert [kernel.resources.stack_bytes for kernel in kernels.kernels.values()] == [0, 0]


def assert_chain(got, a, factors):
    """Each factor, and each product, is rounded to half precision: 2**-11 at most, apiece."""
    want = a.double()
    for factor in factors:
        want = want @ factor
    errors = (got.cpu() - want).norm(dim=(1, 2)) / want.norm(dim=(1, 2))
    assert errors.max() <= 2 * len(factors) * 2**-11


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(("n", "steps"), [(16, 0), (16, 1), (16, 3), (32, 3)])
def test_householder(n, steps, staged, device):
    a = torch.randn(11, n, n).half().mT
    v = torch.nn.functional.normalize(torch.randn(11, steps, n), dim=-1).half()
    factors = [torch.eye(n) - 2 * x[:, :, None] * x[:, None] for x in v.double().unbind(1)]
    assert_chain(gemm.householder(a.to(device), v.to(device), staged=staged), a, factors)


@pytest.mark.parametrize("staged", [False, True])
def test_givens(staged, device):
    a, angles = torch.randn(11, 16, 16).half(), 7 * torch.randn(11, len(PLANES))
    factors = []
    for (i, j), angle in zip(PLANES, angles.double().T, strict=True):
        g = torch.eye(16, dtype=torch.float64).repeat(11, 1, 1)
        g[:, i, i] = g[:, j, j] = angle.cos()
        g[:, i, j], g[:, j, i] = -angle.sin(), angle.sin()
        factors.append(g)
    assert_chain(gemm.givens(a.to(device), PLANES, angles.to(device), staged=staged), a, factors)


@pytest.mark.parametrize("staged", [False, True])
def test_only_the_staged_versions_touch_shared_memory(staged):
    a = torch.randn(1, 16, 16).half()
    for run in (
        lambda: gemm.householder(a, a, staged=staged),
        lambda: gemm.givens(a, PLANES, torch.ones(1, 3), staged=staged),
    ):
        with fa.profile() as counters:
            run()
        assert (counters.shared_bytes > 0, counters.bank_conflicts) == (staged, 0)


def test_bad_arguments_are_refused():
    a = torch.ones(2, 16, 16).half()
    with pytest.raises(ValueError, match=r"\(batch, 16, 16\) or \(batch, 32, 32\)"):
        gemm.householder(a[:, :8], a)
    with pytest.raises(ValueError, match=r"\(2, steps, 16\)"):
        gemm.householder(a, a[:, 0])
    for planes in ([(3, 3)], [(0, 16)], [], (1, 2)):
        with pytest.raises(ValueError, match="pairs of different indices"):
            gemm.givens(a, planes, torch.ones(2, 1))
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        gemm.givens(a, PLANES, torch.ones(2, 1))
