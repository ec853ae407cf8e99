import copy
import json
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import parallel_core as pc
from parallel_core import comm
from parallel_core import pipeline_parallel as pp
from parallel_core._autograd.grad_owners import set_owner
from tests.conftest import WORLD
from tests.harness.compare import assert_exact
from tests.pipeline_parallel.toys import (
    LAYOUTS,
    WIDTH,
    Link,
    assert_step_matches,
    chain,
    declared,
    microbatches,
    pipeline_of,
    through,
)


@pytest.mark.world(1, 2, 3, 4)
@pytest.mark.parametrize(("name", "chunks"), LAYOUTS)
def test_any_count_and_changing_shapes_equal_one_process(group, name, chunks):
    """Each layout meets 1 to 9 microbatches over the world sizes, and each world size over the layouts."""
    stages, turn = chain(WORLD * chunks), LAYOUTS.index((name, chunks)) + WORLD
    options = {"batched": bool(turn % 2), "shapes": declared if turn % 4 > 1 else None}
    pipeline, last_rank = (
        pipeline_of(stages, group, name, **options),
        0 if "v" in name.split("_") else WORLD - 1,
    )
    for count in range(1 + turn % 3, 10, 3):
        batch = microbatches(count, seed=count)
        assert_step_matches(pipeline, stages, batch)
        expected = [through(stages, item) for item in batch] if group.rank == last_rank else []
        assert_exact(pipeline.evaluate(batch, broadcast=False), expected)


class Mixed(Link):
    """Passes a dict: integers, booleans, a constant, a view, one tensor twice, and one that nobody reads."""

    def forward(self, previous, microbatch):
        if previous is None:
            hidden = self.linear(microbatch)
            steps, constant, skip = torch.tensor(0), microbatch.sum(-1).float(), hidden.sin()
        else:
            assert not previous["constant"].requires_grad
            assert previous["mask"].dtype == torch.bool
            hidden = self.linear(previous["hidden"].mT.relu_() + previous["twin"].mT.detach().clamp(min=0))
            steps, constant, skip = previous["steps"] + 1, previous["constant"], previous["skip"]
        if self.last:
            loss = (hidden * skip * constant[..., None]).sum() * steps
            return {"loss": loss, "rows": len(hidden), "steps": steps, "columns": hidden.sum((0, 1))}
        hidden = hidden.mT
        passed = {"hidden": hidden * 1, "twin": hidden, "unread": hidden.cos(), "mask": hidden > 0}
        return passed | {"steps": steps, "constant": constant, "skip": skip}


@pytest.mark.world(1, 2, 3)
@pytest.mark.parametrize("batched", [False, True])
def test_dicts_of_any_tensors_and_summed_metrics(group, batched):
    stages, batch = chain(2 * WORLD, Mixed), microbatches(4)
    result = assert_step_matches(pipeline_of(stages, group, "zero_bubble_v", batched=batched), stages, batch)
    assert result.metrics["rows"] == sum(map(len, batch))
    assert result.metrics["steps"] == 4 * (2 * WORLD - 1)
    assert_exact(result.metrics["columns"], sum(through(stages, item)["columns"] for item in batch).detach())


class Offset(Link):
    """Autograd makes each offset's gradient as a view of an activation's."""

    def __init__(self, last):
        super().__init__(last)
        self.before, self.after = (nn.Parameter(torch.randn(3, WIDTH, dtype=torch.float64)) for _ in range(2))

    def forward(self, previous, microbatch):
        x = microbatch if previous is None else previous
        out = (self.linear(x + self.before[None]) + self.after[None]).tanh()
        return out.sum() if self.last else out


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("name", ["gpipe", "interleaved", "zero_bubble_v"])
def test_a_parameters_gradient_shares_no_memory_with_one_on_its_way(group, name):
    stages = chain(2 * WORLD, Offset)
    batch = list(torch.linspace(-1, 1, 12 * WIDTH, dtype=torch.float64).view(4, 1, 3, WIDTH))
    assert_step_matches(pipeline_of(stages, group, name), stages, batch)


def test_a_gradient_with_memory_of_its_own_is_not_copied():
    pipeline, addresses = pipeline_of(chain(1), pc.Group()), []
    weight = pipeline.stages["0"].linear.weight
    weight.register_post_accumulate_grad_hook(lambda weight: addresses.append(weight.grad.data_ptr()))
    pipeline.step(microbatches(1))
    assert addresses == [weight.grad.data_ptr()]


@pytest.mark.world(3)
@pytest.mark.parametrize("shapes", [None, declared])
@pytest.mark.parametrize("frozen", [(0,), (1,), (2,), (0, 1)])
def test_frozen_stages(group, frozen, shapes):
    stages = chain(3)
    for index in frozen:
        stages[index].requires_grad_(False)
    pipeline, batch = pipeline_of(stages, group, "zero_bubble", shapes=shapes), microbatches(3)
    with comm.trace(votes=True) as trace:
        assert_step_matches(pipeline, stages, batch)
    if group.rank == 0 and shapes is None:
        assert trace.count("recv", axis="pp") == (0 if 0 in frozen else 3)


@pytest.mark.world(2)
def test_what_is_sent(group):
    stages, batch = chain(2), microbatches(6)
    for options, headers, singles in [({}, 6, 6), ({"shapes": declared}, 0, 6), ({"batched": True}, 6, 0)]:
        pipeline = pipeline_of(stages, group, **options)
        pipeline.step(batch)
        with comm.trace(votes=True) as trace, comm.count_host_syncs() as syncs:
            pipeline.step(batch)
        assert trace.count("recv" if group.rank else "send", axis="pp.headers") == headers
        assert trace.count("send", axis="pp") == trace.count("recv", axis="pp") == singles
        assert sum(e.bytes_sent for e in trace.events if e.transfers and e.axis == "pp") == sum(
            item.nbytes for item in batch
        )
        assert trace.count("all_gather") == 2  # The meetings before and after, of one round trip each.
        assert syncs == []
    assert any(len(event.transfers) == 2 for event in trace.events)


@pytest.mark.world(2)
def test_own_schedules_and_searched_ones_run(group):
    stages = chain(3)
    # Two stages on one rank and one on the other, microbatches out of order, and both kinds of backward.
    own = pp.Schedule(["0F1 0F0 2F0 2B0 2F1 2I1 0B1 0I0 2W1 0W0", "1F0 1F1 1I1 1B0 1W1"])
    pipeline = pipeline_of(stages, group, own)
    assert_step_matches(pipeline, stages, microbatches(2))
    assert len(pipeline.evaluate(microbatches(5))) == 5
    with pytest.raises(pc.InputError, match="step got 3 microbatches"):
        pipeline.step(microbatches(3))
    found = pp.search_schedule(ranks=2, microbatches=5, max_activations=1.5, forward=[1, 2], transfer=0.3)
    stages = chain(len(found.placement))
    assert_step_matches(pipeline_of(stages, group, found), stages, microbatches(5))


class Watched(Link):
    """Counts the linears' inputs that are still in memory, and the outputs."""

    inputs, outputs, peaks = [], [], {}

    def forward(self, previous, microbatch):
        kept = (microbatch if previous is None else previous) + 1
        out = self.linear(kept)
        for name, tensor in (("inputs", kept), ("outputs", out)):
            refs = getattr(self, name)
            refs.append(StorageWeakRef(tensor.untyped_storage()))
            self.peaks[name] = max(self.peaks.get(name, 0), sum(not ref.expired() for ref in refs))
        return out.sum() if self.last else out


@pytest.mark.world(2, 4)
@pytest.mark.lenient
@pytest.mark.parametrize(("name", "chunks"), LAYOUTS)
def test_live_activations_equal_the_simulated_peak(group, name, chunks):
    for record in (Watched.inputs, Watched.outputs, Watched.peaks):
        record.clear()
    pipeline = pipeline_of(chain(WORLD * chunks, Watched), group, name)
    pipeline.step([torch.ones(2, WIDTH, dtype=torch.float64)] * 8)
    simulated = pp.simulate(pp.build_schedule(name, ranks=WORLD, microbatches=8, chunks=chunks))
    # These stages have no all-to-all to take turns at, so a backward that is paired ends before its forward begins.
    assert 0 <= simulated.peaks[group.rank] * chunks - Watched.peaks["inputs"] <= (name == "dual_pipe_v")
    assert Watched.peaks["outputs"] <= 4  # Not one for each microbatch in flight.
    assert all(ref.expired() for ref in Watched.inputs + Watched.outputs)


class Owner:
    """Stands in for an optimizer, and notes what the gradient was when it was declared final."""

    def __init__(self, parameter, calls):
        self.grad, self.calls, self.log = torch.zeros_like(parameter), calls, []

    def buffer(self):
        return self.grad

    def claim(self):
        return None

    def hold(self):
        self.log.append(("hold", self.calls()))

    def release(self):
        self.log.append(("release", self.calls()))
        self.final = self.grad.clone()


@pytest.mark.world(2)
def test_a_stage_is_released_right_after_its_last_weight_gradient(group):
    stages, batch = chain(4), microbatches(4)
    pipeline = pipeline_of(stages, group, "zero_bubble_v")
    with pipeline.record() as recording:
        done = lambda: [str(mark[0]) for mark in recording._marks if isinstance(mark[0], pp.Action)]  # noqa: E731
        owners = {int(i): Owner(stage.linear.weight, done) for i, stage in pipeline.stages.items()}
        for index, owner in owners.items():
            set_owner(pipeline.stages[str(index)].linear.weight, owner)
        pipeline.step(batch)
    sum(through(stages, item) for item in batch).backward()
    order = list(map(str, pp.build_schedule("zero_bubble_v", ranks=2, microbatches=4).actions[group.rank]))
    for index, owner in owners.items():
        assert owner.log == [("hold", []), ("release", order[: order.index(f"{index}W3")])]
        assert_exact(owner.final, stages[index].linear.weight.grad)


@pytest.mark.world(1, 2)
def test_a_recording_gives_a_trace_and_costs(group, shared_path):
    pipeline = pipeline_of(chain(WORLD), group, "zero_bubble")
    with pipeline.record() as recording:
        pipeline.step(microbatches(3))
        with pytest.raises(pc.ConfigError, match="still open"):
            recording.costs()
    recording.save(shared_path / "trace.json")
    events = json.loads((shared_path / "trace.json").read_text())["traceEvents"]
    schedule = pp.build_schedule("zero_bubble", ranks=WORLD, microbatches=3)
    for rank, actions in enumerate(schedule.actions):
        mine = sorted((e for e in events if e["ph"] == "X" and e["tid"] == rank), key=lambda e: e["ts"])
        assert [e["name"] for e in mine if e["cat"] in "FIW"] == list(map(str, actions))
    assert pp.simulate(schedule, **recording.costs()).makespan > 0


@pytest.mark.world(2)
def test_a_raw_process_group_no_microbatches_and_no_grad(group):
    stages = chain(2)
    pipeline = copy.deepcopy(pipeline_of(stages, group))
    assert pipeline.step([]).loss == 0
    assert pipeline.evaluate([], broadcast=True) == []
    raw = pp.Pipeline({group.rank: copy.deepcopy(stages[group.rank])}, group=group.process_group)
    with torch.no_grad():
        raw.step(iter(microbatches(2)), scale=torch.tensor(0.25, dtype=torch.float64))
    assert_step_matches(pipeline, stages, microbatches(2))
    assert_exact(pc.full_grads(raw), pc.full_grads(pipeline))
    assert list(pc.full_state_dict(raw))[::2] == ["stages.0.linear.weight", "stages.1.linear.weight"]
    assert not any(output.requires_grad for output in raw.evaluate(microbatches(2)))


def test_autocast_reaches_forward_and_not_backward():
    seen = []

    class Stage(nn.Linear):
        def forward(self, previous, microbatch):
            out = super().forward(microbatch)
            out.register_hook(lambda grad: seen.append((grad.dtype, torch.is_autocast_enabled("cpu"))))
            return out.sum()

    pipeline = pp.Pipeline({0: Stage(3, 3)}, group=None)
    with torch.autocast("cpu", torch.bfloat16):
        assert pipeline.step([torch.ones(3)] * 2).loss.dtype == torch.float32
    assert seen == [(torch.bfloat16, False)] * 2


def test_a_step_keeps_nothing_alive():
    pipeline, batch = pipeline_of(chain(2), pc.Group(), "v_half"), microbatches(2)
    pipeline.step(batch)
    refs = [weakref.ref(batch[0]), weakref.ref(pipeline.stages["0"])]
    del pipeline, batch
    assert [ref() for ref in refs] == [None, None]


def test_evaluate_moves_no_running_statistics_and_restores_each_mode():
    class Stage(nn.Sequential):
        def forward(self, previous, microbatch):
            return super().forward(microbatch)

    stage, x = Stage(nn.BatchNorm1d(2, eps=1e-12), nn.Dropout().eval()), torch.rand(4, 2)
    torch.testing.assert_close(pp.Pipeline({0: stage}, group=None).evaluate([x]), [x])
    assert stage[0].num_batches_tracked == 0
    assert [part.training for part in stage] == [True, False]
