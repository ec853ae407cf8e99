"""The global gradient norm, in which each logical element counts once however many ranks hold it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.boxes import Box
from parallel_core._weights.dtensors import holders, is_dtensor, is_first_replica, local_part, narrow
from parallel_core._weights.logical import ShardedTensorInfo
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.mesh import Mesh
from parallel_core.data_parallel.buckets import Bucket
from parallel_core.data_parallel.copies import data_group_of, flat_offset
from parallel_core.data_parallel.counted import map_counted
from parallel_core.data_parallel.validation import mesh_or_single, require_max_norm
from parallel_core.errors import ConfigError, LayoutError
from parallel_kernels.hardware import capabilities

_DOT_LENGTH = 1 << 18  # A longer fp32 sum loses digits, and how many would depend on the layout.


def global_norm(pieces: Sequence[Tensor], mesh: Mesh, *, copies: Sequence[Tensor] = ()) -> Tensor:
    """Collective. The norm of all ranks' pieces together, as a float64 scalar on the mesh's device.

    `copies` are counted on another rank, so here they count only if they are not finite.
    """
    total = sum_of_squares(pieces, mesh.device)
    if copies:
        uncounted = sum_of_squares(copies, mesh.device)
        total += uncounted.masked_fill(uncounted.isfinite(), 0)
    return all_reduce(total, mesh.world).wait().sqrt()


def _by_dot(piece: Tensor) -> bool:
    """A CPU's dot product is several times faster than its norm, and a GPU takes many norms in one kernel."""
    return not (capabilities(piece.device).gpu or piece.is_meta)


def _alike(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """A foreach operator makes a launch for each tensor unless all are dense, and of one type and device."""
    lists: dict[object, list[Tensor]] = {}
    for x in tensors:
        lists.setdefault((x.dtype, x.device, not x.is_sparse and x.is_contiguous()), []).append(x)
    return list(lists.values())


def sum_of_squares(pieces: Sequence[Tensor], device: torch.device) -> Tensor:
    squares = [torch.zeros((), device=device)]
    for piece in pieces:
        if _by_dot(piece):
            flat = piece.reshape(-1).to(torch.promote_types(piece.dtype, torch.float32))
            squares += [torch.dot(part, part).to(device) for part in flat.split(_DOT_LENGTH)]
    for some in _alike(piece for piece in pieces if not _by_dot(piece)):
        norms = _torch.foreach_norm(some, 2, dtype=torch.promote_types(some[0].dtype, torch.float32))
        squares.append(torch.stack(norms).double().square().sum())
    return torch.stack([square.double() for square in squares]).sum()


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What `torch.nn.utils.clip_grad_norm_` multiplies by."""
    return (max_norm / (norm + 1e-6)).clamp(max=1)


class CountedShare:
    """The elements of this rank's share of a bucket that count: no copies, and no padding.

    Attributes:
        copies: The share's part of each parameter that has elements which count elsewhere.
    """

    def __init__(self, bucket: Bucket) -> None:
        runs: list[range] = []
        self._masked: list[tuple[Tensor, Tensor]] = []
        self.copies: list[Tensor] = []
        previous_end = None
        for view in bucket.views:
            shape, start = view.values.shape, view.start
            views = [(box, box.view(view.grad)) for box in view.placement.counted if all(box.size)]
            mine = view.in_share
            if mine and len(view.placement.counted) < len(view.placement.held.declared.boxes):
                self.copies.append(bucket.grads[mine.start : mine.stop])
            if not all(view.is_contiguous() for _, view in views):
                mask = torch.zeros_like(view.grad, dtype=torch.bool)
                for box, _ in views:
                    box.view(mask).fill_(True)
                mask = mask.view(-1)[mine.start - start :][: len(mine)].clone()
                self._masked.append((bucket.grads[mine.start : mine.stop], mask))
                views = []
            for at, size in sorted((start + flat_offset(box, shape), view.numel()) for box, view in views):
                # Between two parameters the bucket holds zeros, so a run may cross from one to the next.
                joins = runs and runs[-1].stop == (previous_end if at == start else at)
                runs.append(range(runs.pop().start if joins else at, at + size))
            previous_end = start + shape.numel()
        clipped = (bucket.clip(run, bucket.share) for run in runs)
        self._runs = [bucket.grads[run.start : run.stop] for run in clipped if run]

    def pieces(self) -> list[Tensor]:
        return [*self._runs, *(torch.where(mask, grads, 0) for grads, mask in self._masked)]


def norm_of_shares(shares: Sequence[CountedShare], mesh: Mesh, *, sound: bool) -> Tensor:
    """Collective. The norm of the reduced gradients in all ranks' buckets; NaN unless they are `sound` on all."""
    pieces = [piece for share in shares for piece in share.pieces()]
    if not sound:
        pieces.append(torch.full((1,), math.nan, device=mesh.device))
    return global_norm(pieces, mesh, copies=[copy for share in shares for copy in share.copies])


def _counted_grads(mesh: Mesh, held: ShardedTensorInfo, counted: list[Box]) -> list[Tensor]:
    tensor, data_group = held.tensor, data_group_of(held, mesh)
    if owner_of(tensor) is not None:
        raise ConfigError(
            f"A DistributedOptimizer keeps the gradient of {held.name}. Give it max_grad_norm=, and read its "
            "grad_norm after step()."
        )
    first = data_group.rank == 0
    if is_dtensor(tensor):
        if holders(tensor) != list(data_group.ranks):
            raise LayoutError(
                f"{held.name} is a DTensor over ranks {holders(tensor)}, but the mesh's data ranks are "
                f"{list(data_group.ranks)}. Call fully_shard on those ranks."
            )
        first = is_first_replica(tensor)
    if tensor.grad is None or not first:
        return []
    record = narrow(held.name, tensor, replace(held.declared, boxes=tuple(counted)))
    return [box.view(local_part(tensor.grad).to_dense()) for box in record.boxes if all(box.size)]


def grad_norm(module: nn.Module, *, mesh: Mesh | None) -> Tensor:
    """Collective. The 2-norm that the module's gradients would have in one process.

    It is for users of plain optimizers, and does not make the host wait for the device.

    Args:
        module: Any module or pipeline. With several data ranks its gradients must have been reduced over
            them already, as DDP and FSDP2 do.
        mesh: Its layout, or `None` for one process.

    Returns:
        A float64 scalar, the same on every rank.
    """
    mesh = mesh_or_single(mesh, module)
    grads = map_counted(module, mesh, partial(_counted_grads, mesh))
    return global_norm([piece for pieces in grads for piece in pieces], mesh)


def clip_grad_norm_(module: nn.Module, max_norm: float, *, mesh: Mesh | None) -> Tensor:
    """Collective. Scale the gradients down so that their `grad_norm` is at most `max_norm`.

    Returns:
        The norm before clipping. If it is not finite, neither are the gradients afterwards, as in torch.
    """
    require_max_norm("max_norm", max_norm)
    norm = grad_norm(module, mesh=mesh)
    grads = [local_part(parameter.grad) for parameter in module.parameters() if parameter.grad is not None]
    if max_norm < math.inf:
        factor = clip_factor(norm, max_norm)
        for some in _alike(grads):  # The factor must be of their type too.
            _torch.foreach_mul_(some, factor.to(some[0].device, some[0].dtype))
    return norm
