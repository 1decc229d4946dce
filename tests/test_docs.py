"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/attention.md", "docs/compiler.md"])
def test_examples(page):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    assert examples
    exec("\n".join(examples), {})


def test_links():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb|png))[#)]", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if not link.exists()] == []
