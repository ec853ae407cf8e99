"""Counts, on any device, the calls that would make the host wait for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parallel_core._torch import TorchDispatchMode

_ALWAYS = frozenset(
    {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"}
    | {"_unique2", "unique_dim", "unique_consecutive"}
)
_READERS = ("tolist", "numpy")  # On a CPU these never reach the dispatcher.


def _blocks_on_copy(source: torch.device, target: torch.device, non_blocking: bool) -> bool:
    return source != target and "cpu" in (source.type, target.type) and not non_blocking


def _stalls(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "_to_copy":
        source = args[0].device
        return _blocks_on_copy(source, kwargs.get("device") or source, kwargs.get("non_blocking", False))
    if name == "copy_":
        return _blocks_on_copy(args[1].device, args[0].device, len(args) > 2 and args[2])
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

    It also counts each blocking copy between the host and a device, which may be the meta device. It leaves out
    the library's own reads of what stays on the host in a GPU job too, such as a loader's `cu_seqlens`.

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
