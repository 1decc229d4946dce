import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fa_kernels import teach
from fa_kernels.teach import checks

LESSON = """
from fa_kernels.teach import Wrong, checks, exercise

from ._shared import X


@exercise(hints=["one", "two"], wrong=[Wrong("2", "3", says="wrong")], gpu=False)
def twice(function, device):
    checks.same(function(X), 2 * X, suspects={"<b>x</b> was not doubled": X})
"""


@pytest.fixture
def chapter(tmp_path, monkeypatch):
    solutions = tmp_path / "과정 one" / "solutions"
    solutions.mkdir(parents=True)
    (solutions / "01_lesson.py").write_text(LESSON)
    (solutions / "_shared.py").write_text("import torch\nX = torch.arange(1.0, 5)")
    (solutions / "twice.py").write_text("def twice(x):\n    return 2 * x\n")
    monkeypatch.chdir(solutions.parent)
    monkeypatch.delenv("FA_KERNELS_STRICT", raising=False)
    monkeypatch.delenv("FA_KERNELS_SCORES", raising=False)


def test_only_a_pass_counts_as_progress(chapter):
    assert "Not attempted" in repr(teach.check("twice", lambda x: None))
    assert "Not attempted" in repr(teach.check("twice", ...))
    assert "ZeroDivisionError" in repr(teach.check("twice", lambda x: 1 / 0))
    assert teach.progress().title == "0 of 1 exercises passed"
    assert "Passed" in repr(teach.check("twice", lambda x: x + x))
    assert teach.progress().title == "1 of 1 exercises passed"


def test_a_verdict_names_the_mistake_as_text_and_raises_when_strict(chapter, monkeypatch):
    assert "&lt;b&gt;x&lt;/b&gt; was not" in teach.check("twice", lambda x: x)._repr_html_()
    monkeypatch.setenv("FA_KERNELS_STRICT", "1")
    with pytest.raises(checks.Mistake, match="not doubled"):
        teach.check("twice", lambda x: x)


def test_hints_come_one_at_a_time_and_the_solution_on_request(chapter):
    hints = [teach.hint("twice").text for _ in range(3)]
    assert hints == ["1. one", "1. one\n2. two", "1. one\n2. two"]
    assert "return 2 * x" in teach.solution("twice").text


def test_a_wrong_name_or_folder_gets_the_cure(chapter, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="it has twice"):
        teach.hint("thrice")
    with pytest.raises(TypeError, match="name the exercise first"):
        teach.check(abs)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="%cd"):
        teach.hint("twice")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int32])
@pytest.mark.parametrize(
    ("shape", "written", "words"),
    [
        ((20,), slice(13), "the last 7 elements were never written"),
        ((20,), slice(1, None), "element 0 was never written"),
        ((20,), slice(None, None, 2), "10 of 20 elements were never written"),
        ((5, 4), slice(2, None), "the first 2 rows were never written"),
        ((5, 4), (slice(None), slice(3)), "column 3 was never written"),
        ((5, 4), slice(0), "Nothing was written"),
    ],
)
def test_unwritten_elements_are_located(shape, written, words, dtype):
    out = checks.blank(*shape, dtype=dtype)
    out[written] = 1
    with pytest.raises(checks.Mistake, match=words):
        checks.same(out, torch.ones(shape))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    shape=st.lists(st.integers(1, 4), max_size=3),
    place=st.integers(0, 63),
    damage=st.sampled_from([0.01, float("nan"), float("inf")]),
)
def test_one_bad_element_never_passes(shape, place, damage):
    want = checks.randn(*shape)
    got = want.clone()
    checks.same(got, want)
    got.view(-1)[place % got.numel()] += damage
    with pytest.raises(checks.Mistake, match="wrong" if damage == 0.01 else "NaN or infinite"):
        checks.same(got, want)


def test_a_budget_may_be_met_but_not_passed():
    checks.within(8, 8, "sectors")
    with pytest.raises(checks.Mistake, match="9 sectors; the budget is 8"):
        checks.within(9, 8, "sectors")
