"""Dropout whose mask is a function of the sample, the position and the feature, not of the layout."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core._autograd.splits import origin
from parallel_core._devices import host_list, refuse_capture
from parallel_core._torch import disable_current_modes
from parallel_core._weights.logical import logical_modules
from parallel_core._weights.randomness import derive_key, draw_seed, fold
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.values import gather_values
from parallel_core.errors import ConfigError, InputError, require_bool

_TICKETS = 1024  # How many forward passes of one site may await their recomputation.


def token_keys(sample_ids: Tensor, positions: Tensor) -> Tensor:
    """One dropout key for each token, from int64 sample ids and positions that broadcast together."""
    if sample_ids.dtype != torch.int64 or positions.dtype != torch.int64:
        raise InputError(
            f"sample_ids and positions must be int64, but are {sample_ids.dtype} and {positions.dtype}."
        )
    return fold(fold(0, sample_ids), positions)


@torch.library.custom_op("parallel_core::count_call", mutates_args=("state",))
def _count_call(state: Tensor) -> Tensor:
    """Number this forward pass, and give a recomputation the number of the pass that it repeats.

    `torch.utils.checkpoint` restores torch's generator, so a draw from it identifies the pass. The draw
    itself can't serve as the number, because ranks may be seeded differently.
    """
    refuse_capture("A dropout mask that follows a count of calls", "Pass sample_ids, on the device.")
    with disable_current_modes():
        ticket, table = draw_seed() + 1, _torch.uncounted_numpy(state)
    count = int(table[0])
    if not _torch.in_backward():
        table[0], table[1 + count % _TICKETS] = count + 1, ticket
        return torch.tensor(count, device="cpu")
    passes = [count - 1 - (count - 1 - int(slot)) % _TICKETS for slot in (table[1:] == ticket).nonzero()[0]]
    if not passes:
        raise ConfigError(
            "Dropout can't tell which forward pass is being recomputed. Pass sample ids, or checkpoint with "
            f"preserve_rng_state=True and at most {_TICKETS} passes in flight."
        )
    return torch.tensor(max(passes), device="cpu")


@_count_call.register_fake
def _(state: Tensor) -> Tensor:
    return state.new_empty(())


class Dropout(nn.Module):
    """Dropout that draws the mask of one process at any layout, and stores no mask for backward.

    The mask depends on the seed and this module's logical name (see `initialize`), each token's key, and the
    feature. With keys from `token_keys` it is the same however samples are batched or divided. Without keys,
    calls are counted: masks then agree across the group and under recomputation, and differ between data
    ranks. Constructing one is collective over the group.

    Args:
        p: The probability of zeroing an element.
        group: The tensor-parallel group. With none, it takes that of the layers around it: in a block or a model,
            from `initialize`, or from the parallel layer that its first input came through.
        sequence_parallel: Dimension 0 of the input is split over the group.
    """

    key: int

    def __init__(self, p: float = 0.5, *, group: GroupLike = None, sequence_parallel: bool = False) -> None:
        super().__init__()
        require_bool(sequence_parallel=sequence_parallel)
        if not 0 <= p <= 1:
            raise ConfigError(f"A dropout probability lies between 0 and 1, but this one is {p}.")
        self.p = p
        self.group = Group.of(group)
        self.sequence_parallel = sequence_parallel
        self._lacks_group = self._lacks_split = group is None
        self._reseed(draw_seed(self.group))

    def _join(self, group: Group, sequence_parallel: bool, *, share_key: bool = False) -> None:
        """Take the group of the layers around this one. With `share_key`, it is collective."""
        self.group, self.sequence_parallel, self._lacks_group = group, sequence_parallel, False
        if share_key:
            key, calls = gather_values([self.key, self._calls], group)[0]
            self._reseed(key, calls=calls)

    def _follow(self, x: Tensor) -> None:
        """Learn from an input whether other ranks have copies of it, which must get the same mask."""
        found = origin(x)
        self._lacks_split = found is None and x.grad_fn is None
        if found is not None and self._lacks_group:
            self._join(found[0], found[1] != "whole", share_key=True)
        elif found is not None and found[0].ranks == self.group.ranks:
            self.sequence_parallel = found[1] != "whole"

    def _reseed(self, key: int, *, calls: int = 0) -> None:
        self.key = key
        # No buffer: it must stay on the host, and out of the state dict.
        self._counter = torch.zeros(1 + _TICKETS, dtype=torch.int64, device="cpu")
        self._counter[0] = calls

    @property
    def _calls(self) -> int:
        """How many calls without keys have been counted. With `key`, it is all the state of this stream."""
        return host_list(self._counter[0])

    @property
    def _active(self) -> bool:
        """Whether a call would drop anything."""
        return self.training and self.p > 0

    def _next_call(self) -> Tensor:
        """Count one call, and return its number on the host. A recomputation gets that of the call it repeats."""
        return _count_call(self._counter)

    def _next_keys(self, first: int, count: int, device: torch.device, *, behind: int = 0) -> Tensor:
        """Count one call, and return keys for `count` tokens that start at index `first` of the whole input."""
        # The first rank of a tensor-parallel group stands for its share of the data. Under context
        # parallelism, the rank that does so is `behind` ranks earlier.
        stream = fold(self.group._mesh_ranks[0] - behind + 1, self._next_call())
        return fold(stream, torch.arange(first, first + count, device=device))

    def forward(
        self, x: Tensor, keys: Tensor | None = None, *, residual: Tensor | None = None, first_feature: int = 0
    ) -> Tensor:
        """Return `residual + dropout(x)`.

        `keys` has a key for each local token: the shape `x.shape[:-1]`. Where features are split over the
        group, `first_feature` is the index of this rank's first.
        """
        if not self._active:
            return x if residual is None else residual + x
        # A recomputation must repeat the mask of its forward pass, whatever that knew.
        unsure = not torch.compiler.is_compiling() and (
            self._lacks_split if keys is None else self._lacks_group
        )
        if unsure and self._lacks_split and not _torch.in_backward():
            self._follow(x)
        if keys is None:
            rows = math.prod(x.shape[:-1])
            first = self.group.rank * rows if self.sequence_parallel else 0
            keys = self._next_keys(first, rows, x.device).view(x.shape[:-1])
        return kernels.dropout(x, self.p, keys, key=self.key, residual=residual, first_feature=first_feature)

    def extra_repr(self) -> str:
        return f"p={self.p}"


def _is_tensor_parallel(module: nn.Module) -> bool:
    group = vars(module).get("group")
    return isinstance(group, Group) and group.size > 1 and "sequence_parallel" in vars(module)


def seed_dropout(module: nn.Module, seed: int) -> None:
    """Start every dropout site's stream from the seed and the site's logical name."""
    layers: list[Any] = [part for part in module.modules() if _is_tensor_parallel(part)]
    for name, part in logical_modules(module):
        if isinstance(part, Dropout):
            if part._lacks_group and len({layer.group.ranks for layer in layers}) == 1:
                part._join(layers[0].group, any(layer.sequence_parallel for layer in layers))
            part._reseed(derive_key(seed, f"{name}/dropout"))
