"""Dropout inside a layer whose call takes no keys, such as a linear with an adapter."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from parallel_core._weights.dropout import Dropout


class InnerDropout(Dropout):
    """The block around it offers it the tokens' keys before each call. Outside a block, it counts its calls.

    Attributes:
        offered: The keys of all the tokens, and of this rank's share of them.
    """

    offered: tuple[Tensor, ...] = ()

    def take_keys(self, rows: int, device: torch.device) -> Tensor:
        """A key for each row of this call's input."""
        offered = self.offered
        if offered:
            self.offered = ()
        for keys in offered:
            if keys.numel() == rows:
                return keys.reshape(rows)
        return self._next_keys(self.group.rank * rows if self.sequence_parallel else 0, rows, device)


def inner_sites(module: nn.Module) -> list[InnerDropout]:
    """The active sites inside. `modules()` would take longer, since it builds names."""
    found = []
    for part in module._modules.values():
        if isinstance(part, InnerDropout):
            found += [part] if part._active else []
        elif part is not None and part._modules:
            found += inner_sites(part)
    return found
