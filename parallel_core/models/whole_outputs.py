"""Keeps gradients right where every context-parallel rank computes the same loss from a model's whole outputs.

Weights' gradients add up over cp. The model's backward keeps only this rank's tokens, so inside the model such a loss
counts once. A weight that the loss uses itself gets its whole gradient on every rank, and would count cp times. A
pipeline therefore divides the loss by cp, which the model's outputs undo. Outside one nothing comes between the loss
and that weight, so backward looks for such weights and refuses them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.full_sharding import full_sharding_of
from parallel_core.comm.differentiable import sum_partials
from parallel_core.errors import LayoutError
from parallel_core.models.output import SUMS, ModelOutput

_loss_is_divided = ContextVar("loss_is_divided", default=False)


@contextmanager
def dividing_loss() -> Iterator[None]:
    """The loss of any model that is called in here will be divided by cp."""
    token = _loss_is_divided.set(True)
    try:
        yield
    finally:
        _loss_is_divided.reset(token)


@_torch.disable_dynamo
def leave_model(model: Any, output: ModelOutput) -> ModelOutput:
    """The output as its caller gets it. For a loss that will be divided, its sums cover all the cp ranks' tokens."""
    group, divided = model.mesh.cp, _loss_is_divided.get()
    fields = {name: value for name, value in output._asdict().items() if isinstance(value, Tensor)}
    for name, value in fields.items():
        whole = divided or name not in SUMS
        if divided and name in SUMS:
            fields[name] = value = sum_partials(value, group)
        if name == "hidden_states" and not (divided or value.requires_grad) and torch.is_grad_enabled():
            # Backward must get here to check a head on a frozen model.
            value = value.detach().requires_grad_()
        if value.requires_grad:
            fields[name] = _Edge.apply(value, "whole" if whole else "share", model, divided)
    return _torch.replaced(output, **fields)


@_torch.disable_dynamo
def enter_model(embeds: Tensor) -> Tensor:
    """Mark `inputs_embeds`. Its gradient covers this rank's tokens, which another call's whole output can't take."""
    if not (embeds.requires_grad and torch.is_grad_enabled()):
        return embeds
    if any(_kind(node) == "whole" for node in _reached([embeds.grad_fn], _kind)):
        raise LayoutError(
            "inputs_embeds was computed from the output of a model with cp > 1, which would get only a part of its "
            "gradient. Detach that output, or use cp=1."
        )
    return _Edge.apply(embeds, "input", None, False)


class _Edge(torch.autograd.Function):
    """Shows in the graph where a model begins or ends."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, model: Any, divided: bool) -> Tensor:
        ctx.model_edge, ctx.model, ctx.divided, ctx.checked = kind, model, divided, False
        return x.detach()  # Unlike a view that a Function returns, this may be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.divided:
            grad = grad * ctx.model.mesh.cp.size
        elif ctx.model_edge == "whole" and not ctx.checked and _torch.backward_reaches_all_leaves():
            _refuse_weights_of_the_loss(ctx.model.mesh.cp.size)
        ctx.checked = False
        return grad, None, None, None


def _kind(node: Any) -> str | None:
    return getattr(node, "model_edge", None)


def _summed_with(model: Any) -> Any:
    """The module whose gradients `fully_shard` sums together with the model's, or else the model."""
    sharding = full_sharding_of(model)
    return model if sharding is None else sharding.units[-1]


def _reached(starts: Iterable[Any], stops: Callable[[Any], object]) -> list[Any]:
    """The nodes of the graph from `starts` down, as far as those at which it `stops`."""
    waiting, seen = list(starts), dict[Any, None]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [] if stops(node) else [child for child, _ in node.next_functions]
    return list(seen)


def _refuse_weights_of_the_loss(ranks: int) -> None:
    """Raise if this backward pass reaches a weight that is summed over cp, by a path that is outside every model."""
    if not (roots := _torch.backward_roots()):
        raise LayoutError(
            f"This backward pass did not begin in torch.autograd.backward, which hides whether the loss uses a weight "
            f"whose gradient would count {ranks} times over cp. Call loss.backward(), or compute the loss in the "
            "loss_fn of model.pipeline()."
        )
    found = _reached(roots, _kind)
    outputs = [node for node in found if _kind(node) in ("whole", "share")]
    for node in outputs:
        node.checked = True
    if not any(hasattr(node, "variable") for node in found):
        return
    # A hook may have handed the loss activations from inside, which are this rank's own.
    inside = set(_reached(outputs, lambda node: _kind(node) == "input"))
    found = _reached(roots, lambda node: node in inside or _kind(node))
    leaves = [node.variable for node in found if hasattr(node, "variable")]
    names = {
        id(p): name
        for model in {_summed_with(node.model) for node in outputs}
        for name, p in model.named_parameters()
    }
    for leaf in leaves:
        if id(leaf) in names or owner_of(leaf) is not None:
            raise LayoutError(
                f"The loss uses {names.get(id(leaf), f'a weight of shape {list(leaf.shape)}')} outside the model, on "
                f"outputs that are whole on all {ranks} cp ranks, so its gradient would count {ranks} times. Compute "
                "the loss in the loss_fn of model.pipeline(), which works at any pp. For a value or reward head, "
                "set value_outputs in the config."
            )
