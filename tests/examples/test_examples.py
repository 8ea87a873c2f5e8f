"""Runs the Python blocks of docs/examples.md, each of which ends in its own assertion."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "examples.md"
EXAMPLES = dict(re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S))


def test_every_block_is_run():
    assert len(EXAMPLES) == PAGE.read_text(encoding="utf-8").count("```python") == 4


@pytest.mark.parametrize("title", EXAMPLES)
def test_example(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[title], title, "exec"), {"__name__": "example"})
