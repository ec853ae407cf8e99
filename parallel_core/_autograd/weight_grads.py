"""`accumulate`, the one way in for a weight gradient: now or queued, to an optimizer's bucket or to `.grad`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.grad_owners import GradOwner, owner_of
from parallel_core._devices import host_list
from parallel_core.backends.fp8 import SCALED
from parallel_core.backends.matmul import PLAIN, Gemm
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, InputError

Compute = Callable[[Tensor | None], Tensor]
Write = Callable[[Tensor], object]

_collecting: ContextVar[WeightGradQueue | None] = ContextVar("weight_grad_queue", default=None)
# The compiler can't read a context variable. It reads this tensor, whose value names the queue, as an input.
_for_compiler = SimpleNamespace(token=None)
_queues: WeakValueDictionary[int, WeightGradQueue] = WeakValueDictionary()


class WeightGradSink:
    """Where one use of a weight sends its gradient. Make it in an autograd Function's forward, for `accumulate`.

    Args:
        weight: The parameter itself. The gradient of a tensor computed from it, even a view, goes to autograd.
        defer: Whether a pipeline schedule that splits backward may compute the gradient later.

    Attributes:
        deferred: Whether the gradient is left for a later pass of the schedule.
    """

    def __init__(self, weight: Tensor, *, defer: bool = True) -> None:
        self._weight: Tensor | None = None  # Stays `None` if the gradient can only go to autograd.
        self._queue: WeightGradQueue | None = None
        # Reading `is_leaf` also waits for a parameter that is still being gathered, and restores its type.
        if not torch.compiler.is_compiling() and weight.is_leaf and _is_trained(weight):
            queue = _collecting.get()
            if not weight._backward_hooks and (queue is not None or owner_of(weight) is not None):
                self._weight = weight
                # A hook that runs after accumulation would run with the input's gradient too, and find nothing.
                if (
                    defer
                    and queue is not None
                    and queue.defers(weight)
                    and not weight._post_accumulate_grad_hooks
                ):
                    self._queue = queue
        self.deferred = self._queue is not None

    def _owner(self) -> GradOwner | None:
        """In backward, the owner whose buffer `accumulate` would add to."""
        weight = self._weight
        return (
            None if weight is None or weight._backward_hooks or not _is_wanted(weight) else owner_of(weight)
        )


def accumulate(
    sink: WeightGradSink, compute: Compute, *, reads: Sequence[Tensor] = (), write: Write | None = None
) -> Tensor | None:
    """Deliver a weight's gradient from an autograd Function's backward, which must return the result for it.

    Under a `DistributedOptimizer` the gradient is added straight to the fp32 bucket, and in a pipeline to the
    earlier microbatches'. A schedule that splits backward calls `compute` in its weight pass. Autograd gets the
    gradient as usual in all other cases: with a gradient hook, `torch.autograd.grad`, FSDP2 or `torch.compile`.

    Args:
        sink: What forward made for the weight.
        compute: `compute(None)` returns the gradient. `compute(total)` adds it to `total` in place and returns
            that; `total` has the weight's shape, and may have a wider dtype. It is called once, perhaps after
            backward has returned, so it must not read `ctx.saved_tensors`.
        reads: The tensors that `compute` reads. If one changes in place before a deferred call, that raises.
        write: `write(total)` replaces all of `total`, which may hold NaN, with the gradient. It is called in place
            of `compute` for a step's first gradient, so that the bucket need not be cleared.
    """
    weight = sink._weight
    if weight is None or not _is_wanted(weight):
        return compute(None)
    if sink._queue is not None:
        sink._queue.enqueue(weight, compute, reads, write)
        return None
    return _deliver(weight, compute, write)


def _deliver(weight: Tensor, compute: Compute, write: Write | None) -> Tensor | None:
    """The gradient, or `None` if it has gone into the weight's running total."""
    if weight._backward_hooks:  # A hook must see the gradient by itself.
        return compute(None)
    owner = owner_of(weight)
    if write is not None and owner is not None and (total := owner.claim()) is not None:
        write(total)
        return None
    total = _addable_grad(weight) if owner is None else owner.buffer()
    grad = compute(total)
    # A tensor subclass wraps the result of an in-place operator anew.
    if total is not None and grad is not total and not (isinstance(grad, Tensor) and grad.is_set_to(total)):
        raise InputError(
            "compute(total) must add the gradient to total in place and return total itself, but it returned "
            "something else, so the gradient would be lost. Write `return total.add_(grad)`."
        )
    return grad if total is None else None


def _is_trained(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.requires_grad


def _is_wanted(weight: Tensor) -> bool:
    """False under `torch.autograd.grad`, or a `backward(inputs=...)` that leaves the weight out."""
    if _torch.backward_reaches_all_leaves():  # Finding the weight's node takes a view of it, which is slower.
        return weight.requires_grad
    try:
        return _torch.will_engine_execute_node(torch.autograd.graph.get_gradient_edge(weight).node)
    except RuntimeError:  # torch refuses to answer for a leaf that torch.autograd.grad was asked about.
        return False


def _addable_grad(weight: Tensor) -> Tensor | None:
    """The `.grad` to add to. `None` if there is none yet, or if a hook waits for autograd to add to it."""
    grad = weight.grad
    return None if grad is None or grad.is_sparse or weight._post_accumulate_grad_hooks else grad


class WeightGradQueue:
    """Weight gradients that backward has deferred, so that input gradients can leave first.

    Args:
        module: Has the weights. With it, compiled layers can defer their gradients too.
        defer: If false, nothing is deferred. Layers still add to an existing `.grad` within their matmul.
        at_once: The `id` of each weight that is not deferred in any case.
    """

    def __init__(
        self, module: nn.Module | None = None, *, defer: bool = True, at_once: Collection[int] = ()
    ) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        self._defer, self._at_once, self._module, self._token = defer, at_once, module, None
        if defer and module is not None:
            self._token = torch.full((1,), id(self), dtype=torch.float64, device="cpu", requires_grad=True)
            self._token_node = torch.autograd.graph.get_gradient_edge(self._token).node
            _queues[id(self)] = self

    def defers(self, weight: Tensor) -> bool:
        return self._defer and id(weight) not in self._at_once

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

    def enqueue(
        self, weight: Tensor, compute: Compute, reads: Sequence[Tensor] = (), write: Write | None = None
    ) -> None:
        versions = [tensor._version for tensor in reads]

        def later() -> None:
            if versions != [tensor._version for tensor in reads]:
                raise InputError(
                    f"The input of a layer with a weight of shape {tuple(weight.shape)}, or its output's "
                    "gradient, was changed in place while the weight's gradient was put off. Copy that tensor "
                    "before writing to it, or use a schedule that does not split backward."
                )
            if (grad := _deliver(weight, compute, write)) is None:
                return
            grad, hooked = grad.to(weight.dtype), weight._backward_hooks or weight._post_accumulate_grad_hooks
            if weight.grad is None and grad.stride() == weight.stride() and not hooked:
                weight.grad = grad  # Autograd would copy a gradient that Python refers to.
            else:
                torch.autograd.backward(weight, grad)

        self.tasks.append(later)

    @cached_property
    def _weights(self) -> dict[Hashable, Tensor]:
        """A compiled backward may see an alias of a weight, so they are found by address."""
        return {_address(p): p for p in (self._module.parameters() if self._module else ())}


def save_compiler_token() -> Callable[[], None]:
    """Returns a function that makes compiled code see again the queue that is collecting now."""
    return partial(setattr, _for_compiler, "token", _for_compiler.token)


def _address(weight: Tensor) -> Hashable:
    """Empty tensors all have the null pointer."""
    return (
        weight.data_ptr()
        if weight.numel()
        else (weight.untyped_storage(), weight.storage_offset(), weight.shape)
    )


def compiled_token(weight: Tensor) -> Tensor | None:
    """In compiled code that runs under a deferring queue, an extra input for a linear's autograd Function.

    Backward then returns no gradient for the weight, and the result of `enqueue_weight_grad` for the token.
    """
    return _for_compiler.token if torch.compiler.is_compiling() and _is_trained(weight) else None


def enqueue_weight_grad(
    token: Tensor, weight: Tensor, grad: Tensor, x: Tensor, gemm: Gemm, gather: Group | None = None
) -> Tensor:
    """Queue the weight gradient of a compiled linear. With `gather`, `x` has only this rank's tokens."""
    key, name = ("", "") if gather is None or gather.size == 1 else (gather._key, gather.name)
    # An operator takes no objects. The plain and the FP8 GEMMs are the only ones that the compiler traces.
    return _enqueue(token, weight, grad, x, gemm.recipe, key, name)


@torch.library.custom_op("parallel_core::enqueue_weight_grad", mutates_args=())
def _enqueue(
    token: Tensor, weight: Tensor, grad: Tensor, x: Tensor, recipe: str, key: str, name: str
) -> Tensor:
    group, gemm = (
        Group(_torch.resolve_process_group(key) if key else None, name=name),
        SCALED.get(recipe, PLAIN),
    )

    def weight_grad(grad: Tensor, x: Tensor, into: Tensor | None, overwrite: bool = False) -> Tensor:
        return gemm.weight_grad(grad, all_gather(x, group).wait(), into, overwrite=overwrite)

    return enqueue_compiled(token, weight, weight_grad, (grad, x))


@_enqueue.register_fake
def _(token: Tensor, *_: object) -> Tensor:
    return torch.empty_like(token)


def enqueue_compiled(
    token: Tensor, weight: Tensor, compute: Callable[..., Tensor], operands: Sequence[Tensor | None]
) -> Tensor:
    """Inside an operator of a compiled backward, queue `compute(*operands, into, overwrite=)`.

    The result is the token's gradient, which keeps the compiler from dropping the operator.
    """
    queue = _queues[int(host_list(token)[0])]
    target = queue._weights.get(_address(weight))
    if target is None and weight.numel():
        raise ConfigError(
            f"A compiled layer's weight, of shape {tuple(weight.shape)}, is no parameter of the stage that "
            "ran it. Make the layer a child of that stage, or use a schedule that does not split backward."
        )
    if not _torch.will_engine_execute_node(queue._token_node):
        return torch.zeros_like(token)
    # All layers share one graph, so it is here that those which may not defer are told apart.
    deferred = target is None or queue.defers(target)
    if deferred:  # Inductor reuses their buffers as soon as this returns.
        operands = [None if x is None else x.clone() for x in operands]
    compute = partial(compute, *operands)
    if target is not None:
        queue.enqueue(target, compute, write=partial(compute, overwrite=True))
    else:  # A rank with no features still gives the others its tokens.
        queue.tasks.append(partial(compute, None))
    if not deferred:
        queue.tasks.pop()()
    return torch.zeros_like(token)
