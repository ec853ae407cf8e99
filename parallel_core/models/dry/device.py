"""Makes the meta device pass for a GPU, and measures what happens on it.

Meta tensors are what torch's `FakeTensor` wraps. Without that subclass the library takes its ordinary paths, such
as weight gradients that go straight into a bucket, and tensors on the host keep their values, as in a real job.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from parallel_core.models.dry.shapes import ShapeCache, form

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # Where the two factors begin.
_RING_BLOCKS = {
    "_scaled_dot_product_flash_attention_for_cpu": (0, 4, 2),  # Where q and is_causal are; how many products.
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 7, 5),
}
_ANSWERS: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense": lambda x: 1.0,  # The gradient norm: finite, so that the optimizer takes its step.
    "equal": lambda x, y: True,  # Tied copies start equal.
    "is_set_to": lambda x, y: _place(x) == _place(y),
}
_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)


def _place(x: Tensor) -> tuple[Any, ...]:
    return x.untyped_storage(), x.storage_offset(), form(x)


def stored_bytes(tensors: Iterable[Tensor | None]) -> int:
    """The memory behind some tensors, counting what they share once."""
    return sum(storage.nbytes() for storage in {x.untyped_storage() for x in tensors if x is not None})


class Meter(TorchDispatchMode):
    """Counts the meta tensors that this thread makes, until each is freed.

    Attributes:
        held: Their bytes now.
        peak: The most that `held` has been. It may be reset.
        flops: Those of the matrix products so far.
    """

    def __init__(self, shapes: ShapeCache) -> None:
        super().__init__()
        self._shapes = shapes
        self.held = self.peak = self.flops = 0
        self._alive: dict[int, weakref.ref[Any]] = {}

    def __enter__(self) -> Self:
        self._token = _meter.set(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _meter.reset(self._token)
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _ANSWERS and args[0].is_meta:
            return _ANSWERS[name](*args)
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            self.flops += 2 * left.numel() * right.shape[-1]
        elif name in _RING_BLOCKS:
            first, flag, products = _RING_BLOCKS[name]
            self.attend(args[first], args[first + 1], len(args) > flag and args[flag], products)
        result = self._shapes.call(func, args, kwargs or {})
        for x in result if isinstance(result, tuple | list) else (result,):
            if isinstance(x, Tensor) and x.is_meta:
                self._watch(x.untyped_storage())
        return result

    def attend(self, q: Tensor, k: Tensor, causal: bool, products: int) -> None:
        self.flops += (1 if causal else 2) * products * q.numel() * k.shape[-2]

    def _watch(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key in self._alive:
            return
        size = storage.nbytes()

        def freed(_: object) -> None:
            self.held -= size
            del self._alive[key]

        self._alive[key] = weakref.ref(storage, freed)
        self.held += size
        self.peak = max(self.peak, self.held)


class _FusedAttention(torch.autograd.Function):
    """Keeps what a GPU's kernel does. On the meta device, torch's own would keep all the scores."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, meter: Meter
    ) -> Tensor:
        batch, heads, length, _ = q.shape
        out = q.new_empty(batch, length, heads, v.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(q, k, v, bias, out, q.new_empty(batch, heads, length, dtype=torch.float32))
        ctx.causal, ctx.meter = causal, meter
        meter.attend(q, k, causal, 2)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, *_ = ctx.saved_tensors
        ctx.meter.attend(q, k, ctx.causal, 5)
        grads = [
            torch.empty_like(x.transpose(1, 2), memory_format=torch.contiguous_format) for x in (q, k, v)
        ]
        grad_bias = bias.new_empty(*q.shape[:3], k.shape[2]) if ctx.needs_input_grad[3] else None
        return *(x.transpose(1, 2) for x in grads), grad_bias, None, None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, p: float = 0, causal: bool = False, **_: Any
) -> Tensor:
    return _FusedAttention.apply(q, k, v, bias, causal, _meter.get() or Meter(ShapeCache()))


@contextmanager
def fused_attention() -> Iterator[None]:
    """Give the meta device a fused `scaled_dot_product_attention`, in recomputation too."""
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("scaled_dot_product_attention", _attend, "AutogradMeta")
        yield
    finally:
        library._destroy()
