"""The options of `attention`, checked and bundled."""

from __future__ import annotations

import math
from typing import NamedTuple

from parallel_core.attention.call import Call
from parallel_core.backends.native import Backend
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, require_choice, require_positive


class Options(NamedTuple):
    """The arguments of `attention` that do not describe tokens. `call` has those of the arithmetic, but no bias."""

    causal: bool
    window: int | None
    call: Call
    group: Group
    first_head: int
    total_heads: int
    backend: Backend

    def for_heads(self, heads: range) -> Options:
        """Those for some of this rank's heads."""
        first, sinks, dropout = self.first_head + heads.start, self.call.sinks, self.call.dropout
        call = self.call._replace(
            sinks=None if sinks is None else sinks[heads.start : heads.stop],
            dropout=dropout and dropout._replace(first_head=first),
        )
        return self._replace(first_head=first, call=call)


def check_options(
    *, window: int | None, softcap: float | None, scale: float | None, scores: str, cross: bool, causal: bool
) -> None:
    require_choice("scores", scores, ("auto", "fused", "explicit"))
    if window is not None:
        require_positive(window=window)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ConfigError(f"softcap must be a positive number, or None for no cap, but is {softcap}.")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ConfigError(f"scale must be a finite number, but is {scale}.")
    if cross and (causal or window is not None):
        raise ConfigError("Cross attention relates two sequences, so it can't be causal or have a window.")
