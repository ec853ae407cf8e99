import json
import logging
import math
import time

import pytest
import torch

import parallel_core as pc
from parallel_core import comm, dist_checkpointing, metrics
from parallel_core.comm.host_syncs import count_host_syncs
from parallel_core.comm.values import gather_values
from tests.harness.cards import record_of


class Clock:
    """Stands in for the metrics' `time` module."""

    now, reads = 0.0, 0

    def perf_counter(self):
        self.reads += 1
        return self.now

    def spend(self, context, seconds):
        with context:
            self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (pc._devices, metrics.run):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_disabled_timer_reads_no_clock(clock):
    timers = metrics.Timers(group=None, level=1, device="cpu")
    clock.spend(timers("fine", level=2), 1)
    assert (clock.reads, timers.report()) == (0, {})
    timers.level = 2
    clock.spend(timers("fine", level=2), 1)
    assert timers.report()["fine"].max == 1


def test_timers_take_real_time_and_refuse_to_nest_under_one_name():
    timers = metrics.Timers(group=None, device="cpu")
    with timers("outer"):
        with pytest.raises(pc.ConfigError, match="already running"), timers("outer"):
            pass
        with timers("inner"):
            time.sleep(0.01)
    report = timers.report()
    assert 0.01 <= report["inner"].max <= report["outer"].max
    assert timers.report() == {}


@pytest.mark.world(2)
def test_timers_name_the_slowest_rank_and_allow_names_on_one_rank(clock, mesh):
    timers = metrics.Timers(group=mesh.world, device="cpu")
    for _ in range(2):
        clock.spend(timers("both"), 1 + 2 * mesh.world.rank)
    if mesh.world.rank == 0:
        clock.spend(timers("first stage"), 5)
    assert timers.report() == {"both": (2, 6, 4, 1, 2), "first stage": (5, 5, 5, 0, 1)}


def test_device_timers_use_events_and_wait_only_in_report(clock, monkeypatch):
    waits = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = clock.now

        def query(self):
            return self.at < clock.now - 3

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, end):
            return 1e3 * (end.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(pc._devices, "capabilities", lambda device: record_of("H100"))
    timers = metrics.Timers(group=None, device="cuda")
    for _ in range(100):
        clock.spend(timers("step"), 2)
    assert (waits, clock.reads) == ([], 0)
    assert timers.report()["step"] == (200, 200, 200, 0, 100)
    assert len(waits) == 2


@pytest.mark.gpu
def test_a_timer_measures_the_gpu_and_not_the_launch():
    timers = metrics.Timers(group=None, device="cuda")
    with timers("spin"):
        torch.cuda._sleep(200_000_000)
    assert not torch.cuda.current_stream().query()
    assert timers.report()["spin"].max > 0.05


@pytest.mark.world(2)
def test_a_step_neither_communicates_nor_syncs(mesh):
    run, timers = metrics.RunMetrics(mesh=mesh), metrics.Timers(group=mesh.world, device="cpu")
    with (
        comm.trace(votes=True) as sent,
        count_host_syncs() as syncs,
        run.train_step(samples=1, tokens=1),
        timers("a"),
    ):
        pass
    assert (sent.events, syncs) == ([], [])


@pytest.mark.world(2)
def test_the_figures_are_the_slowest_ranks_and_survive_a_resume_on_one_rank(clock, make_mesh, shared_path):
    mesh = make_mesh()
    plan = {"planned_steps": 8, "planned_samples": 32, "peak_flops": 1000}
    run, slow = metrics.RunMetrics(mesh=mesh, **plan), 1 + mesh.world.rank
    for _ in range(3):
        clock.spend(run.train_step(samples=4, tokens=100, flops=2000), slow)
    clock.spend(run.validation_step(), slow / 2)
    clock.spend(run.checkpoint(), 3)
    figures = run.report(sums={"loss": torch.tensor(float(slow))}, lr=0.5)
    assert figures.pop("peak_memory_bytes") > 50e6
    assert figures == {
        **{"steps": 3, "samples": 12, "tokens": 300, "loss": 3, "lr": 0.5},
        **{"planned_steps": 8, "planned_samples": 32, "planned_tokens": 800},
        **{"train_step_seconds": 2, "validation_step_seconds": 1, "checkpoints": 1, "checkpoint_seconds": 3},
        **{"elapsed_seconds": 10, "remaining_seconds": pytest.approx(10 / 12 * 20), "mfu": 0.5},
        **{"tokens_per_second": 50, "recent_tokens_per_second": 50, "overall_tokens_per_second": 30},
        "flops_per_device_second": 500,
    }
    clock.spend(run.train_step(samples=4, tokens=100, flops=2000), slow)
    assert gather_values(run.state_dict(), mesh.world) == [run.state_dict()] * 2
    with run.checkpoint():
        dist_checkpointing.save(shared_path / "step-4", {"run": run}, mesh=mesh)

    resumed = metrics.RunMetrics(mesh=None, **plan)
    clock.now += 1000
    dist_checkpointing.load(shared_path / "step-4", {"run": resumed}, mesh=None)
    clock.spend(resumed.train_step(samples=4, tokens=100, flops=2000), 4)
    figures = resumed.report()
    keys = ("steps", "tokens", "train_step_seconds", "elapsed_seconds", "recent_tokens_per_second", "mfu")
    assert [figures[key] for key in keys] == [5, 500, 12 / 5, 16, 25, 0.5]


def test_a_state_saved_between_reports_keeps_its_counts_and_honest_rates(clock):
    run, resumed = metrics.RunMetrics(mesh=pc.Mesh.single()), metrics.RunMetrics(mesh=pc.Mesh.single())
    assert run.report()["tokens_per_second"] is None
    for report in (True, False):
        clock.spend(run.train_step(samples=1, tokens=10), 1)
        if report:
            run.report()
    resumed.load_state_dict(json.loads(json.dumps(run.state_dict())))
    figures = resumed.report()
    assert [figures[key] for key in ("steps", "tokens", "tokens_per_second", "mfu")] == [2, 20, 10, None]


@pytest.mark.world(2)
def test_sums_count_each_data_rank_once_and_only_rank_0_has_sinks(mesh):
    seen, timers = [], metrics.Timers(group=mesh.world, device="cpu")
    with timers("load"):
        pass
    figures = metrics.RunMetrics(mesh=mesh, timers=timers, sinks=[seen.append]).report(sums={"loss": 2.0})
    assert (figures["loss"], figures["timers/load/calls"]) == (2, 1)
    assert seen == [figures] * (mesh.world.rank == 0)


@pytest.mark.world(2)
def test_counts_of_one_rank_alone_are_refused(mesh):
    run = metrics.RunMetrics(mesh=mesh)
    with run.train_step(samples=1, tokens=5 + mesh.world.rank):
        pass
    with pytest.raises(pc.ConfigError, match="global counts"):
        run.report()


def test_reports_reach_logging_and_json_lines_even_after_a_torn_line(tmp_path, caplog):
    path = tmp_path / "run.jsonl"
    path.write_text('{"steps": 0, "sam')
    sinks = [metrics.JsonLinesSink(path), metrics.LoggingSink(keys=["steps", "mfu", "loss"])]
    run = metrics.RunMetrics(mesh=pc.Mesh.single(), sinks=sinks)
    with caplog.at_level(logging.INFO):
        first = run.report(loss=torch.tensor(0.5, requires_grad=True))
        run.report(loss=math.nan)
    _, *lines = path.read_text().splitlines()
    assert json.loads(lines[0]) == first
    assert json.loads(lines[1])["loss"] == "NaN"
    assert caplog.messages == ["steps 0  loss 0.5", "steps 0  loss nan"]
    with pytest.raises(pc.ConfigError, match="already one of the figures"):
        run.report(steps=3)


def test_tensorboard_shows_a_resumed_run_without_the_lost_steps(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps, loss in (([1, 2, 3], 1.0), ([2], 2.0)):
        sink = metrics.TensorBoardSink(tmp_path)
        for step in steps:
            sink({"steps": step, "loss": loss, "mfu": None})
        sink.close()
    events = reader.EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 1.0), (2, 2.0)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: metrics.RunMetrics(mesh=pc.Group()), "mesh is"),
        (lambda: metrics.RunMetrics(mesh=None, sinks=print), "brackets"),
        (lambda: metrics.LoggingSink(keys="loss"), "list of keys"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_run(make, message):
    with pytest.raises(pc.ParallelCoreError, match=message):
        make()
