"""Where a layer sends its weight gradient: to autograd, straight into an optimizer's buffer, or into a queue."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._devices import host_list
from parallel_core.backends import matmul
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, InputError

Compute = Callable[[Tensor | None], Tensor]
"""Returns a weight gradient; given a tensor, which may be of a wider dtype, adds the gradient to it instead."""

_collecting: ContextVar[WeightGradQueue | None] = ContextVar("weight_grad_queue", default=None)
# The compiler can't read a context variable. It reads this tensor, whose value names the queue, as an input.
_for_compiler = SimpleNamespace(token=None)
_queues: WeakValueDictionary[int, WeightGradQueue] = WeakValueDictionary()


class WeightGradQueue:
    """Weight gradients that backward has put off, so that input gradients can leave first.

    Args:
        module: Has the weights. With it, compiled layers can put their gradients off too.
        defer: If false, nothing is put off. Layers still add to an existing `.grad` within their matmul.
    """

    def __init__(self, module: nn.Module | None = None, *, defer: bool = True) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        self.defer, self._module, self._token = defer, module, None
        if defer and module is not None:
            self._token = torch.full((1,), id(self), dtype=torch.float64, device="cpu", requires_grad=True)
            self._token_node = torch.autograd.graph.get_gradient_edge(self._token).node
            _queues[id(self)] = self

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Layers whose forward runs in this context will put their weight gradients here.

        It is forward that is enclosed, because on a GPU backward runs on another thread. Enclose backward
        as well if it may recompute a compiled forward, which has to take the same path again.
        """
        outer, token = _for_compiler.token, _collecting.set(self)
        _for_compiler.token = self._token
        try:
            yield
        finally:
            _collecting.reset(token)
            _for_compiler.token = outer

    def run(self) -> None:
        """Compute the gradients, freeing each one's inputs as it goes."""
        with torch.no_grad():
            while self.tasks:
                self.tasks.popleft()()

    def _put_off(self, weight: Tensor, compute: Compute, reads: Sequence[Tensor] = ()) -> None:
        versions = [tensor._version for tensor in reads]

        def later() -> None:
            if versions != [tensor._version for tensor in reads]:
                raise InputError(
                    f"The input of a linear with a weight of shape {tuple(weight.shape)}, or its output's "
                    "gradient, was changed in place while the weight's gradient was put off. Copy that tensor "
                    "before writing to it, or use a schedule that does not split backward."
                )
            grad = _add_in_place(weight, compute, to_grad=True)
            if grad is None:
                return
            grad, hooked = grad.to(weight.dtype), weight._backward_hooks or weight._post_accumulate_grad_hooks
            if weight.grad is None and grad.stride() == weight.stride() and not hooked:
                weight.grad = grad  # Autograd would copy a gradient that Python refers to.
            else:
                torch.autograd.backward(weight, grad)

        self.tasks.append(later)

    @cached_property
    def _weights(self) -> dict[int, Tensor]:
        """A compiled backward may see an alias of a weight, so they are found by address."""
        return {p.data_ptr(): p for p in (self._module.parameters() if self._module else ()) if p.numel()}


class Route:
    """Made in the forward of an autograd Function, and used in its backward.

    Attributes:
        queue: Where the gradient will wait, if it is to be put off.
    """

    def __init__(self, weight: Tensor) -> None:
        # Anything but a plain leaf has a graph behind it, and a hook has a caller, that must see the gradient.
        direct = not torch.compiler.is_compiling() and _is_leaf(weight) and not weight._backward_hooks
        queue = _collecting.get() if direct else None
        self.weight = weight if direct else None
        # A hook that runs after accumulation would run at the input's gradient too, and find nothing there.
        defer = queue is not None and queue.defer and not weight._post_accumulate_grad_hooks
        self.queue = queue if defer else None
        self._to_grad = queue is not None

    def deliver(self, compute: Compute, reads: Sequence[Tensor] = ()) -> Tensor | None:
        """Returns what backward must return for the weight. `reads` must not change before `compute` runs."""
        weight = self.weight
        if weight is None or (not self._to_grad and owner_of(weight) is None) or not accumulates(weight):
            return compute(None)
        if self.queue is None:
            return _add_in_place(weight, compute, to_grad=self._to_grad)
        self.queue._put_off(weight, compute, reads)
        return None


def compiled_token(weight: Tensor) -> Tensor | None:
    """In compiled code that runs under a deferring queue, an extra input for a linear's autograd Function.

    Backward then returns no gradient for the weight, and the result of `put_off_compiled` for the token.
    """
    return _for_compiler.token if torch.compiler.is_compiling() and _is_leaf(weight) else None


def put_off_compiled(
    token: Tensor, weight: Tensor, grad: Tensor, x: Tensor, *, gather: Group | None = None
) -> Tensor:
    """Queue the weight gradient of a linear. With `gather`, `x` has only this rank's tokens."""
    key, name = ("", "") if gather is None else (gather._key, gather.name)
    return _put_off_linear(token, weight, grad, x, key, name)


@torch.library.custom_op("parallel_core::put_off_linear", mutates_args=())
def _put_off_linear(token: Tensor, weight: Tensor, grad: Tensor, x: Tensor, key: str, name: str) -> Tensor:
    """Its result, as the token's gradient, is what keeps the compiler from dropping the call."""
    queue = _queues[int(host_list(token)[0])]
    if weight.numel() and weight.data_ptr() not in queue._weights:
        raise ConfigError(
            f"A compiled layer's weight, of shape {tuple(weight.shape)}, is no parameter of the stage that "
            "ran it. Make the layer a child of that stage, or use a schedule that does not split backward."
        )
    if _torch.will_engine_execute_node(queue._token_node):
        group = Group(_torch.resolve_process_group(key) if key else None, name=name)
        # Inductor reuses both buffers as soon as this returns.
        grad, x = grad.clone(), x.clone()
        if weight.numel():
            target = queue._weights[weight.data_ptr()]
            queue._put_off(target, lambda into: matmul.weight_grad(grad, all_gather(x, group).wait(), into))
        else:  # A rank with no features still gives the others its tokens.
            queue.tasks.append(lambda: all_gather(x, group).wait())
    return torch.zeros_like(token)


@_put_off_linear.register_fake
def _(token: Tensor, weight: Tensor, grad: Tensor, x: Tensor, key: str, name: str) -> Tensor:
    return torch.empty_like(token)


def _is_leaf(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.requires_grad


def _add_in_place(weight: Tensor, compute: Compute, *, to_grad: bool) -> Tensor | None:
    """Returns the gradient instead if there is nothing to add it to, or if a hook is waiting to see it."""
    owner = owner_of(weight)
    if weight._backward_hooks:
        return compute(None)
    if owner is not None:
        compute(owner.buffer())
    elif (
        to_grad
        and weight.grad is not None
        and not weight.grad.is_sparse
        and not weight._post_accumulate_grad_hooks
    ):
        compute(weight.grad)
    else:
        return compute(None)
    return None


def accumulates(weight: Tensor) -> bool:
    """False under `torch.autograd.grad`, or a `backward(inputs=...)` that leaves the weight out."""
    try:
        return _torch.will_engine_execute_node(torch.autograd.graph.get_gradient_edge(weight).node)
    except RuntimeError:  # It refuses to answer for a leaf that torch.autograd.grad was asked about.
        return False
