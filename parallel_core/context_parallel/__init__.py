"""Attention over sequences that are split across ranks: by a ring, or by an all-to-all over heads."""

from parallel_core.context_parallel.functions import all_to_all_attention, ring_attention
from parallel_core.context_parallel.split import ShardedBatch, Split, shard_batch

__all__ = ["ShardedBatch", "Split", "all_to_all_attention", "ring_attention", "shard_batch"]
