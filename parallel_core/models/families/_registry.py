"""The families that this process knows, by `model_type`."""

import importlib
import pkgutil
from pathlib import Path

from parallel_core.errors import require_choice
from parallel_core.models.families._family import Family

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
    if model_type in _FILES:  # A built-in family may derive from one whose file comes later.
        importlib.import_module(f"{__package__}.{model_type}")
    require_choice("model_type", model_type, tuple(FAMILIES))
    return FAMILIES[model_type]


def register_built_in() -> None:
    for name in _FILES:
        importlib.import_module(f"{__package__}.{name}")
