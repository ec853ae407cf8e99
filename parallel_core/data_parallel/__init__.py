"""Data parallelism for any module, driven by its `Sharding` records alone."""

from parallel_core.data_parallel.decay import weight_decay_groups
from parallel_core.data_parallel.fully_sharded import fully_shard
from parallel_core.data_parallel.muon import Muon
from parallel_core.data_parallel.norms import clip_grad_norm_, grad_norm
from parallel_core.data_parallel.optimizer import DistributedOptimizer
from parallel_core.data_parallel.scaling import DynamicLossScale
from parallel_core.data_parallel.tensor_norms import TensorNorms

__all__ = [
    "DistributedOptimizer",
    "DynamicLossScale",
    "Muon",
    "TensorNorms",
    "clip_grad_norm_",
    "fully_shard",
    "grad_norm",
    "weight_decay_groups",
]
