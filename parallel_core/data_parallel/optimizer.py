"""A data-parallel optimizer with sharded state, after ZeRO stage 1 (Rajbhandari et al. 2020)."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _devices as devices
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.optimizer_state import ParameterState
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together, gather_values
from parallel_core.data_parallel import capture, validation
from parallel_core.data_parallel.buckets import Bucket, BucketView, make_buckets, reattach
from parallel_core.data_parallel.copies import LayoutSurvey
from parallel_core.data_parallel.norms import CountedShare, clip_factor, mesh_or_single, norm_of_shares
from parallel_core.data_parallel.outcomes import StepOutcomes
from parallel_core.data_parallel.param_gather import (
    wait_before_compiled_modules,
    wait_on_first_use,
    wait_param_gather,
)
from parallel_core.data_parallel.reduction import Reducer
from parallel_core.data_parallel.scaling import DynamicLossScale, LossScaler
from parallel_core.data_parallel.shards import ShardedState, make_update
from parallel_core.errors import ConfigError, require_positive


class DistributedOptimizer(torch.optim.Optimizer):
    """Sums gradients over the data ranks, and gives each of them a share of the step.

    |                            | each of n data ranks holds | a step sends                    |
    |----------------------------|----------------------------|---------------------------------|
    | parameters                 | all                        | one all-gather for each bucket  |
    | gradients, in fp32         | all                        | one reduce-scatter for each one |
    | master weights and moments | 1 / n                      | nothing                         |

    Gradients are summed, never averaged: divide the loss by the global count of targets. Construction is
    collective, and overwrites every copy of a parameter or buffer with the first rank's. It takes the
    parameters over from any earlier `DistributedOptimizer`.

    Args:
        model: Any module or pipeline, already cast and on its device.
        optimizer_class: An element-wise torch optimizer. `torch.optim.AdamW`, `Adam` and `SGD` are stepped in one
            pass over the memory, with no wait for the device.
        mesh: The model's layout, or `None` for one process.
        param_groups: Parameters or groups of them, as a torch optimizer takes. By default, all of the model's.
        max_grad_norm: Clip the global gradient norm to this.
        loss_scale: A constant, or a `DynamicLossScale`. By default dynamic if any parameter is fp16, else 1.
        shard_state: With `False` every data rank keeps all the state, and steps whole tensors after an
            all-reduce. Optimizers that are not element-wise need that.
        overlap_gather: Return from `step` with the parameters still in flight. Each is waited for when it is
            first used.
        bucket_bytes: How many bytes of gradients close a bucket.
        **options: For `optimizer_class`, such as `lr`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        *,
        mesh: Mesh | None,
        param_groups: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        max_grad_norm: float | None = None,
        loss_scale: float | DynamicLossScale | None = None,
        shard_state: bool = True,
        overlap_gather: bool = False,
        bucket_bytes: int = 32 << 20,
        **options: Any,
    ) -> None:
        self._mesh = mesh = mesh_or_single(mesh, model)
        require_positive(bucket_bytes=bucket_bytes)
        self._captured = False
        self.max_grad_norm = max_grad_norm
        validation.check_options(shard_state=shard_state, overlap_gather=overlap_gather)
        if loss_scale is None:
            half = any(parameter.dtype == torch.float16 for parameter in model.parameters())
            loss_scale = DynamicLossScale() if any(gather_values(half, mesh.pp)) else 1.0
        self._scaler = LossScaler(loss_scale)
        self._outcomes = StepOutcomes(self._scaler, mesh.device)
        self._overlap_gather = overlap_gather

        survey = LayoutSurvey(model, mesh)
        with fail_together(mesh.world):
            validation.check_groups(param_groups)
            # A pipeline rank may have nothing to train, and torch accepts an empty group but no empty list.
            groups = list(model.parameters() if param_groups is None else param_groups)
            super().__init__(groups or [{"params": []}], {})  # type: ignore[arg-type]
            chosen = [parameter for group in self.param_groups for parameter in group["params"]]
            validation.check_model(model, survey.placements, chosen)
            trained = {parameter for parameter in chosen if parameter.requires_grad}
            placements = [each for each in survey.placements if each.held.tensor in trained]
            validation.check_no_shared_memory(placements)
            validation.check_experts(model, placements, mesh)
            validation.check_optimizer(optimizer_class, placements, shard_state=shard_state)
            buckets = make_buckets(placements, limit=bucket_bytes, sharded=shard_state)
            make = partial(make_update, optimizer_class, options, buckets)
            self._sharded = ShardedState(make, self.param_groups, buckets)
            validation.check_update(self._sharded.update, placements, shard_state=shard_state)
        survey.compare_data_ranks(trained)
        if not any(gather_values(param_groups is None or bool(chosen), mesh.world)):
            raise ConfigError(
                "param_groups is empty on every rank. If it was a generator, it has been used up."
            )

        for parameter in trained:
            if isinstance(earlier := owner_of(parameter), BucketView):
                earlier.close_optimizer()
        survey.equalize(mesh.device)
        frozen = set(chosen) - trained
        self._frozen = [each.held for each in survey.placements if each.held.tensor in frozen]
        self._take_gradients(buckets)
        if overlap_gather:
            wait_before_compiled_modules(model)
        self.defaults = self._sharded.inner.defaults
        self._sharded.write_to(self)

    def _take_gradients(self, buckets: list[Bucket]) -> None:
        """Move the parameters into the buckets, until this optimizer is closed or dropped."""
        self._reducer = Reducer(buckets)
        self._buckets = sorted(buckets, key=lambda bucket: bucket.position)
        self._counted = [CountedShare(bucket) for bucket in buckets]
        self._close = weakref.finalize(self, _hand_back, self._reducer)
        self._close.atexit = False
        for view in self._reducer.views:
            view.close_optimizer = self._close
        self._refresh_masters()

    @property
    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        """The class of the optimizer that steps this rank's share."""
        return type(self._sharded.inner)

    @property
    def loss_scale(self) -> float:
        """What to multiply the loss by before backward. `step` divides the gradients by it."""
        return self._scaler.scale

    @property
    def max_grad_norm(self) -> float | None:
        """As given. It may be changed between steps."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None:
            validation.require_max_norm("max_grad_norm", value)
        if self._captured and value != self._max_grad_norm:
            raise capture.refuse_change("max_grad_norm")
        self._max_grad_norm: float | None = value

    @property
    def grad_norm(self) -> float | None:
        """The last step's global norm, unscaled and before clipping; `None` before the first.

        Reading it waits for the device, as reading `step_skipped` and `skipped_steps` does.
        """
        return self._outcomes.norm()

    @property
    def step_skipped(self) -> bool:
        """Whether the last step was skipped, on all ranks, because that norm was not finite."""
        return not math.isfinite(self._outcomes.norm() or 0)

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped so far."""
        self._outcomes.settle()
        return self._scaler.skipped_steps

    def last_backward(self) -> AbstractContextManager[None]:
        """A context for the step's last backward pass, or its pipeline step, that reduces while it runs.

        Without it, `step` does the reduction. Every rank must enter it, or none.
        """
        self._require_open()
        return self._reducer.overlapping()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Finish the reduction, clip, step and share the new weights. It uses the gradients up."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._adopt_outside_changes()
        validation.check_frozen(self._frozen)
        if capturing := devices.capturing():
            self._check_capture()
        elif any(bucket.captured for bucket in self._buckets):
            raise ConfigError(
                "A CUDA graph has captured a backward pass without step(), and its replays would not tell the "
                "optimizer of their gradients. Capture all of the step's passes and step() in one graph."
            )
        self._reducer.complete()
        norm = norm_of_shares(self._counted, self._mesh) / self.loss_scale
        skip = ~norm.isfinite()
        self._outcomes.record(norm, skip)
        # The host needs the next dynamic scale before the next backward. With a constant one, only the device knows.
        overflowed = self._scaler.dynamic and not math.isfinite(norm.item())
        if not overflowed:
            self._update(clip_factor(norm, self.max_grad_norm or math.inf) / self.loss_scale, skip)
        self._reducer.clear()
        for bucket in self._buckets:  # A graph can't end with work in flight.
            (wait_on_first_use if self._overlap_gather and not capturing else wait_param_gather)(bucket)
        if capturing:
            self._captured = True
            for bucket in self._buckets:
                bucket.captured = False
            self.param_groups[:] = [
                capture.CapturedGroup(group, self.defaults) for group in self.param_groups
            ]
        elif self._scaler.dynamic:
            self._scaler.skipped() if overflowed else self._scaler.stepped()
        else:
            self._outcomes.poll()
        return loss

    def _update(self, grad_scale: Tensor, skip: Tensor) -> None:
        """Run the update rule on this rank's shards, and start to gather the new weights."""
        if not self._sharded.fused:
            self._refresh_masters()
        used = [view.parameter for view in self._reducer.views if view.used]
        shards = [self._sharded.shards[parameter] for parameter in used]
        self._sharded.update.step(shards, grad_scale=grad_scale, skip=skip)
        self._sharded.write_to(self)
        # The parameters change through the buckets, which autograd and caches of weights would not notice.
        torch.autograd.graph.increment_version(used)
        for bucket in self._buckets:
            bucket.start_gather()

    def _check_capture(self) -> None:
        if self._scaler.dynamic:
            raise ConfigError(
                "A dynamic loss scale is read and changed on the host, so a CUDA graph can't capture the step. "
                "Train in bf16, or pass a constant loss_scale."
            )
        if self._buckets and not self._sharded.fused:
            raise ConfigError(
                f"With these options, {self.optimizer_class.__name__} waits for the device to learn whether to "
                "skip, so a CUDA graph can't capture the step. Use torch's AdamW, Adam or SGD, with no amsgrad "
                "or dampening."
            )
        for bucket in self._buckets[:1]:
            capture.check_settings(self.param_groups, bucket.values.device)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, also those that `last_backward` has begun to reduce."""
        self._require_open()
        kept = (
            [] if set_to_none else [s for s in self._reducer.views if s.used or s.parameter.grad is not None]
        )
        self._reducer.clear()
        for view in kept:
            view.buffer()
        for held in self._frozen:
            held.tensor.grad = None

    def synchronize(self) -> None:
        """Wait for parameters that `overlap_gather` left in flight. Using them from Python does so too."""
        for bucket in self._buckets:
            wait_param_gather(bucket)

    def close(self) -> None:
        """Hand the parameters back to autograd, as dropping the optimizer does. Gradients are discarded."""
        self._close()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused once the buckets are laid out: pass all the groups to the constructor."""
        if hasattr(self, "_sharded"):
            raise ConfigError(
                "The buckets are laid out already. Build a new optimizer with all of param_groups."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, for the same rank of the same layout. `dist_checkpointing` saves for any layout."""
        self._adopt_outside_changes(saving=True)
        self._refresh_masters()
        return {**self._sharded.state_dict(), "extra": self._extra_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` gave on this rank. The model's weights are loaded separately."""
        self._before_loading()
        self._sharded.load_state_dict(state_dict)
        self._load_extra_state(state_dict["extra"])
        self._sharded.write_to(self)

    def _parameter_states(self) -> dict[Tensor, ParameterState]:
        """For checkpoints: views of this rank's share of each parameter's state."""
        self._adopt_outside_changes(saving=True)
        self._refresh_masters()
        return {
            parameter: self._sharded.parameter_state(view) for parameter, view in self._sharded.views.items()
        }

    def _allocate_state(self, parameters: Iterable[Tensor]) -> None:
        """For checkpoints: forget all moments, and make room for those of `parameters`."""
        self._before_loading()
        self._sharded.allocate(parameters)
        self._sharded.write_to(self)

    def _extra_state(self) -> dict[str, Any]:
        """For checkpoints: the loss scale and its counts."""
        self._outcomes.settle()
        return self._scaler.state()

    def _load_extra_state(self, state: Mapping[str, Any]) -> None:
        """For checkpoints: restore what `_extra_state` gave."""
        self._outcomes.settle()
        self._scaler.load(state)

    def __getstate__(self) -> dict[str, Any]:
        raise ConfigError(
            "A DistributedOptimizer can't be copied or pickled. Build another, and give it this one's state_dict()."
        )

    def _require_open(self) -> None:
        if not self._close.alive:
            raise ConfigError(
                "This optimizer was closed, or a newer DistributedOptimizer has taken its parameters. Use that one."
            )

    def _adopt_outside_changes(self, *, saving: bool = False) -> None:
        """Take in whatever the caller has assigned to the parameters' `.data`, `param_groups` and `state`."""
        self._require_open()
        self.synchronize()
        displaced = [view for view in self._reducer.views if view.is_displaced()]
        # EMA code may assign averaged weights to `.data` just for a save. Adopting them would lose the real ones.
        if not saving:
            reattach(displaced)
        self._sharded.read_from(self)

    def _refresh_masters(self) -> None:
        for bucket in self._buckets:
            bucket.refresh_masters()

    def _before_loading(self) -> None:
        if self._captured:
            raise capture.refuse_change("state")
        self._adopt_outside_changes()
        self._refresh_masters()


def _hand_back(reducer: Reducer) -> None:
    for bucket in reducer.buckets:
        wait_param_gather(bucket)
    reducer.close()
