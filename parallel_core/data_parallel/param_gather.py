"""Makes the first use of a parameter wait for the gather that is still bringing its new values.

While its bucket is in flight, a parameter has a subclass whose `__torch_function__` waits and then restores
the class. Module hooks would miss weights that are read outside their module's forward, such as a tied
embedding, a fused bias or a list kept for an average, and would switch off the paths that fuse unhooked modules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._torch import tree_leaves
from parallel_core.data_parallel.buckets import Bucket, BucketView

# Attributes that need no values. Loops over all parameters read them before forward, and must not wait.
_METADATA = {
    getattr(getattr(Tensor, name), access)
    for name in ("grad", "requires_grad", "device")
    for access in ("__get__", "__set__")
}


@cache
def _in_flight_class(original: type) -> type:
    class InFlight(original):
        _original_class = original

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs)  # `deepcopy` calls type(parameter), and a copy is not in flight.

        @classmethod
        @torch.compiler.disable
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in _METADATA:
                with _torch.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
            _wait_for(tree_leaves((args, kwargs)))
            return func(*args, **(kwargs or {}))

    return InFlight


def _wait_for(values: Iterable[Any]) -> None:
    for value in values:
        if hasattr(type(value), "_original_class") and isinstance(view := owner_of(value), BucketView):
            # Compiled code would be traced again for the subclass at every step.
            view.bucket.compiled |= torch.compiler.is_compiling()
            wait_param_gather(view.bucket)


def wait_on_first_use(bucket: Bucket) -> None:
    if bucket.compiled:
        wait_param_gather(bucket)
    elif bucket.gather is not None:
        for view in bucket.views:
            view.parameter.__class__ = _in_flight_class(type(view.parameter))


def wait_param_gather(bucket: Bucket) -> None:
    """Wait for the bucket's gather, if one is in flight."""
    gather, bucket.gather = bucket.gather, None
    if gather is not None:
        for view in bucket.views:
            kind = type(view.parameter)
            view.parameter.__class__ = getattr(kind, "_original_class", kind)
        gather.wait()


def wait_before_compiled_modules(model: nn.Module) -> None:
    """Have each compiled module wait for all its parameters on entry, outside of the compiled code."""
    for module in model.modules():
        if "_orig_mod" in module._modules:
            if _before_call not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_before_call)
        elif (call := module._compiled_call_impl) is not None and getattr(call, "func", None) is not _call:
            module._compiled_call_impl = partial(_call, module, call)


def _before_call(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _wait_for(module.parameters())


def _call(module: nn.Module, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _before_call(module, args)
    return compiled(*args, **kwargs)
