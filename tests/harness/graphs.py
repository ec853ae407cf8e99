"""Stands for a CUDA graph on a CPU: it repeats the recorded operators on the same memory, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.equal)


class Graph(TorchDispatchMode):
    """As on a GPU, a capture changes no tensor, and its results mean nothing until the first replay."""

    recording = False

    def __init__(self):
        super().__init__()
        self.calls, self._undo = [], []

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._pool = pool or object()
        Graph.recording = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.recording = False
        for tensor, before in reversed(self._undo):
            tensor.data.copy_(before)
        self._undo.clear()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in _READS, f"{func} waits for the device, which a capture forbids"
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        for each in func._schema.arguments:
            if each.alias_info is not None and each.alias_info.is_write:
                self._undo += [(x, x.clone()) for x in tree_leaves(given[each.name])]
        result = func(*args, **kwargs)
        if not func.is_view and func.namespace != "profiler":
            self.calls.append((func, args, kwargs, result))
            if not func._schema.is_mutable and func is not torch.ops.aten._unsafe_view.default:
                fresh = [
                    x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()
                ]
                self._undo += [(x, torch.full_like(x, torch.nan)) for x in fresh]
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)
