"""The families that this process knows, by `model_type`."""

import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parallel_core.errors import ConfigError, require_choice
from parallel_core.models.families._family import Family
from parallel_core.models.families._settings import Settings

FAMILIES: dict[str, Family] = {}
PRIORITIES: dict[str, int] = {}
_FILES = [file.name for file in pkgutil.iter_modules([str(Path(__file__).parent)]) if file.name[0] != "_"]


def register_family(family: Family, *, priority: int = 0) -> None:
    """Let `build`, `from_pretrained` and `save_pretrained` use a family. Call it on every rank.

    It replaces any family of the same `model_type`. A config that names no family is saved as the first that
    can express it: by falling `priority`, and then in the order of registration.
    """
    FAMILIES[family.model_type], PRIORITIES[family.model_type] = family, priority


def get_family(model_type: str) -> Family:
    """A registered family, such as `"llama"`, to `derive` another from."""
    # A built-in family may derive from one whose file comes later.
    for name in {model_type, model_type.removesuffix("_text")} & {*_FILES}:
        importlib.import_module(f"{__package__}.{name}")
    require_choice("model_type", model_type, tuple(FAMILIES))
    return FAMILIES[model_type]


def readers() -> dict[str, Family]:
    """The family for each `model_type` that can be loaded."""
    return {family.multimodal: family for family in FAMILIES.values() if family.multimodal} | FAMILIES


def family_of(values: Mapping[str, Any]) -> Family:
    """The family that reads the contents of a `config.json`."""
    known, kind = readers(), values.get("model_type")
    if not isinstance(kind, str) or kind not in known:
        raise ConfigError(
            f"The config has model_type={kind!r}, which is not supported. Supported: "
            f"{', '.join(map(repr, sorted(known)))}. To add another with register_family, see "
            "'Add a family' in the manual (docs/extending.md)."
        )
    return known[kind]


def text_config(values: object) -> Mapping[str, Any]:
    """The contents of a `config.json`; of a multimodal one, as a folder of its text model alone would have them."""
    outer = Settings(values).values
    family = family_of(outer)
    if outer["model_type"] == family.model_type:
        return outer
    text = dict(Settings(outer.get("text_config") or {}, "The config's text_config").values)
    if text.setdefault("model_type", family.model_type) != family.model_type:
        raise ConfigError(
            f"The config's text_config has model_type={text['model_type']!r}, but a {family.multimodal} is "
            f"supported only with {family.model_type!r}."
        )
    # Some classes of transformers tie by the outer config and some by the inner. Tables that differ are refused.
    if "tie_word_embeddings" in outer:
        text["tie_word_embeddings"] = outer["tie_word_embeddings"] or text.get("tie_word_embeddings", False)
    of_the_folder = ("quantization_config", "configuration_files", "transformers_weights")
    return text | {key: outer[key] for key in of_the_folder if outer.get(key) is not None}


def register_built_in() -> None:
    for name in _FILES:
        importlib.import_module(f"{__package__}.{name}")
