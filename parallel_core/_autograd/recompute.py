"""Keeps a cheap intermediate out of memory, and rebuilds it in backward from what is kept anyway.

`torch.utils.checkpoint` recomputes what a region saves, not what it returns; to drop a norm's output it would
have to enclose the next linear and run that twice. Here the next layer runs as usual, and whatever it saves
of that one tensor is swapped for a recipe.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from parallel_core import _torch
from parallel_core.backends.native import HasBackend
from parallel_core.errors import InputError

T = TypeVar("T")


def checkpoint(function: Callable[..., T], *args: Any) -> T:
    """Run `function` now, and again in backward in place of saving anything but its arguments."""
    if not torch.is_grad_enabled():
        return function(*args)
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def checkpoint_layers(module: torch.nn.Module, function: Callable[..., T], *args: Any) -> T:
    """`checkpoint` for a function that runs the linears of `module`, whose back end may have its own."""
    linears = [
        part._backend for part in module.modules() if isinstance(part, HasBackend) and part._role == "linear"
    ]
    for backend in linears:
        if backend.recomputes and torch.is_grad_enabled():
            return backend.checkpoint(linears, function, *args)
    return checkpoint(function, *args)


def cheap(enabled: bool, function: Callable[..., T], *args: Any) -> T:
    """Call a function whose result `discard_output` will drop. This is how the compiler is told to do the same."""
    return checkpoint(function, *args) if enabled and torch.compiler.is_compiling() else function(*args)


def discard_output(
    enabled: bool, x: Tensor, function: Callable[..., Tensor], *args: Tensor
) -> AbstractContextManager[Any]:
    """A context in which saving `x`, or a view of it, saves `args` instead. `x` is `function(*args)`."""
    if not enabled or torch.compiler.is_compiling() or not torch.is_grad_enabled() or not x.numel():
        return nullcontext()
    # Only the innermost hooks are called, so pass everything on to any that were there: offloading, say.
    outer = _torch.saved_tensors_hooks()
    pack, unpack = outer or (pack_plainly, unpack_plainly)
    storage, version = StorageWeakRef(x.untyped_storage()), x._version
    device = "cpu" if x.is_meta else x.device.type  # Autocast knows no meta device.
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    # Autograd holds on to the hooks, so they let go of the arguments when the context closes.
    sources = list(args)

    def swap(tensor: Tensor) -> Any:
        plain = type(tensor) is type(sources[0]) and tensor.layout == torch.strided
        if plain and StorageWeakRef(tensor.untyped_storage()) == storage and tensor._version == version:
            return (tensor.shape, tensor.stride(), tensor.storage_offset()), [pack(arg) for arg in sources]
        return None, pack(tensor)

    def restore(saved: Any) -> Tensor:
        view, packed = saved
        if view is None:
            return unpack(packed)
        inputs = [unpack(arg) for arg in packed]
        with torch.no_grad(), torch.autocast(device, *autocast):
            return function(*inputs).as_strided(*view)

    stack = ExitStack()
    stack.callback(sources.clear)
    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(swap, restore))
    return stack


def pack_plainly(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def unpack_plainly(saved: tuple[Tensor, int]) -> Tensor:
    tensor, version = saved
    if tensor._version != version:  # Autograd skips this check of its own when hooks are in use.
        raise InputError(f"A tensor of shape {tuple(tensor.shape)} was changed in place before its backward.")
    return tensor
