import re
from pathlib import Path

import pytest
import torch

PAGE = Path(__file__).parents[2] / "docs" / "gemm.md"


@pytest.mark.full
def test_the_manuals_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(example, names)
    a, b = names["a"].double(), names["b"].double()
    torch.testing.assert_close(names["tangent"], (a @ a + b @ b).half())
