"""Reads from an autograd graph how the ranks of a group divide each tensor.

Only the parallel linears and the differentiable collectives change that. Every other operator keeps it.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from parallel_core.comm.group import Group

# "features" is the work between a column and a row linear. "unknown" is work that leaves no graph to read.
Split: TypeAlias = Literal["whole", "tokens", "features", "unknown"]

# A collective's input and output, by its forward operation.
_COLLECTIVES: dict[str, tuple[Split, Split]] = {
    "keep_rows": ("whole", "tokens"),
    "identity": ("whole", "whole"),
    "all_gather": ("tokens", "whole"),
    "all_reduce": ("features", "whole"),
    "reduce_scatter": ("features", "tokens"),
}
_SUMS = ("_CompleteGradsBackward", "_SumPartsBackward")
_RESHAPES = ("ToCopyBackward", "ViewBackward", "UnsafeViewBackward", "TransposeBackward")
_OTHER_AXES = ("cp", "dp", "dp_cp", "pp", "ep", "expert_tp", "expert_dp", "world")
_latest = SimpleNamespace(output=lambda: None, origin=None)


def _change(node: Any) -> tuple[Group, Split, Split] | None:
    """The group of a node that changes the split, and the splits of its first input and of its output."""
    name = node.name()
    if name == "_PairBackward":
        return node.group, *_COLLECTIVES[node.forward_op]
    if hasattr(node, "split_change"):  # An adapter's products, which stand in for a linear's collectives.
        return node.split_change
    if name not in ("ColumnLinearBackward", "RowLinearBackward"):
        return None
    outer: Split = "tokens" if node.settings.sequence_parallel else "whole"
    if name == "ColumnLinearBackward":
        return node.settings.group, outer, "features"
    return node.settings.group, "features", outer


def mark_split_features(x: Tensor) -> None:
    """Say that each rank has some of the features of `x`, where what reads it next does not show that."""
    node: Any = None if torch.compiler.is_compiling() else x.grad_fn
    if node is not None:
        node.metadata["split"] = "features"


def uses(
    source: Any,
    outputs: Iterable[Tensor],
    inputs: Iterable[Tensor],
    split: Split,
    group: Group,
    summed: Collection[int] = (),
) -> dict[int, set[Split]]:
    """For each output of the node `source`, the splits of the work that uses it on the way to `outputs`.

    Args:
        source: A node of the graph.
        outputs: Where the search begins.
        inputs: Where it ends.
        split: That of `outputs`.
        group: The ranks in question.
        summed: Outputs of `source` for which the work counts that follows the sum of their gradient.
    """
    found: dict[int, set[Split]] = defaultdict(set)
    ends = {None, *(x.grad_fn for x in inputs)}
    waiting: list[tuple[Any, int, Split]] = [(x.grad_fn, x.output_nr, split) for x in outputs]
    seen, recomputed = set(), False
    while waiting:
        node, index, split = waiting.pop()
        if node is source:
            found[index].add(split)
            continue
        if node in ends or (node, split) in seen:
            continue
        seen.add((node, split))
        name = node.name()
        first: Split
        rest: Split
        first = rest = "whole" if name in _SUMS else node.metadata.get("split", split)
        if (change := _change(node)) is not None and change[0].ranks == group.ranks:
            # A linear looks after the gradients of its weight and bias. An adapter's second input is an activation.
            first, rest = change[1], change[1] if hasattr(node, "split_change") else "whole"
        recomputed |= "CheckpointFunction" in name and split != "whole"
        hides = name == "CompiledFunctionBackward" and split != "whole"
        for place, (earlier, index) in enumerate(node.next_functions):
            if earlier is source and index in summed:
                waiting.append((earlier, index, split))
            else:
                hidden = hides and earlier is source
                waiting.append((earlier, index, "unknown" if hidden else rest if place else first))
    # A reentrant checkpoint builds its graph only in backward, so it may use whatever was not found.
    return defaultdict(lambda: {"unknown"} if recomputed else set(), found)


def expects_split_tokens(x: Tensor, group: Group) -> bool:
    """Whether `x` comes straight from a norm or the like that will sum its parameters' gradients over `group`."""
    node: Any = x.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    # Another library's function may gather the tokens too.
    maker = getattr(node, "_forward_cls", None)
    if node is None or _change(node) or (maker and not maker.__module__.startswith("parallel_")):
        return False
    return any(
        not record.split_over and box.partial_over.ranks == group.ranks
        for sums, _ in node.next_functions
        if sums is not None and sums.name() == _SUMS[0]
        if all(
            view is None or view.name() != _SUMS[1] for view, _ in sums.next_functions
        )  # A region's concern.
        for record in sums.shardings
        for box in record._partial_boxes
    )


def note_origin(x: Tensor, group: Group, split: Split) -> None:
    """Remember what `origin` should say of a layer's output that has no graph."""
    _latest.output, _latest.origin = weakref.ref(x), (group, split)


def origin(x: Tensor) -> tuple[Group, Split] | None:
    """The group of the last tensor-parallel operation that led to `x`, and how that left it split."""
    if _latest.output() is x:
        return _latest.origin
    waiting: deque[Any] = deque([x.grad_fn])
    seen = {None}
    while waiting:
        if (node := waiting.popleft()) in seen:
            continue
        seen.add(node)
        change = _change(node)
        is_linear = node.name() != "_PairBackward"  # The collectives serve other axes too.
        if change is not None and change[0].size > 1 and (is_linear or change[0].name not in _OTHER_AXES):
            return change[0], change[2]
        waiting.extend(earlier for earlier, _ in node.next_functions)
    return None
