"""The stages and calls that `Pipeline` can't serve, each with what to do instead."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from parallel_core._devices import to_device
from parallel_core._weights.ddp import wrapped_in_ddp
from parallel_core._weights.dtensors import fsdp_groups
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, InputError, LayoutError
from parallel_core.pipeline_parallel.schedules.named import placement_of
from parallel_core.pipeline_parallel.schedules.schedule import Schedule
from parallel_kernels.checks import check_values

_NO_DDP = (
    "DistributedDataParallel needs each forward to be followed by its own backward, which a pipeline does not do, so "
    "it would reduce no gradient. Use data_parallel.DistributedOptimizer in its place."
)


def check_step(scale: object) -> None:
    if not isinstance(scale, Tensor | int | float) or (isinstance(scale, Tensor) and scale.ndim):
        raise InputError(f"scale must be a number or a scalar tensor, but is {scale!r}.")
    if torch.is_inference_mode_enabled():
        raise InputError("step can make no gradients in inference mode. Leave that mode, or use evaluate().")


def check_fsdp_count(stages: nn.Module, microbatches: int, device: torch.device) -> None:
    """Collective. FSDP2 communicates for each microbatch, so one more would pair with the others' next step."""
    if not (groups := fsdp_groups(stages)):
        return
    bounds = to_device(torch.tensor([microbatches, -microbatches], device="cpu"), device)
    for group in groups:
        bounds = all_reduce(bounds, group, op="max").wait()
    message = "Under FSDP2 all data ranks need the same number of microbatches. Fill up with ones of no rows."
    check_values(bounds.sum() == 0, message)


def check_stages(stages: Mapping[int, nn.Module], schedule: str | Schedule, group: Group) -> tuple[int, ...]:
    """Returns the placement."""
    if (
        not isinstance(stages, Mapping)
        or not stages
        or not all(isinstance(m, nn.Module) for m in stages.values())
    ):
        raise ConfigError("stages must be a dict from stage id to nn.Module, with at least one entry.")
    placement = placement_of(schedule, group.size, len(stages) if isinstance(schedule, str) else None)
    mine = [stage for stage, holder in enumerate(placement) if holder == group.rank]
    if set(stages) != set(mine):
        raise LayoutError(
            f"Under {schedule!r}, pipeline rank {group.rank} of {group.size} holds stages {mine}, but it was given "
            f"{list(stages)}. Build those that stage_ids lists."
        )
    parts = (part for stage in stages.values() for part in stage.modules())
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in parts):
        raise ConfigError(_NO_DDP)
    return placement


def refuse_ddp(parts: Iterable[nn.Module]) -> None:
    """A DDP around the stages' modules is never called, so it would reduce nothing."""
    if any(map(wrapped_in_ddp, parts)):
        raise ConfigError(_NO_DDP)
