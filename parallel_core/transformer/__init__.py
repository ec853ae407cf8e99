"""Attention, MLP and block, built from the tensor-parallel layers."""

from parallel_core.attention import Memory, Sequences
from parallel_core.context_parallel.sequences import SplitSequences
from parallel_core.transformer.attention import Attention
from parallel_core.transformer.block import Block
from parallel_core.transformer.delta_net import GatedDeltaNet
from parallel_core.transformer.heads import split_heads
from parallel_core.transformer.latent_attention import LatentAttention
from parallel_core.transformer.mixer import Mixer
from parallel_core.transformer.mlp import MLP
from parallel_core.transformer.multi_token import MultiTokenPredictor, shift_tokens
from parallel_core.transformer.relative_bias import RelativeBias
from parallel_core.transformer.rotary import Rotary

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "GatedDeltaNet",
    "LatentAttention",
    "Memory",
    "Mixer",
    "MultiTokenPredictor",
    "RelativeBias",
    "Rotary",
    "Sequences",
    "SplitSequences",
    "shift_tokens",
    "split_heads",
]
