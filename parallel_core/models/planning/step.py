"""The dry run itself: the library's own training step, on simulated peers and a simulated device."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import _torch, comm
from parallel_core._autograd import offload
from parallel_core._autograd.grad_owners import accumulated_grad
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, rank_grid
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.data_parallel.fully_sharded import agreed_plan
from parallel_core.errors import ConfigError, require_positive
from parallel_core.models.building import Model, build
from parallel_core.models.config import Config, T5Config
from parallel_core.models.planning.clock import Clock
from parallel_core.models.planning.device import Meter, stored_bytes
from parallel_core.models.planning.forecast import Job, Weights, activation_peaks, flop_bubble, step_seconds
from parallel_core.models.planning.hardware import Hardware, hardware_of
from parallel_core.models.planning.peers import RankThreads, fake_mesh, unwatched
from parallel_core.models.planning.profiles import Tensors, empty_like, measure
from parallel_core.models.planning.report import DryRun
from parallel_core.models.planning.shapes import ShapeCache
from parallel_core.models.planning.shards import CountedSharding
from parallel_core.pipeline_parallel import Pipeline
from parallel_core.pipeline_parallel.runtime.pipeline import schedule_for

T = TypeVar("T")
_CLOSE = 0.03
_SHARDING = ("replicas", "reshard_after_forward", "param_dtype", "cpu_offload")
_one_at_a_time = threading.Lock()


def dry_run(
    config: Config | Mapping[str, Any],
    *,
    world_size: int,
    length: int,
    microbatches: int = 1,
    microbatch_size: int = 1,
    decoder_length: int | None = None,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
    expert_tp: int = 1,
    node_size: int | None = None,
    rank: int | None = None,
    hardware: str | Hardware = "h100",
    dtype: torch.dtype | None = None,
    optimizer_class: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
    optimizer_options: Mapping[str, Any] | None = None,
    fully_shard: bool | Mapping[str, Any] = False,
    **options: Any,
) -> DryRun:
    """Find what one rank of a job would hold and send in a training step, and estimate its time, with no GPU.

    It runs `build`, `model.pipeline()` and a `DistributedOptimizer` on tensors that have no values, so a layout
    that the job would refuse raises here too. Sequences have no padding, and experts are drawn evenly. The call
    is not collective, and works inside a distributed job as well.

    Args:
        config: As for `build`.
        world_size: The number of ranks in the job.
        length: The tokens in each sequence.
        microbatches: How many each data rank takes in a step.
        microbatch_size: The sequences in each.
        decoder_length: For an encoder-decoder, the tokens in each target.
        tp: As for `init_mesh`.
        pp: As for `init_mesh`.
        cp: As for `init_mesh`.
        ep: As for `init_mesh`.
        expert_tp: As for `init_mesh`.
        node_size: As for `init_mesh`. By default the hardware's.
        rank: The global rank to report. By default it is the pipeline rank that needs the most memory; they lie
            `world_size / pp` apart.
        hardware: For the estimate of the time: a name that `Hardware.named` takes, or a `Hardware`.
        dtype: As for `build`.
        optimizer_class: As for `DistributedOptimizer`.
        optimizer_options: Its other keywords, such as `shard_state`.
        fully_shard: `True`, or the options of `data_parallel.fully_shard`, for that with a plain optimizer.
        **options: Those of `build`, such as `schedule` and `recompute`. The back end must be the native one.
    """
    require_positive(world_size=world_size, tp=tp, pp=pp, cp=cp, ep=ep, expert_tp=expert_tp)
    require_positive(length=length, microbatches=microbatches, microbatch_size=microbatch_size)
    if decoder_length is not None:
        require_positive(decoder_length=decoder_length)
    if rank is not None and (type(rank) is not int or not 0 <= rank < world_size):
        raise ConfigError(f"rank must be an integer from 0 to {world_size - 1}, but is {rank!r}.")
    require_native(options)
    if not isinstance(optimizer_options, Mapping | None):
        raise ConfigError(f"optimizer_options must be a dict of keywords, but is {optimizer_options!r}.")
    sharding = dict(fully_shard) if isinstance(fully_shard, Mapping) else {} if fully_shard is True else None
    if (sharding is None and fully_shard is not False) or not set(sharding or ()) <= set(_SHARDING):
        raise ConfigError(
            f"fully_shard must be True, False or a dict with some of {', '.join(_SHARDING)}, but is {fully_shard!r}."
        )
    distributed = partial(DistributedOptimizer, optimizer_class=optimizer_class)
    grid = rank_grid(world_size, tp, pp, cp, ep, expert_tp)
    card, shapes, stride = hardware_of(hardware, node_size), ShapeCache(), world_size // pp
    # Under these, one microbatch of each stage does not tell which rank peaks highest.
    unusual = sharding is not None or options.get("offload") or optimizer_options
    margin = 1 if unusual or optimizer_class is not torch.optim.AdamW else _CLOSE

    def run(chosen: int | None) -> tuple[DryRun, list[int]]:
        job = _Job(
            partial(build, config, dtype=dtype, **options),
            partial(distributed if sharding is None else optimizer_class, **(optimizer_options or {})),
            sharding,
            (microbatches, microbatch_size, length, decoder_length),
            card,
            margin,
            [] if chosen is None else [chosen // stride],
        )

        def run_rank(member: int) -> DryRun | None:
            with (
                fake_mesh(grid, ep, expert_tp, member, job.threads, card.node_size) as mesh,
                Meter(shapes) as meter,
            ):
                return job.run_rank(mesh, meter)

        members = [partial(run_rank, member) for member in range((chosen or 0) % stride, world_size, stride)]
        return next(filter(None, run_ranks(job.threads, members, shapes))), job.reported[1:]

    first, others = run(rank)
    reports = [first, *(run(other * stride)[0] for other in others)]
    return max(reports, key=lambda report: (report.peak_bytes, -report.rank))


def require_native(options: Mapping[str, Any]) -> None:
    if given := sorted(options.keys() & {"mesh", "device"}):
        raise ConfigError(f"A dry run makes its own {given[0]}. Leave it out, and give the axes' sizes.")
    if options.get("backend", "native") != "native":
        raise ConfigError(
            f"backend={options['backend']!r} chooses its kernels by the GPU that it finds, so a dry run can't "
            "tell what they keep. Leave it out."
        )


def run_ranks(threads: RankThreads, members: Sequence[Callable[[], T]], shapes: ShapeCache) -> list[T]:
    """Run the imaginary ranks, and leave the caller's process as it was."""
    # Modes set a flag of the process. The threads leave theirs in any order, so one more puts it back.
    with _one_at_a_time, torch.random.fork_rng([]), kernels.use_backend("auto"), unwatched(), Meter(shapes):
        return threads.run(members)


def blank_microbatch(config: Config, size: int, length: int, decoder_length: int | None) -> Tensors:
    if isinstance(config, T5Config) != (decoder_length is not None):
        raise ConfigError(
            f"decoder_length is {decoder_length!r}. An encoder-decoder needs it, and other models take none."
        )
    shapes = {"input_ids": (size, length), "targets": (size, decoder_length or length), "sample_ids": (size,)}
    if decoder_length:
        shapes["decoder_input_ids"] = shapes["targets"]
    return {key: torch.empty(shape, dtype=torch.int64, device="meta") for key, shape in shapes.items()}


@dataclass(frozen=True)
class _Job:
    """What the threads of one pipeline share.

    Attributes:
        margin: How far below the highest forecast peak a rank may be, as a share, and still turn out the worst.
        reported: The pipeline rank to measure. If it is empty, all that may be the worst are added, likeliest first.
        timing: The report's fields that are the same on all ranks.
    """

    build: Callable[..., Model]
    optimize: Callable[..., Any]
    sharding: dict[str, Any] | None
    batch: tuple[int, int, int, int | None]
    hardware: Hardware
    margin: float
    reported: list[int]
    threads: RankThreads = field(default_factory=RankThreads)
    timing: dict[str, Any] = field(default_factory=dict)

    def run_rank(self, mesh: Mesh, meter: Meter) -> DryRun | None:
        """Be one rank of the pipeline. All but the reported one compute one microbatch, and repeat its shapes."""
        model = self.build(mesh=mesh)
        shards = None if self.sharding is None else CountedSharding(agreed_plan(model, mesh, **self.sharding))
        pipeline = model.pipeline()
        microbatches = [blank_microbatch(model.config, *self.batch[1:])] * self.batch[0]
        optimizer = self.optimize(pipeline, mesh=mesh) if shards is None else None
        try:
            outputs = self._forecast(model, pipeline, shards, microbatches, meter)
            reported = mesh.pp.rank == self.reported[0]
            for name, stage in pipeline.stages.items():
                stage.register_forward_pre_hook(
                    lambda *_: self.threads.check()
                )  # So that Ctrl-C ends it soon.
                if not reported:
                    stage.forward = partial(empty_like, outputs[name])
            pipeline.step([])  # What only the first step sends goes now.
            if not reported:
                pipeline.step(microbatches, scale=1.0 if optimizer is None else optimizer.loss_scale)
                return None
            if shards is not None:
                return self._measure_shards(model, pipeline, shards, microbatches, meter)
            return self._measure(model, pipeline, cast(DistributedOptimizer, optimizer), microbatches, meter)
        finally:
            if optimizer is not None:
                optimizer.close()

    def _forecast(
        self,
        model: Model,
        pipeline: Pipeline,
        shards: CountedSharding | None,
        microbatches: list[Tensors],
        meter: Meter,
    ) -> dict[str, Tensors]:
        """Collective. Fill in `timing` and `reported` from each stage's profile, and return this rank's outputs."""
        mesh, count = model.mesh, len(microbatches)
        footprint, at_once = pipeline._deferral(count)
        schedule = schedule_for(pipeline.schedule, pipeline._placement, count, footprint)
        split = any(action.kind == "W" for row in schedule.actions for action in row)
        clock, outputs = Clock(self.hardware, mesh.world.rank), {}
        for name, stage in pipeline.stages.items():
            previous = self.threads.take(("output", int(name) - 1)) if int(name) else None
            outputs[name], profile = measure(
                stage, previous, microbatches[0], meter, clock, split=split, at_once=at_once
            )
            self.threads.put(("output", int(name)), outputs[name])
            self.threads.put(("profile", int(name)), profile)
        offload.forget()  # Only the step's copies count.
        self.threads.put(
            ("weights", mesh.pp.rank), Weights.of(pipeline, 0 if shards is None else shards.outer)
        )
        if mesh.pp.rank == 0:
            stages = [self.threads.take(("profile", stage)) for stage in range(len(schedule.placement))]
            weights = [self.threads.take(("weights", rank)) for rank in range(mesh.pp.size)]
            itemsize = next((each.element_size() for each in pipeline.parameters()), 4)
            job = Job(self.hardware, _sizes(mesh), count, itemsize, shards is not None and not shards.keeps)
            self.timing.update(
                bubble=flop_bubble(schedule, stages), seconds=step_seconds(job, [schedule], stages, weights)
            )
            if not self.reported:
                rises = activation_peaks(schedule, stages)
                peaks = [job.state_bytes(held) + rise for held, rise in zip(weights, rises, strict=True)]
                # Ranks that get the same figure hold the same, and the first stands for them.
                ranks = sorted(range(len(peaks)), key=lambda rank: -peaks[rank])
                ranks = [rank for rank in ranks if self.margin == 1 or peaks.index(peaks[rank]) == rank]
                self.reported.extend(rank for rank in ranks if peaks[rank] >= (1 - self.margin) * max(peaks))
        gather_values(None, mesh.pp)  # The others wait here for the first.
        return outputs

    def _measure(
        self,
        model: Model,
        pipeline: Pipeline,
        optimizer: DistributedOptimizer,
        microbatches: list[Tensors],
        meter: Meter,
    ) -> DryRun:
        gradient_bytes = stored_bytes(map(accumulated_grad, pipeline.parameters()))
        optimizer.zero_grad()
        meter.peak = resident = meter.held
        with comm.trace() as trace:
            with optimizer.last_backward():
                pipeline.step(microbatches, scale=optimizer.loss_scale)
            activation_bytes = meter.peak - resident
            for settings in optimizer.param_groups:
                settings["fused"] = None  # The meta device has no such step. The state is the same.
            optimizer.step()
        states = optimizer._parameter_states().values()
        return self._report(
            model,
            trace,
            Counter(),
            parameter_bytes=stored_bytes([*pipeline.parameters(), *pipeline.buffers()]),
            gradient_bytes=gradient_bytes,
            optimizer_bytes=stored_bytes(
                x for state in states for x in (state.master, *state.moments.values())
            ),
            activation_bytes=activation_bytes,
        )

    def _measure_shards(
        self,
        model: Model,
        pipeline: Pipeline,
        sharding: CountedSharding,
        microbatches: list[Tensors],
        meter: Meter,
    ) -> DryRun:
        meter.peak = resident = meter.held
        with comm.trace() as trace:
            pipeline.step(microbatches)
        rise = meter.peak - resident
        on_device = [] if sharding.offloaded else list(sharding.shards.values())
        # Gradients come as backward goes, so what is left of the peak is less than the activations at their most.
        gradient_bytes = stored_bytes(shard.grad for shard in on_device)
        optimizer = self.optimize([{"params": on_device}])
        for settings in optimizer.param_groups:
            settings["fused"] = None
        optimizer.step()
        state = _torch.tree_leaves(list(optimizer.state.values()))
        return self._report(
            model,
            trace,
            sharding.sent,
            parameter_bytes=stored_bytes([*on_device, *pipeline.buffers()]),
            gradient_bytes=gradient_bytes,
            optimizer_bytes=stored_bytes(x for x in state if isinstance(x, Tensor) and x.is_meta),
            activation_bytes=rise - gradient_bytes,
        )

    def _report(self, model: Model, trace: comm.Trace, sent: Counter[str], **figures: Any) -> DryRun:
        mesh = model.mesh
        groups = _groups(mesh)
        for event in trace.events:  # The trace has the other threads' too.
            if event.bytes_sent and event.channel == groups[event.axis]._key:
                sent[event.axis] += event.bytes_sent
        host_bytes, offloaded_bytes = offload.host_bytes()
        return DryRun(
            rank=mesh.world.rank,
            sizes=_sizes(mesh),
            stage_layers=tuple(model.stage_layers),
            bytes_sent={axis: sent[axis] for axis in groups if sent[axis]},
            host_bytes=host_bytes,
            offloaded_bytes=offloaded_bytes,
            **self.timing,
            **figures,
        )


def _groups(mesh: Mesh) -> dict[str, Group]:
    return {f.name: group for f in fields(mesh) if isinstance(group := getattr(mesh, f.name), Group)}


def _sizes(mesh: Mesh) -> dict[str, int]:
    return {axis: group.size for axis, group in _groups(mesh).items() if axis not in ("dp_cp", "expert_dp")}
