"""Keeps what layers save for backward in the host's memory, after Rhu et al. 2016 (vDNN).

A layer's tensors leave while the next layer runs forward, and return while that layer runs backward.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel_core import _devices, _torch
from parallel_core._autograd.host_memory import PagePool, SavedStorage
from parallel_core._autograd.recompute import pack_plainly, unpack_plainly
from parallel_core.comm.turns import is_taking_turns
from parallel_core.errors import ConfigError

# Below this size, starting a copy takes the host longer than the link takes for it.
MIN_BYTES = 2**16
# A layer's output is the next one's input, so its caller lets go of it one layer late.
_TRIES = 2
_uncompiled = partial(_torch.run_eagerly, callees=True)


class _Offloaders(threading.local):
    """Those of this thread's forward passes, by device and stream. Backward reaches them through its graph."""

    def __init__(self) -> None:
        self.all: dict[Any, _Offloader] = {}


_offloaders = _Offloaders()


@_uncompiled
def offload_activations(device: torch.device | str, *, enabled: bool = True) -> AbstractContextManager[None]:
    """A context around one layer's forward, whose saved tensors then wait for backward in pinned host memory.

    They leave during the next such context, and return during its backward. A tensor that something else still
    holds, such as a weight or a view of one, stays on the device. Gradients do not change by a bit.

    Args:
        device: The layer's. Saved tensors on other devices stay where they are.
        enabled: If false, this layer keeps its own tensors, and only hides the copies of the layer before.

    Raises:
        ConfigError: In the capture of a CUDA graph, under saved-tensor hooks of your own, or inside a graph of
            `torch.compile` that may not break.
    """
    if not torch.is_grad_enabled():
        return nullcontext()
    if torch.compiler.is_compiling():
        if enabled and not _torch.exporting():
            raise ConfigError("Offload runs between compiled graphs. Compile each layer, and not the model.")
        return nullcontext()
    if _torch.in_backward() or not (enabled or is_pending()):
        return nullcontext()
    if (hooks := _torch.saved_tensors_hooks()) is not None:
        # A checkpoint saves nothing, and an outer offload takes this layer as a part of its own.
        if enabled and getattr(hooks[0], "__module__", "") not in (__name__, "torch.utils.checkpoint"):
            raise ConfigError(
                "Offload needs the saved tensors, but other saved_tensors_hooks are in force, and torch calls "
                "only one pair. Leave those out, or turn offload off."
            )
        return nullcontext()
    if _devices.capturing():
        if enabled:
            raise ConfigError(
                "Offload can't be captured in a CUDA graph, whose replays would write to pinned memory that has "
                "been given out again. Use recompute, or run the step without a graph."
            )
        return nullcontext()
    key = _devices.current_place(torch.device(device))
    if key not in _offloaders.all:
        _offloaders.all[key] = _Offloader(key[0])
    return _Layer(_offloaders.all[key], enabled)


@_uncompiled
def is_pending() -> bool:
    """Whether tensors wait for a layer behind which to leave."""
    return any(offloader.waiting for offloader in _offloaders.all.values())


def begin_pass() -> None:
    """Say that the next layer does not follow from the last, so that its backward does not fetch that one's tensors."""
    for offloader in _offloaders.all.values():
        offloader.newest = _nothing


def forget() -> None:
    """Start this thread's offload afresh. Graphs that are still alive keep their pages."""
    _offloaders.all.clear()


def host_bytes() -> tuple[int, int]:
    """What this thread's offload has pinned, and all that it has copied to the host so far."""
    pools = [offloader.pool for offloader in _offloaders.all.values()]
    return sum(pool.pinned_bytes for pool in pools), sum(pool.stored_bytes for pool in pools)


def _nothing() -> None:
    """Stands for a dead weak reference."""


class _Offloader:
    """Orders the copies. It holds nothing alive, so a graph that is dropped frees all its memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = _devices.CopyStream(device), PagePool(device)
        self.waiting: weakref.WeakValueDictionary[Any, SavedStorage] = weakref.WeakValueDictionary()
        self.newest: Callable[[], _Layer | None] = _nothing
        self._in_backward: Callable[[], _Layer | None] = _nothing
        self._returned: weakref.WeakSet[SavedStorage] = weakref.WeakSet()

    def send(self) -> list[SavedStorage]:
        """Start the copies of all that can leave."""
        if not is_taking_turns():  # A backward pass that waits for its turn still needs what it has fetched.
            self._keep_only({})
        self._in_backward, leaving = _nothing, []
        for key, saved in list(self.waiting.items()):
            saved.tries += 1
            if (leaves := saved.can_leave()) or saved.tries == _TRIES:
                del self.waiting[key]
            if leaves:
                leaving.append(saved)
        if leaving:
            self.stream.follow()
        for saved in leaving:
            saved.send(self.pool)
        return leaving

    def finish(self, leaving: list[SavedStorage]) -> None:
        """Free what `send` has copied. The main stream waits for that, so the link is never two layers behind."""
        self._in_backward = _nothing
        while leaving:
            leaving.pop().free_device()

    def reach(self, layer: _Layer) -> None:
        """Backward has come to `layer`: fetch what it lacks, and then all of the layer before, last saved first."""
        if self._in_backward() is layer:
            return
        self._in_backward = weakref.ref(layer)
        references = [*reversed(layer.saved), *reversed(getattr(layer.previous(), "saved", []))]
        if is_taking_turns():  # The other half's next layer would send off what is about to be read.
            needed = {each() for each in references}
            for key in [key for key, saved in self.waiting.items() if saved in needed]:
                del self.waiting[key]
        wanted = {saved: None for each in references if (saved := each()) is not None and saved.places}
        self._keep_only(wanted)
        arriving = {saved: saved.allocate() for saved in wanted if not saved.views}
        if arriving:
            self.stream.follow()  # Kernels that are still queued may use the memory that was just allocated.
        for saved, whole in arriving.items():
            saved.fetch(whole)
            self._returned.add(saved)

    def _keep_only(self, wanted: dict[SavedStorage, None]) -> None:
        """A retained graph would otherwise fill the device again, as backward went through it."""
        for saved in [saved for saved in self._returned if saved not in wanted]:
            saved.free_device()
            self._returned.discard(saved)


class _Layer(AbstractContextManager[None]):
    """One forward of one layer. What it has saved keeps it alive."""

    def __init__(self, offloader: _Offloader, enabled: bool) -> None:
        self._offloader, self._enabled = offloader, enabled
        self.saved: list[weakref.ref[SavedStorage]] = []
        self.previous: Callable[[], _Layer | None] = _nothing

    @_uncompiled
    def __enter__(self) -> None:
        offloader, self._ending = self._offloader, ExitStack()
        self.previous, offloader.newest = offloader.newest, weakref.ref(self)
        self._ending.callback(offloader.finish, offloader.send())
        # A layer that keeps its tensors needs the hooks only to tell when backward has come.
        if self._enabled or getattr(self.previous(), "saved", None):
            self._ending.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))

    @_uncompiled
    def __exit__(self, *_: object) -> None:
        self._ending.close()

    @_uncompiled
    def _pack(self, x: Tensor) -> tuple[SavedStorage | None, Any]:
        offloader = self._offloader
        if not (self._enabled and _is_dense(x) and x.device == offloader.stream.device):
            return None, pack_plainly(x)
        storage = x.untyped_storage()
        size = storage.nbytes()
        if size < MIN_BYTES or size % x.element_size() or not offloader.stream.serves_current():
            return None, pack_plainly(x)
        if (saved := offloader.waiting.get(storage)) is None:
            saved = offloader.waiting[storage] = SavedStorage(size, offloader.stream)
        self.saved.append(weakref.ref(saved))
        return saved, saved.add(x)

    @_uncompiled
    def _unpack(self, packed: tuple[SavedStorage | None, Any]) -> Tensor:
        saved, held = packed
        if saved is not None or self._offloader.stream.serves_current():
            self._offloader.reach(self)
        if saved is None:
            return unpack_plainly(held)
        saved.settle()
        return unpack_plainly(saved.views[held])


def _is_dense(x: Tensor) -> bool:
    """Whether a storage, a type and strides say all there is to say of `x`."""
    plain = type(x) is Tensor and x.layout == torch.strided
    return plain and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())
