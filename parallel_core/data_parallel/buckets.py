"""Flat buffers of parameters and gradients, each sent by one collective, and each parameter's view of one."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from parallel_core._autograd.grad_owners import owner_of, set_owner
from parallel_core._devices import capturing
from parallel_core._geometry.partition import round_up
from parallel_core._weights.partial_grads import sum_partial_boxes
from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter
from parallel_core.comm.pending import Pending
from parallel_core.data_parallel.copies import Placement
from parallel_core.data_parallel.grad_edits import GradEdits, StepEdits, VisibleGrad
from parallel_core.data_parallel.markers import Marker
from parallel_core.errors import ConfigError, InputError
from parallel_kernels.optimizers import ALIGNMENT  # GPU matmuls leave their fast paths without it, too.


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Bucket:
    """Parameters of one dtype, device and data group, side by side. Each rank of the group has an equal share.

    Attributes:
        values: The parameters' own memory.
        grads: Their gradients, in at least fp32. After the reduction only `owned` is meaningful.
        share: This rank's 1/n of the elements.
        owned: The elements that this rank steps: its share, or all of them if the state is not sharded.
        masters: Their weights in at least fp32: a copy, or part of `values` if those are wide enough.
        position: The index in the model of its first parameter, which is about when forward needs it.
        captured: A CUDA graph has recorded a backward pass into it, and no step yet.
        late: Its gradients are not complete until the last backward has ended.
    """

    def __init__(
        self, placements: Sequence[Placement], position: int, edits: StepEdits, *, sharded: bool
    ) -> None:
        like, self.group = placements[0].held.tensor, placements[0].data_group
        self.position, self.sharded, self.edits = position, sharded, edits
        rooms, size = [], 0
        for each in placements:
            rooms.append(range(size, size + each.extent))
            size = round_up(rooms[-1].stop, ALIGNMENT)
        length = round_up(size, ALIGNMENT * self.group.size) // self.group.size
        self.values = torch.zeros(length * self.group.size, dtype=like.dtype, device=like.device)
        self.grads = torch.zeros_like(self.values, dtype=_wide(like.dtype))
        self.share = range(self.group.rank * length, (self.group.rank + 1) * length)
        self.owned = self.share if sharded else range(len(self.values))
        self.owned_values = self.values[self.owned.start : self.owned.stop]
        self.owned_grads = self.grads[self.owned.start : self.owned.stop]
        self.masters = self.owned_values.to(self.grads.dtype)
        self.has_masters = self.masters is not self.owned_values
        self.views = [BucketView(each, self, room) for each, room in zip(placements, rooms, strict=True)]
        self.late = any(view.partial_boxes or view.placement.tied for view in self.views)
        self.reduction: Pending[Tensor] | None = None
        self.gather: Pending[Tensor] | None = None
        self.compiled = self.captured = False

    @staticmethod
    def clip(elements: range, bounds: range) -> range:
        """The part of `elements` inside `bounds`. If there is none, an empty range that lies inside them."""
        start = min(max(elements.start, bounds.start), bounds.stop)
        return range(start, max(start, min(elements.stop, bounds.stop)))

    def start_reduction(self) -> None:
        for view in self.views:
            view.seal()
        if self.sharded and self.group.size > 1:
            self.reduction = reduce_scatter(self.grads, self.group, out=self.owned_grads)
        else:
            self.reduction = all_reduce(self.grads, self.group)

    def refresh_masters(self) -> None:
        """Adopt weights that were changed from outside. Values are compared, as `.data` leaves no other trace."""
        if self.has_masters:
            unchanged = self.masters.to(self.values.dtype) == self.owned_values
            torch.where(unchanged, self.masters, self.owned_values, out=self.masters)

    def start_gather(self) -> None:
        """Send the stepped weights to the other ranks."""
        if self.sharded and self.group.size > 1:
            self.gather = all_gather(self.owned_values, self.group, out=self.values)


def make_buckets(
    placements: Mapping[int, Placement],
    edits: StepEdits,
    *,
    limit: int,
    sharded: bool,
    apart: Container[Tensor],
) -> list[Bucket]:
    """Buckets of about `limit` bytes of gradients, for parameters that are keyed by their index in the model.

    Those in `apart` share no bucket with the others.
    """
    filling: dict[object, list[int]] = {}
    room: dict[object, int] = {}
    full = []
    for index, each in reversed(list(placements.items())):
        tensor, record = each.held.tensor, each.held.sharding
        kind = (record.expert, tensor.dtype, tensor.device, bool(record._partial_boxes), *each.sharers)
        kind += (tensor in apart,)
        filling.setdefault(kind, []).insert(0, index)
        room[kind] = room.get(kind, limit) - each.extent * _wide(tensor.dtype).itemsize
        if room[kind] <= 0:
            full.append(filling.pop(kind))
            del room[kind]
    return [
        Bucket([placements[index] for index in members], members[0], edits, sharded=sharded)
        for members in (*full, *filling.values())
    ]


class BucketView:
    """Keeps a parameter's values and gradient in a bucket. It is the parameter's `GradOwner`.

    `parameter.grad` says whether there is a gradient, so `model.zero_grad()` and assignments to it keep their
    meaning. It is the bucket's own memory where that holds the gradient in the parameter's dtype. Elsewhere it
    is a marker that reads as NaN and can be zeroed or scaled as a whole, but not edited.

    Attributes:
        room: Its elements in the bucket, with the padding around them, which is zeros that nothing writes to.
        span: The elements of the flattened parameter that this rank steps.
        in_share: Its elements in the bucket that lie in this rank's share.
        shard: What the inner optimizer steps: their master weights, with any padding around them.
        partial_boxes: The boxes whose sum over tp waits for the step.
        final: The gradient may be on its way to other ranks, and can take no more.
        used: Some data rank had a gradient at the last step.
    """

    def __init__(self, placement: Placement, bucket: Bucket, room: range) -> None:
        self.placement, self.bucket = placement, bucket
        self.name, self.parameter = placement.held.name, placement.held.tensor
        self.room = range(room.start, round_up(room.stop, ALIGNMENT))
        self.start = start = room.start + placement.lead
        shape, stop = self.parameter.shape, start + self.parameter.numel()
        self.values, self.grad = (flat[start:stop].view(shape) for flat in (bucket.values, bucket.grads))
        stepped = bucket.clip(room if bucket.sharded else range(start, stop), bucket.owned)
        mine = bucket.clip(range(start, stop), stepped)
        self.span = range(mine.start - start, mine.stop - start) if mine else range(0)
        self.in_share = bucket.clip(range(start, stop), bucket.share)
        self._unpadded = slice(mine.start - stepped.start, mine.stop - stepped.start)
        self.shard = bucket.masters[stepped.start - bucket.owned.start : stepped.stop - bucket.owned.start]
        self.shard_grad = bucket.grads[stepped.start : stepped.stop]
        if not bucket.sharded:
            self.shard, self.shard_grad = self.shard.view(shape), self.grad

        # The pipeline sums a tied weight's buffer across stages, so all of its gradient must be in there.
        self.partial_boxes = [] if placement.tied else placement.held.sharding._partial_boxes
        self._partials: list[Tensor] = []
        self.edits = GradEdits(self, bucket.group, bucket.edits)
        self._marker = Marker(self.values, self.edits)
        self._visible = self.grad.dtype == self.values.dtype and not self.partial_boxes
        # `.data` has a version counter of its own, which tells this parameter's writes from its neighbours'.
        self._watched = VisibleGrad.of(self.grad.data, self.edits) if self._visible else None
        self._holds = 0
        self._hook: RemovableHandle | None = None
        self.final = self.used = False
        self.on_finish: Callable[[BucketView], None] = lambda view: None
        self.on_hold: Callable[[], None] = lambda: None
        self.close_optimizer: Callable[[], object] = lambda: None

    def attach(self) -> None:
        """Move the parameter into the bucket and start to take its gradients."""
        if self._hook is not None:  # A trip to another dtype or device gives the parameter a new node.
            self._hook.remove()
        self.values.copy_(self.parameter.detach())
        self.parameter.data = self.values
        # A layer that calls `accumulate` gives autograd no gradient, but this node runs all the same.
        # The node exists only while someone refers to it, and outlasts a time in which the parameter is frozen.
        trained = self.parameter.requires_grad
        self._node = torch.autograd.graph.get_gradient_edge(self.parameter.requires_grad_()).node
        self.parameter.requires_grad_(trained)
        self._hook = self._node.register_prehook(self._after_backward)
        set_owner(self.parameter, self)

    def detach(self) -> None:
        """Hand the parameter back to autograd."""
        if self._hook is not None:
            self._hook.remove()
        if owner_of(self.parameter) is self:
            set_owner(self.parameter, None)
            self.clear()

    def is_displaced(self) -> bool:
        """Whether other values were assigned to `parameter.data`. A parameter that has left is refused."""
        parameter, values = self.parameter, self.values
        if any(owner._parameters.get(name) is not parameter for owner, name in self.placement.held.places):
            change = "was replaced by another Parameter, as FSDP2 and load_state_dict(assign=True) do,"
        elif (parameter.dtype, parameter.device, parameter.shape) != (
            values.dtype,
            values.device,
            values.shape,
        ):
            change = f"became {parameter.dtype} {tuple(parameter.shape)} on {parameter.device}"
        else:
            return parameter.data_ptr() != values.data_ptr() or not parameter.is_contiguous()
        raise ConfigError(
            f"{self.name} {change} after the optimizer was built. Cast, move and wrap the model first, and "
            "load weights in place. With FSDP2, use a plain optimizer."
        )

    def unpadded(self, state: Tensor) -> Tensor:
        """The elements of `span`, flat, in a tensor shaped as `shard`."""
        return state.detach().view(-1)[self._unpadded]

    def sync_grad(self) -> bool:
        """Apply what the caller did to `parameter.grad`, and say whether there is a gradient."""
        grad = self.parameter.grad
        if grad is None:
            self._partials = []
            self.edits.reset()
            return False
        if grad is self._watched and not self.final:
            return True
        marked = grad is self._marker.tensor
        if marked and not self._marker.touched:
            return True
        if marked and not self._marker.zeroed:
            self._marker.fresh()
            raise InputError(
                f"The .grad of {self.name} was written to, but it is only a placeholder for a gradient that "
                "the optimizer keeps, and the write was not applied. Edit gradients in parameter.register_hook()."
            )
        if marked and self.final:
            self.parameter.grad = None
            return False
        if marked or grad.is_sparse or not grad.is_set_to(self.grad):
            self._require_open()
            self._partials = []
            self.edits.reset() if marked else self.edits.assigned()
            self.grad.zero_() if marked else self.grad.copy_(grad.detach().to_dense())
            self._show()
        return True

    def _show(self) -> None:
        shared = (
            self.bucket.edits
        )  # In one process and with no scale, every edit means what it does in torch.
        if self._watched is not None and (shared.distributed or shared.scaled):
            shown: Tensor = self._watched
        else:  # An alias, so that an assignment to `.grad.data` can't lead this view away from its bucket.
            shown = self.grad.detach() if self._visible else self._marker.fresh()
        try:
            self.parameter.grad = shown
        except RuntimeError:
            self.is_displaced()  # If the parameter was cast or moved, this says so and what to do.
            raise

    def parts(self) -> list[Tensor]:
        """The tensors that hold the gradient so far, for a caller that scales it."""
        return [self.grad, *self._partials] if self.sync_grad() else []

    def buffer(self) -> Tensor:
        self._require_open()
        if not self.sync_grad():
            self.grad.zero_()
            self._show()
        return self.grad

    def claim(self) -> Tensor | None:
        self._require_open()
        if self.sync_grad():
            return None
        self._show()
        return self.grad

    def hold(self) -> None:
        self._require_open()
        self._holds += 1
        self.on_hold()

    def release(self) -> None:
        self._holds = max(self._holds - 1, 0)
        if not self._holds:
            self.on_finish(self)

    def partial_buffers(self, places: Sequence[Hashable]) -> list[Tensor] | None:
        if places != [box._place for box in self.partial_boxes]:
            return None
        self.buffer()  # This drops the partial sums of a gradient that the caller has discarded.
        return self.partials()

    def partials(self) -> list[Tensor]:
        """This rank's part of the gradient of each of `partial_boxes`."""
        self._partials = self._partials or [self.grad.new_zeros(box.size) for box in self.partial_boxes]
        return self._partials

    def read(self, *, to_sum: bool) -> Tensor:
        bucket, grad = self.bucket, torch.zeros_like(self.grad)
        if bucket.reduction is not None:
            if not to_sum and bucket.group.size > 1:
                raise InputError(
                    f"This rank's own gradient of {self.name} is gone: last_backward() has summed it with the "
                    "other data ranks'. Pass mesh= to read the sum."
                )
            bucket.reduction.wait()
            mine = self.in_share
            summed = bucket.grads[mine.start : mine.stop]
            grad.view(-1)[mine.start - self.start : mine.stop - self.start] = summed
            return grad
        if self.sync_grad():
            grad.copy_(self.grad)
        parts = [(box, part.clone()) for box, part in zip(self.partial_boxes, self.partials(), strict=True)]
        sum_partial_boxes(parts)
        for box, part in parts:
            box.view(grad).add_(part)
        return grad

    def seal(self) -> None:
        """Leave this rank's whole contribution in the buffer, once `partials` have been summed over tp."""
        if self.sync_grad():
            for box, part in zip(self.partial_boxes, self._partials, strict=False):
                box.view(self.grad).add_(part)
            self.parameter.grad = self._marker.fresh()
        else:
            self.grad.zero_()
        self._partials, self.final = [], True

    def clear(self) -> None:
        self.parameter.grad = None
        self.edits.reset()
        self._partials, self._holds, self.final = [], 0, False

    def _after_backward(self, grads: tuple[Tensor | None, ...]) -> tuple[None]:
        """Runs after the last use of the parameter. `grads` has what did not come through `accumulate`."""
        self._require_open()
        self.bucket.captured = self.bucket.captured or capturing()
        if (grad := grads[0]) is not None:
            if self.sync_grad() or grad.is_sparse:
                self.buffer().add_(grad.detach())
            else:
                self.grad.copy_(grad.detach())
                self._show()
        if not self._holds:
            self.on_finish(self)
        return (None,)

    def _require_open(self) -> None:
        if self.final:
            raise InputError(
                f"{self.name} got a gradient after last_backward() had sent it to the other ranks. Put only "
                "the step's last backward pass in that context, and follow it with optimizer.step() or "
                "optimizer.zero_grad(). With reentrant checkpointing of shared weights, leave the context out."
            )


def reattach(views: Sequence[BucketView]) -> None:
    """Adopt values that were assigned to `parameter.data`. They may be views of the buckets themselves."""
    for view in views:
        view.parameter.data = view.parameter.detach().clone()
    for view in views:
        view.attach()
