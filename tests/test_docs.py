"""Runs the Python blocks of each page, in order, as a reader would."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SHOWN = re.compile(r"^```py\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())
]


@pytest.mark.world(2)
@pytest.mark.lenient
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)
    text, namespace = page.read_text(), {"__name__": "__docs__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), namespace)


def test_the_blocks_that_are_too_large_to_run_or_need_a_gpu_compile():
    blocks = [(page, code) for page in PAGES for code in SHOWN.findall(page.read_text())]
    assert blocks
    for page, code in blocks:
        compile(code, page, "exec")
