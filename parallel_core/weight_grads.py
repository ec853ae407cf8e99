"""Where a layer sends its weight gradient: to autograd, straight into an optimizer's buffer, or into a queue."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from parallel_core.grad_owners import owner_of

Compute = Callable[[Tensor | None], Tensor]
"""Returns a weight gradient; given a tensor, which may be of a wider dtype, adds the gradient to it instead."""

_collecting: ContextVar[WeightGradQueue | None] = ContextVar("weight_grad_queue", default=None)


class WeightGradQueue:
    """Weight gradients that backward has put off, so that input gradients can leave first."""

    def __init__(self) -> None:
        self.tasks: deque[Callable[[], object]] = deque()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Layers whose forward runs in this context will put their weight gradients here.

        It is forward that is enclosed, because on a GPU backward runs on another thread.
        """
        token = _collecting.set(self)
        try:
            yield
        finally:
            _collecting.reset(token)

    def run(self) -> None:
        """Compute the gradients, freeing each one's inputs as it goes."""
        with torch.no_grad():
            while self.tasks:
                self.tasks.popleft()()


class Route:
    """Made in the forward of an autograd Function, and used in its backward."""

    def __init__(self, weight: Tensor) -> None:
        # Anything but a plain leaf has a graph behind it that must see the gradient.
        direct = not torch.compiler.is_compiling() and type(weight) is nn.Parameter and weight.requires_grad
        self.weight = weight if direct else None
        self.queue = _collecting.get() if direct else None

    def deliver(self, compute: Compute) -> Tensor | None:
        """Returns what backward must return for the weight."""
        weight = self.weight
        if weight is None or (self.queue is None and owner_of(weight) is None) or not _accumulates(weight):
            return compute(None)
        if self.queue is None:
            return _add_to_owner(weight, compute)

        def later() -> None:
            grad = _add_to_owner(weight, compute)
            if grad is not None:
                torch.autograd.backward(weight, grad.to(weight.dtype))

        self.queue.tasks.append(later)
        return None


def _add_to_owner(weight: Tensor, compute: Compute) -> Tensor | None:
    """Returns the gradient instead if it has no owner, or if a hook is waiting to see it."""
    owner = owner_of(weight)
    if owner is None or weight._backward_hooks:
        return compute(None)
    compute(owner.buffer())
    return None


def _accumulates(weight: Tensor) -> bool:
    """False under `torch.autograd.grad`, or a `backward(inputs=...)` that leaves the weight out."""
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(weight).node)
    except RuntimeError:  # It refuses to answer for a leaf that torch.autograd.grad was asked about.
        return False
