"""Whole logical tensors out of, and into, a sharded module."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from parallel_core._autograd.grad_owners import owner_of
from parallel_core._devices import HOST
from parallel_core._weights.dtensors import is_dtensor, local_part
from parallel_core._weights.gathering import Gatherer, Part, parts_of, require_values
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors, spread_groups
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import gather_values
from parallel_core.errors import CheckpointError


def full_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """Collective. Every parameter and persistent buffer by logical name, whole, on the CPU of every rank."""
    held = [entry for entry in held_tensors(module) if entry.persistent]
    return _gather_module(module, held, lambda entry: entry.local)


def full_grads(module: nn.Module, *, mesh: Mesh | None = None) -> dict[str, Tensor]:
    """Collective. The gradients, as `full_state_dict` gives the weights.

    Frozen parameters are left out, and one that has no gradient yet gives zeros. With a mesh, the gradients
    of the data ranks are added up, unless FSDP2 has reduced them already; under DDP, pass none. The module's
    own gradients are not changed.
    """
    trained = [entry for entry in held_tensors(module) if entry.tensor.requires_grad]
    return _gather_module(module, trained, lambda entry: local_grad(entry, mesh))


def local_grad(entry: ShardedTensorInfo, mesh: Mesh | None) -> Tensor:
    """Collective. The gradient of `entry.local`, wherever it is kept; with a mesh, summed over the data ranks."""
    if (owner := owner_of(entry.tensor)) is not None:
        grad = owner.read(to_sum=mesh is not None)
    else:
        grad = torch.zeros_like(entry.local) if entry.tensor.grad is None else local_part(entry.tensor.grad)
    if mesh is None or is_dtensor(entry.tensor):
        return grad
    group = mesh.expert_dp if entry.sharding.expert else mesh.dp_cp
    return all_reduce(grad.clone(memory_format=torch.contiguous_format), group).wait()


def load_full_state_dict(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy this rank's boxes out of whole logical tensors, which every rank passes.

    Names and shapes are checked before anything changes. A tied weight is read from its first name. The call
    is collective only if ranks hold different layers or experts.
    """
    held = [entry for entry in held_tensors(module) if entry.persistent]
    shapes = {box.name: list(box.shape) for entry in held for box in entry.declared.boxes}
    aliases = [name for entry in held for name in entry.aliases]
    experts = [group for entry in held if entry.sharding.expert for group in entry.declared.split_over]
    spread = spread_groups(module)
    for groups in (dict.fromkeys(experts), spread):
        for group in groups:
            for their_shapes, their_aliases in gather_values([shapes, aliases], group):
                shapes |= their_shapes
                aliases = list({*aliases, *their_aliases})
    problems = [f"{name} is missing" for name in shapes if name not in tensors]
    problems += [
        f"{name} is not in the module" for name in tensors if name not in shapes and name not in aliases
    ]
    problems += [
        f"{name} has shape {list(tensors[name].shape)}, not {shape}"
        for name, shape in shapes.items()
        if name in tensors and list(tensors[name].shape) != shape
    ]
    if problems:
        raise CheckpointError(f"The tensors do not fit the module: {summarize(problems)}.")
    require_values(held)
    for entry in held:
        for box in entry.sharding.boxes:
            box.view(entry.local).copy_(tensors[box.name].detach()[box.slices])


def summarize(problems: Sequence[str], most: int = 8) -> str:
    more = f"; and {len(problems) - most} more" if len(problems) > most else ""
    return "; ".join(problems[:most]) + more


def _gather_module(
    module: nn.Module, held: list[ShardedTensorInfo], read: Callable[[ShardedTensorInfo], Tensor]
) -> dict[str, Tensor]:
    require_values(held)
    whole: dict[str, Tensor] = {}
    for groups, entries in itertools.groupby(held, lambda entry: entry.sharding.split_over):
        whole |= _gather_all([part for entry in entries for part in parts_of(entry, read(entry))], groups)
    if stages := spread_groups(module):
        whole = _gather_all(
            [Part(name, tuple(t.shape), (0,) * t.ndim, t) for name, t in whole.items()], stages
        )
    return whole


def _gather_all(parts: list[Part], groups: Sequence[Group]) -> dict[str, Tensor]:
    gatherer, whole = Gatherer(parts, groups, HOST), {}
    for name, shape in gatherer.shapes.items():
        whole[name] = torch.empty(shape, dtype=gatherer.dtypes[name], device=HOST)
        gatherer.gather(name, whole[name])
    return whole
