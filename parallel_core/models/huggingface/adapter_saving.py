"""Writes a model's adapters as PEFT's files."""

from __future__ import annotations

import json
import os
import secrets
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from parallel_core import _storage as storage
from parallel_core._autograd.adapters import FACTORS
from parallel_core._devices import HOST
from parallel_core._weights.drift import require_equal_copies
from parallel_core._weights.gathering import Gatherer, parts_of, require_values
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core._weights.state import summarize
from parallel_core.comm.values import fail_together, gather_values
from parallel_core.errors import ConfigError
from parallel_core.lora.adapters import Spec
from parallel_core.lora.applying import specs_of
from parallel_core.models.config import BertConfig, DecoderConfig, T5Config
from parallel_core.models.huggingface.adapter_base import base_of, changes_from
from parallel_core.models.huggingface.adapter_config import SCORE, VALUE_HEAD, Target, write_adapter_config
from parallel_core.models.huggingface.adapter_layout import AdapterLayout, Weight
from parallel_core.models.huggingface.folder import ADAPTER, ADAPTER_WEIGHTS, CONFIG
from parallel_core.models.staged import unwrap
from parallel_core.models.value_head import ValueHead
from parallel_core.moe import Router

_INSTEAD = "Save with dist_checkpointing and trainable_only=True"


def save_adapter(model: nn.Module, folder: str | os.PathLike[str], *, base: str | None = None) -> None:
    """Collective. Write a model's adapters, from any layout, as a folder that PEFT and `load_adapter` load.

    Rank 0 holds and writes all of it. An adapter that is in the folder is replaced once the new one is on the disk.
    The value head of a decoder with `lm_head=False` is saved too. A model that trains anything else is refused,
    since the files would lack that.

    Args:
        model: One from `build` or `from_pretrained` with adapters, also wrapped or as its `Pipeline`.
        folder: Where to write `adapter_config.json` and `adapter_model.safetensors`.
        base: The hub name or folder of the base model, from which `from_pretrained` will load it. By default, what
            this model was loaded from; but none, with a warning, if its weights or its config differ from those.
    """
    core = unwrap(model)
    world, config = core.mesh.world, core.config
    specs = {
        n: Spec(*spec) for some in gather_values(specs_of(core), core.mesh.pp) for n, spec in some.items()
    }
    with fail_together(world):
        if not specs:
            raise ConfigError("The model has no adapters. Call lora.apply first, or use save_pretrained.")
        if base is not None and not isinstance(base, str | os.PathLike):
            raise ConfigError(f"base must be a hub name or a folder, but is {base!r:.80}.")
        scores = isinstance(config, DecoderConfig) and not config.lm_head and bool(config.value_outputs)
        path, held = storage.as_path(folder), _saved_tensors(model, core, scores)
        layout = AdapterLayout(config)
        weights = [w for w in layout.weights.values() if any(part.linear in specs for part in w.parts)]
        known = {part.linear for weight in weights for part in weight.parts}
        unknown = [name for name in specs if name not in known]
        if lost := [name for name in unknown if not name.startswith("mtp.") or not known]:
            raise ConfigError(
                f"{layout.table.family.model_type} has no module for {summarize(lost)}. {_INSTEAD}."
            )
    if unknown and world.rank == 0:
        warnings.warn("The files leave out the adapters of multi-token prediction.", stacklevel=2)
    require_equal_copies(core, core.mesh, frozen=False)
    loaded = base_of(core) if base is None else None
    changes = [] if loaded is None else changes_from(loaded, core)
    origin = loaded.origin if loaded and not changes else (None if base is None else os.fspath(base), None)
    device = core._weights_device()
    gatherer = Gatherer([part for entry in held for part in parts_of(entry, entry.local)], [world], device)
    whole: dict[str, Any] = {}
    for name, shape in gatherer.shapes.items():
        out = None if world.rank else torch.empty(shape, dtype=gatherer.dtypes[name], device=HOST)
        gatherer.gather(name, out, to=0)
        whole[name] = out
    with fail_together(world):
        if world.rank == 0:
            if spoiled := [name for name, values in whole.items() if not values.isfinite().all()]:
                raise ConfigError(
                    f"There is a NaN or an infinity in {summarize(spoiled)}, so nothing is saved. Load an earlier "
                    "checkpoint."
                )
            # Without a head, transformers' BERT is the encoder itself, and its modules have no prefix.
            bare = isinstance(config, BertConfig) and not (config.mlm_head or config.pair_head)
            tensors, targets = _converted(weights, specs, whole, layout.table.family.prefix if bare else "")
            tasks = {DecoderConfig: "CAUSAL_LM", T5Config: "SEQ_2_SEQ_LM"}
            if VALUE_HEAD in whole:
                tensors[SCORE], tasks[DecoderConfig] = whole[VALUE_HEAD], "SEQ_CLS"
            task = next((name for kind, name in tasks.items() if isinstance(config, kind)), None)
            _require_no_other_model(path, origin[0])
            _write(path, tensors, write_adapter_config(targets, task, origin))
    if loaded and changes and world.rank == 0:
        warnings.warn(
            f"The adapter is saved, but names no base: the model differs from {loaded.origin[0]} in "
            f"{summarize(changes)}. Make the same model again for load_adapter, or save that base and pass base=.",
            stacklevel=2,
        )


def _require_no_other_model(folder: Path, base: str | None) -> None:
    if (folder / CONFIG).exists() and (base is None or Path(base).expanduser().resolve() != folder.resolve()):
        raise ConfigError(
            f"{folder} holds a model, onto which from_pretrained and transformers would load the adapter, so a "
            "merged one would get it twice. Use another folder, or pass this one as base= if that is the base."
        )


def _saved_tensors(model: nn.Module, core: nn.Module, scores: bool) -> list[ShardedTensorInfo]:
    """The factors, and with `scores` the value head. `model` may be a wrapper that trains tensors of its own."""
    held = [entry for entry in held_tensors(core) if entry.name.endswith(FACTORS)]
    if scores and isinstance(getattr(core, "value_head", None), ValueHead):
        held += [entry for entry in held_tensors(core) if entry.name == VALUE_HEAD]
    require_values(held)
    factors = {id(entry.tensor) for entry in held}
    others = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in factors]
    others += [
        f"{name}.bias" for name, part in core.named_modules() if isinstance(part, Router) and part.bias_rate
    ]
    if others:
        raise ConfigError(
            f"The model also trains {summarize(others)}, which an adapter's files would lack. {_INSTEAD}, or freeze "
            "those to save the adapters alone."
        )
    return held


def _converted(
    weights: list[Weight], specs: dict[str, Spec], whole: dict[str, Any], prefix: str
) -> tuple[dict[str, Tensor], list[Target]]:
    tensors, targets = {}, []
    last = {weight.name.rpartition(".")[0]: weight for weight in weights if weight.stacked}
    for weight in weights:
        parts = [part for part in weight.parts if part.linear in specs]
        spec, factors = specs[parts[0].linear], []
        for part in parts:
            a, b = (torch.stack([whole.pop(f"{stem}.{factor}") for stem in part.stems]) for factor in FACTORS)
            factors.append((part, a, b.movedim(0, 1) * (specs[part.linear].scale / spec.scale)))
        a, b = weight.joined(factors)
        name = module = weight.name.removeprefix(prefix)
        if weight.stacked:
            module = name.rpartition(".")[0]
            module += "" if last[module] is weight else ".base_layer"
        for factor, values in zip(FACTORS, weight.to_stored(a, b), strict=True):
            tensors[f"base_model.model.{module}.{factor}.weight"] = values.contiguous()
        of_parts = [specs[part.linear] for part in parts]
        targets.append(
            Target(name, weight.stacked, weight.transposed, spec._replace(rank=a.shape[1]), of_parts)
        )
    return tensors, targets


def _write(folder: Any, tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
    files = {
        ADAPTER_WEIGHTS: safetensors.torch.save(tensors, {"format": "pt"}),
        ADAPTER: (json.dumps(config, indent=2, sort_keys=True) + "\n").encode(),
    }
    suffix = f".{secrets.token_hex(8)}.partial"
    try:
        with storage.writing(folder):
            parents = storage.make_folder(folder)
            for name, data in files.items():
                storage.write(folder / (name + suffix), data)
            storage.publish(folder, {name: name + suffix for name in files}, lambda name: False, parents)
    except BaseException:
        with suppress(OSError):
            storage.remove(folder, lambda name: name.endswith(suffix))
        raise
