"""Parallel transformer primitives for PyTorch. The layout changes the speed, never the answer."""

from parallel_core._autograd.offload import offload_activations
from parallel_core._autograd.weight_grads import WeightGradSink, accumulate
from parallel_core._version import __version__
from parallel_core._weights.boxes import Box
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.drift import allow_drift
from parallel_core._weights.dropout import Dropout, token_keys
from parallel_core._weights.handoff import copy_weights
from parallel_core._weights.initialization import initialize
from parallel_core._weights.randomness import Constant, Normal, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core._weights.state import full_grads, full_state_dict, load_full_state_dict
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, init_mesh
from parallel_core.comm.stopping import StopSignal
from parallel_core.errors import (
    CheckpointError,
    CommError,
    ConfigError,
    InputError,
    LayoutError,
    ParallelCoreError,
)

__all__ = [
    "Box",
    "CheckpointError",
    "CommError",
    "ConfigError",
    "Constant",
    "DeclaredModule",
    "Dropout",
    "Group",
    "InputError",
    "LayoutError",
    "Mesh",
    "Normal",
    "ParallelCoreError",
    "Sharding",
    "StopSignal",
    "Uniform",
    "WeightGradSink",
    "__version__",
    "accumulate",
    "allow_drift",
    "copy_weights",
    "full_grads",
    "full_state_dict",
    "init_mesh",
    "initialize",
    "load_full_state_dict",
    "offload_activations",
    "token_keys",
]
