"""Hugging Face architectures. Each file with no leading underscore registers one, and is imported from here."""

from parallel_core.models.families._family import ConfigKey, Converter, Family, Stored
from parallel_core.models.families._layers import layer_options, layer_pattern, read_layer_types
from parallel_core.models.families._registry import get_family, register_built_in, register_family
from parallel_core.models.families._rotary import read_rotary, write_rotary
from parallel_core.models.families._settings import Settings
from parallel_core.models.families._sliding import (
    read_layer_rotary,
    read_windows,
    write_layer_rotary,
    write_windows,
)

__all__ = [
    "ConfigKey",
    "Converter",
    "Family",
    "Settings",
    "Stored",
    "get_family",
    "layer_options",
    "layer_pattern",
    "read_layer_rotary",
    "read_layer_types",
    "read_rotary",
    "read_windows",
    "register_family",
    "write_layer_rotary",
    "write_rotary",
    "write_windows",
]

register_built_in()
