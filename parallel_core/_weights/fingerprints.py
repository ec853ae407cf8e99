"""A few numbers for each tensor, which tell whether its copies on other ranks are the same but for rounding.

Equal bits are too much to ask: a GPU's atomic sums, or a vectorised step over tensors of different lengths, may round
copies differently. So a fingerprint is a handful of sums over all the elements, and a bound on their rounding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.boxes import Box
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core._weights.state import summarize
from parallel_core.comm.checks import Report
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh

_SUMS = 11  # A prime, since a gradient may add up to zero down the columns of a matrix.
_WIDTH = _SUMS * 373
_CHUNK = _WIDTH * 1024  # Some devices convert all of an input before they sum it.

STAGE_AXES = ("dp_cp", "expert_dp", "tp", "expert_tp", "ep")
_ONE_SIDED = "they were loaded, drawn or edited on some ranks only"
_UNSUMMED = (
    "Likely nothing sums their gradients, so each rank trains a model of its own: step with "
    "data_parallel.DistributedOptimizer, or wrap all of the model in DDP or FSDP2 over mesh.dp_cp. Or the ranks use "
    f"different rates, or {_ONE_SIDED}."
)
_UNEQUAL_STEPS = (
    "Likely each rank scaled its gradients by what it holds, as torch's clip_grad_norm_ and GradScaler do: use "
    "data_parallel.clip_grad_norm_, or DistributedOptimizer. Or the ranks use different rates, or a module of yours "
    f"sees only this rank's tokens and declares no partial_over, or {_ONE_SIDED}."
)
_SUMMED = (
    f"Likely {_ONE_SIDED}, or the optimizer was not given them, or a module of yours sees only this rank's tokens "
    "and declares no partial_over, or ranks of one data rank took different samples."
)


def fingerprint(x: Tensor, steps: int = 1) -> list[float]:
    """How far rounding may have moved the sums in so many steps, and then the sums."""
    wide = torch.float64 if x.dtype == torch.float64 or not x.is_floating_point() else torch.float32
    flat = (torch.view_as_real(x) if x.is_complex() else x).flatten()
    whole = len(flat) - len(flat) % _WIDTH
    columns = flat.new_zeros(_WIDTH, dtype=wide)
    columns[: len(flat) - whole] = flat[whole:]
    for start in range(0, whole, _CHUNK):
        rows = flat[start : min(start + _CHUNK, whole)].view(-1, _WIDTH)
        columns += (rows.float() if x.element_size() == 1 else rows).sum(0, dtype=wide)
    values = _torch.uncounted_numpy(columns.cpu()).astype(float)
    # Any element may be off by a few roundings of the update, and a few by a step of their own coarser type.
    noise = 16 * torch.finfo(wide).eps * math.sqrt(steps * float(values @ values))
    if x.is_floating_point():
        noise += 2 * torch.finfo(x.dtype).eps * float(abs(values).max())
    return [noise, *values.reshape(-1, _SUMS).sum(0).tolist()]


def differ(ours: list[float], theirs: list[float]) -> bool:
    finite = [math.isfinite(each[0]) for each in (ours, theirs)]
    if not all(finite):
        return any(finite)
    return math.dist(ours[1:], theirs[1:]) > max(ours[0], theirs[0])


def may_drift(module: nn.Module) -> bool:
    return vars(module).get("_may_drift", False)


def compared_tensors(module: nn.Module) -> list[ShardedTensorInfo]:
    """The parameters, and the buffers that the library keeps. Other buffers, as batch norm's, are each rank's own."""
    return [
        held
        for held in held_tensors(module)
        for owner in [held.places[0][0]]
        if held.persistent and not may_drift(owner) and not held.tensor.is_meta
        if isinstance(held.tensor, nn.Parameter) or hasattr(type(owner), "shardings")
    ]


def copy_reports(
    module: nn.Module,
    mesh: Mesh,
    axes: Iterable[str] = (*STAGE_AXES, "pp"),
    *,
    steps: int,
    when: str = "",
    frozen: bool = True,
) -> dict[str, Report]:
    """A report for each set of ranks that holds copies along one of the mesh's `axes`.

    `when` goes into the message. Without `frozen`, only trained tensors are read.
    """
    groups = {axis: group for axis in axes if (group := getattr(mesh, axis)).size > 1}
    if not groups:
        return {}
    tied = {name for part in module.modules() if hasattr(type(part), "_tied") for name in part._tied()}  # type: ignore[operator]
    topics: dict[tuple[str, str], dict[str, list[float]]] = {}
    for held in compared_tensors(module):
        for box in held.sharding.boxes if frozen or held.tensor.requires_grad else ():
            if holders := list(_holders(held, box, groups, tied)):
                values = fingerprint(box.view(held.local), steps)
                for topic in holders:
                    topics.setdefault(topic, {})[f"{box.name} {box.start} {box.size}"] = values

    def report(axis: str, values: Mapping[str, Any]) -> Report:
        def judge(ranks: dict[int, Mapping[str, Any]]) -> str | None:
            ours, theirs = ranks.values()
            keys = [key for key, value in ours.items() if key in theirs and differ(value, theirs[key])]
            if not keys:
                return None
            if any(map(owner_of, module.parameters())):
                habit = _SUMMED
            else:
                habit = _UNSUMMED if axis in ("cp", "dp_cp", "expert_dp") else _UNEQUAL_STEPS
            names = summarize([key.split(" (")[0] for key in keys])
            return (
                f"Ranks {min(ranks)} and {max(ranks)} of mesh.{axis} have drifted apart{when}. Their copies differ in "
                f"{names}. {habit} If they should differ, call pc.allow_drift(model)."
            )

        return Report(values, judge)

    return {
        f"{axis}/{groups[axis].ranks[0]}/{which}": report(axis, values)
        for (axis, which), values in topics.items()
    }


def _holders(
    held: ShardedTensorInfo, box: Box, groups: Mapping[str, Group], tied: set[str]
) -> Iterator[tuple[str, str]]:
    """Each axis along which the box may have copies, and a label that just the ranks with such a copy share."""
    record = held.sharding
    own = ("expert_tp", "ep", "expert_dp") if record.expert else ("tp", "cp", "dp_cp")
    for axis, group in groups.items():
        if axis == "pp" and box.name in tied:
            yield axis, box.name
        if axis not in own or not all(box.size):
            continue
        split = max((len(set(each.ranks) & set(group.ranks)) for each in record.split_over), default=1)
        if split == 1:
            yield axis, ""
        elif split < group.size or box.partial_over is not None or (box.size == box.shape and axis != "ep"):
            yield axis, str(box.start)  # Hybrid sharding, or key/value heads that several ranks hold.
