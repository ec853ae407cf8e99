"""The models, optimizers and options that `DistributedOptimizer` can't serve, each with what to do instead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._weights.dtensors import is_dtensor
from parallel_core._weights.fingerprints import may_drift
from parallel_core._weights.logical import ShardedTensorInfo, spread_groups
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel.copies import Placement
from parallel_core.data_parallel.muon import Muon
from parallel_core.data_parallel.torch_update import TorchUpdate, needs_matrices_by_name
from parallel_core.data_parallel.update import Update
from parallel_core.errors import ConfigError, LayoutError

_UNSUPPORTED = {"LBFGS": "runs a line search of its own", "SparseAdam": "needs sparse gradients"}


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model must be an nn.Module, which says how its parameters are sharded, but is a "
            f"{type(model).__name__}. Pass the model itself, not model.parameters()."
        )


def mesh_or_single(mesh: Mesh | None, model: nn.Module) -> Mesh:
    require_module(model)
    check_mesh(mesh)
    return mesh or Mesh.single(next((parameter.device for parameter in model.parameters()), "cpu"))


def check_options(*, shard_state: bool, overlap_gather: bool) -> None:
    if overlap_gather and not shard_state:
        raise ConfigError("With shard_state=False there is no gather to overlap. Leave overlap_gather out.")


def require_max_norm(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigError(f"{name} must be a positive number, but is {value!r}.")


def check_model(model: nn.Module, placements: Sequence[Placement], chosen: Sequence[Tensor]) -> None:
    wrapped = any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules())
    if wrapped or any(is_dtensor(each.held.tensor) for each in placements):
        raise ConfigError(
            "DDP or FSDP2 already reduces this model's gradients. Use a plain optimizer with it, or give "
            "DistributedOptimizer the model without it."
        )
    known = {each.held.tensor for each in placements}
    for tensor in chosen:
        if tensor not in known:
            raise ConfigError(
                f"param_groups has a tensor of shape {tuple(tensor.shape)} that is no parameter of the model. "
                "Pass a module that contains all of them, such as an nn.ModuleDict."
            )
    for held, group in ((each.held, each.data_group) for each in placements):
        if held.tensor.is_meta and not group._simulated:
            raise ConfigError(
                f"{held.name} is on the meta device. Call pc.initialize(model, seed=...) first."
            )
        if held.tensor.requires_grad and (held.tensor.is_complex() or held.tensor.element_size() < 2):
            raise ConfigError(
                f"{held.name} is {held.tensor.dtype}, but only real parameters of 16 bits or more can be trained."
            )


def _meshes(model: nn.Module) -> dict[nn.Module, Mesh]:
    """The models in a module, and the mesh of each."""
    built = (part for part in _torch.modules_run_by(model) if hasattr(type(part), "spread_over"))
    return {part: mesh for part in built if isinstance(mesh := vars(part).get("mesh"), Mesh)}


def check_stages(model: nn.Module, mesh: Mesh) -> None:
    """Collective. A whole model on every pipeline rank would be counted once for each."""
    if mesh.pp.size > 1 and all(gather_values(bool(_meshes(model)) and not spread_groups(model), mesh.pp)):
        raise LayoutError(
            f"The mesh has pp={mesh.pp.size}, but the model was built without it, so every pipeline rank holds all "
            "of it and the gradient norm would be too large. Pass the same mesh= where you build the model."
        )


def check_context(model: nn.Module, mesh: Mesh) -> None:
    """Gradients are summed over dp and cp. A user's module may divide its own tokens, but our models must be told."""
    meshes = _meshes(model)
    for part, built in meshes.items():
        if not set(built.cp.ranks) <= set(mesh.dp_cp.ranks):
            raise LayoutError(
                f"The model divides its tokens over ranks {list(built.cp.ranks)}, but {mesh} would not sum their "
                "gradients. Pass the mesh that the model was built on."
            )
        if not set(built.dp.ranks) <= set(mesh.world.ranks) and not may_drift(part):
            raise LayoutError(
                f"The model was built for the data ranks {list(built.dp.ranks)}, but {mesh} would not sum their "
                "gradients, so each would train a model of its own. Pass the mesh that the model was built on. "
                "If they should differ, call pc.allow_drift(model) first."
            )
    # One of ours may be a whole part, such as an image encoder, of a module that divides the tokens itself.
    held = [*meshes.values(), *(value for part in model.modules() for value in vars(part).values())]
    groups = [each.cp if isinstance(each, Mesh) else each for each in held if isinstance(each, Mesh | Group)]
    if meshes and mesh.cp.size > 1 and not any(set(mesh.cp.ranks) <= set(each.ranks) for each in groups):
        raise LayoutError(
            f"The mesh has cp={mesh.cp.size}, but the model was built without it, so every cp rank runs all the "
            f"tokens and the gradients would be {mesh.cp.size} times too large. Pass the same mesh= where you "
            "build the model."
        )


def check_groups(param_groups: object) -> None:
    if isinstance(param_groups, Tensor | Mapping):
        raise ConfigError(
            f"param_groups must be a list of parameters or of dicts, but is a {type(param_groups).__name__}. "
            "Wrap it in one."
        )


def check_chosen(model: nn.Module, groups: Sequence[Mapping[str, Any]], mesh: Mesh, *, given: bool) -> None:
    """Collective. A stage may have nothing to train, and a module of the user's may be one. A whole model must."""
    flags = {parameter.requires_grad for group in groups for parameter in group["params"]}
    flags = {flag for theirs in gather_values(sorted(flags), mesh.world) for flag in theirs}
    if given and not flags:
        raise ConfigError("param_groups is empty on every rank. If it was a generator, it has been used up.")
    if flags == {False} and _meshes(model):
        raise ConfigError(
            "All of the optimizer's parameters are frozen, as they are after lora.merge, so it would train nothing. "
            "Call requires_grad_() first."
        )


def check_frozen(frozen: Sequence[ShardedTensorInfo]) -> None:
    for held in frozen:
        if held.tensor.grad is not None:
            raise ConfigError(
                f"{held.name} has a gradient, but was frozen when the optimizer was built and has no state. "
                "After unfreezing it, call optimizer.add_param_group({'params': [...]}) with it on every rank."
            )


def find_replaced(model: nn.Module, known: set[Tensor], trained: Sequence[Placement]) -> ConfigError | None:
    """The error for a part that was swapped for a new one, which would run and never be trained."""
    now = {parameter: name for name, parameter in model.named_parameters()}
    gone = next((each.held.name for each in trained if each.held.tensor not in now), None)
    new = next((name for each, name in now.items() if each.requires_grad and each not in known), None)
    if gone is None or new is None:
        return None
    return ConfigError(
        f"{gone} has left the model since the optimizer was built, and the new {new} would never be trained. "
        "Replace modules first, or build a new optimizer."
    )


def check_no_shared_memory(trained: Sequence[Placement]) -> None:
    """Each parameter moves to a place of its own in a bucket, which would end a tie through memory."""
    first: dict[tuple[torch.device, int], str] = {}
    for held in (each.held for each in trained if each.held.tensor.numel() and not each.held.tensor.is_meta):
        other = first.setdefault((held.tensor.device, held.tensor.data_ptr()), held.name)
        if other != held.name:
            raise ConfigError(
                f"{other} and {held.name} are two parameters in the same memory, as load_state_dict(assign=True) "
                "leaves tied weights. Assign one Parameter to both modules, or clone one."
            )


def check_experts(model: nn.Module, trained: Sequence[Placement], mesh: Mesh) -> None:
    """The ranks of ep and expert_tp have different tokens, and no reduction joins their experts' gradients."""
    for part in model.modules():
        if hasattr(type(part), "_check_mesh"):  # What no record tells: which ranks divide a layer's tokens.
            part._check_mesh(mesh)  # type: ignore[operator]
    experts = [each.held for each in trained if each.held.sharding.expert]
    # Over expert_tp, a bias may be a copy beside weights that are split.
    for axis, enough in ((mesh.ep, all), (mesh.expert_tp, any)):
        if axis.size > 1 and experts and not enough(_spans(held, axis.ranks) for held in experts):
            name = next(held.name for held in experts if not _spans(held, axis.ranks))
            raise LayoutError(
                f"The mesh has {axis.name}={axis.size}, but the expert weight {name} is not split over those "
                f"ranks, so its copies would drift apart. Build the layer with mesh.{axis.name}, or make a "
                f"mesh with {axis.name}=1."
            )


def _spans(held: ShardedTensorInfo, ranks: Sequence[int]) -> bool:
    groups = [*held.sharding.split_over, *(box.partial_over for box in held.sharding._partial_boxes)]
    return any(group is not None and set(group.ranks).issuperset(ranks) for group in groups)


def _is_whole(held: ShardedTensorInfo) -> bool:
    """A stack of whole experts is not: its height, and so any statistic over it, depends on ep."""
    boxes, split = held.sharding.boxes, any(group.size > 1 for group in held.sharding.split_over)
    return all(box.size == box.shape and not (split and box.shape != held.tensor.shape) for box in boxes)


def check_optimizer(optimizer_class: object, trained: Sequence[Placement], *, shard_state: bool) -> None:
    if not callable(optimizer_class) or isinstance(optimizer_class, torch.optim.Optimizer):
        raise ConfigError(
            f"optimizer_class must be a class such as torch.optim.AdamW, but is a {type(optimizer_class).__name__}. "
            "Pass its options as keywords."
        )
    kind: Any = getattr(optimizer_class, "func", optimizer_class)
    for name in (base.__name__ for base in getattr(kind, "__mro__", ())):
        if name in _UNSUPPORTED:
            raise ConfigError(
                f"{name} {_UNSUPPORTED[name]}, so it can't be distributed. Use another optimizer."
            )
    if kind is Muon:
        if len(devices := {str(each.held.tensor.device) for each in trained}) > 1:
            raise ConfigError(
                f"Muon needs a rank's parameters on one device, but they are on {sorted(devices)}."
            )
        return
    # torch's Muon would refuse flat shares itself, and not say what to do.
    if needs_matrices_by_name(kind) and (problem := _cuts_matrices(trained, shard_state=shard_state)):
        ours = " data_parallel.Muon works at every layout." if kind.__name__ == "Muon" else ""
        raise ConfigError(f"{kind.__name__} needs whole matrices, {problem}{ours}")


def check_update(update: Update, trained: Sequence[Placement], *, shard_state: bool) -> None:
    """The checks that need the rule itself: `optimizer_class` may be a function, or unknown."""
    kind = type(update.optimizer)
    if isinstance(update.optimizer, Muon) and type(update) is TorchUpdate:
        update.optimizer.step()  # It says how to pass it.
    check_optimizer(kind, trained, shard_state=shard_state)
    if (problem := _cuts_matrices(trained, shard_state=shard_state)) and update.whole_matrices:
        name = (kind if isinstance(update, TorchUpdate) else type(update)).__name__
        raise ConfigError(f"{name} needs whole matrices, {problem}")


def _cuts_matrices(trained: Sequence[Placement], *, shard_state: bool) -> str | None:
    """Why a rule would see parts of tensors, and what to do; or `None` if it would not."""
    if shard_state:
        return "not flat shares. Pass shard_state=False."
    split = next((each.held.name for each in trained if not _is_whole(each.held)), None)
    return split and (
        f"but {split} is split across ranks. Use tp=1 and ep=1, or an element-wise optimizer such as AdamW."
    )
