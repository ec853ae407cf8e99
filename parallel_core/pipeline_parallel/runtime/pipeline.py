"""The stages of one rank, as a module that runs them under a schedule."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_core import _devices as devices
from parallel_core._autograd.grad_owners import hold_grads, release_grads
from parallel_core._weights.dtensors import compute_device
from parallel_core._weights.full_sharding import ShardedStages
from parallel_core._weights.logical import held_tensors
from parallel_core.backends.weight_casts import reuse_if_safe
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.point_to_point import warm_up
from parallel_core.comm.side_groups import side_group
from parallel_core.comm.values import agreeing, fail_together
from parallel_core.errors import ConfigError, InputError, require_positive
from parallel_core.pipeline_parallel.runtime import boundary, results, validation
from parallel_core.pipeline_parallel.runtime.boundary import Layout, Value
from parallel_core.pipeline_parallel.runtime.executor import execute
from parallel_core.pipeline_parallel.runtime.interrupts import Interrupts
from parallel_core.pipeline_parallel.runtime.lockstep import Lockstep
from parallel_core.pipeline_parallel.runtime.mailbox import Mailbox, Place
from parallel_core.pipeline_parallel.runtime.passes import Passes
from parallel_core.pipeline_parallel.runtime.recomputed import Deferral, plan_deferral
from parallel_core.pipeline_parallel.runtime.recording import Recording
from parallel_core.pipeline_parallel.runtime.ties import Ties
from parallel_core.pipeline_parallel.schedules.actions import Action, Cost
from parallel_core.pipeline_parallel.schedules.memory import Footprint
from parallel_core.pipeline_parallel.schedules.named import SPLIT, build_schedule, forward_only
from parallel_core.pipeline_parallel.schedules.program import Plan, Program
from parallel_core.pipeline_parallel.schedules.schedule import Schedule
from parallel_core.pipeline_parallel.schedules.simulation import Simulation, simulate
from parallel_core.pipeline_parallel.schedules.verification import verify

_COUNT = "the number of microbatches"
_FILL_UP = "Fill up with microbatches of no rows, as data.Loader does."


class StepResult(NamedTuple):
    """The result of `Pipeline.step`: the same on every pipeline rank, and not summed over data ranks.

    Attributes:
        loss: The sum of the microbatches' losses, times `scale`.
        metrics: The sum of each other entry that the last stage returned, unscaled.
    """

    loss: Tensor
    metrics: dict[str, Tensor]


class _GloballyNamed(nn.ModuleDict):
    def logical_names(self) -> dict[str, str]:
        return dict.fromkeys(self, "")


class Pipeline(nn.Module):
    """This rank's stages of a model that is cut across a group. Making one is collective over the group.

    A stage is any module, called as `stage(previous, microbatch)`. `previous` is `None` for the first stage,
    and otherwise what the stage before returned: a tensor or a dict of tensors, of any types and shapes.

    Args:
        stages: This rank's stages by id, as `stage_ids` lists them.
        group: The pipeline's ranks.
        schedule: The name of a schedule, which is then built for each number of microbatches, or a `Schedule`,
            which runs as it is written. A name also bounds what weight gradients hold while they wait, for layers
            whose attribute `recompute` is `"selective"` or `"full"`.
        shapes: Called as `shapes(stage id, microbatch)`, it returns meta tensors that have the shapes, types
            and `requires_grad` of that stage's output. No headers are then sent, and the sender checks them.
        batched: Post the sends and receives that fall due together as one batch, not one by one.
        global_names: The stages name their tensors as the whole model would, so logical names get no
            `stages.<id>.` in front, and weights can move between different cuts.
        tied: The global names of tensors that several stages share. Their gradients are summed over those
            stages, and the first run copies the first stage's values to the others.
        device: Where messages arrive. By default, that of the stages' parameters.
    """

    def __init__(
        self,
        stages: Mapping[int, nn.Module],
        *,
        group: GroupLike,
        schedule: str | Schedule = "1f1b",
        shapes: Callable[[int, Any], Value] | None = None,
        batched: bool = False,
        global_names: bool = False,
        tied: Collection[str] = (),
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.group, self.schedule = Group.of(group), schedule
        self._side = side_group(self.group, "headers")
        self._shapes, self._batched, self._given_device = shapes, batched, device
        self._recording: Recording | None = None
        self._started = False
        with agreeing(self._side, who="The pipeline's ranks") as facts:
            self._placement = validation.check_stages(stages, schedule, self.group)
            if isinstance(tied, str) or (tied and not global_names):
                raise ConfigError(
                    f"tied={tied!r} must be a list of logical names, and needs global_names=True."
                )
            if shapes is not None and not callable(shapes):
                raise ConfigError(
                    f"shapes must be a function of a stage's id and a microbatch, but is {shapes!r}. Have it "
                    "return meta tensors like that stage's output."
                )
            if isinstance(schedule, Schedule):
                verify(schedule, batched=batched, headers=shapes is None)
                facts["the schedule"] = f"{schedule!r} #{zlib.crc32(str(schedule).encode()):x}"
            facts.setdefault("the schedule", schedule)
            facts |= {"the number of stages": len(self._placement), "whether shapes is given": bool(shapes)}
            facts |= {"batched": batched, "global_names": global_names, "tied": sorted(tied)}
        ordered = dict(sorted(stages.items()))
        self._ties = Ties(ordered if global_names else {}, tied, self.group, self._side)
        self.stages = (_GloballyNamed if global_names else nn.ModuleDict)(
            {str(i): m for i, m in ordered.items()}
        )
        self._expert_groups = _expert_groups(self.stages)
        self._lockstep = Lockstep(self._lockstep_groups())

    def logical_names(self) -> dict[str, str]:
        """Global names leave the stages out."""
        return {"stages": ""} if isinstance(self.stages, _GloballyNamed) else {}

    def weight_roles(self) -> Mapping[Tensor, str]:
        """The copies of a tied tensor have one role."""
        return self._ties.roles()

    def spread_over(self) -> tuple[Group, ...]:
        """The ranks of the group hold different layers."""
        return (self.group,)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A pipeline has no single forward pass."""
        raise ConfigError("A Pipeline is not called. Use step(microbatches) or evaluate(microbatches).")

    def step(self, microbatches: Iterable[Any], *, scale: float | Tensor = 1.0) -> StepResult:
        """Collective. Add the gradients of `scale` times the sum of the microbatches' losses.

        The last stage returns a scalar loss, or a dict of `"loss"` and metrics. If a stage raises, every rank
        of the group raises, and the gradients are incomplete.

        Args:
            microbatches: The same on every pipeline rank. Each is handed to every stage as it is.
            scale: Usually 1 over the number of targets in the global batch.
        """
        sums = self._run(microbatches, scale, training=True, share=True)
        if not sums:
            return StepResult(torch.zeros((), device=self._message_device()), {})
        return StepResult(sums[0].pop("loss"), sums[0])

    def evaluate(
        self, microbatches: Iterable[Any], *, broadcast: bool = True, keep_mode: bool = False
    ) -> list[Any]:
        """Collective. Run forward alone, in eval mode with no gradients, and return the last stage's output for each.

        Args:
            microbatches: As for `step`.
            broadcast: Give every rank the outputs, which are tensors, numbers and strings, alone or in dicts,
                lists and tuples. With `False` they may be anything, and ranks that do not hold the last stage get
                an empty list.
            keep_mode: Leave modules that are in training mode so. Dropout then applies, and running statistics move.
        """
        training = [] if keep_mode else [part for part in self.modules() if part.training]
        try:
            for part in training:
                part.training = False
            return self._run(microbatches, None, training=False, share=broadcast)
        finally:
            for part in training:
                part.training = True

    @contextmanager
    def record(self) -> Iterator[Recording]:
        """Collective. Time every action and every wait of the runs in this context."""
        self._recording = recording = Recording(self._side, self._message_device())
        try:
            yield recording
        finally:
            self._recording = None
        recording._close()

    def simulate(
        self,
        microbatches: int,
        *,
        forward: Cost = 1,
        input_grad: Cost = 1,
        weight_grad: Cost = 1,
        transfer: float = 0,
        all_to_all: Cost = 0,
    ) -> Simulation:
        """Collective. `simulate` for the step that this many microbatches would get, with the layers' recompute."""
        require_positive(microbatches=microbatches)
        kept, waiting = footprint = self._deferral(microbatches).footprint
        return simulate(
            schedule_for(self.schedule, self._placement, microbatches, footprint),
            forward=forward,
            input_grad=input_grad,
            weight_grad=weight_grad,
            transfer=transfer,
            all_to_all=all_to_all,
            kept=kept,
            waiting=waiting,
        )

    def extra_repr(self) -> str:
        return f"schedule={self.schedule!r}, group={self.group}"

    def _run(
        self, given: Iterable[Any], scale: float | Tensor | None, *, training: bool, share: bool
    ) -> list[Any]:
        """Returns the last stage's results: on its rank, or with `share` on every rank."""
        with Interrupts(enabled=self.group.size > 1) as interrupts, self._lockstep.guarding():
            return self._run_guarded(given, scale, training, share, interrupts)

    def _run_guarded(
        self,
        given: Iterable[Any],
        scale: float | Tensor | None,
        training: bool,
        share: bool,
        interrupts: Interrupts,
    ) -> list[Any]:
        rank = self.group.rank
        with (
            agreeing(self._side, who="The pipeline's ranks", advice=self._advice) as facts,
            agreeing(*self._expert_groups, who="Ranks that share experts", advice=_FILL_UP) as expert_facts,
        ):
            self._lockstep.check()
            if training:
                validation.check_step(scale)
            self._check_stages(training)
            copies = self._ties.copies()
            if isinstance(given, Tensor | Mapping | str) or not (
                isinstance(given, Iterable) or hasattr(given, "__getitem__")
            ):
                raise InputError(
                    f"microbatches must be a list, but is a {type(given).__name__}. Wrap it in one."
                )
            with interrupts.allowed():
                microbatches, device = list(given), self._message_device()
            sharded = ShardedStages(self._stages_by_id())
            sharded.check(training=training)
            validation.check_fsdp_count(self.stages, len(microbatches), device)
            declared = self._declared_layouts(microbatches, training)
            facts["the call"] = "step" if training else f"evaluate(broadcast={share})"
            facts[_COUNT] = expert_facts[_COUNT] = len(microbatches)
            facts |= _shape_facts(declared)
            facts |= {f"whether {name} needs a gradient": t.requires_grad for name, (t, _) in copies.items()}
        if not self._started:
            warm_up(self.group, device)
            self._ties.equalize()
            self._started = True
        # Not within the agreement: it would wait for a rank that has already failed there.
        check = partial(self._check_microbatches, microbatches, training)
        if not microbatches:
            with fail_together(self._side):
                check()
            return []
        source, headers = self.schedule if training else None, self._shapes is None
        count, stages = len(microbatches), self._stages_by_id()
        # Asked at every step, since a layer's recompute may be changed at any time.
        footprint, at_once = (
            self._deferral(count) if source in SPLIT else Deferral.plain(len(self._placement))
        )
        schedule, program = _prepare(source, self._placement, count, footprint, rank, self._batched, headers)
        mailbox = Mailbox(self.group, self._side, device, self._batched, declared)
        passes = Passes(
            stages,
            schedule,
            mailbox,
            microbatches,
            scale=scale,
            headers=headers,
            at_once=at_once,
            sharded=sharded,
        )
        tied = [tensor for tensor, _ in copies.values() if training]
        final = _last_actions(stages, schedule.actions[rank], tied) if training else {}
        hold_grads(self.parameters() if training else ())
        with self._ties.summing() if training else nullcontext(), reuse_if_safe(self), sharded.running():
            descriptions = execute(
                program,
                passes,
                check=check,
                interrupts=interrupts,
                final=final,
                share=share,
                recording=self._recording,
            )
        release_grads(tied)
        if not share or self.group.size == 1:
            return passes.results()
        return results.share(descriptions, passes.results(), mailbox, source=self._placement[-1])

    def _check_stages(self, training: bool) -> None:
        """Refuse what has been done to the stages since construction. If one rank raises, all do."""
        self._ties.check_current(self.stages)
        if training:
            validation.refuse_ddp(self.stages.modules())

    def _tied(self) -> Iterable[str]:
        """The logical names whose copies on other ranks should equal this rank's, for the checks of drift."""
        return self._ties.equalized

    def _lockstep_groups(self) -> list[Group]:
        return [group for entry in held_tensors(self.stages) for group in entry.sharding.split_over]

    def _check_microbatches(self, microbatches: list[Any], training: bool) -> None:
        """Collective. A model compares them between ranks. Stages of a user's own may each read something else."""

    def _stages_by_id(self) -> dict[int, nn.Module]:
        return {int(stage): module for stage, module in self.stages.items()}

    def _deferral(self, microbatches: int) -> Deferral:
        """Collective."""
        named = isinstance(self.schedule, str)
        return plan_deferral(self._stages_by_id(), self._placement, self._side, microbatches, limit=named)

    def _advice(self, fact: str, values: dict[int, Any]) -> str:
        if fact != _COUNT:
            return "Give all ranks the same."
        rank = min(values, key=values.__getitem__)
        stage = self._placement.index(self.group.ranks.index(rank))
        return f"Stage {stage}, on rank {rank}, would never run microbatch {values[rank]}. Give all ranks the same."

    def _declared_layouts(self, microbatches: list[Any], training: bool) -> dict[Place, Layout]:
        if self._shapes is None:
            return {}
        adjacent = {int(stage) - before for stage in self.stages for before in (0, 1)}
        return {
            (stage, index): boundary.flatten(self._shapes(stage, item), training=training, what="shapes")[0]
            for stage in adjacent - {-1, len(self._placement) - 1}
            for index, item in enumerate(microbatches)
        }

    def _message_device(self) -> torch.device:
        tensor = next(self.parameters(), None)
        if tensor is not None and tensor.is_meta and not self.group._simulated:
            raise ConfigError(
                "The stages are on the meta device. Call pc.initialize(pipeline, seed=...) first."
            )
        if self._given_device is not None:
            return torch.device(self._given_device)
        if tensor is not None:
            return compute_device(tensor)
        on_gpus = "nccl" in self.group._backends.values()
        return devices.default_device() if on_gpus else devices.HOST


def _shape_facts(declared: Mapping[Place, Layout]) -> dict[str, str]:
    """A checksum for each boundary. Its two ranks each call `shapes`, and NCCL does not compare sizes."""
    sums: dict[int, int] = {}
    for (stage, _), layout in sorted(declared.items()):
        sums[stage] = zlib.crc32(repr(layout).encode(), sums.get(stage, 0))
    return {f"what shapes= declares for stage {stage}": f"checksum {crc:08x}" for stage, crc in sums.items()}


def _expert_groups(module: nn.Module) -> list[Group]:
    """Host channels to the ranks with which each microbatch exchanges tokens, which may be other data ranks."""
    records = [entry.declared for entry in held_tensors(module) if entry.sharding.expert]
    groups = dict.fromkeys(group for record in records for group in record.split_over if group.size > 1)
    return [side_group(group, "counts") for group in groups]


@lru_cache(maxsize=16)
def _prepare(
    source: str | Schedule | None,
    placement: tuple[int, ...],
    count: int,
    footprint: Footprint,
    rank: int,
    batched: bool,
    headers: bool,
) -> tuple[Schedule, Program]:
    schedule = (
        forward_only(placement, count)
        if source is None
        else schedule_for(source, placement, count, footprint)
    )
    return schedule, Plan(schedule).program(rank, batched=batched, headers=headers)


def schedule_for(
    source: str | Schedule, placement: tuple[int, ...], count: int, footprint: Footprint
) -> Schedule:
    if isinstance(source, str):
        ranks, chunks, (kept, waiting) = max(placement) + 1, placement.count(0), footprint
        return build_schedule(
            source, ranks=ranks, microbatches=count, chunks=chunks, kept=kept, waiting=waiting
        )
    if source.microbatches != count or source.actions[0][-1].kind == "F":
        raise InputError(
            f"step got {count} microbatches, and needs a schedule with that many and their backward passes, "
            f"but has {source!r}. A schedule's name fits any number."
        )
    return source


def _last_actions(
    stages: Mapping[int, nn.Module], actions: Iterable[Action], tied: list[Tensor]
) -> dict[Action, list[Tensor]]:
    """For the last action of each stage, the parameters to which no later action adds."""
    final: dict[Action, list[Tensor]] = {}
    waiting, seen = dict(stages), set(tied)
    for action in reversed(list(actions)):
        if action.stage in waiting:
            final[action] = [p for p in waiting.pop(action.stage).parameters() if p not in seen]
            seen.update(final[action])
    return final
