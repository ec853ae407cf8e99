"""Initial weights that depend on the seed, the logical name and the index, and on nothing else."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from parallel_core import _devices as devices
from parallel_core._weights.ancestry import forget_ancestry
from parallel_core._weights.boxes import Box
from parallel_core._weights.drift import ModelChecks
from parallel_core._weights.dropout import seed_dropout
from parallel_core._weights.dtensors import is_dtensor, shard_of
from parallel_core._weights.full_sharding import is_offloaded
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors, logical_modules
from parallel_core._weights.randomness import Constant, Init, derive_key, uniform
from parallel_core._weights.sharding import Sharding
from parallel_core.errors import ConfigError
from parallel_kernels.hardware import capabilities

# Elements at a time: within a CPU's cache, and few launches on a GPU.
_CPU_CHUNK, _GPU_CHUNK = 1 << 16, 1 << 23


def initialize(module: nn.Module, *, seed: int, device: torch.device | str | None = None) -> None:
    """Give `module` the weights and dropout streams that one process would get from `seed`.

    Tensors whose `Sharding` has an `init` are filled from it. Other modules run their `reset_parameters()`
    on a generator seeded from their logical name. Tied weights stay tied, and torch's own random state is
    left as it was. No communication takes place.

    Args:
        module: Any module, which may be on the meta device.
        seed: The same on every rank.
        device: Where meta tensors go. By default the current GPU, or the CPU where there is none.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise ConfigError(f"seed must be an integer, but is {seed!r}.")
    held = held_tensors(module)
    plain = [entry for entry in held if entry.sharding.init is None]
    resets = _plan_resets(module, plain)
    unset = [entry for entry in plain if entry.tensor.is_meta and entry.tensor.is_floating_point()]
    integers = [entry for entry in plain if entry.tensor.is_meta and not entry.tensor.is_floating_point()]
    materialize(held, device)
    # New weights are a new run, so `keep=` spares the old run's checkpoints.
    forget_ancestry(module.modules())
    versions = [entry.tensor._version for entry in integers]
    places = {entry.tensor.device for entry in plain}
    with torch.no_grad():
        for entry in unset:
            entry.local.fill_(math.nan)
        sharded = [entry for entry in held if is_dtensor(entry.tensor)]
        for name, part in resets:
            with devices.seeded(places, derive_key(seed, name)), _made_whole(part, sharded):
                getattr(part, _reset_method(part))()
        for entry in unset:
            if entry.local.isnan().any():
                raise _no_rule(entry)
        for entry, version in zip(integers, versions, strict=True):  # These have no NaN to mark them with.
            now = getattr(*entry.places[0])
            if now is entry.tensor and now._version == version and not now.any():
                raise _no_rule(entry)
        for entry in held:
            fill(entry.local, entry.sharding, seed)
    seed_dropout(module, seed)
    for part in module.modules():
        if isinstance(checks := vars(part).get("_checks"), ModelChecks):
            checks.seed = seed.__index__()


@contextmanager
def _made_whole(module: nn.Module, sharded: list[ShardedTensorInfo]) -> Iterator[None]:
    """Stand plain tensors in for the module's DTensors, so that it draws what one process would."""
    inside = set(module.modules())
    swaps = []
    for entry in sharded:
        if any(owner in inside for owner, _ in entry.places):
            mine = tuple(slice(part.start, part.stop) for part in shard_of(entry.name, entry.tensor)[0])
            whole = entry.local.new_zeros(entry.tensor.shape)
            whole[mine] = entry.local
            swaps.append((entry, whole, mine))
            _place(entry, _like(entry.tensor, whole))
    try:
        yield
    finally:
        for entry, whole, mine in swaps:
            entry.local.copy_(whole[mine])
            _place(entry, entry.tensor)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _place(entry: ShardedTensorInfo, tensor: Tensor) -> None:
    for owner, attribute in entry.places:
        setattr(owner, attribute, tensor)


def _reset_method(module: nn.Module) -> str:
    return next(
        (name for name in ("reset_parameters", "_reset_parameters") if hasattr(type(module), name)), ""
    )


def _plan_resets(module: nn.Module, plain: list[ShardedTensorInfo]) -> list[tuple[str, nn.Module]]:
    """The modules to reset, children before parents, so that a parent has the last word."""
    waiting = {entry.places[0][0] for entry in plain}
    resets = [
        (name, part)
        for name, part in reversed(list(logical_modules(module)))
        if _reset_method(part) and not waiting.isdisjoint(part.modules())
    ]
    covered = {inner for _, part in resets for inner in part.modules()}
    for entry in plain:
        if any(box.size != box.shape for box in entry.declared.boxes):
            raise ConfigError(
                f"{entry.name} is split across ranks, so reset_parameters() would draw it differently at each "
                "layout. Give its Sharding an init, such as pc.Normal(0.02)."
            )
        tensor, owner = entry.tensor, entry.places[0][0]
        if owner in covered:
            continue
        # Buffers and constant parameters are the same on every rank as they are.
        if tensor.is_meta or (isinstance(tensor, nn.Parameter) and entry.local.unique().numel() > 1):
            raise _no_rule(entry)
    return resets


def _no_rule(entry: ShardedTensorInfo) -> ConfigError:
    return ConfigError(
        f"Nothing says how to initialise {entry.name}. Set it in a reset_parameters() method of "
        f"{type(entry.places[0][0]).__name__}, or declare a Sharding with an init."
    )


def materialize(held: list[ShardedTensorInfo], device: torch.device | str | None) -> None:
    """Give meta tensors zeroed memory. Each stays the same object, so ties and optimizers still hold it."""
    device = torch.device(device or devices.default_device())
    for entry in held:
        if entry.tensor.is_meta:
            place = devices.HOST if is_offloaded(entry) else device
            real = _like(entry.tensor, torch.zeros_like(entry.tensor, device=place))
            if type(real) is type(entry.tensor):
                real.__dict__.update(entry.tensor.__dict__)
            try:
                torch.utils.swap_tensors(entry.tensor, real)
            except RuntimeError as error:
                raise ConfigError(
                    f"{entry.name} can't leave the meta device while a view of it or a weak reference to it is "
                    "alive. Initialise or load the module before anything else takes hold of its tensors."
                ) from error


def fill(tensor: Tensor, sharding: Sharding, seed: int) -> None:
    """Fill each box with its part of the logical tensor that `seed` and the box's name determine."""
    if sharding.init is not None:
        for box in sharding.boxes:
            fill_box(box.view(tensor.detach()), box, sharding.init, derive_key(seed, box.name))


def fill_box(target: Tensor, box: Box, init: Init, key: int) -> None:
    if isinstance(init, Constant) or target.numel() == 0:
        target.fill_(init.value if isinstance(init, Constant) else 0)
        return
    target = torch.atleast_1d(target)
    shape, start = box.shape or (1,), box.start or (0,)
    axes = [
        torch.arange(at, at + size, device=target.device) * math.prod(shape[dim + 1 :])
        for dim, (at, size) in enumerate(zip(start, target.shape, strict=True))
    ]
    within_row = torch.zeros((), dtype=torch.int64, device=target.device)
    for axis in axes[1:]:
        within_row = within_row[..., None] + axis
    rows = max(1, (_GPU_CHUNK if capabilities(target.device).gpu else _CPU_CHUNK) // within_row.numel())
    for part, offsets in zip(target.split(rows), axes[0].split(rows), strict=True):
        part.copy_(init(uniform(key, offsets.view(-1, *[1] * within_row.ndim) + within_row)))
