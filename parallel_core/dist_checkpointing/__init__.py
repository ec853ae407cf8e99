"""Sharded checkpoints: save at any layout, load at any other, and survive a kill."""

from parallel_core.dist_checkpointing.background import AsyncSaver
from parallel_core.dist_checkpointing.listing import latest, list_checkpoints
from parallel_core.dist_checkpointing.loading import Loaded, load
from parallel_core.dist_checkpointing.manifest import TensorInfo
from parallel_core.dist_checkpointing.per_rank import PerRank, RandomState
from parallel_core.dist_checkpointing.reader import Checkpoint
from parallel_core.dist_checkpointing.saving import save
from parallel_core.dist_checkpointing.torch_bridge import from_torch, to_torch

__all__ = [
    "AsyncSaver",
    "Checkpoint",
    "Loaded",
    "PerRank",
    "RandomState",
    "TensorInfo",
    "from_torch",
    "latest",
    "list_checkpoints",
    "load",
    "save",
    "to_torch",
]
