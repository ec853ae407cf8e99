"""Layers whose weights are split across a group, and whose tokens may be split between layers."""

from parallel_core.comm.differentiable import gather_tokens, scatter_tokens, sum_grads, sum_partials
from parallel_core.tensor_parallel.embedding import VocabParallelEmbedding
from parallel_core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear, set_overlap
from parallel_core.tensor_parallel.losses import cross_entropy, linear_cross_entropy, linear_kl_divergence
from parallel_core.tensor_parallel.norms import SequenceParallelLayerNorm, SequenceParallelRMSNorm
from parallel_core.tensor_parallel.region import SequenceParallel
from parallel_core.tensor_parallel.splitting import split

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "SequenceParallel",
    "SequenceParallelLayerNorm",
    "SequenceParallelRMSNorm",
    "VocabParallelEmbedding",
    "cross_entropy",
    "gather_tokens",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "scatter_tokens",
    "set_overlap",
    "split",
    "sum_grads",
    "sum_partials",
]
