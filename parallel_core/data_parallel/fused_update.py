"""torch's Adam, AdamW and SGD as an update rule that makes one pass over each bucket and reads nothing back."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import HOST, capturing, host_list, to_device
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.data_parallel.torch_update import Make, TorchUpdate
from parallel_core.data_parallel.update import Groups, Shard
from parallel_core.errors import ConfigError
from parallel_kernels import optimizers as kernels
from parallel_kernels.dispatch import Kernel

ADAM_MOMENTS, SGD_MOMENTS = ("exp_avg", "exp_avg_sq"), ("momentum_buffer",)
# With dampening, a buffer of zeros is not the same as none, and the host does not know which a skip has left.
_UNSERVED = ("amsgrad", "differentiable", "dampening")


def has_fused_update(optimizer_class: object, buckets: Sequence[Bucket]) -> bool:
    """A subclass, a patch or a function that makes an optimizer, may step in a way of its own."""
    kind: Any = optimizer_class.func if isinstance(optimizer_class, partial) else optimizer_class
    known = kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    return known and _is_torchs(kind.step) and len({bucket.values.device for bucket in buckets}) == 1


def _is_torchs(step: Any) -> bool:
    """torch wraps `step` itself, so each layer of wrapping is asked where it was written."""
    here = getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.")
    return here and (not hasattr(step, "__wrapped__") or _is_torchs(step.__wrapped__))


class _FlatState:
    """The moments of this rank's part of a bucket, laid out as its masters are."""

    def __init__(self, bucket: Bucket, first_row: int) -> None:
        self.bucket, start = bucket, bucket.owned.start
        rooms = [bucket.clip(view.room, bucket.owned) for view in bucket.views]
        spans = [range(room.start - start, room.stop - start) for room in rooms]
        self.segments = kernels.Segments.of(spans, first_row, bucket.values.device)
        self.moments: dict[str, Tensor] = {}

    def moment(self, name: str, view: BucketView) -> Tensor:
        if name not in self.moments:
            self.moments[name] = torch.zeros_like(self.bucket.masters)
        start = view.shard.storage_offset() - self.bucket.masters.storage_offset()
        return self.moments[name][start : start + view.shard.numel()].view(view.shard.shape)


class FusedUpdate(TorchUpdate):
    """The torch optimizer holds the settings, and its state is views of flat buffers that a kernel steps.

    Whatever else is found in that state is copied in before a step, and what is missing starts from zero. So it
    can be loaded, replaced and deleted as torch's can. While a group has an option that the kernels do not serve,
    the torch optimizer takes the step itself, on the same state.
    """

    def __init__(self, make: Make, groups: Groups, buckets: Sequence[Bucket], device: torch.device) -> None:
        super().__init__(make, groups)
        self._adam = isinstance(self.optimizer, torch.optim.Adam)
        self._device = device
        firsts = itertools.accumulate((len(bucket.views) for bucket in buckets), initial=0)
        self._flats = [_FlatState(bucket, first) for bucket, first in zip(buckets, firsts, strict=False)]
        self._rows = [(flat, view) for flat in self._flats for view in flat.bucket.views]
        self._row_of = {view.shard: row for row, (_, view) in enumerate(self._rows)}
        group_of = {master: index for index, group in enumerate(groups) for master in group["params"]}
        self._groups = [group_of[view.shard] for _, view in self._rows]
        self._group_index = self._upload(self._groups, torch.int64)
        self._steps = torch.zeros(len(self._rows), dtype=torch.float32, device=self._device)
        self._bound: dict[tuple[int, str], tuple[Tensor, int]] = {}
        # What the device was last told, beside its copy.
        self._numbers: list[list[float]] = []
        self._used: list[bool] = []
        self._numbers_table, self._used_mask = self._steps, self._steps.bool()
        self._read_by_graphs: list[Tensor] = []

    def serves(self) -> bool:
        """Whether the next step is the kernels'. They also adopt the weights that were edited from outside."""
        return not any(
            any(group.get(name) for name in _UNSERVED) or isinstance(group.get("momentum"), Tensor)
            for group in self.optimizer.param_groups
        )

    def init_state(self, shards: Sequence[Shard]) -> None:
        if self.serves():
            self._bind([self._row_of[shard.master] for shard in shards])
        else:
            super().init_state(shards)

    def adopt_state(self) -> None:
        """Copy in the state that was just loaded, so that it is not held twice until the next step."""
        if self.serves():
            self._bind([self._row_of[master] for master, state in self.optimizer.state.items() if state])

    @_torch.disable_dynamo
    @torch.no_grad()
    def step(self, shards: Sequence[Shard], *, grad_scale: Tensor, skip: Tensor) -> None:
        if not self.serves():
            return super().step(shards, grad_scale=grad_scale, skip=skip)
        rows = [self._row_of[shard.master] for shard in shards]
        self._bind(rows)
        active = self._mask(rows) & ~to_device(skip, self._device)
        settings, grad_scale = self._settings_table()[self._group_index], to_device(grad_scale, self._device)
        if capturing():
            self._read_by_graphs += [self._numbers_table, self._used_mask]
        return self._launch(rows, settings, grad_scale, active)

    def _launch(self, rows: Sequence[int], settings: Tensor, grad_scale: Tensor, active: Tensor) -> None:
        """Step the parameters in `rows`. `settings` and `active` have a row for each of all the parameters."""
        flats = dict.fromkeys(self._rows[row][0] for row in rows)
        if self._adam:
            table = kernels.adam_coefficients(settings, self._steps.add_(active), grad_scale, active)
            self._pass(kernels.adam_step, ADAM_MOMENTS, table, flats)
        else:
            self._pass(
                kernels.sgd_step, SGD_MOMENTS, kernels.sgd_coefficients(settings, grad_scale, active), flats
            )

    def _pass(
        self, kernel: Kernel, moments: Sequence[str | None], table: Tensor, flats: Iterable[_FlatState]
    ) -> None:
        tables = {torch.float64: table, torch.float32: table.float()}
        for flat in flats:
            bucket = flat.bucket
            weights = bucket.owned_values if bucket.has_masters else None
            state = (bucket.masters, weights, *(flat.moments.get(name) if name else None for name in moments))
            kernels.step_in_place(
                kernel, state, bucket.owned_grads, tables[bucket.grads.dtype], flat.segments
            )

    def _state_names(self, row: int) -> tuple[str, ...]:
        if self._adam:
            return "step", *ADAM_MOMENTS
        return SGD_MOMENTS if self.optimizer.param_groups[self._groups[row]]["momentum"] else ()

    def _bind(self, rows: Sequence[int]) -> None:
        """Make the state of these parameters views of the flat buffers, with the values that it has now."""
        strays = []
        for row in rows:
            for name in self._state_names(row):
                state = self.optimizer.state[self._rows[row][1].shard]
                value, (bound, address) = state.get(name), self._bound.get((row, name), (None, 0))
                if bound is None or value is not bound or bound.data_ptr() != address:
                    _require_warm()
                    if bound is not None and bound.data_ptr() == address:
                        bound.data = bound.clone()  # Whoever has set it aside keeps its values.
                    # State may have been moved from one parameter to another, whose own is yet to be read.
                    strays.append((row, state, name, value.clone() if self._holds(value) else value))
        for row, state, name, value in strays:
            flat, view = self._rows[row]
            state[name] = place = self._steps[row] if name == "step" else flat.moment(name, view)
            place.copy_(value.detach()) if isinstance(value, Tensor) else place.fill_(value or 0)
            self._bound[row, name] = place, place.data_ptr()

    def _holds(self, value: object) -> bool:
        flats = (self._steps, *(moment for flat in self._flats for moment in flat.moments.values()))
        return isinstance(value, Tensor) and any(
            value.untyped_storage() is x.untyped_storage() for x in flats
        )

    def _mask(self, rows: Sequence[int]) -> Tensor:
        chosen = set(rows)
        used = [row in chosen for row in range(len(self._rows))]
        if used != self._used:
            _require_warm()
            self._used, self._used_mask = used, self._upload(used, torch.bool)
        return self._used_mask

    def _settings_table(self) -> Tensor:
        """A row for each group. Its numbers are sent only when they change, and its tensors are read in place."""
        values = [self._columns(group) for group in self.optimizer.param_groups]
        numbers = [[self._number(value) for value in row] for row in values]
        # A graph would repeat a copy from host memory that has long been freed, so it gets fills.
        if numbers != self._numbers and not capturing():
            self._numbers, self._numbers_table = numbers, self._upload(numbers, torch.float64)
        table = self._numbers_table.clone()
        for index, row in enumerate(values):
            for column, value in enumerate(row):
                if self._on_device(value):
                    table[index, column].copy_(value.reshape(()))
                elif numbers[index][column] != self._numbers[index][column]:
                    table[index, column].fill_(numbers[index][column])
        return table

    def _columns(self, group: Mapping[str, Any]) -> tuple[Any, ...]:
        shared = group["lr"], group["weight_decay"], group["maximize"]
        if self._adam:
            return *shared, *group["betas"], group["eps"], group["decoupled_weight_decay"]
        return *shared, group["momentum"], group["nesterov"]

    def _on_device(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.device == self._device

    def _number(self, value: Any) -> float:
        if isinstance(value, Tensor):
            return 0.0 if self._on_device(value) else host_list(value.detach().reshape(()))
        return float(value)

    def _upload(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        return to_device(torch.tensor(values, dtype=dtype, device=HOST), self._device)


def _require_warm() -> None:
    if capturing():
        raise ConfigError(
            "This step would make new optimizer state, which every replay of the CUDA graph would reset. Take an "
            "ordinary step with the same parameters before the capture."
        )
