import pytest
import torch

import fa_kernels as fa
from fa_kernels import gemm


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_the_papers_contraction_is_one_launch(instruction, where, whole, exactly):
    device = where(instruction)
    a, b = whole(3, 136, 64, device=device), whole(136, 72, device=device)
    with fa.profile() as counters:
        gemm.contract("bda,dc->abc", a, b, operator=instruction)
    assert counters.launches == 1
    out = gemm.contract("bda,dc->abc", a, b, operator=instruction)
    exactly(out, torch.einsum("bda,dc->abc", a.double(), b.double()))
    assert out.is_contiguous()


def case(equation, instruction="mma", full=True, **sizes):
    marks = pytest.mark.full if full else ()
    return pytest.param(equation, instruction, sizes, marks=marks, id=f"{equation} {instruction}")


@pytest.mark.parametrize(
    ("equation", "instruction", "sizes"),
    [
        case("zakbl,lczdk->dbzca", full=False, z=2, a=3, b=5, c=7, d=2, k=3, l=11),
        case("bshd,bthd->bhst", "wgmma", b=2, s=40, t=24, h=3, d=16),
        case("bda,dc->abc", "wgmma", a=24, b=5, c=16, d=40),  # Boxes would straddle two modes.
        case("kil,lkj->ji", "wgmma", i=24, j=16, k=3, l=64),
        case("i,j->ij", i=9, j=17),
        case("ij,ij->", i=9, j=17),
    ],
)
def test_contractions_agree_with_einsum(equation, instruction, sizes, where, whole, exactly):
    names = equation.split("->")[0].split(",")
    a, b = (whole(*(sizes[x] for x in name), device=where(instruction)) for name in names)
    out = gemm.contract(equation, a, b, operator=instruction)
    exactly(out, torch.einsum(equation, a.double(), b.double()))
