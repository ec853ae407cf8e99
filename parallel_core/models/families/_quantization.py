"""What a `config.json` says about how its weights are quantised."""

from __future__ import annotations

from typing import Literal, NamedTuple

from parallel_core.errors import ConfigError
from parallel_core.models.families._settings import Settings


class Quantization(NamedTuple):
    """`block` is the rows and columns that share a scale."""

    method: Literal["fp8", "mxfp4"]
    block: tuple[int, int]


def read_quantization(settings: Settings) -> Quantization | None:
    if not (values := settings.get("quantization_config")):
        return None
    stated = Settings(values, "The config's quantization_config")
    if stated.pick("quant_method", None, {"fp8": "fp8", "mxfp4": "mxfp4"}) == "mxfp4":
        return Quantization("mxfp4", (1, 32))
    block = stated.values.get("weight_block_size", (128, 128))
    if not (
        isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    ):
        raise ConfigError(
            f"The config's quantization_config has weight_block_size={block!r}. FP8 weights are read only with "
            "a scale for each block, whose size is two numbers such as [128, 128]."
        )
    stated.fixed(activation_scheme="dynamic", expert_dtype="fp8")
    return Quantization("fp8", (block[0], block[1]))
