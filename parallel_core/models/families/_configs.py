"""Applies a family's table of fields: our config from the contents of a `config.json`, and back.

What is written is read back and compared with our config, field by field, which finds every option that the
family can't express.
"""

from __future__ import annotations

import dataclasses
import json
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from parallel_core.errors import ConfigError, require_choice
from parallel_core.models.config import BertConfig, Config, DecoderConfig, T5Config
from parallel_core.models.families._classifiers import read_classifier, write_classifier
from parallel_core.models.families._family import ConfigKey, Converter, Family
from parallel_core.models.families._quantization import read_quantization
from parallel_core.models.families._registry import FAMILIES, PRIORITIES, family_of, text_config
from parallel_core.models.families._settings import Settings, is_inert
from parallel_core.models.families._tensors import TensorTable
from parallel_core.models.families._tokens import GENERATION_KEYS, with_default_tokens
from parallel_core.models.families._tokens import special_tokens as special_tokens
from parallel_core.moe.router import renormalizes

# These act only in training, so a family that lacks one still computes the same logits.
_TRAINING_ONLY = {"embedding_dropout", "hidden_dropout", "attention_dropout", "init_std", "pad_id"}
_TRAINING_ONLY |= {"mtp_layers", "mtp_loss", "depth_scaled_init", "train_pad_embedding"}
_TRAINING_ONLY |= {"moe.balance_loss", "moe.z_loss", "moe.bias_rate"}
_STALE = ("_", "transformers", "torch_dtype", "reorder_and_upcast_attn", "n_ctx")
# transformers obeys these keys in every model. A family that does not read one supports only this value.
_NEUTRAL = {
    **dict.fromkeys(("pruned_heads", "per_layer_config", "fusion_config")),
    **dict.fromkeys(("configuration_files", "transformers_weights")),  # They name other files to read.
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "kv_sharing_modes")),
    **dict.fromkeys(("text_config", "decoder", "generator")),  # Generation would take its sizes from these.
    **{"layer_types": "full_attention", "num_kv_shared_layers": 0, "add_cross_attention": False},
}


def read_config(values: object) -> tuple[Config, Family]:
    """Our config for the contents of a `config.json`."""
    settings = Settings(text_config(values))
    family = family_of(settings.values)
    read_quantization(settings)
    config = _read(family, settings)
    known = {*family.ignored_keys, *family.synonyms, *GENERATION_KEYS}
    if unknown := [key for key in settings._unread() if not is_inert(key) and key not in known]:
        warnings.warn(f"The config has keys that have no effect here: {', '.join(unknown)}.", stacklevel=3)
    return config, family


def _read(family: Family, settings: Settings) -> Config:
    settings._defaults, fields = family.defaults, dict(family.fields)
    respelled = {
        key: settings.values[other] for other, key in family.synonyms.items() if other in settings.values
    }
    settings.values = {**settings.values, **respelled}
    settings.fixed(**family.fixed)
    try:
        for name, entry in family.fields.items():
            if isinstance(entry, ConfigKey | Converter):
                fields[name] = entry._read(settings) if isinstance(entry, ConfigKey) else entry.read(settings)
    except TypeError as error:
        raise ConfigError(f"A value in the config has the wrong type: {error}.") from error
    if issubclass(family.config, DecoderConfig):
        fields |= read_classifier(settings, has_padding_idx="pad_id" in family.fields)
    paired, encoder = issubclass(family.config, T5Config), issubclass(family.config, BertConfig)
    neutral = _NEUTRAL | {"is_encoder_decoder": paired, "is_causal": None if paired else not encoder}
    settled = {*settings._read, *family.ignored_keys}
    settings.fixed(**{key: value for key, value in neutral.items() if key not in settled})
    pad, size = fields.get("pad_id"), fields.get("vocab_size")
    if isinstance(pad, int) and isinstance(size, int):  # nn.Embedding counts a negative one from the end.
        fields["pad_id"] = pad % size if -size <= pad < size else None
    return family.config(**fields, family=family.model_type)


def exported_config(config: Config) -> Config:
    """The config as the nearest of its classes that has a family. A subclass's own fields are left out."""
    kinds = {family.config for family in FAMILIES.values()}
    kind = next(kind for kind in type(config).__mro__ if kind in kinds)
    return kind(**{field.name: getattr(config, field.name) for field in dataclasses.fields(kind)})


def write_config(
    config: Config, names: Collection[str], model_type: str | None
) -> tuple[dict[str, Any], Family, list[str]]:
    """The contents of `config.json` for a model with these logical tensors, its family, and what is left out."""
    kinds = [kind for kind, family in FAMILIES.items() if family.config is type(config)]
    if chosen := model_type or config.family:
        require_choice("model_type", chosen, tuple(kinds))
    refusals = []
    for kind in [chosen] if chosen else sorted(kinds, key=lambda kind: -PRIORITIES[kind]):
        try:
            values = _write(FAMILIES[kind], _with_head_sizes(config))
            return values, FAMILIES[kind], _check_read_back(FAMILIES[kind], values, config, names)
        except ConfigError as error:
            refusals.append(f"{kind} can't express {error}")
    raise ConfigError(
        f"transformers would compute another model from these weights: {'; '.join(refusals)}. Choose another "
        "model_type=, or save it with dist_checkpointing."
    )


def _write(family: Family, config: Config) -> dict[str, Any]:
    architecture = family.architecture(config) if callable(family.architecture) else family.architecture
    values: dict[str, Any] = {"model_type": family.model_type, "architectures": [architecture]}
    for name, entry in family.fields.items():
        if isinstance(entry, ConfigKey):
            values = entry._write(getattr(config, name)) | values
        elif isinstance(entry, Converter):
            values = {**entry.write(config), **values}
    if isinstance(config, DecoderConfig):
        values |= write_classifier(config, architecture, family.model_type)
    return json.loads(json.dumps(values))  # The check must see what a reader of the file will, such as lists.


def _check_read_back(family: Family, values: object, config: Config, names: Collection[str]) -> list[str]:
    """The training options that `values` loses. Raises if it loses any other option, or a tensor."""
    theirs = _read(family, Settings(values))
    table = TensorTable(family, theirs)
    keys = {name: table.key(name) for name in names}
    if family.fields_from_keys:
        theirs = dataclasses.replace(
            theirs, **family.fields_from_keys(theirs, {*filter(None, keys.values())})
        )
    ours, back = _effective_fields(config), _effective_fields(theirs)
    lost = {
        name: f"{name}={ours[name]!r}" for name in ours if name in back and not _same(ours[name], back[name])
    }
    if fatal := [text for name, text in lost.items() if name not in _TRAINING_ONLY]:
        raise ConfigError(", ".join(fatal))
    if unmapped := [name for name, key in keys.items() if key is None]:
        raise ConfigError(f"the tensor {unmapped[0]}")
    return list(lost.values())


def _same(one: object, other: object) -> bool:
    return math.isclose(one, other) if isinstance(one, float) and isinstance(other, float) else one == other


def _with_head_sizes(config: Config) -> Config:
    if not isinstance(config, DecoderConfig):
        return config
    head_dim = config.head_dim or config.hidden // config.heads
    return dataclasses.replace(config, kv_heads=config.kv_heads or config.heads, head_dim=head_dim)


def _effective_fields(config: Config) -> dict[str, Any]:
    """All fields, flat, with defaults spelled out and with those that have no effect left out."""
    config = _with_head_sizes(config)
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    del fields["family"]
    if not isinstance(config, DecoderConfig):
        return fields
    if config.layer_specs:
        fields["layer_specs"] = tuple(map(config.layer, range(config.layers)))
    rotary, moe = config.rotary, config.moe
    fields |= {"rotary": rotary and "Rotary(...)", "moe": moe and "MoEConfig(...)"}
    if rotary is not None:
        rope = dataclasses.asdict(rotary) | {"fast_turns": rotary._fast_turns}
        if rotary.scaling not in ("llama3", "yarn"):
            del rope["slow_turns"], rope["fast_turns"]
            if not (rotary.dynamic_ntk or rotary.log_n or rotary.scaling == "longrope"):
                del rope["original_length"]
        fields |= {f"rotary.{name}": value for name, value in rope.items()}
    if moe is not None:
        routing = dataclasses.asdict(moe) | {"ffn_hidden": moe.ffn_hidden or config.ffn_hidden}
        routing["renormalize"] = renormalizes(moe.renormalize, moe.top_k)
        routing["choice_bias"] = moe.choice_bias or moe.bias_rate > 0
        routing["layer_ids"] = sparse = moe.layer_ids or tuple(range(config.layers))
        if len(sparse) == config.layers:
            del fields["ffn_hidden"]
        fields |= {f"moe.{name}": value for name, value in routing.items()}
    return fields


def carried_over(source: Mapping[str, Any]) -> dict[str, Any]:
    """What a loaded config says that we do not compute with, such as token ids and labels."""
    named = with_default_tokens(source).items()
    return {key: value for key, value in named if is_inert(key) and not key.startswith(_STALE)}
