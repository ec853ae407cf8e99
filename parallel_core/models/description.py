"""What a checkpoint records of a model besides its tensors: enough to build it again, or to tell that it is another.

Configs are stored field by field and read back by their annotations, so a new field needs nothing here.
"""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin, get_type_hints

from parallel_core.errors import CheckpointError, ParallelCoreError
from parallel_core.models.config import Config
from parallel_core.moe.router import renormalizes
from parallel_core.transformer.rotary import Rotary

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Config)}
# A load accepts changes of these fields, and of dropouts. It refuses those of any other, a new one included.
_TRAINING_ONLY = {"family", "init_std", "pad_id", "balance_loss", "z_loss", "bias_rate", "mtp_loss"}
_TRAINING_ONLY |= {"depth_scaled_init", "train_pad_embedding"}
_SHOWN_BY_TENSORS = {
    *("vocab_size", "hidden", "layers", "decoder_layers", "ffn_hidden", "shared_ffn_hidden", "token_types"),
    *("num_experts", "layer_ids", "tie_embeddings", "qk_norm", "qkv_bias", "out_bias", "mlp_bias"),
    *("pooler", "mlm_head", "pair_head", "cross_attention_bias", "moe", "mtp_layers"),
    *("logit_bias", "choice_bias", "shared_gate", "lm_head", "value_outputs"),
}
_TUNED = {"rotary", "max_positions", "window", "capacity", "capacity_factor"}  # As for a longer context.
_NEVER_TUNED = {"interleaved", "fraction"}  # These fields of `Rotary` say which features turn together.


def checkpoint_config(model: Any) -> dict[str, Any]:
    """The model's config, special tokens and source files, as JSON can hold them."""
    kind = _kind_of(model.config)
    record = {
        "kind": kind,
        "subclass": None if type(model.config) is _KINDS[kind] else type(model.config).__name__,
        "config": model.config,
        "special_tokens": model.special_tokens,
        "source_files": model._source_files,
    }
    return plain(record)


def _kind_of(config: Config) -> str:
    return next(name for name, base in _KINDS.items() if isinstance(config, base))


def plain(value: Any) -> Any:
    """A config, or whatever holds one, as JSON can hold it."""

    def convert(part: Any) -> Any:
        if dataclasses.is_dataclass(part):
            return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
        if isinstance(part, Mapping):
            return dict(part)
        if isinstance(part, set | frozenset):
            return sorted(part, key=repr)
        return part.tolist() if hasattr(part, "tolist") else getattr(part, "__qualname__", None) or str(part)

    return json.loads(json.dumps(value, default=convert))


def is_model_record(record: Any) -> bool:
    parts = ("config", "special_tokens", "source_files")
    return (
        isinstance(record, dict) and "kind" in record and all(isinstance(record.get(p), dict) for p in parts)
    )


def stored_config(record: Mapping[str, Any], *, known_fields_only: bool = False) -> Config:
    """The config of a record. Absent fields take their defaults. Only our own classes are ever constructed."""
    try:
        return _construct(_KINDS[record["kind"]], record["config"], known_fields_only)
    except (ParallelCoreError, TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise CheckpointError(
            f"The stored config can't be used: {error!r:.300}. If a later release saved it, upgrade parallel-core."
        ) from error


def _construct(kind: Any, values: Mapping[str, Any], known_fields_only: bool) -> Any:
    def revive(hint: Any, value: Any) -> Any:
        for option in (hint, *get_args(hint)):
            if isinstance(value, dict) and dataclasses.is_dataclass(option):
                return _construct(option, value, known_fields_only)
            if isinstance(value, list) and get_origin(option) is tuple:
                return tuple(revive(get_args(option)[0], part) for part in value)
        return value

    hints, known = get_type_hints(kind), {field.name for field in dataclasses.fields(kind)}
    kept = {name: value for name, value in values.items() if name in known or not known_fields_only}
    return kind(**{name: revive(hints.get(name), value) for name, value in kept.items()})


def config_changes(model: Any, record: Any, *, tunable: bool = True) -> dict[str, tuple[Any, Any]]:
    """The fields that give stored weights another meaning in this model, each with its stored and present value.

    With `tunable`, those that a later phase of training may change are only logged.
    """
    if not is_model_record(record):
        return {}
    if record["kind"] != _kind_of(model.config):
        return {"kind": (record["kind"], type(model.config).__name__)}
    stored = stored_config(record, known_fields_only=True)
    layers = min(stored.layers, model.config.layers)
    # The record adds the fields of a subclass.
    before = _spelled_out(stored, layers, record["config"])
    changes, tuned = {}, dict[str, None]()
    for path, old, new in _differences(before, _spelled_out(model.config, layers, {}), ()):
        if path[-1] in _TRAINING_ONLY | _SHOWN_BY_TENSORS or path[-1].endswith(("dropout", "_token_id")):
            continue
        switched = path[-1] == "rotary" and None in (old, new)
        if not tunable or _TUNED.isdisjoint(path) or switched or path[-1] in _NEVER_TUNED:
            changes[".".join(path)] = old, new
        else:
            tuned[f"{path[-1]} from {old!r} to {new!r}"] = None
    if tuned and not changes and model.mesh.world.rank == 0:
        logging.getLogger("parallel_core.dist_checkpointing").warning(
            "The model differs from the one that was saved: it changes %s.", ", ".join(tuned)
        )
    return changes


def _spelled_out(config: Any, layers: int, others: Mapping[str, Any]) -> dict[str, Any]:
    """The fields, with the same values however a config abbreviates them."""
    values = {**others, **plain(config)}
    for name, implied in (("kv_heads", config.heads), ("head_dim", config.hidden // config.heads)):
        if name in values and values[name] is None:
            values[name] = implied
    if moe := values.get("moe"):
        moe["renormalize"] = renormalizes(moe["renormalize"], moe["top_k"])
    if "layer_specs" in values:
        # What a layer takes from the config is compared once, under the config's name.
        values["layer_specs"] = {
            str(index): {
                name: None if own == values.get(name) else own
                for name, own in plain(config.layer(index)).items()
            }
            for index in range(layers)
        }
        # No option means the config's positions, but `rotary=None` means none.
        for spec in values["layer_specs"].values():
            rotary = spec["mixer_options"].get("rotary", values["rotary"])
            spec["mixer_options"]["rotary"] = plain(Rotary()) | rotary if isinstance(rotary, dict) else rotary
    return values


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield path, old, new
        return
    # A field that only one config class has can't be compared. A mixer's option that only one side gives can.
    for name in sorted(old.keys() | new.keys() if path else old.keys() & new.keys()):
        yield from _differences(old.get(name), new.get(name), (*path, name))
