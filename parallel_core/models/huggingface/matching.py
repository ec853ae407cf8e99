"""Compares a model with what its config would build, since an export holds nothing but the config and weights."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from parallel_core._weights.logical import WRAPPED, held_tensors, logical_modules
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError

_SAME_RESULT = {"training", "scores", "selective", "key"}
_TRAINING_ONLY = {"p", "balance_loss", "z_loss", "bias_rate"}
_PLAIN = (bool, int, float, str, type(None))


def require_match(model: nn.Module, built: nn.Module) -> list[str]:
    """Refuse a model that computes other logits than `built` would. Gives the changes that act only in training."""
    ours, expected, training = _modules(model), _modules(built), []
    for name, modules in expected.items():
        if name not in ours:
            raise _mismatch(f"{name} was removed")
        for module, wanted in zip(ours[name], modules, strict=False):
            if not isinstance(module, type(wanted)):
                raise _mismatch(f"{name} is a {type(module).__name__}, not a {type(wanted).__name__}")
            if type(module).forward is not type(wanted).forward or "forward" in vars(module):
                raise _mismatch(f"{name} has a forward of its own")
            found = _settings(module)
            for key, value in _settings(wanted).items():
                if key in _SAME_RESULT or (key in found and found[key] == value):
                    continue
                if key not in _TRAINING_ONLY:
                    now = repr(found[key]) if key in found else "set"
                    raise _mismatch(f"{name}.{key} is {now}, not {value!r}")
                training.append(f"{name}.{key}={found.get(key)!r}")
        if len(ours[name]) != len(modules):
            raise _mismatch(f"{name} has other parts")
    if changed := _tensors(model) ^ _tensors(built):
        raise _mismatch(f"the tensor {min(changed)[0]} was added, removed, tied or resized")
    return training


def _mismatch(what: str) -> ConfigError:
    return ConfigError(
        f"The model no longer matches its config, so the export would compute something else: {what}. Build a "
        "model whose config says so and copy the weights with load_full_state_dict, or save this one with "
        "dist_checkpointing."
    )


def _modules(model: nn.Module) -> dict[str, list[nn.Module]]:
    """The modules under each logical name, but for the model itself and wrappers that change no result."""
    found: dict[str, list[nn.Module]] = {}
    for name, module in logical_modules(model):
        if module is not model and not module._modules.keys() & WRAPPED:
            found.setdefault(name, []).append(module)
    return found


def _settings(holder: object, *, nested: bool = True) -> dict[str, Any]:
    """Public attributes that are plain values, and those of objects such as a `Rotary`."""
    found = {}
    for key, value in vars(holder).items():
        if key.startswith("_"):
            continue
        if isinstance(value, _PLAIN):
            found[key] = value
        elif nested and hasattr(value, "__dict__") and not isinstance(value, Group | Tensor):
            found |= {f"{key}.{inner}": item for inner, item in _settings(value, nested=False).items()}
    return found


def _tensors(model: nn.Module) -> set[tuple[str, tuple[int, ...]]]:
    held = [entry for entry in held_tensors(model) if entry.persistent]
    return {(box.name, tuple(box.shape)) for entry in held for box in entry.declared.boxes}
