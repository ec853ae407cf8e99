"""Counts, on any device, the calls that would make the host wait for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALWAYS = frozenset(
    {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"}
    | {"_unique2", "unique_dim", "unique_consecutive"}
)
_READERS = ("tolist", "numpy")  # On a CPU these never reach the dispatcher.


def _stalls(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _ALWAYS


class _Counter(TorchDispatchMode):
    def __init__(self, calls: list[str]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if _stalls(name, args, kwargs or {}):
            self.calls.append(name)
        return func(*args, **(kwargs or {}))


@contextmanager
def count_host_syncs() -> Iterator[list[str]]:
    """Yield a list that gains the name of each `.item()`, `.tolist()`, `nonzero` and the like.

    It is a test aid: it slows every operation down, and replaces two `Tensor` methods while it is open.
    """
    calls: list[str] = []

    def counted(name: str, read: Callable[..., Any]) -> Callable[..., Any]:
        def reader(*args: Any, **kwargs: Any) -> Any:
            calls.append(name)
            return read(*args, **kwargs)

        return reader

    originals = {name: getattr(torch.Tensor, name) for name in _READERS}
    try:
        for name, read in originals.items():
            setattr(torch.Tensor, name, counted(name, read))
        with _Counter(calls):
            yield calls
    finally:
        for name, read in originals.items():
            setattr(torch.Tensor, name, read)


def host_list(tensor: torch.Tensor) -> Any:
    """`tolist()` for metadata that stays on the CPU in a GPU job too, and so is no sync."""
    return torch._C.TensorBase.tolist(tensor) if tensor.device.type == "cpu" else tensor.tolist()
