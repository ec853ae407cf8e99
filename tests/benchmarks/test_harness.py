"""The harness's arithmetic, on contenders that state their own times."""

import json
import os
import re

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.harness import Bench, Contender, Seconds, UnavailableError, peer
from benchmarks.memory import peak_bytes
from benchmarks.summary import summarize
from benchmarks.worker import start_worker
from benchmarks.workloads import require_same
from tests.harness.launch import ROOT


def taking(*seconds):
    times = iter(seconds)
    return lambda: Seconds(next(times))


def test_repeats_rotate_and_each_has_its_setup(command_line):
    command_line("--repeats=3")
    calls = []
    contenders = {
        name: Contender(lambda name=name: calls.append(name), lambda name=name: calls.append(name.upper()))
        for name in "abc"
    }
    Bench("topic").time("case", contenders, warmup=0)
    assert "".join(calls) == "AaBbCc" + "BbCcAa" + "CcAaBb"


def test_ratio_is_paired_and_against_the_fastest_peer(command_line):
    results = command_line()
    contenders = {
        "ours": taking(1, 4, 9),
        "slow": peer(lambda: taking(20, 20, 20)),
        "fast": peer(lambda: taking(2, 16, 3)),
        "floor": Contender(taking(1, 1, 1), role="reference"),
    }
    timing = Bench("topic").time("case", contenders, repeats=3, warmup=0)
    assert (timing.fastest_peer, timing.median(), timing.ratio()) == ("fast", 4, 0.5)
    (case,) = results()["cases"]
    assert case["seconds"]["fast"] == [2, 16, 3]
    assert case["rows"][0]["ms, quartiles"] == [2500, 6500]


def test_peers_that_are_missing_or_fail_are_reported_but_our_failure_raises(command_line):
    results = command_line()
    bench = Bench("topic")
    peers = {"missing": peer(lambda: __import__("absent_peer")), "broken": peer(lambda: lambda: 1 / 0)}
    assert bench.time("case", {"ours": lambda: None, **peers}).ratio() is None
    notes = [row["note"] for row in results()["cases"][0]["rows"]]
    assert notes == ["", "not installed: absent_peer", "failed: ZeroDivisionError: division by zero"]
    with pytest.raises(ZeroDivisionError):
        bench.time("case", {"ours": lambda: 1 / 0})


def test_the_summary_has_every_target_and_a_plot_of_what_was_timed(command_line, tmp_path):
    command_line()
    timed, counted = Bench("timed"), Bench("counted")
    timing = timed.time(
        "case", {"ours": taking(1, 2), "theirs": peer(lambda: taking(2, 4))}, repeats=2, warmup=0
    )
    timed.target("time", timing.ratio(), at_most=0.4)
    counted.record("bytes", {"ours": 3}, unit="bytes")
    counted.target("bytes", 3, at_most=4)
    timed.finish()
    counted.finish()
    assert summarize(tmp_path).startswith("# Targets: 1 met, 1 missed")
    assert [path.name for path in tmp_path.glob("*.png")] == ["timed.png"]
    assert "(timed.png)" in (tmp_path / "summary.md").read_text()


def test_targets_are_met_missed_or_not_measured(command_line):
    results = command_line()
    bench = Bench("topic")
    for value in (0.5, 2.0, None):
        bench.target("low", value, at_most=1)
        bench.target("high", value, at_least=1)
    bench.finish()
    verdicts = [target["verdict"] for target in results()["targets"]]
    assert verdicts == ["met", "missed", "missed", "met", "not measured", "not measured"]


def test_cases_are_left_out_by_title_and_by_time(command_line):
    command_line("--only=mlp")
    assert [Bench("topic").wants(title) for title in ("The MLP", "GPT")] == [True, False]
    results = command_line("--seconds=-1")
    assert not Bench("topic").wants("GPT")
    assert results()["cases"][0]["rows"][0]["note"].startswith("not run")


@pytest.mark.world(2)
def test_ranks_agree_on_the_slowest_time_and_on_a_failed_peer(command_line, mesh):
    command_line()
    rank = mesh.world.rank
    contenders = {"ours": taking(*[(1, 5), (3, 2)][rank]), "peer": peer(lambda: [lambda: None][rank])}
    assert Bench("topic").time("case", contenders, repeats=2, warmup=0).seconds == {"ours": [3, 5]}


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_a_different_answer_is_refused(wrong):
    require_same({"loss": [1.0001]}, {"loss": [1.0]}, 1e-3)
    with pytest.raises(UnavailableError, match="computes something else: loss"):
        require_same({"loss": [wrong]}, {"loss": [1.0]}, 1e-3)


def test_peak_bytes_counts_what_is_held_at_once():
    def run():
        first, second = torch.empty(1000), torch.empty(500)
        del first
        return second, torch.empty(750)

    assert peak_bytes(Contender(run), torch.device("cpu")) == 6000


PEER = """
import os, torch, torch.distributed as dist
from benchmarks.workloads import forward_backward

def process(device):
    print("A peer may print.")
    return os.getpid()

def ranks(device):
    def step():
        count = torch.ones(1, device=device)
        dist.all_reduce(count)
        return {"ranks": count}
    return forward_backward(step, [])

def crash(device):
    os._exit(1)
"""


@pytest.mark.world(2)
def test_workers_form_a_job_of_their_own_and_may_fail(command_line, tmp_path, monkeypatch):
    command_line("--quick")
    (tmp_path / "some_peer.py").write_text(PEER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    bench = Bench("topic")
    with start_worker(bench, "some_peer") as worker:
        assert worker.call("process") != os.getpid()
        contender = worker.workload("ranks").checked({"ranks": [2.0]}, 0)
        assert len(bench.time("case", {"peer": contender}).seconds["peer"]) == 2
        assert "AttributeError" in peer(lambda: worker.workload("absent")).note
        for _ in range(2):
            assert peer(lambda: worker.call("crash")).note == "failed: its process has ended"


def test_gpu_check_goes_on_after_a_stage_fails_or_overruns(tmp_path):
    stages = [
        gpu_check.Stage("slow", ("-c", "import time; time.sleep(60)"), 1),
        gpu_check.Stage("broken", ("-c", "raise SystemExit(3)"), 50),
        gpu_check.Stage(
            "told its time", ("-c", "import sys; sys.exit('--seconds=' not in sys.argv[1])"), 49, True
        ),
    ]
    slow, broken, last = gpu_check.run_stages(stages, 30, tmp_path).values()
    assert slow.startswith("stopped after")
    assert (broken, last) == ("failed with status 3", "passed")
    assert list(json.loads((tmp_path / "outcomes.json").read_text()).values()) == [slow, broken, last]
    assert len(list(tmp_path.glob("*.log"))) == 3


def test_gpu_check_runs_every_example_that_needs_no_download():
    commands = " ".join(" ".join(stage.arguments) for stage in gpu_check.stages(1, "scratch"))
    scripts = {path.name for path in ROOT.glob("examples/*.py")} - {
        "corpus.py",
        "pretraining.py",
        *("prefix_lm.py", "chat_lora.py"),
        *("with_accelerate.py", "with_fabric.py"),  # They need packages that a GPU machine may lack.
    }
    assert set(re.findall(r"examples/(\S+)", commands)) == scripts


def test_gpu_check_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr("sys.argv", ["gpu_check"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu_check.main()
