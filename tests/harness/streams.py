"""Stands for CUDA's streams and events on a CPU, where all work runs at once, and finds what a GPU would race on.

Each stream has a vector clock. Under `Races`, every operator notes the memory that it touches, and fails unless its
stream has waited for each earlier use that conflicts. Allocating counts as a write, since a GPU's allocator hands out
memory that queued kernels may still use; for the same reason, memory may be freed only after a wait for its copies.
"""

import contextlib
import time
import weakref
from collections import Counter, defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class Stream:
    def __init__(self, calls):
        self.clock, self._calls = Counter(), calls

    def wait_stream(self, other):
        self.clock |= other.clock

    def wait_event(self, event):
        self.clock |= event.clock

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def synchronize(self):
        self._calls.update(["synchronize"])


class Event:
    def __init__(self, enable_timing=False):
        self._timed = enable_timing

    def record(self, stream):
        self.seconds, self.clock = time.perf_counter(), stream.clock.copy()

    def query(self):
        return True

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        assert self._timed
        assert later._timed
        return 1e3 * (later.seconds - self.seconds)


class Streams:
    """One card's streams, and its pinned memory."""

    def __init__(self, calls):
        self._calls, self.pinned = calls, weakref.WeakSet()
        self.main = self.current = Stream(calls)

    def new(self, device):
        return Stream(self._calls)

    @contextlib.contextmanager
    def using(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def pin(self, x):
        with _disable_current_modes():  # The host does this, and no stream.
            pinned = x.clone()
        self.pinned.add(pinned.untyped_storage())
        return pinned

    def is_pinned(self, x):
        return x.untyped_storage() in self.pinned


class Races(TorchDispatchMode):
    """Raises on leaving, if there were any. `copied` counts the bytes that side streams sent "out" and brought "in"."""

    def __init__(self, streams):
        super().__init__()
        self._streams, self._uses, self._watches = streams, defaultdict(dict), {}
        self.found, self.copied = [], Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, streams = kwargs or {}, self._streams
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        streams.current.clock[streams.current] += 1
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        for each in func._schema.arguments:
            self._touch(func, given.get(each.name), each.alias_info is not None and each.alias_info.is_write)
        self._touch(func, result, True)
        if streams.current is not streams.main:
            assert func is torch.ops.aten.copy_.default
            assert given.get("non_blocking"), "the host would wait for this copy"
            to_host, from_host = (x.untyped_storage() in streams.pinned for x in args[:2])
            assert to_host != from_host, "only a copy with pinned memory on one side leaves the host free"
            self.copied["out" if to_host else "in"] += result.nbytes
        return result

    def _touch(self, func, values, writes):
        current = self._streams.current
        for x in tree_leaves(values):
            if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided:
                continue
            key = id(storage := x.untyped_storage())
            if key not in self._watches:
                self._watches[key] = weakref.ref(storage, lambda _, key=key: self._freed(key))
            for (stream, wrote), tick in self._uses[key].items():
                if (writes or wrote) and tick > current.clock[stream]:
                    self.found.append(f"{func} does not wait for another stream's use of its memory")
            self._uses[key][current, writes] = current.clock[current]

    def _freed(self, key):
        del self._watches[key]
        if any(tick > self._streams.main.clock[stream] for (stream, _), tick in self._uses.pop(key).items()):
            self.found.append("memory was freed that another stream may still use")

    def __exit__(self, kind, *rest):
        super().__exit__(kind, *rest)
        self._watches.clear()
        assert kind or not self.found, self.found[0]
