import importlib
import json
import logging
import runpy
import sys
from functools import partial

import pytest

import parallel_core as pc
from examples.corpus import read_text
from parallel_core import metrics
from parallel_core.comm.values import gather_values
from tests.harness.launch import ROOT


@pytest.fixture
def pretraining(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("pretraining")


@pytest.fixture
def losses(pretraining, tmp_path, monkeypatch):
    """Runs an example on this job's ranks, and gives the loss of each step and the validation losses."""
    (tmp_path / "text").write_text(read_text(None)[:30_000], encoding="utf-8")
    reports, report, logger = [], metrics.RunMetrics.report, logging.getLogger("parallel_core")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(pc, "init_mesh", partial(pc.init_mesh, device="cpu"))
    monkeypatch.setattr(
        metrics.RunMetrics, "report", lambda *run, **more: reports.append(report(*run, **more))
    )

    def run(script, *arguments):
        reports.clear()
        monkeypatch.setattr(sys, "argv", list(map(str, [script, "--text", tmp_path / "text", *arguments])))
        runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")
        return [[each[key] for each in reports if key in each] for key in ("loss", "validation_loss")]

    level = logger.level
    yield run
    logger.setLevel(level)


@pytest.mark.world(2)
@pytest.mark.lenient
def test_bert_learns_with_sequence_parallelism(losses):
    steps, (before, after) = losses("bert", "--tp", 2, "--steps", 16, "--length", 32, "--batch", 8)
    assert len(steps) == 16
    assert after < before - 1


@pytest.mark.world(2)
@pytest.mark.lenient
def test_t5_saves_at_each_change_of_size_and_a_resume_at_another_layout_repeats_the_run(
    losses, mesh, shared_path
):
    common = ("--out", shared_path, "--steps", 7, "--length", 24, "--ramp", 36)
    unbroken, (before, after) = losses("t5", *common)
    assert after < before - 0.5
    saved = sorted(int(path.name.removeprefix("step-")) for path in shared_path.glob("step-*"))
    assert saved == [3, 5, 6, 7]

    gather_values(None, mesh.world)
    for step in (6, 7) if mesh.world.rank == 0 else ():
        (shared_path / f"step-{step}" / "manifest.json").unlink()  # As if these saves had not finished.
    gather_values(None, mesh.world)
    resumed, (_, again) = losses("t5", *common, "--tp", 2)
    assert [*resumed, again] == pytest.approx([*unbroken[5:], after], abs=2e-4)
    reports = [json.loads(line) for line in (shared_path / "metrics.jsonl").read_text().splitlines()]
    assert [report["batch_size"] for report in reports[1:8]] == [4, 4, 4, 8, 8, 12, 16]
    for key in ("steps", "samples", "tokens", "planned_samples"):
        assert reports[-1][key] == reports[8][key]


@pytest.mark.world(2)
@pytest.mark.lenient
def test_a_decoder_learns_with_muon_from_shards_that_both_ranks_wrote(losses, shared_path):
    sizes = ("--steps", 10, "--length", 16, "--batch", 4, "--hidden", 32)
    steps, (*_, after) = losses("decoder", "--out", shared_path, "--lr", 0.03, *sizes)
    assert len(steps) == 10
    assert after < steps[0] - 1
    assert len(list(shared_path.glob("shard-*.idx"))) == 8


@pytest.mark.world(2)
@pytest.mark.lenient
@pytest.mark.download
@pytest.mark.deadline(240)
def test_distilgpt2_learns_ul2_as_a_prefix_lm_with_a_grown_vocabulary(losses):
    _, (before, after) = losses("prefix_lm", "--tp", 2, "--steps", 2, "--batch", 2, "--length", 32)
    assert after < before - 0.5


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n")]
)
@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("\n\nA title\n \n\n\nThe café\nis open. Come in!\n\n", ["A title", "The café is open.", "Come in!"]),
        ("开门了。请进！好吗？", ["开门了。", "请进！", "好吗？"]),
        ("one line\nand another\nno full stop\n", ["one line", "and another", "no full stop"]),
    ],
)
def test_sentences_are_read_from_text_as_people_save_it(
    pretraining, tmp_path, text, sentences, encoding, newline
):
    (tmp_path / "text").write_bytes((text * 7).replace("\n", newline).encode(encoding))
    assert pretraining.read_sentences(tmp_path / "text") == sentences * 7
    (tmp_path / "text").write_bytes((newline * 30).encode(encoding))
    with pytest.raises(SystemExit, match="fewer than 20 sentences"):
        pretraining.read_sentences(tmp_path / "text")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_with_a_byte_order_mark_is_read_and_a_broken_one_is_named(
    pretraining, tmp_path, encoding
):
    tokenizer = pretraining.load_tokenizer(None, ["un café"])
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str(), encoding=encoding)
    assert pretraining.load_tokenizer(str(tmp_path), []).get_vocab() == tokenizer.get_vocab()
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str()[:-9], encoding=encoding)
    with pytest.raises(SystemExit, match=r"tokenizer\.json is not a tokenizer"):
        pretraining.load_tokenizer(str(tmp_path), [])


def test_a_folder_without_a_tokenizer_is_named(pretraining, tmp_path):
    with pytest.raises(SystemExit, match="has no tokenizer"):
        pretraining.load_tokenizer(str(tmp_path), [])
