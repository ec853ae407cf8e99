"""A decoder with a value head in place of its output layer, which is a `...ForSequenceClassification`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from parallel_core.models.config import DecoderConfig
from parallel_core.models.families._settings import Settings

_SUFFIX = "ForSequenceClassification"
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")


def read_classifier(settings: Settings, *, has_padding_idx: bool) -> dict[str, Any]:
    """The fields that such a `config.json` adds to its family's. The pad token decides which token is scored."""
    names = settings.get("architectures")
    if not isinstance(names, list) or not any(str(name).endswith(_SUFFIX) for name in names):
        return {}
    pad = settings.get("pad_token_id")
    return {
        "lm_head": False,
        "value_outputs": _labels(settings.values),
        "pad_id": pad,
        "train_pad_embedding": pad is not None and not has_padding_idx,
    }


def write_classifier(config: DecoderConfig, architecture: str, model_type: str) -> dict[str, Any]:
    if config.lm_head:
        return {}
    # Without "Text", the name is that of the class with a vision tower.
    text = "Text" if model_type.endswith("_text") else ""
    name = re.sub("(ForCausalLM|LMHeadModel)$", "", architecture) + text + _SUFFIX
    return {"architectures": [name], "num_labels": config.value_outputs, "pad_token_id": config.pad_id}


def without_stale_labels(source: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """A loaded config, less the labels of a head of another width than the one that is written."""
    stale = written.get("num_labels", _labels(source)) != _labels(source)
    return {key: value for key, value in source.items() if not (stale and key in _LABEL_KEYS)}


def _labels(values: Mapping[str, Any]) -> Any:
    names = values.get("id2label")
    return len(names) if isinstance(names, Mapping) else values.get("num_labels", 2)
