"""Whole logical tensors out of, and into, a sharded module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.dtensors import is_dtensor, local_part
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors, spread_groups
from parallel_core._weights.sharding import Box
from parallel_core.comm.collectives import all_reduce, broadcast
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.pending import as_bytes
from parallel_core.comm.values import gather_bytes, gather_values
from parallel_core.errors import CheckpointError, LayoutError


class _Piece(NamedTuple):
    box: Box
    values: Tensor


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
    for entry in held:
        _require_values(entry)
    for entry in held:
        for box in entry.sharding.boxes:
            box.view(entry.local).copy_(tensors[box.name].detach()[box.slices])


def summarize(problems: Sequence[str], most: int = 8) -> str:
    more = f"; and {len(problems) - most} more" if len(problems) > most else ""
    return "; ".join(problems[:most]) + more


def _require_values(entry: ShardedTensorInfo) -> None:
    if entry.tensor.is_meta:
        raise CheckpointError(
            f"{entry.name} is on the meta device. Call pc.initialize(module, seed=...) first."
        )


def _gather_module(
    module: nn.Module, held: list[ShardedTensorInfo], read: Callable[[ShardedTensorInfo], Tensor]
) -> dict[str, Tensor]:
    whole: dict[str, Tensor] = {}
    for entry in held:
        _require_values(entry)
        whole.update(gather_logical(entry, read(entry)))
    for group in spread_groups(module):
        whole = dict(_share_layers(whole, group))
    return whole


def gather_logical(entry: ShardedTensorInfo, local: Tensor) -> dict[str, Tensor]:
    """Collective over the record's groups. The whole logical tensors of which `local` holds boxes."""
    pieces = [_Piece(box, box.view(local).cpu()) for box in entry.sharding.boxes]
    for group in entry.sharding.split_over:
        pieces = _gather_pieces(pieces, local.dtype, group)
    whole: dict[str, Tensor] = {}
    filled: dict[str, dict[Any, int]] = {}
    for box, values in pieces:
        if box.name not in whole:
            whole[box.name], filled[box.name] = values.new_empty(box.shape), {}
        whole[box.name][box.slices] = values
        filled[box.name][box.start, box.size] = values.numel()
    for name, tensor in whole.items():
        if sum(filled[name].values()) != tensor.numel():
            raise LayoutError(
                f"The ranks' boxes of {name} hold {sum(filled[name].values())} of its {tensor.numel()} "
                "elements. Check its Sharding, and that split_over names every group that splits it."
            )
    return whole


def _gather_pieces(pieces: list[_Piece], dtype: torch.dtype, group: Group) -> list[_Piece]:
    if group.size == 1:
        return pieces
    layouts = gather_values([[box.name, box.shape, box.start, box.size] for box, _ in pieces], group)
    data = [as_bytes(values.contiguous()) for _, values in pieces]
    gathered = []
    blobs = gather_bytes(torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *data]), group)
    for layout, blob in zip(layouts, blobs, strict=True):
        offset = 0
        for name, shape, start, size in layout:
            values = torch.empty(size, dtype=dtype, device="cpu")
            as_bytes(values).copy_(blob[offset : offset + values.nbytes])
            offset += values.nbytes
            gathered.append(_Piece(Box(tuple(shape), tuple(start), tuple(size), name=name), values))
    return gathered


def _share_layers(mine: dict[str, Tensor], group: Group) -> Iterator[tuple[str, Tensor]]:
    """Each rank's tensors in turn. A name that several ranks hold comes from the first."""
    index = [[name, tensor.shape, str(tensor.dtype).removeprefix("torch.")] for name, tensor in mine.items()]
    seen = set()
    for source, theirs in enumerate(gather_values(index, group)):
        for name, shape, dtype in theirs:
            if name not in seen:
                seen.add(name)
                own = source == group.rank
                tensor = mine[name] if own else torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                yield name, broadcast(tensor, group, source=source).wait()
