"""The Python samples in the README and the docs run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", SAMPLES)
def test_sample_runs(code):
    namespace = {}
    exec(code, namespace)
    assert namespace["engine"].stats().generated_tokens > 0
