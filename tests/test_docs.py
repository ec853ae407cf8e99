"""Runs the Python blocks of each page, in order, as a reader would."""

import os
import re
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import parallel_core as pc
from parallel_core import models, testing

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SHOWN = re.compile(r"^```py\n(.*?)^```", re.DOTALL | re.MULTILINE)
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if BLOCK.search(page.read_text())]

# "Target" alone would not do: it is also the token that a model predicts.
SPEED_TARGET = re.compile(
    r"\| Target \||\btargets?,? (?:(?:of|is|are) )?\d|\*\*missed\*\*|, met\b|missed target"
)
GPU_DISCLAIMER = re.compile(r"\b(?:has|have)(?: not| never)? (?:run|been \w+) (?:on|with) a GPU")


def run(page, *, blocks=None):
    """Execute the page's Python blocks, or only so many of them, and return their variables."""
    text, namespace = page.read_text(), {"__name__": "__docs__"}
    for block in list(BLOCK.finditer(text))[:blocks]:
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), namespace)
    return namespace


@pytest.mark.world(2)
@pytest.mark.lenient
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)
    run(page)


def test_the_blocks_that_are_too_large_to_run_or_need_a_gpu_compile():
    blocks = [(page, code) for page in PAGES for code in SHOWN.findall(page.read_text())]
    assert blocks
    for page, code in blocks:
        compile(code, page, "exec")


@pytest.fixture
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


def script(page, worlds, **sizes):
    """The first block of a page, with `sizes` added to the arguments of its `init_mesh`."""
    return pytest.param(ROOT / page, sizes, marks=pytest.mark.world(*worlds), id="-".join([page, *sizes]))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("page", "sizes"),
    [
        script("README.md", (1, 2, 3, 4)),
        *(script("README.md", (2, 4), **{axis: 2}) for axis in ("tp", "cp", "pp")),
        script("docs/index.md", (4,)),
        script("docs/data-parallel.md", (3,)),
        script("docs/pipeline-parallel.md", (4,)),
        script("docs/expert-parallel.md", (4,)),
        script("docs/data.md", (3,)),
    ],
)
def test_a_training_script_gives_every_rank_the_weights_of_one_process(
    page, sizes, make_mesh, shared_path, monkeypatch
):
    monkeypatch.setattr(pc, "init_mesh", lambda **given: make_mesh(**given, **sizes))
    with chdir(shared_path):
        together = run(page, blocks=1)
    testing.assert_copies_equal(together["model"], mesh=together["mesh"])
    weights = pc.full_state_dict(together["model"])

    monkeypatch.setattr(pc, "init_mesh", lambda **_: pc.Mesh.single(torch.device("cpu")))
    (own := shared_path / f"alone-{os.environ.get('RANK')}").mkdir()
    with chdir(own):
        alone = run(page, blocks=1)
    expected, initial = pc.full_state_dict(alone["model"]), pc.full_state_dict(models.build(alone["config"]))
    assert not torch.equal(expected["embedding.weight"], initial["embedding.weight"])
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-10)
    # Adam all but hides a wrong divisor of the loss, which the norm shows.
    assert float(together["optimizer"].grad_norm) == pytest.approx(
        float(alone["optimizer"].grad_norm), rel=1e-10
    )


@pytest.mark.world(4)
@pytest.mark.lenient
def test_the_loop_of_an_existing_trainer_keeps_its_data_ranks_equal(shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)
    page = run(ROOT / "docs/existing-trainer.md")
    assert page["mesh"].dp.size == 2
    testing.assert_copies_equal(page["model"], mesh=page["mesh"])


def pages_that_say(pattern):
    """A page's name for each match, wherever its lines break."""
    return [page.name for page in MANUAL for _ in pattern.finditer(" ".join(page.read_text().split()))]


def test_the_manual_gives_figures_and_no_targets():
    assert SPEED_TARGET.search("The target is 1.")
    assert not pages_that_say(SPEED_TARGET)


def test_only_the_readme_and_the_limits_say_what_has_not_run_on_a_gpu():
    assert pages_that_say(GPU_DISCLAIMER) == ["README.md", "limits.md"]
