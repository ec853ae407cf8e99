"""Makes the meta device pass for a GPU, and measures what happens on it.

Meta tensors are what torch's `FakeTensor` wraps. Without that subclass the library takes its ordinary paths, such
as weight gradients that go straight into a bucket, and tensors on the host keep their values, as in a real job.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from parallel_core._torch import TorchDispatchMode, tree_leaves
from parallel_core.models.planning.clock import running, touched_bytes
from parallel_core.models.planning.shapes import ShapeCache, form

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # Where the two factors begin.
_ATTENTION = {  # Where q and is_causal are among the arguments, and how many products the operator makes.
    "_scaled_dot_product_flash_attention_for_cpu": (0, 4, 2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 7, 5),
    "_scaled_dot_product_efficient_attention": (0, 6, 2),
    "_scaled_dot_product_efficient_attention_backward": (1, 11, 5),
}
_PARTLY_READ = (
    "embedding",
    "index",
    "index_select",
    "gather",
    "copy_",
    "new_zeros",
    "new_full",
    "zeros_like",
)
_ANSWERS: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense": lambda x: 1.0,  # The gradient norm: finite, so that the optimizer takes its step.
    "equal": lambda x, y: True,  # Tied copies start equal.
    "is_set_to": lambda x, y: _place(x) == _place(y),
}


def _place(x: Tensor) -> tuple[Any, ...]:
    return x.untyped_storage(), x.storage_offset(), form(x)


def stored_bytes(tensors: Iterable[Tensor | None]) -> int:
    """The memory behind some tensors, counting what they share once."""
    return sum(storage.nbytes() for storage in {x.untyped_storage() for x in tensors if x is not None})


def _work(name: str, args: Any) -> tuple[str, int]:
    """The part of a step that an operator belongs to, and its FLOPs."""
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        grouped = (
            left.stride(-1) == 0 and len(left) == 1
        )  # A grouped product shows its FLOPs as a broadcast row's.
        return "experts" if grouped else "matmul", 2 * left.numel() * right.shape[-1]
    if name in _ATTENTION:
        first, flag, products = _ATTENTION[name]
        (q, k), causal = args[first : first + 2], len(args) > flag and args[flag]
        return "attention", (1 if causal else 2) * products * q.numel() * k.shape[-2]
    return "elementwise", 0


def _moved(func: Any, args: Any, results: Any) -> int:
    """The bytes that an operator reads and writes on the device."""
    name = func.overloadpacket.__name__
    if func.is_view or "empty" in name or name == "_unsafe_view":
        return 0
    added = args[1] if name in ("add_", "copy_") else None
    if isinstance(added, Tensor) and added.ndim == 2 and added.element_size() < args[0].element_size():
        return 0  # A GPU's matmul adds a 16-bit product to an fp32 bucket by itself.
    read = tree_leaves(args[name in _PARTLY_READ :])
    return touched_bytes([*results * (2 if name == "embedding" else 1), *read])


class Meter(TorchDispatchMode):
    """Counts the meta tensors that this thread makes, until each is freed. A `Clock` that runs is told of the work.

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

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _ANSWERS and args[0].is_meta:
            return _ANSWERS[name](*args)
        part, flops = _work(name, args)
        self.flops += flops
        result = self._shapes.call(func, args, kwargs or {})
        results = result if isinstance(result, tuple | list) else (result,)
        for x in results:
            if isinstance(x, Tensor) and x.is_meta:
                self._watch(x.untyped_storage())
        if (clock := running.get()) and part == "experts":
            clock.grouped_flops = flops
        elif clock and (moved := _moved(func, args, results)):
            wide = flops > 0 and results[0].element_size() > 2
            clock.kernel(part, moved, flops, wide=wide)
        return result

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
