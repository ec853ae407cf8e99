"""A model from a checkpoint alone."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch

from parallel_core._weights.dropout import seed_dropout
from parallel_core._weights.logical import logical_modules
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing import Checkpoint, load
from parallel_core.dist_checkpointing.modules import own_forward
from parallel_core.errors import CheckpointError, ConfigError
from parallel_core.lora.adapters import Spec
from parallel_core.lora.applying import attach, recorded_specs
from parallel_core.models.building import Model, skeleton, with_changes
from parallel_core.models.config import Config
from parallel_core.models.description import is_model_record, stored_config

_NARROW = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16)}
_ADVICE = "Build the model as it was, and then call dist_checkpointing.load."


def from_checkpoint(
    path: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    key: str | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    **options: Any,
) -> Model:
    """Collective. Build the model that `dist_checkpointing.save` stored, at any layout, in eval mode.

    It has the config, adapters, special tokens and source files of the saved model, so it can generate and be exported.
    Nothing that the checkpoint names is imported or run: register your own mixers first. To resume training, go on
    with `dist_checkpointing.load`.

    Args:
        path: The checkpoint's folder.
        mesh: The layout, or `None` for one process.
        key: Which model, if the state had several: its key, or `"key/path"` for one inside another module.
        dtype: The weights' type; by default the stored one. Adapters are at least fp32.
        device: By default the mesh's, or the CPU with no mesh.
        seed: Fixes the dropout masks.
        **options: The options of `build`, and fields of the config to change, such as `hidden_dropout=0.0`.
            `mtp_layers=0` leaves out the modules of multi-token prediction.
    """
    mesh = check_mesh(mesh)
    with fail_together(mesh.world):
        if path is None:
            raise CheckpointError("The path is None, which latest() gives when there is no checkpoint yet.")
        stored = Checkpoint(path)
        name, record = _find_model(stored, key)
        prefix = name if name.endswith("/") else f"{name}."
        if not stored.whole and any(frozen.startswith(prefix) for frozen in stored._table("frozen")):
            raise CheckpointError(
                f"{stored.path} was saved with trainable_only=True, and lacks weights. {_ADVICE}"
            )
        types = {n: info.dtype for n, info in stored.tensors.items() if n.startswith(prefix)}
        # `fully_shard` saved these as their fp32 shards.
        for tensor, kind in stored._table("masters").items():
            if tensor in types and kind in _NARROW:
                types[tensor] = _NARROW[kind]
        saved_config = _config(stored, record, len(types))
        changed = [field.name for field in dataclasses.fields(saved_config) if field.name in options]
        config = with_changes(saved_config, options)
        if f"{prefix}embedding.weight" not in types:
            raise CheckpointError(f"{stored.path} lacks {prefix}embedding.weight. {_ADVICE}")
    model = skeleton(config, mesh, dtype or types[f"{prefix}embedding.weight"], options)
    with fail_together(mesh.world):
        adapted = _adapters(stored, prefix, types)
    if adapted:
        attach(model, adapted, seed=seed)
    with fail_together(mesh.world):
        forwards = stored._table("forwards")
        for inner, part in logical_modules(model):
            if (saved := forwards.get(prefix + inner if inner else name)) != own_forward(part):
                raise CheckpointError(
                    f"The model in {stored.path} is not the one that its config builds: {inner or 'it'} ran "
                    f"{saved or 'our forward'}. {_ADVICE}"
                )
    seed_dropout(model, seed)
    state_key = name.partition("/")[0]
    # What lies around the model, under the same key, gets names that nothing wants.
    around = {n for n in stored.tensors if n.startswith(f"{state_key}/") and n not in types}

    def rename(old: str) -> str:
        if old == name or old.startswith(prefix):
            return f"{state_key}/{old[len(prefix) :]}"
        return f"/{old}" if old.startswith(f"{state_key}/") else old

    report = load(
        stored.path,
        {state_key: model},
        mesh=dataclasses.replace(mesh, device=torch.device(device or mesh.device)),
        strict=False,
        modules_only=True,
        convert_dtype=True,
        rename=rename,
        allow_changes=changed,
    )
    if "mtp_layers" in changed:  # Nothing else reads the depths that were left out.
        around |= {n for n in types if n.startswith(f"{prefix}mtp.")}
    if odd := [*report.missing, *(n for n in report.unexpected if n not in around)]:
        raise CheckpointError(
            f"The model in {stored.path} is not the one that its config builds: only one of them has {odd[0]}. "
            + _ADVICE
        )
    model.special_tokens, model._source_files = record["special_tokens"], record["source_files"]
    model._checks.after_build()
    return model.eval()


def _find_model(stored: Checkpoint, key: str | None) -> tuple[str, Mapping[str, Any]]:
    records = {name: record for name, record in stored.configs().items() if is_model_record(record)}
    if not records:
        raise CheckpointError(
            f"{stored.path} records the config of no model from models.build or models.from_pretrained, as those of "
            "format version 1 never do. " + _ADVICE
        )
    chosen = [name for name in records if key in (None, name.removesuffix("/"), name.partition("/")[0])]
    if len(chosen) != 1:
        known = ", ".join(repr(name.removesuffix("/")) for name in records)
        raise ConfigError(
            f"key={key!r} names {len(chosen)} of the models in {stored.path}. Use one of {known}."
        )
    return chosen[0], records[chosen[0]]


def _adapters(stored: Checkpoint, prefix: str, names: Collection[str]) -> dict[str, Spec]:
    ranks = [stored.tensors[name].shape[0] for name in names if name.endswith(".lora_A")]
    if not ranks:
        return {}
    configs = {
        name.removeprefix(prefix): each for name, each in stored.configs().items() if name.startswith(prefix)
    }
    try:
        specs = recorded_specs(configs)
    except (TypeError, ValueError, LookupError) as error:
        raise CheckpointError(
            f"The adapters in {stored.path} can't be rebuilt: {error!r:.200}. {_ADVICE}"
        ) from error
    if any(spec.rank > max(ranks) for spec in specs.values()):  # Building them could take all the memory.
        raise CheckpointError(f"{stored.path} has tensors too small for its adapters' ranks. {_ADVICE}")
    return specs


def _config(stored: Checkpoint, record: Mapping[str, Any], tensors: int) -> Config:
    if record.get("subclass"):
        raise CheckpointError(
            f"The model in {stored.path} has a config of your own class, {record['subclass']!r:.80}. {_ADVICE}"
        )
    config = stored_config(record)
    layers = config.layers + getattr(config, "decoder_layers", 0)
    experts = getattr(getattr(config, "moe", None), "num_experts", 0)
    if max(layers, experts) > tensors:  # Building so many could take all the memory.
        raise CheckpointError(f"{stored.path} has {tensors} tensors, too few for its config. {_ADVICE}")
    return config
