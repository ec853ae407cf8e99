"""Fused transformer kernels: Triton on GPUs, and a plain torch twin of each everywhere else."""

from parallel_kernels.activations import bias_gelu, geglu, swiglu
from parallel_kernels.backend import backend_for, use_backend
from parallel_kernels.drop import dropout
from parallel_kernels.fp8 import to_fp8
from parallel_kernels.hardware import Capabilities, capabilities
from parallel_kernels.linear_loss import linear_cross_entropy, linear_kl_divergence
from parallel_kernels.losses import LossOutput, cross_entropy
from parallel_kernels.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from parallel_kernels.objective import VocabShard
from parallel_kernels.permutation import combine, permute
from parallel_kernels.rotary import qkv_rope, rope
from parallel_kernels.softmax import masked_softmax

__all__ = [
    "Capabilities",
    "LossOutput",
    "VocabShard",
    "add_layer_norm",
    "add_rms_norm",
    "backend_for",
    "bias_gelu",
    "capabilities",
    "combine",
    "cross_entropy",
    "dropout",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "masked_softmax",
    "permute",
    "qkv_rope",
    "rms_norm",
    "rope",
    "swiglu",
    "to_fp8",
    "use_backend",
]
