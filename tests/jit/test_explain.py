"""The explanations, against what the installed nvcc and CuTe really say."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fa_kernels as fa
from fa_kernels.jit.explain import explain

SOURCE = Path(__file__).with_name("cute_mistakes.cu")
MISTAKES = [
    pytest.param(number, match[2].split(" | "), id=match[1])
    for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
    if (match := re.fullmatch(r"__global__ void (\w+).*  // (.*)", line))
]


@pytest.fixture(scope="module")
def errors():
    """Every error of the file, from one compile."""
    with pytest.raises(fa.CompileError) as caught:
        fa.compile(SOURCE, arch="sm_80", flags=("-Xcudafe", "--error_limit=500"))
    return re.split(r"^(?=\S.*\(\d+\): error)", caught.value.log, flags=re.MULTILINE)


@pytest.mark.parametrize(("line", "phrases"), MISTAKES)
def test_each_mistake_is_explained(errors, line, phrases):
    here = rf"\.cu\({line}\): error|at line {line} of \S*\.cu\b"
    text = explain("".join(error for error in errors if re.search(here, error)))
    assert text is not None
    for phrase in phrases:
        assert phrase in " ".join(text.split())


def test_an_ordinary_error_gets_no_explanation():
    assert explain('kernel.cu(3): error: identifier "x" is undefined\n') is None


def test_only_the_first_error_counts():
    log = 'a.cu(1): error: expected a ";"\n\na.cu(2): error: identifier "_100" is undefined\n'
    assert explain(log) is None


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["<", ">", ",", "]", "cute::tuple", "C", "int", "_4", " "])))
def test_a_type_that_cannot_be_read_is_left_out(tokens):
    log = 'a.hpp(1): error: static assertion failed with "Dynamic owning tensors not supported"\n'
    assert "compile time" in " ".join(explain(log + "[with Arg0=" + "".join(tokens)).split())
