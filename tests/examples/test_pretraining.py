import importlib
import json
import re

import pytest

from tests.harness.launch import ROOT, torchrun


def losses(script, *arguments):
    """On two ranks: the loss of each step, and the validation losses."""
    run = torchrun(2, f"examples/{script}.py", *arguments)
    assert run.returncode == 0, run.stdout
    return [
        [float(loss) for loss in re.findall(rf" {key} (\S+)", run.stdout)]
        for key in ("loss", "validation_loss")
    ]


def test_bert_learns_with_sequence_parallelism():
    steps, (before, after) = losses("bert", "--tp", 2, "--steps", 16, "--length", 48, "--batch", 8)
    assert len(steps) == 16
    assert after < before - 1


def test_t5_saves_at_each_change_of_size_and_a_resume_at_another_layout_repeats_the_run(tmp_path):
    common = ("--out", tmp_path, "--steps", 10, "--length", 48, "--ramp", 36)
    unbroken, (before, after) = losses("t5", *common)
    assert after < before - 0.5
    saved = sorted(int(path.name.removeprefix("step-")) for path in tmp_path.glob("step-*"))
    assert saved == [3, 5, 6, 10]

    for step in saved[1:]:
        (tmp_path / f"step-{step}").rename(tmp_path.with_name(f"{tmp_path.name}-{step}"))
    resumed, (_, again) = losses("t5", *common, "--tp", 2)
    assert [*resumed, again] == pytest.approx([*unbroken[3:], after], abs=2e-4)
    reports = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [report["batch_size"] for report in reports[1:11]] == [4, 4, 4, 8, 8, 12, 16, 16, 16, 16]
    for key in ("steps", "samples", "tokens", "planned_samples"):
        assert reports[-1][key] == reports[11][key]


@pytest.mark.download
def test_distilgpt2_learns_ul2_as_a_prefix_lm_with_a_grown_vocabulary():
    _, (before, after) = losses("prefix_lm", "--tp", 2, "--steps", 4, "--batch", 2, "--length", 48)
    assert after < before - 0.5


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n")]
)
def test_sentences_are_read_from_text_as_people_save_it(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.syspath_prepend(ROOT / "examples")
    read_sentences = importlib.import_module("pretraining").read_sentences
    text = "\n\nA title\n \n\n\nThe café\nis open. Come in!\n\n" * 7
    (tmp_path / "text").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_sentences(tmp_path / "text") == ["A title", "The café is open.", "Come in!"] * 7
    (tmp_path / "text").write_bytes((newline * 3).encode(encoding))
    with pytest.raises(SystemExit, match="has 0 sentences"):
        read_sentences(tmp_path / "text")
