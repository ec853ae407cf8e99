"""The one attention core. Layers, both kinds of context parallelism and generation all call `attention`."""

from parallel_core.attention.cache import Cache
from parallel_core.attention.core import attention
from parallel_core.attention.sequences import Memory, Sequences

__all__ = ["Cache", "Memory", "Sequences", "attention"]
