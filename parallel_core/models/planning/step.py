"""The dry run itself: the library's own training step, on simulated peers and a simulated device."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core import _torch, comm
from parallel_core._autograd import offload
from parallel_core._autograd.grad_owners import accumulated_grad
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, rank_grid
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.data_parallel.fully_sharded import agreed_plan
from parallel_core.errors import ConfigError, require_positive
from parallel_core.models.building import Model, build
from parallel_core.models.config import Config, T5Config
from parallel_core.models.planning.device import Meter, stored_bytes
from parallel_core.models.planning.peers import Line, fake_mesh, unwatched
from parallel_core.models.planning.report import DryRun
from parallel_core.models.planning.shapes import ShapeCache
from parallel_core.models.planning.shards import CountedSharding
from parallel_core.pipeline_parallel import Pipeline

Tensors = dict[str, Tensor]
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
    rank: int = 0,
    dtype: torch.dtype | None = None,
    optimizer_class: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
    optimizer_options: Mapping[str, Any] | None = None,
    fully_shard: bool | Mapping[str, Any] = False,
    **options: Any,
) -> DryRun:
    """Find what one rank of a job would hold and send in a training step, with no cluster and no GPU.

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
        node_size: As for `init_mesh`. By default all ranks are on one node.
        rank: The global rank to report. Pipeline ranks differ most; they lie `world_size / pp` apart.
        dtype: As for `build`.
        optimizer_class: As for `DistributedOptimizer`.
        optimizer_options: Its other keywords, such as `shard_state`.
        fully_shard: `True`, or the options of `data_parallel.fully_shard`, for that with a plain optimizer.
        **options: Those of `build`, such as `schedule` and `recompute`. The back end must be the native one.
    """
    require_positive(world_size=world_size, tp=tp, pp=pp, cp=cp, ep=ep, expert_tp=expert_tp)
    require_positive(length=length, microbatches=microbatches, microbatch_size=microbatch_size)
    if node_size is not None:
        require_positive(node_size=node_size)
    if decoder_length is not None:
        require_positive(decoder_length=decoder_length)
    if type(rank) is not int or not 0 <= rank < world_size:
        raise ConfigError(f"rank must be an integer from 0 to {world_size - 1}, but is {rank!r}.")
    if given := sorted(options.keys() & {"mesh", "device"}):
        raise ConfigError(f"A dry run makes its own {given[0]}. Leave it out, and give the axes' sizes.")
    if options.get("backend", "native") != "native":
        raise ConfigError(
            f"backend={options['backend']!r} chooses its kernels by the GPU that it finds, so a dry run can't "
            "tell what they keep. Leave it out."
        )
    if not isinstance(optimizer_options, Mapping | None):
        raise ConfigError(f"optimizer_options must be a dict of keywords, but is {optimizer_options!r}.")
    sharding = dict(fully_shard) if isinstance(fully_shard, Mapping) else {} if fully_shard is True else None
    if (sharding is None and fully_shard is not False) or not set(sharding or ()) <= set(_SHARDING):
        raise ConfigError(
            f"fully_shard must be True, False or a dict with some of {', '.join(_SHARDING)}, but is {fully_shard!r}."
        )
    distributed = partial(DistributedOptimizer, optimizer_class=optimizer_class)
    grid = rank_grid(world_size, tp, pp, cp, ep, expert_tp)
    job = _Job(
        partial(build, config, dtype=dtype, **options),
        partial(distributed if sharding is None else optimizer_class, **(optimizer_options or {})),
        sharding,
        (microbatches, microbatch_size, length, decoder_length),
        rank,
        Line(),
    )

    def play(member: int) -> DryRun | None:
        with fake_mesh(grid, ep, expert_tp, member, job.line) as mesh, Meter(shapes) as meter:
            mesh.ep._nodes = tuple(each // (node_size or world_size) for each in mesh.ep.ranks)
            return job.play(mesh, meter)

    shapes, stride = ShapeCache(), world_size // pp
    members = [partial(play, member) for member in range(rank % stride, world_size, stride)]
    with (
        _one_at_a_time,
        torch.random.fork_rng([]),
        kernels.use_backend("auto"),
        unwatched(),
    ):
        # Modes set a flag of the process. The threads leave theirs in any order, so one more puts it back.
        with Meter(shapes):
            reports = job.line.run(members)
        return next(report for report in reports if report is not None)


class _Costs(NamedTuple):
    """The FLOPs of one microbatch."""

    forward: int
    input_grad: int
    weight_grad: int


@dataclass(frozen=True)
class _Job:
    build: Callable[..., Model]
    optimize: Callable[..., Any]
    sharding: dict[str, Any] | None
    batch: tuple[int, int, int, int | None]
    rank: int
    line: Line

    def play(self, mesh: Mesh, meter: Meter) -> DryRun | None:
        """Be one rank of the pipeline. All but the reported one compute one microbatch, and repeat its shapes."""
        model, reported = self.build(mesh=mesh), mesh.world.rank == self.rank
        shards = None if self.sharding is None else CountedSharding(agreed_plan(model, mesh, **self.sharding))
        pipeline, microbatches = model.pipeline(), self._microbatches(model.config)
        costs, at_once = [], pipeline._deferral(len(microbatches)).at_once
        for name, stage in pipeline.stages.items():
            previous = self.line.take(("output", int(name) - 1)) if int(name) else None
            output, cost = _try_stage(stage, previous, microbatches[0], meter, at_once)
            self.line.put(("output", int(name)), _like(output))
            costs.append(cost)
            stage.register_forward_pre_hook(lambda *_: self.line.check())  # So that Ctrl-C ends it soon.
            if not reported:
                stage.forward = partial(_like, _like(output))
        offload.forget()  # Only the step's copies count.
        by_rank = gather_values([sum(kind) for kind in zip(*costs, strict=True)], mesh.pp)
        by_pass: dict[str, Any] = dict(zip(_Costs._fields, zip(*by_rank, strict=True), strict=True))
        bubble = pipeline.simulate(len(microbatches), **by_pass).bubble

        if shards is not None:
            pipeline.step([])
            if reported:
                return self._measure_shards(model, pipeline, shards, microbatches, meter, bubble)
            pipeline.step(microbatches)
            return None
        optimizer = self.optimize(pipeline, mesh=mesh)
        try:
            pipeline.step([])  # What only the first step sends goes now.
            if reported:
                return self._measure(model, pipeline, optimizer, microbatches, meter, bubble)
            pipeline.step(microbatches, scale=optimizer.loss_scale)
            return None
        finally:
            optimizer.close()

    def _microbatches(self, config: Config) -> list[Tensors]:
        count, size, length, decoder_length = self.batch
        if isinstance(config, T5Config) != (decoder_length is not None):
            raise ConfigError(
                f"decoder_length is {decoder_length!r}. An encoder-decoder needs it, and other models take none."
            )
        shapes = {
            "input_ids": (size, length),
            "targets": (size, decoder_length or length),
            "sample_ids": (size,),
        }
        if decoder_length:
            shapes["decoder_input_ids"] = shapes["targets"]
        return [
            {key: torch.empty(shape, dtype=torch.int64, device="meta") for key, shape in shapes.items()}
        ] * count

    def _measure(
        self,
        model: Model,
        pipeline: Pipeline,
        optimizer: DistributedOptimizer,
        microbatches: list[Tensors],
        meter: Meter,
        bubble: float,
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
            bubble=bubble,
        )

    def _measure_shards(
        self,
        model: Model,
        pipeline: Pipeline,
        sharding: CountedSharding,
        microbatches: list[Tensors],
        meter: Meter,
        bubble: float,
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
            bubble=bubble,
        )

    def _report(self, model: Model, trace: comm.Trace, sent: Counter[str], **figures: Any) -> DryRun:
        mesh = model.mesh
        groups = {f.name: group for f in fields(mesh) if isinstance(group := getattr(mesh, f.name), Group)}
        for event in trace.events:  # The trace has the other threads' too.
            if event.bytes_sent and event.channel == groups[event.axis]._key:
                sent[event.axis] += event.bytes_sent
        host_bytes, offloaded_bytes = offload.host_bytes()
        return DryRun(
            rank=self.rank,
            sizes={axis: group.size for axis, group in groups.items() if axis not in ("dp_cp", "expert_dp")},
            stage_layers=tuple(model.stage_layers),
            bytes_sent={axis: sent[axis] for axis in groups if sent[axis]},
            host_bytes=host_bytes,
            offloaded_bytes=offloaded_bytes,
            **figures,
        )


def _try_stage(
    stage: nn.Module, previous: Tensors | None, microbatch: Tensors, meter: Meter, at_once: Collection[int]
) -> tuple[Tensors, _Costs]:
    """A stage's output for one microbatch, and what each of its passes costs."""
    queue, start = WeightGradQueue(at_once=at_once), meter.flops
    with queue.collecting():
        output = stage(previous, microbatch)
        forward = meter.flops
        roots = [x for x in output.values() if x.requires_grad]
        torch.autograd.backward(roots, [torch.empty_like(x) for x in roots])
    backward = meter.flops
    queue.run()
    stage.zero_grad()
    return output, _Costs(forward - start, backward - forward, meter.flops - backward)


def _like(output: Tensors, *_: object) -> Tensors:
    return {name: torch.empty_like(x, requires_grad=x.requires_grad) for name, x in output.items()}
