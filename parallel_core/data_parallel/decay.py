"""Parameter groups for weight decay."""

from __future__ import annotations

from typing import Any

from torch import nn

from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core.data_parallel.validation import require_module


def weight_decay_groups(model: nn.Module, *, decay_embeddings: bool = False) -> list[dict[str, Any]]:
    """Two parameter groups: the matrices, which take the optimizer's `weight_decay`, and the rest, with none.

    The rest are the logical tensors of fewer than two dimensions, such as norm gains and biases, and those whose
    `Sharding` has the role `"embedding"`. Every rank gets both groups, even empty ones, so that schedulers and
    checkpoints see the same at every layout. It does not communicate.

    Args:
        model: Any module or pipeline, as the optimizer will get it: with its adapters, and after `fully_shard`.
        decay_embeddings: Decay embeddings too, and with them a tied head.
    """
    require_module(model)
    decayed, spared = list[nn.Parameter](), list[nn.Parameter]()
    for held in held_tensors(model):
        if isinstance(held.tensor, nn.Parameter):
            is_spared = _logical_ndim(held) < 2 or (
                held.declared.role == "embedding" and not decay_embeddings
            )
            (spared if is_spared else decayed).append(held.tensor)
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]


def _logical_ndim(held: ShardedTensorInfo) -> int:
    # A rank with no expert has no box, and an empty stack of them.
    boxes = held.declared.boxes
    return len(boxes[0].shape) if boxes else held.tensor.ndim - held.declared.expert
