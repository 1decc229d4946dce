"""The manual's examples run."""

import re
from pathlib import Path


def test_examples_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "attention.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    assert examples
    exec("\n".join(examples), {})
