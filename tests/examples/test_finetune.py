import re
from functools import cache

import pytest

from examples.corpus import documents, read_text
from tests.harness.launch import torchrun

TINY = ("--model", "tiny", "--steps", 12, "--length", 33)


@cache
def losses(ranks, *arguments):
    """The loss of each step, and the held-out loss before and after."""
    run = torchrun(ranks, "examples/finetune.py", *arguments)
    assert run.returncode == 0, run.stdout
    steps = [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", run.stdout)]
    return steps, [float(loss) for loss in re.search(r"held-out loss (\S+) -> (\S+)", run.stdout).groups()]


def test_the_loss_falls():
    steps, (before, after) = losses(1, *TINY)
    assert len(steps) == 12
    assert after < before - 1


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, ("--tp", 2)), (2, ("--tp", 1)), (2, ("--pp", 2, "--schedule", "zero_bubble_v"))]
)
def test_every_layout_gives_the_losses_of_one_process(ranks, layout):
    assert losses(ranks, *TINY, *layout)[0] == pytest.approx(losses(1, *TINY)[0], abs=2e-4)


def test_a_run_resumes_on_another_layout_with_the_same_losses(tmp_path):
    first, _ = losses(2, *TINY, "--pp", 2, "--steps", 5, "--checkpoints", tmp_path)
    rest, _ = losses(2, *TINY, "--tp", 2, "--checkpoints", tmp_path)
    assert first + rest == pytest.approx(losses(1, *TINY)[0], abs=2e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-10", "step-12"]


@pytest.mark.download
def test_distilgpt2_learns_alike_on_one_rank_and_two():
    short = ("--steps", 3, "--batch", 2, "--length", 48)
    (one, _), (two, (before, after)) = losses(1, *short), losses(2, *short, "--tp", 2)
    assert two == pytest.approx(one, abs=5e-4)
    assert after < before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes("café\n\nnaïve\n".replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text") == "café\n\nnaïve\n"


@pytest.mark.parametrize("data", ["café".encode("cp1252"), "text".encode("utf-16-le")])
def test_an_encoding_that_would_need_a_guess_is_refused(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match="Save it as UTF-8"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize(
    "text", ["春眠不觉晓。" * 900, "one two " * 600, "a line\n" * 300, "a\n\n\n" * 300], ids=len
)
def test_any_text_is_cut_into_documents_that_lose_nothing(text):
    assert "".join(documents(text)) == text
    assert len(documents(text)) >= 10
