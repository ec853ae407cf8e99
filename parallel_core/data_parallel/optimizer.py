"""A data-parallel optimizer with sharded state, after ZeRO stage 1 (Rajbhandari et al. 2020)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _devices as devices
from parallel_core._weights.optimizer_state import ParameterState
from parallel_core._weights.wrappers import refuse_rank_zero_save, unwrap
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together, gather_values
from parallel_core.data_parallel import capture, validation
from parallel_core.data_parallel.agreement import Agreement, Settings
from parallel_core.data_parallel.norms import clip_factor, norm_of_shares
from parallel_core.data_parallel.outcomes import StepOutcomes
from parallel_core.data_parallel.param_gather import (
    wait_before_compiled_modules,
    wait_on_first_use,
    wait_param_gather,
)
from parallel_core.data_parallel.scaling import DynamicLossScale, LossScaler, ScaleUse
from parallel_core.data_parallel.shards import ShardedState
from parallel_core.data_parallel.tensor_norms import NormMeter, TensorNorms
from parallel_core.data_parallel.trained import TrainedParameters
from parallel_core.data_parallel.update import without
from parallel_core.errors import ConfigError, InputError, ParallelCoreError, require_positive


class DistributedOptimizer(torch.optim.Optimizer):
    """Sums gradients over the data ranks, and gives each of them a share of the step.

    |                            | each of n data ranks holds | a step sends                    |
    |----------------------------|----------------------------|---------------------------------|
    | parameters                 | all                        | one all-gather for each bucket  |
    | gradients, in fp32         | all                        | one reduce-scatter for each one |
    | master weights and moments | 1 / n                      | nothing                         |

    Gradients are summed, never averaged: divide the loss by the global count of targets. Construction is
    collective, and overwrites every copy of a parameter or buffer with the first rank's. It takes the
    parameters, with their master weights, over from any earlier `DistributedOptimizer`.

    Args:
        model: Any module or pipeline, already cast and on its device.
        optimizer_class: An element-wise torch optimizer, or `Muon`. `torch.optim.AdamW`, `Adam` and `SGD` are
            stepped in one pass over the memory. They and `Muon` never wait for the device.
        mesh: The model's layout, or `None` for one process.
        param_groups: Parameters or groups of them, as a torch optimizer takes. By default, all of the model's.
        max_grad_norm: Clip the global gradient norm to this.
        skip_grad_norm: Skip a step whose norm, before clipping, is larger. The device decides, so nothing waits.
        loss_scale: A constant, or a `DynamicLossScale`. By default dynamic for fp16 parameters and under fp16
            autocast, and else 1. It is 1 too if a `torch.amp.GradScaler` takes the steps.
        shard_state: With `False` every data rank keeps all the state, and steps whole tensors after an
            all-reduce. Optimizers that are not element-wise need that.
        overlap_gather: Return from `step` with the parameters still in flight. Each is waited for when it is
            first used.
        bucket_bytes: How many bytes of gradients close a bucket.
        **options: For `optimizer_class`, such as `lr`.
    """

    # A GradScaler then calls `step` on every rank, with its scale in the attribute `grad_scale`.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        *,
        mesh: Mesh | None,
        param_groups: Iterable[Tensor] | Iterable[dict[str, Any]] | None = None,
        max_grad_norm: float | None = None,
        skip_grad_norm: float | None = None,
        loss_scale: float | DynamicLossScale | None = None,
        shard_state: bool = True,
        overlap_gather: bool = False,
        bucket_bytes: int = 32 << 20,
        **options: Any,
    ) -> None:
        self._mesh = mesh = validation.mesh_or_single(mesh, model)
        dtypes = {parameter.dtype for parameter in model.parameters()}
        fp16_weights = any(gather_values(torch.float16 in dtypes, mesh.pp))
        self._captured = False
        self._limits: dict[str, float | None] = {}
        self._norm_requests: list[dict[str, TensorNorms]] = []
        with fail_together(mesh.world):
            require_positive(bucket_bytes=bucket_bytes)
            self.max_grad_norm, self.skip_grad_norm = max_grad_norm, skip_grad_norm
            validation.check_options(shard_state=shard_state, overlap_gather=overlap_gather)
            self._scaler = LossScaler(loss_scale, fp16_weights=fp16_weights)
            validation.check_groups(param_groups)
            # A pipeline rank may have nothing to train, and torch accepts an empty group but no empty list.
            groups = list(model.parameters() if param_groups is None else param_groups)
            super().__init__(groups or [{"params": []}], {})  # type: ignore[arg-type]
        validation.check_chosen(model, self.param_groups, mesh, given=param_groups is not None)
        self._overlap_gather = overlap_gather
        self._outcomes, self._agreement = StepOutcomes(self._scaler, mesh.device), Agreement(mesh)
        self._trained = trained = TrainedParameters(
            model, mesh, optimizer_class, options, shard_state=shard_state, bucket_bytes=bucket_bytes
        )
        trained.edits.scaled = self._scaler.scale != 1
        trained.take(self.param_groups, self._compare)
        self.defaults = trained.sharded.inner.defaults
        trained.sharded.write_to(self)
        if overlap_gather:
            wait_before_compiled_modules(model)
        if loss_scale is None and not dtypes & {torch.float16, torch.bfloat16}:
            trained.autocast.hook(model)

    def _compare(self, sharded: ShardedState) -> None:
        layout = {"shard_state": self._trained.shard_state, "bucket_bytes": self._trained.bucket_bytes}
        self._agreement.start(self._settings(sharded), layout)

    def _settings(self, sharded: ShardedState) -> Settings:
        unscale, grad_scale = self._trained.edits.unscale, vars(self).get("grad_scale")
        return Settings(sharded, self.max_grad_norm, self.skip_grad_norm, self._scaler, unscale, grad_scale)

    @property
    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        """The class of the optimizer that steps this rank's share."""
        return type(self._trained.sharded.inner)

    @property
    def loss_scale(self) -> float:
        """What to multiply the loss by before backward. `step` divides the gradients by it.

        Read it anew in every step. `step` refuses to divide by a dynamic scale that nobody has read.
        """
        self._trained.autocast.look()
        scale = self._scaler.tell(fp16=self._trained.autocast.seen, has_gradients=self._trained.has_gradients)
        self._trained.edits.scaled = scale != 1
        return scale

    @property
    def max_grad_norm(self) -> float | None:
        """As given. It may be changed between steps."""
        return self._limits["max_grad_norm"]

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._set_limit("max_grad_norm", value)

    @property
    def skip_grad_norm(self) -> float | None:
        """As given. It may be changed between steps."""
        return self._limits["skip_grad_norm"]

    @skip_grad_norm.setter
    def skip_grad_norm(self, value: float | None) -> None:
        self._set_limit("skip_grad_norm", value)

    def _set_limit(self, name: str, value: float | None) -> None:
        if value is not None:
            validation.require_max_norm(name, value)
        if self._captured and value != self._limits[name]:
            raise capture.refuse_change(name)
        self._limits[name] = value

    @property
    def grad_norm(self) -> float | None:
        """The last step's global norm, unscaled and before clipping; `None` before the first.

        Reading it waits for the device, as reading `step_skipped` and `skipped_steps` does.
        """
        return self._outcomes.norm()

    @property
    def step_skipped(self) -> bool:
        """Whether the last step was skipped, on all ranks, for a norm that was not finite or over `skip_grad_norm`."""
        return self._outcomes.skipped()

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped so far."""
        self._outcomes.settle()
        return self._scaler.skipped_steps

    def last_backward(self) -> AbstractContextManager[None]:
        """A context for the step's last backward pass, or its pipeline step, that reduces while it runs.

        Without it, `step` does the reduction. An error in it loses the step's gradients: if only some ranks
        catch one, or call `zero_grad` after it, all ranks skip that step.
        """
        self._trained.require_open()
        return self._trained.reducer.overlapping()

    @contextmanager
    def tensor_norms(self) -> Iterator[dict[str, TensorNorms]]:
        """A context for a `step`, on every rank, that fills the dict it yields with each trained tensor's norms.

        The keys are logical names, of all the pipeline's stages. Such a step copies this rank's master weights, and
        waits for the device.
        """
        self._norm_requests.append({})
        try:
            yield self._norm_requests[-1]
        finally:
            self._norm_requests.pop()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Finish the reduction, clip, step and share the new weights. It uses the gradients up."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._step()
        except BaseException:
            vars(self).pop("grad_scale", None)  # A GradScaler would multiply its next scale by this one.
            vars(self).pop("found_inf", None)
            raise
        return loss

    def _step(self) -> None:
        trained = self._trained
        self._adopt_outside_changes()
        validation.check_frozen(trained.frozen)
        if capturing := devices.capturing():
            if self._norm_requests:
                raise ConfigError(
                    "tensor_norms() waits for the device, so a CUDA graph can't capture its step."
                )
            capture.check_step(trained.sharded, self.param_groups, dynamic_scale=self._scaler.dynamic)
        else:
            capture.check_uncaptured(trained.buckets)
        sound, error = self._reduce(capturing=capturing)
        divisor: Tensor | float = self._scaler.scale
        if (scale := vars(self).get("grad_scale")) is not None:
            divisor = divisor * devices.to_device(scale, self._mesh.device).double()
        elif trained.edits.unscale is not None:
            divisor = divisor / devices.to_device(trained.edits.unscale, self._mesh.device).double()
        norm = norm_of_shares(trained.counted, self._mesh, sound=sound) / divisor
        overflow = ~norm.isfinite()
        skip = self._outcomes.record(norm, overflow, self.skip_grad_norm)
        for flag in trained.edits.overflow_flags:
            flag.copy_(overflow)
        meter = NormMeter(trained.buckets, self._mesh, divisor) if self._norm_requests else None
        # The host needs the next dynamic scale before the next backward. With a constant one, only the device knows.
        overflowed = self._scaler.dynamic and not math.isfinite(norm.item())
        if not overflowed:
            trained.update(clip_factor(norm, self.max_grad_norm or math.inf) / divisor, skip)
            trained.sharded.write_to(self)
        self._end_round()
        for bucket in trained.buckets:  # A graph can't end with work in flight.
            (wait_on_first_use if self._overlap_gather and not capturing else wait_param_gather)(bucket)
        if meter is not None:
            trained.synchronize()
            norms = meter.finish()
            for request in self._norm_requests:
                request.update(norms)
        if capturing:
            self._captured = True
            for bucket in trained.buckets:
                bucket.captured = False
            self.param_groups[:] = [
                capture.CapturedGroup(group, self.defaults) for group in self.param_groups
            ]
        elif self._scaler.dynamic:
            self._scaler.skipped() if overflowed else self._scaler.stepped()
        elif error is None:
            self._outcomes.poll()
        if error is not None:  # The ranks that do not know of it have skipped the step too.
            raise error

    def _reduce(self, *, capturing: bool) -> tuple[bool, Exception | None]:
        """Finish the sums. In a step that is checked, all ranks raise what any of them has found."""
        trained = self._trained
        scaler, settings = self._scaler, self._settings(trained.sharded)
        scaler.external = "found_inf" in vars(self)
        due = self._agreement.before_step(trained.model, settings)
        sound, error = trained.reducer.complete(settings.digest(), settings.facts_of_data_ranks)
        if not capturing and (due or scaler.undecided or scaler.changed):
            try:
                error = error or trained.find_replaced()
                use = scaler.use(fp16=trained.autocast.seen, trained=trained.has_gradients())
                use = ScaleUse(*self._agreement.share(error, use))
                sound &= scaler.settle(use, pipelined=self._mesh.pp.size > 1)
            except ParallelCoreError:
                self._end_round()
                raise
            if not scaler.undecided:
                trained.autocast.unhook()
        return sound, error

    def _end_round(self) -> None:
        self._trained.reducer.clear()
        self._trained.forget_round()
        self._trained.edits.read_device = self._agreement.checks_next_step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, also those that `last_backward` has begun to reduce."""
        self._trained.zero_grad(set_to_none=set_to_none)

    def synchronize(self) -> None:
        """Wait for parameters that `overlap_gather` left in flight. Using them from Python does so too."""
        self._trained.synchronize()

    def close(self) -> None:
        """Hand the parameters back to autograd, as dropping the optimizer does. Gradients are discarded."""
        self._trained.close()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. Train more of the model's parameters, and keep all the state of the others.

        A parameter that was frozen moves here from the group that listed it. A rank that holds none of the new
        parameters passes an empty list.
        """
        self = unwrap(self)
        if not hasattr(self, "_trained"):  # torch's constructor calls this.
            return super().add_param_group(param_group)
        with fail_together(self._mesh.world):
            if self._captured:
                raise capture.refuse_change("group")
            if self._trained.reducer.begun:
                raise InputError(
                    "last_backward() has begun to send the gradients. Add the group after step()."
                )
            self._adopt_outside_changes()
            # torch checks the group, and brings its `params` into the usual form.
            (group,) = torch.optim.Optimizer([dict(param_group)], {}).param_groups
            added = set(group["params"])
            for view in (view for view in self._trained.reducer.views if view.parameter in added):
                raise ConfigError(
                    f"{view.name} is trained in another group already. Change that group's settings."
                )
        kept = [without(each, added) for each in self.param_groups]
        self._trained.take([*kept, group], self._compare)
        for each, rest in zip(self.param_groups, kept, strict=True):
            each.update(rest)
        self.param_groups.append(group)
        return self._trained.sharded.write_to(self)

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, for the same rank of the same layout. `dist_checkpointing` saves for any layout."""
        refuse_rank_zero_save(self, [self._mesh.world])
        self._adopt_outside_changes(saving=True)
        self._trained.refresh_masters()
        return {**self._trained.sharded.state_dict(), "extra": self._extra_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` gave on this rank. The model's weights are loaded separately."""
        self._before_loading()
        self._trained.sharded.load_state_dict(state_dict)
        self._load_extra_state(state_dict["extra"])
        self._trained.sharded.write_to(self)

    def _parameter_states(self) -> dict[Tensor, ParameterState]:
        """For checkpoints: views of this rank's share of each parameter's state."""
        self._adopt_outside_changes(saving=True)
        self._trained.refresh_masters()
        return {
            parameter: self._trained.sharded.parameter_state(view)
            for parameter, view in self._trained.sharded.views.items()
        }

    def _allocate_state(self, parameters: Iterable[Tensor]) -> None:
        """For checkpoints: forget all moments, and make room for those of `parameters`."""
        self._before_loading()
        self._trained.sharded.allocate(parameters)
        self._trained.sharded.write_to(self)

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

    def _adopt_outside_changes(self, *, saving: bool = False) -> None:
        """Take in whatever the caller has assigned to the parameters' `.data`, `param_groups` and `state`."""
        self._trained.adopt_values(saving=saving)
        self._trained.sharded.read_from(self)

    def _before_loading(self) -> None:
        if self._captured:
            raise capture.refuse_change("state")
        self._adopt_outside_changes()
        self._trained.refresh_masters()
