"""GPT-2's initialisation: the residual stream starts with the same spread however many layers add to it."""

from __future__ import annotations

from dataclasses import replace

from parallel_core._weights.randomness import Normal
from parallel_core.errors import ConfigError
from parallel_core.models.config import BertConfig, DecoderConfig
from parallel_core.moe import Experts
from parallel_core.tensor_parallel import RowParallelLinear
from parallel_core.transformer import Block


def depth_scaled(block: Block, config: DecoderConfig | BertConfig) -> Block:
    """`block`, which is not yet filled, with the records of its output projections as the config asks."""
    if not config.depth_scaled_init:
        return block
    usual, scaled = Normal(config.init_std), Normal(config.init_std / (2 * config.layers) ** 0.5)
    for branch in (block.attention, block.mlp):
        parts = [part for part in branch.modules() if isinstance(part, RowParallelLinear | Experts)]
        if not parts:
            raise ConfigError(
                f"depth_scaled_init can't find the output projection of {type(branch).__name__}. Make that a "
                "RowParallelLinear, or turn the option off."
            )
        for part in parts:
            name = "down_weight" if isinstance(part, Experts) else "weight"
            if part._records[name].init == usual:  # A user's mixer may have chosen its own.
                part._records[name] = replace(part._records[name], init=scaled)
    return block
