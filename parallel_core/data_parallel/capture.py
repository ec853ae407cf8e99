"""Keeps a step that a CUDA graph has captured from going on, in silence, with settings that have since changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_core._torch import tree_leaves
from parallel_core.data_parallel.buckets import Bucket
from parallel_core.data_parallel.shards import ShardedState
from parallel_core.data_parallel.update import Groups, settings_of
from parallel_core.errors import ConfigError

_READ_BY_STEPS = ("lr", "betas", "eps", "weight_decay", "momentum", "adamw_betas", "adamw_eps")


def check_step(sharded: ShardedState, groups: Groups, *, dynamic_scale: bool) -> None:
    """Refuse to capture a step that depends on the host."""
    if dynamic_scale:
        raise ConfigError(
            "A dynamic loss scale is read and changed on the host, so a CUDA graph can't capture the step. "
            "Train in bf16, or pass a constant loss_scale."
        )
    if sharded.shards and not sharded.fused:
        raise ConfigError(
            f"With these options, {type(sharded.inner).__name__} waits for the device to learn whether to "
            "skip, so a CUDA graph can't capture the step. Use torch's AdamW, Adam or SGD, with no amsgrad "
            "or dampening."
        )
    if sharded.shards:
        _check_settings(groups, next(iter(sharded.shards)).device)


def check_uncaptured(buckets: list[Bucket]) -> None:
    if any(bucket.captured for bucket in buckets):
        raise ConfigError(
            "A CUDA graph has captured a backward pass without step(), and its replays would not tell the "
            "optimizer of their gradients. Capture all of the step's passes and step() in one graph."
        )


def _check_settings(groups: Groups, device: torch.device) -> None:
    """A graph holds a number for good, and reads a tensor anew only if it is on the device."""
    for group in groups:
        for name, value in settings_of(group).items():
            tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
            # Schedulers keep notes of their own in the groups, which no step reads.
            if name in _READ_BY_STEPS and (
                any(tensor.device != device for tensor in tensors) or (name == "lr" and not tensors)
            ):
                raise ConfigError(
                    f"{name} is {value!r}, and a CUDA graph would keep that value whatever a scheduler does. "
                    f'Pass it as a tensor on the device: lr=torch.tensor(1e-3, device="{device}").'
                )


def refuse_change(name: str) -> ConfigError:
    return ConfigError(
        f"A CUDA graph has captured this optimizer's step, and would not see a new {name}. Make the change before "
        'the capture. A setting that is a tensor can change in place at any time: group["lr"].fill_(value).'
    )


def _same(old: Any, new: Any) -> bool:
    olds, news = tree_leaves(old), tree_leaves(new)
    return len(olds) == len(news) and all(
        a is b if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b
        for a, b in zip(olds, news, strict=True)
    )


class CapturedGroup(dict[str, Any]):
    """A parameter group that refuses new values for the settings that a graph holds."""

    def __init__(self, group: Mapping[str, Any], held: Mapping[str, Any]) -> None:
        super().__init__(group)
        self._held = set(held)

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._held and not _same(self[key], value):
            raise refuse_change(key)
        super().__setitem__(key, value)

    def update(self, *args: Any, **settings: Any) -> None:
        for key, value in dict(*args, **settings).items():
            self[key] = value

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return dict, (dict(self),)  # A copy belongs to no graph.
