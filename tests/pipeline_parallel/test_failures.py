import signal
import threading
import time

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import pipeline_parallel as pp
from tests.conftest import WORLD
from tests.pipeline_parallel.toys import Link, assert_step_matches, chain, declared, microbatches, pipeline_of


class Faulty(Link):
    """Raises in the pass `fault`, on microbatches of three rows."""

    fault = None

    def forward(self, previous, microbatch):
        out = super().forward(previous, microbatch)
        if len(microbatch) == 3 and self.fault == "forward":
            self.explode()
        if len(microbatch) == 3 and self.fault == "input-gradient":
            out.register_hook(self.explode)
        return out

    def explode(self, *_):
        raise ZeroDivisionError("on purpose")


@pytest.mark.world(2, 3)
@pytest.mark.parametrize("options", [{}, {"shapes": declared}, {"batched": True}])
@pytest.mark.parametrize("fault", ["forward", "input-gradient"])
def test_an_exception_reaches_every_rank_and_the_pipeline_goes_on(group, fault, options):
    stages = chain(2 * WORLD, Faulty)
    pipeline = pipeline_of(stages, group, "zero_bubble_v", **options)
    for stage in (0, WORLD, 2 * WORLD - 1):
        culprit = min(stage, 2 * WORLD - 1 - stage)
        if group.rank == culprit:
            pipeline.stages[str(stage)].fault = fault
        where = f"in the {fault} pass of stage {stage}, microbatch 2"
        kind, message = pc.CommError, f"Rank {culprit} raised ZeroDivisionError {where}: on purpose"
        if group.rank == culprit:
            kind, message = ZeroDivisionError, f"Raised on rank {culprit}, {where}"
        with pytest.raises(kind, match=message):
            pipeline.step(microbatches(5))
        for module in pipeline.stages.values():
            module.fault = None
    pipeline.zero_grad()
    assert_step_matches(pipeline, stages, microbatches(5))


@pytest.mark.world(2, 3)
def test_ranks_that_disagree_are_named(group):
    stages = chain(WORLD)
    pipeline, odd = pipeline_of(stages, group), group.rank == 1
    message = "rank 0 has 4, and rank 1 has 3. Stage 1, on rank 1, would never run microbatch 3"
    with pytest.raises(pc.CommError, match=message):
        pipeline.step(microbatches(4 - odd))
    with pytest.raises(pc.CommError, match="rank 0 has step, and rank 1 has evaluate"):
        (pipeline.evaluate if odd else pipeline.step)(microbatches(2))
    with pytest.raises(pc.CommError, match="schedule: rank 0 has 1f1b, and rank 1 has gpipe"):
        pipeline_of(stages, group, "gpipe" if odd else "1f1b")
    with pytest.raises(pc.ParallelCoreError, match=r"rank 1 of . holds stages \[1\], but it was given \[0\]"):
        pp.Pipeline({0 if odd else group.rank: stages[0]}, group=group)
    with pytest.raises(pc.ParallelCoreError, match="must be a list"):
        pipeline.step(torch.ones(2, 5) if odd else microbatches(2))
    with pytest.raises(pc.ParallelCoreError, match="scale must be a number"):
        pipeline.step(microbatches(2), scale=None if odd else 1)
    assert_step_matches(pipeline, stages, microbatches(2))


class Detaching(Link):
    """The loss of a microbatch of two rows has no graph."""

    def forward(self, previous, microbatch):
        out = super().forward(previous, microbatch)
        return out.detach() if self.last and len(microbatch) == 2 else out


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("last_frozen", [False, True])
def test_a_step_whose_losses_are_all_detached_warns(group, last_frozen, recwarn):
    stages = chain(2 * WORLD, Detaching)
    stages[-1].requires_grad_(not last_frozen)
    pipeline = pipeline_of(stages, group, "interleaved")
    assert_step_matches(pipeline, stages, microbatches(3))
    assert not recwarn
    pipeline.step([microbatches(2)[1]] * 3)
    assert ["trains nothing" in str(each.message) for each in recwarn] == [True] * (group.rank == WORLD - 1)


def test_calls_that_can_not_work_say_why():
    pipeline = pipeline_of(chain(1), pc.Group())
    with torch.inference_mode(), pytest.raises(pc.InputError, match="no gradients in inference mode"):
        pipeline.step(microbatches(2))
    with pytest.raises(pc.InputError, match="must be a list"):
        pipeline.step(4)
    with pytest.raises(pc.ConfigError, match="shapes must be a function"):
        pipeline_of(chain(1), pc.Group(), shapes=(2, 5))


@pytest.mark.world(2)
@pytest.mark.parametrize(
    "claim",
    [
        lambda like: declared(0, like[:, :1]),
        lambda like: declared(0, like.float()),
        lambda like: declared(0, like).detach(),
        lambda like: {"hidden": declared(0, like)},
    ],
)
def test_the_sender_checks_declared_shapes(group, claim):
    pipeline = pipeline_of(chain(2), group, shapes=lambda stage, microbatch: claim(microbatch))
    # The second stage may trip over what it was promised, and then raises its own error with a note.
    with pytest.raises(
        (pc.ParallelCoreError, RuntimeError, AttributeError),
        match=r"returned float64\[2, 2, 5\] with a gradient, but shapes= declares",
    ):
        pipeline.step(microbatches(2)[1:])


@pytest.mark.world(2)
def test_both_ends_must_declare_the_same_shapes(group):
    """The sender's claim is true, and the receiver's has as many bytes."""
    pipeline = pipeline_of(chain(2), group, shapes=declared)
    microbatch = torch.ones((3, 2, 5) if group.rank else (2, 3, 5), dtype=torch.float64)
    with pytest.raises(pc.CommError, match="disagree on what shapes= declares for stage 0: rank 0 has"):
        pipeline.step([microbatch])


class Returning(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, previous, microbatch):
        return self.value


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ((torch.ones(1),), torch.ones(()), "a dict of tensors by name, but gave tuple"),
        ({"count": 3}, torch.ones(()), "gave int under the key 'count'"),
        ({f"{n:0100}": torch.ones(1) for n in range(50)}, torch.ones(()), "a header has 4096"),
        ({}, torch.ones(2), r"scalar loss, .* but gave a tensor of shape \(2,\)"),
        ({}, {"loss": torch.ones(()), "name": "text"}, "'name' is str"),
    ],
)
def test_what_a_stage_may_not_return(group, first, last, message):
    pipeline = pp.Pipeline({group.rank: Returning((first, last)[group.rank])}, group=group)
    with pytest.raises(pc.ParallelCoreError, match=message):
        pipeline.step([None, None])


@pytest.mark.world(2)
def test_outputs_reach_every_rank_or_are_refused(group):
    def evaluate(value, **options):
        pipeline = pp.Pipeline({group.rank: Returning(({}, value)[group.rank])}, group=group)
        return pipeline.evaluate([None], **options)

    plain = {"text": "a", 3: [None, (1, 0.5, True)]}
    ((first, second),) = evaluate((plain, pp.StepResult(torch.arange(6).view(2, 3).t(), {})))
    assert (first, second.loss.tolist()) == (plain, [[0, 3], [1, 4], [2, 5]])
    assert evaluate({1}, broadcast=False) == [{1}] * group.rank
    with pytest.raises(pc.ParallelCoreError, match=r"gave a set, .*broadcast=False"):
        evaluate({1})


@pytest.mark.world(2)
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("where", ["stage 0", "stage 1", "iterator"])
def test_an_interrupt_that_one_rank_outlives_reaches_the_others(group, kind, call, where):
    def interrupt(*_):
        raise kind

    stages, culprit = chain(2), group.rank == (where == "stage 1")
    pipeline = pipeline_of(stages, group)
    batch = map(interrupt, [0]) if culprit and where == "iterator" else microbatches(3)
    with (
        pipeline.stages[str(group.rank)].register_forward_hook(interrupt if culprit else lambda *_: None),
        pytest.raises(kind) if culprit else pytest.raises(pc.CommError, match=f"raised {kind.__name__}"),
    ):
        getattr(pipeline, call)(batch)
    pipeline.zero_grad()
    assert_step_matches(pipeline, stages, microbatches(2))


@pytest.mark.world(2)
def test_a_ctrl_c_during_communication_reaches_the_others(group, monkeypatch):
    def interrupted(mailbox, messages):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        mailbox.post(messages)

    stages = chain(2)
    pipeline, before = pipeline_of(stages, group), signal.signal(signal.SIGINT, signal.default_int_handler)
    if group.rank:
        monkeypatch.setattr("parallel_core.pipeline_parallel.runtime.mailbox.Mailbox.post", interrupted)
    with pytest.raises(KeyboardInterrupt) if group.rank else pytest.raises(pc.CommError, match="Interrupt"):
        pipeline.step(microbatches(3))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    pipeline.zero_grad()
    assert_step_matches(pipeline, stages, microbatches(2))


@pytest.mark.world(2)
def test_ddp_is_refused(group):
    stage = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(pc.ConfigError, match="DistributedOptimizer"):
        pp.Pipeline({group.rank: stage}, group=group)


@pytest.mark.world(2)
def test_a_rank_that_is_stuck_elsewhere_does_not_hide_the_error(group, shared_path, monkeypatch):
    monkeypatch.setattr("parallel_core.pipeline_parallel.runtime.executor._GRACE", 0.05)
    pipeline, before = pipeline_of(chain(2, Faulty), group, shapes=declared), set(threading.enumerate())

    def stuck(*_):
        while not (shared_path / "raised").exists():
            time.sleep(0.01)

    if group.rank:
        pipeline.stages["1"].register_forward_pre_hook(stuck)
    else:
        pipeline.stages["0"].fault = "forward"
    message = "Rank 0 raised ZeroDivisionError" if group.rank else "Other ranks are still in this step"
    with pytest.raises((pc.CommError, ZeroDivisionError), match=message):
        pipeline.step(microbatches(3)[2:])
    (shared_path / "raised").touch()
    for thread in set(threading.enumerate()) - before:
        thread.join()
