"""PEFT's `adapter_config.json`. Each key is followed, is known to change nothing, or is refused."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from parallel_core.errors import CheckpointError
from parallel_core.lora.adapters import Spec

_VERSION = (0, 22)  # The release of PEFT whose layouts these are.
_FOLLOWED = {
    *("peft_type", "peft_version", "base_model_name_or_path", "revision", "init_lora_weights", "bias"),
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern"),
}
# The family says which weights are transposed. The others serve options that are refused, or only PEFT's own loader.
_NO_EFFECT = {
    *("fan_in_fan_out", "task_type", "auto_mapping", "inference_mode", "runtime_config", "eva_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "loftq_config", "ensure_weight_tying"),
}
# PiSSA, OLoRA, LoftQ and the like also change the base's weights when PEFT loads the adapter.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# PEFT lists all of these for a classifier, whichever the model has.
_HEADS = ("score", "classifier", "pre_classifier")
SCORE, VALUE_HEAD = "base_model.model.score.weight", "value_head.weight"


class AdapterConfig:
    """A checked config. `source` is what messages call the file."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values, self._source = values, source
        if values.get("peft_type") != "LORA":
            raise self._refusal("peft_type", "Only 'LORA' is supported.")
        advice = "Merge the adapter with PEFT's merge_and_unload(), and load the result."
        off = [key for key, value in values.items() if value and key not in _FOLLOWED | _NO_EFFECT]
        off += ["bias"] * (values.get("bias", "none") != "none")
        off += ["init_lora_weights"] * (values.get("init_lora_weights", True) not in _KEEP_THE_BASE)
        saved = self._typed("modules_to_save", list) or []
        off += ["modules_to_save"] * any(name not in _HEADS for name in saved)
        self.saves_score = "score" in saved or values.get("task_type") == "SEQ_CLS"
        if off:
            raise self._refusal(off[0], f"That is not supported. {advice}")
        self.rank, self._alpha = self._number("r", 8, whole=True), self._number("lora_alpha", 8)
        self.dropout = values.get("lora_dropout", 0.0)
        if type(self.dropout) not in (int, float) or not 0 <= self.dropout < 1:
            raise self._refusal("lora_dropout", "It must be at least 0 and less than 1.")
        self._root = self._typed("use_rslora", bool)
        self.base, self.revision = self._typed("base_model_name_or_path", str), self._typed("revision", str)
        version = re.match(r"(\d{1,4})\.(\d{1,4})", self._typed("peft_version", str) or "")
        self.is_current = version is not None and tuple(map(int, version.groups())) >= _VERSION

    def spec(self, name: str) -> Spec:
        """That of the module or parameter which PEFT calls `name`."""
        rank = self._by_pattern("rank_pattern", name, whole=True) or self.rank
        alpha = self._by_pattern("alpha_pattern", name) or self._alpha
        return Spec(rank, alpha / (math.sqrt(rank) if self._root else rank), float(self.dropout))

    def targets_parameter(self, name: str) -> bool:
        return self._names("target_parameters", name)

    def targets_module(self, name: str) -> bool:
        """Whether PEFT would read this module's factors."""
        targets, layers = self.values.get("target_modules"), self.values.get("layers_to_transform")
        if self._names("exclude_modules", name):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return True  # PEFT then chooses by the model, as it did when it made the file.
        if not self._names("target_modules", name):
            return False
        if layers in (None, []) or isinstance(targets, str) or name in targets:
            return True
        index = re.search(r"\.(\d+)\.", name)
        return index is not None and int(index[1]) in (layers if isinstance(layers, list) else [layers])

    def _names(self, key: str, name: str) -> bool:
        """A string is a pattern for the whole name, and a list has ends of names."""
        value = self.values.get(key) or []
        if isinstance(value, str):
            return self._matches(key, value, name)
        if not isinstance(value, list) or not all(isinstance(end, str) for end in value):
            raise self._refusal(key, "It must be a list of names.")
        return any(f".{name}".endswith(f".{end}") for end in value)

    def _by_pattern(self, key: str, name: str, *, whole: bool = False) -> Any:
        for pattern, value in (self._typed(key, dict) or {}).items():
            if self._matches(key, rf"(.*\.)?({pattern})", name):
                return self._checked(key, value, whole)
        return None

    def _matches(self, key: str, pattern: str, name: str) -> bool:
        try:
            return re.fullmatch(pattern, name) is not None
        except (re.error, RecursionError, OverflowError) as error:
            raise self._refusal(key, f"That is no regular expression: {error}.") from error

    def _number(self, key: str, default: int, *, whole: bool = False) -> Any:
        return self._checked(key, self.values.get(key, default), whole)

    def _checked(self, key: str, value: Any, whole: bool) -> Any:
        if type(value) not in (int, float) or not 0 < value < 2**31 or (whole and value % 1):
            raise self._refusal(key, f"It needs {'a whole' if whole else 'a'} number above 0.")
        return int(value) if whole else value

    def _typed(self, key: str, kind: type) -> Any:
        if (value := self.values.get(key)) is not None and type(value) is not kind:
            raise self._refusal(key, f"It must be a {kind.__name__}.")
        return value

    def _refusal(self, key: str, advice: str) -> CheckpointError:
        return CheckpointError(f"{self._source} has {key}={self.values.get(key)!r:.120}. {advice}")


class Target(NamedTuple):
    """An adapted module or parameter under PEFT's name, with its spec in the file and those of the linears in it."""

    name: str
    is_parameter: bool
    transposed: bool
    spec: Spec
    parts: list[Spec]


def write_adapter_config(
    targets: list[Target], task: str | None, base: tuple[str | None, str | None]
) -> dict[str, Any]:
    """Names are spelled in full: in a model with experts, PEFT gives `gate_proj` and the like other meanings."""

    def alpha(spec: Spec) -> float:
        value = spec.scale * spec.rank
        return round(value) if math.isclose(value, round(value), rel_tol=1e-14) else value

    ((usual, _),) = Counter(spec for target in targets for spec in target.parts).most_common(1)
    parameters = [target.name for target in targets if target.is_parameter]
    return {
        "peft_type": "LORA",
        "peft_version": "{}.{}.0".format(*_VERSION),
        "task_type": task,
        "base_model_name_or_path": base[0],
        "revision": base[1],
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": alpha(usual),
        # PEFT refuses dropout beside adapted parameters.
        "lora_dropout": 0.0 if parameters else usual.dropout,
        "modules_to_save": ["score"] if task == "SEQ_CLS" else None,
        "bias": "none",
        "fan_in_fan_out": not parameters and all(target.transposed for target in targets),
        "target_modules": [target.name for target in targets if not target.is_parameter],
        "target_parameters": parameters or None,
        "rank_pattern": {re.escape(t.name): t.spec.rank for t in targets if t.spec.rank != usual.rank},
        "alpha_pattern": {re.escape(t.name): alpha(t.spec) for t in targets if alpha(t.spec) != alpha(usual)},
    }
