"""Finds shards that are treated as copies: given one rank's values, or stepped by one summed gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from parallel_core import _torch
from parallel_core._weights.fingerprints import compared_tensors
from parallel_core._weights.logical import ShardedTensorInfo
from parallel_core.comm.checks import Report
from parallel_core.comm.mesh import Mesh

_PER_TENSOR, _TENSORS = 128, 32


class ShardSamples:
    """A few elements of the tensors that each of the mesh's `axes` splits, as they are now."""

    def __init__(
        self, module: nn.Module, mesh: Mesh, axes: Sequence[str] = ("tp", "expert_tp", "ep")
    ) -> None:
        self._mesh = mesh
        split = {axis: held for axis in axes if (held := _split_by(module, mesh, axis))}
        self._samples = {
            axis: {each.name: _sample(each.local) for each in held} for axis, held in split.items()
        }
        # Experts that were made from one dense MLP are all equal, on one rank too.
        self._upcycled = "ep" in split and not any(map(_experts_differ, split["ep"]))

    def reports(self, later: ShardSamples | None = None) -> dict[str, Report]:
        """On the samples, and on how they have changed by the time of the `later` ones."""
        after = {} if later is None else later._samples
        return {
            f"shards/{axis}/{getattr(self._mesh, axis).ranks[0]}": self._report(axis, after.get(axis, {}))
            for axis in self._samples
        }

    def _report(self, axis: str, after: Mapping[str, np.ndarray]) -> Report:
        samples, signs = self._samples[axis], []
        varied = b"".join(sample.tobytes() for sample in samples.values() if sample.min() < sample.max())
        for name, before in samples.items():
            if len(now := after.get(name, before[:0])) == len(before):
                signs.append("".join(np.where(now > before, "+", np.where(now < before, "-", "0"))))

        def judge(ranks: dict[int, Mapping[str, Any]]) -> str | None:
            ours, theirs = ranks.values()
            who = f"Ranks {min(ranks)} and {max(ranks)} of mesh.{axis} hold different parts of the weights"
            if ours["digest"] and ours["digest"] == theirs["digest"]:
                return None if axis == "ep" and self._upcycled else _SAME_VALUES.format(who)
            return _SAME_UPDATES.format(who) if _move_alike(ours["signs"], theirs["signs"]) else None

        return Report({"digest": xxhash.xxh64_hexdigest(varied) if varied else "", "signs": signs}, judge)


# `load_state_dict` refuses another rank's shards itself, but only while the dict has its `_metadata`.
_SAME_VALUES = (
    "{}, but with the same values. Likely one rank's parameters were broadcast, or its state_dict() was loaded on "
    "both: use dist_checkpointing, or pc.full_state_dict and pc.load_full_state_dict. Or both drew them from one "
    "seed: use pc.initialize. If they should start equal, call pc.allow_drift on their modules."
)
_SAME_UPDATES = (
    "{}, but took the same step. Likely their gradients were summed over all ranks, which mixes those of different "
    "weights: step with data_parallel.DistributedOptimizer, or sum over mesh.dp_cp, and experts' over mesh.expert_dp."
)


def _split_by(module: nn.Module, mesh: Mesh, axis: str) -> list[ShardedTensorInfo]:
    """At most `_TENSORS` of them, trained ones first."""
    ranks = getattr(mesh, axis).ranks
    if len(ranks) == 1:
        return []
    found = [
        held
        for held in compared_tensors(module)
        if held.sharding.expert == (axis != "tp") and held.tensor.is_floating_point() and held.local.numel()
        if any(group.ranks == ranks for group in held.declared.split_over)
        if axis == "ep"
        or any(
            box.size != box.shape and box not in held.declared._partial_boxes for box in held.declared.boxes
        )
    ]
    return sorted(found, key=lambda held: not held.tensor.requires_grad)[:_TENSORS]


def _sample(x: torch.Tensor) -> np.ndarray:
    """Spread over rows and columns: within one row, the gradients of all column shards are alike."""
    flat = x.detach().flatten()
    return _torch.uncounted_numpy(flat[:: len(flat) // _PER_TENSOR | 1].to("cpu", torch.float64, copy=True))


def _experts_differ(held: ShardedTensorInfo) -> bool:
    return len(held.local) > 1 and not np.array_equal(_sample(held.local[0]), _sample(held.local[1]))


def _move_alike(ours: list[str], theirs: list[str]) -> bool:
    """Whether most tensors that moved, both up and down, did so in nearly all elements alike on the two ranks.

    Not all need to: weight decay alone moves the rows of an embedding that no token has used.
    """
    verdicts = []
    for first, second in zip(ours, theirs, strict=False):
        moves = [a + b for a, b in zip(first, second, strict=False) if "0" not in a + b]
        if min(first.count("+"), first.count("-")) >= 16 and len(moves) >= 48:
            verdicts.append(moves.count("++") + moves.count("--") >= 0.98 * len(moves))
    return sum(verdicts) > len(verdicts) / 2
