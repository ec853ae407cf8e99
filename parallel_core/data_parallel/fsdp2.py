"""Applies torch's FSDP2 to a plan of units, and keeps its gathered weights from outliving their shards' values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from parallel_core import _torch
from parallel_core._weights.dtensors import is_fsdp_managed
from parallel_core._weights.full_sharding import FullSharding
from parallel_core.comm.collectives import all_gather, reduce_scatter
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.side_groups import grid_groups
from parallel_core.comm.values import vote
from parallel_core.data_parallel.shard_guards import ShardGuards
from parallel_core.data_parallel.units import Plan, Unit, shard_dtype
from parallel_core.errors import ConfigError
from parallel_kernels.hardware import capabilities

_STEADY = ("parallel_core.", "torch.nn.")  # Which weights their modules use does not depend on the data.


class Fsdp2(FullSharding):
    """Making one is collective, and shards the plan's units."""

    units: list[Any]

    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        super().__init__([unit.module for unit in plan.units], keeps=plan.keeps, offloaded=plan.offloaded)
        self._root = self.units[-1]
        self._in_forward = self._failing = self._has_buffers = False
        self._places: set[tuple[nn.Module, str]] = set()
        for part in self._root.modules():
            for name, parameter in _own_parameters(part):
                self._places.add((part, name))
                if shard_dtype(parameter) != parameter.dtype:
                    self.widened[part, name] = parameter.dtype
        self._trained: list[bool] = []
        self._guards = ShardGuards(self._root, self._in_pass)
        # Every rank makes both grids, whether or not its stage has experts.
        replicas = plan.replicas
        grids = {group: _Grid(group, replicas, mesh) for group in dict.fromkeys([mesh.dp_cp, mesh.expert_dp])}
        pinned = capabilities(mesh.device).gpu
        offload = fsdp.CPUOffloadPolicy(pin_memory=pinned) if plan.offloaded else fsdp.OffloadPolicy()

        # FSDP2's own hooks come to lie between these two pairs.
        self._root.register_forward_pre_hook(_reveal, prepend=True, with_kwargs=True)
        for unit in plan.units:
            self._shard(unit, grids[unit.group], offload)
        self._root.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)
        self._root.register_forward_hook(self._after_forward)
        self._guards.show_shards()

        # The host waits for the counts of an all-to-all just before the experts, too late to hide their gather.
        experts = [unit.module for unit in plan.units if unit.group is not mesh.dp_cp]
        for unit in self.units[:-1] if experts else ():
            inside = set(unit.modules()) - {unit}
            unit.set_modules_to_forward_prefetch([each for each in experts if each in inside])

    def _shard(self, unit: Unit, grid: _Grid, offload: fsdp.OffloadPolicy) -> None:
        module: Any = unit.module
        for parameter in unit.parameters:
            parameter.grad, parameter.data = None, parameter.data.to(shard_dtype(parameter))
        own = [part for part in module.modules() if not is_fsdp_managed(part)]
        foreign = not all(type(part).__module__.startswith(_STEADY) for part in own)
        dtype = unit.gathered_dtype
        wide = dtype and torch.promote_types(dtype, torch.float32)
        module.register_forward_hook(_without_views)
        fsdp.fully_shard(
            module,
            mesh=grid.device_mesh,
            reshard_after_forward=not self.keeps and module is not self._root,
            shard_placement_fn=lambda parameter: Shard(unit.shard_dim(parameter)),
            # A residual stream may be wider than the weights on purpose, as T5's is in fp16.
            mp_policy=fsdp.MixedPrecisionPolicy(dtype, wide, cast_forward_inputs=False),
            offload_policy=offload,
        )
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_custom_all_gather(_Collective(all_gather, grid.shards))
        module.set_custom_reduce_scatter(_Collective(reduce_scatter, grid.shards))
        if unit.parameters:
            _torch.fsdp_before_reduction(
                module, partial(self._used_anywhere, unit.group) if foreign else list
            )
        unit.parameters.clear()  # Frees the whole weights.

    def _in_pass(self) -> bool:
        return self.running or self._in_forward or _torch.in_backward()

    def _used_anywhere(self, group: Group, used: list[bool]) -> list[bool]:
        """Collective. A user's module may leave a weight out on some ranks, whose messages would then not line up."""
        return used if self._failing else list(map(bool, vote(used, group, torch.uint8).wait()))

    def check(self, *, training: bool) -> None:
        trained = []
        for path, part in self._root.named_modules():
            for name, parameter in _own_parameters(part):
                known, wanted = (part, name) in self._places, parameter.requires_grad
                if parameter.is_meta:
                    raise ConfigError(
                        "The model is on the meta device. Call pc.initialize, or load a checkpoint."
                    )
                if training and wanted and (not known or parameter.element_size() < 4):
                    change = (
                        "unfrozen or cast, and has no fp32 shard"
                        if known
                        else "added, so nothing sums its gradient"
                    )
                    raise ConfigError(
                        f"{path}.{name}".lstrip(".")
                        + f" was {change}. Do that before fully_shard; freezing, and "
                        "undoing that, may come after it."
                    )
                trained.append(wanted)
        if trained != self._trained or not trained:  # A pipeline rank may hold no parameter.
            with torch.inference_mode(False):
                _torch.fsdp_initialize(self._root)
            self._trained = trained

    def _make_buffers(self) -> None:
        """Collective. FSDP2 keeps the tensors of a unit's first gather, and training can't use inference tensors."""
        if not self._has_buffers and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                for unit in self.units:
                    unit.unshard()
                    unit.reshard()
        self._has_buffers = True

    def begin(self) -> None:
        self._make_buffers()
        self._root.set_is_last_backward(False)

    def hold(self, unit: Any) -> None:
        self._set_held(unit, True)
        unit.unshard()

    def release(self, unit: Any) -> None:
        self._set_held(unit, False)

    def flush(self) -> None:
        _torch.fsdp_end_backward(self._root)

    def end(self, *, failed: bool) -> None:
        for unit in self.units:
            self.release(unit)
        if failed:
            _torch.fsdp_abandon(self._root)
        self._root.set_is_last_backward(True)
        self._failing = failed
        self.flush()
        self._in_forward = self._failing = False

    def _set_held(self, unit: Any, held: bool) -> None:
        unit.set_requires_gradient_sync(not held, recurse=False)
        unit.set_reshard_after_backward(not held, recurse=False)

    def _free(self) -> None:
        for unit in self.units:
            unit.reshard()

    @_torch.disable_dynamo
    def _before_forward(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A forward with no backward leaves weights gathered, and a step or a load may have come since."""
        if not self.running and not _torch.in_backward():
            if self._in_forward or _torch.fsdp_in_backward(self._root):  # The last pass raised.
                self.end(failed=True)
            self._free()
            if torch.is_grad_enabled() or not self._trained:
                self.check(training=torch.is_grad_enabled())
            self._make_buffers()
            self._in_forward = True
        return (_Inputs(args, kwargs),), {}

    @_torch.disable_dynamo
    def _after_forward(self, *_: object) -> None:
        self._in_forward = False
        if not self.running and not torch.is_grad_enabled():
            self._free()


def _own_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, parameter) for name, parameter in module._parameters.items() if parameter is not None]


class _Grid:
    """A data group as a `DeviceMesh`, with replicas on the first dimension if there are any."""

    def __init__(self, group: Group, replicas: int, mesh: Mesh) -> None:
        replicas = math.gcd(replicas, group.size)
        axes = grid_groups(group, replicas) if replicas > 1 else (group,)
        self.shards = axes[-1]
        # DTensor caches what its operators give by equal meshes, and a closed mesh's groups must not come back.
        names = tuple(f"{axis.name}:{axis._key}" for axis in axes)
        ranks = torch.tensor(group.ranks, device="cpu").view([axis.size for axis in axes])
        groups: Any = [axis.process_group for axis in axes]
        self.device_mesh = DeviceMesh.from_group(groups, mesh.device.type, ranks, mesh_dim_names=names)


class _Collective:
    """One of ours in the place of FSDP2's own, so that traces and strict mode see it."""

    def __init__(self, function: Any, group: Group) -> None:
        self._run = partial(function, group=group)

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self._run(input_tensor, out=output_tensor).wait()  # FSDP2 has made a side stream the current one.


class _Inputs:
    """Hides a call's arguments from FSDP2's root, which would copy each to the device and wait for that."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.call = args, kwargs


def _reveal(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args[0].call


@_torch.disable_dynamo
def _without_views(_: nn.Module, args: Any, output: Any) -> Any:
    """FSDP2 begins a unit's backward from a hook on its output, and a write to a view would drop that hook."""

    def is_view(x: Any) -> bool:
        return isinstance(x, Tensor) and x.requires_grad and x._base is not None

    if not any(map(is_view, _torch.tree_leaves(output))):
        return None
    return _torch.tree_map_only(Tensor, lambda x: _Alias.apply(x) if is_view(x) else x, output)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
