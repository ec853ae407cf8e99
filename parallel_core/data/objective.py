"""What the objectives share: a sample is a pure function of the seed, its index and the epoch."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from parallel_core.data.token_file import TokenFile
from parallel_core.data.windows import Piece, Windows
from parallel_core.errors import ConfigError, require_bool, require_positive

IGNORED = -100
Sample = dict[str, np.ndarray]
# Indexing has no place for the epoch, so this carries it through a user's dataset to an objective or blend inside.
outer_epoch = ContextVar("outer_epoch", default=0)


class Objective(Dataset[Sample]):
    """The base of the datasets. A sample is one row of each of the model's arguments, as int64 arrays.

    One epoch has `len()` samples, which hold each token of the corpus once. Padding is on the right, belongs to
    the row's last document, and is 0 in `attention_mask`.
    """

    _windows: Windows
    _as_released = False

    def __init__(self, tokens: TokenFile, *, length: int, packed: bool, seed: int) -> None:
        if not isinstance(tokens, TokenFile):
            raise ConfigError(
                f"The corpus must be a TokenFile, as in TokenFile(prefix), but is {tokens!r:.80}. For several, "
                "give each its own objective, and Blend those."
            )
        require_positive(length=length)
        require_bool(packed=packed)
        check_seed(seed)
        self.tokens, self.length, self.packed, self.seed = tokens, length, packed, int(seed)

    def __len__(self) -> int:
        return self._windows.count

    def __getitem__(self, index: int) -> Sample:
        return self.sample(index, epoch=0 if self._as_released else outer_epoch.get())

    def sample(self, index: int, *, epoch: int = 0) -> Sample:
        """The sample of this index. In another epoch it has the same text and other masks."""
        index = range(len(self))[index]
        return self._build(
            self._windows.pieces(index), (self.seed << 128) | (operator.index(epoch) << 64) | index
        )

    def _identity(self) -> dict[str, Any]:
        """What a resumed run must find unchanged. It has no path, so the files may move."""
        sizes = {"tokens": self.tokens.num_tokens, "length": int(self.length), "samples": len(self)}
        return {"objective": type(self).__name__, "seed": self.seed, **sizes, "digest": self.tokens._digest()}

    def _build(self, pieces: list[Piece], key: int) -> Sample:
        raise NotImplementedError


def sample_of(dataset: Any, index: int, epoch: int) -> Mapping[str, Any]:
    if isinstance(dataset, Objective) and dataset._as_released:
        return dataset.sample(index, epoch=epoch)
    token = outer_epoch.set(epoch)
    try:
        sample: Mapping[str, Any] = dataset[index]
    finally:
        outer_epoch.reset(token)
    return sample


def check_seed(seed: int) -> None:
    if not hasattr(seed, "__index__") or not 0 <= seed < 2**64:
        raise ConfigError(f"seed must be an integer from 0 to 2**64 - 1, but is {seed!r}.")


def generator(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key))


def row(parts: Sequence[np.ndarray], length: int, fill: int) -> np.ndarray:
    """The parts end to end, filled up to `length`."""
    result, start = np.empty(length, np.int64), 0
    for part in parts:
        result[start : start + len(part)] = part
        start += len(part)
    result[start:] = fill
    return result


def layout(
    lengths: Sequence[int], length: int, *, packed: bool, prefix: str = "", positions: bool = True
) -> Sample:
    """The arguments that say where a row's documents and its padding are."""
    bounds = [0, *accumulate(lengths)]
    mask = np.zeros(length, np.int64)
    mask[: bounds[-1]] = 1
    result = {f"{prefix}attention_mask": mask}
    if packed:
        result[f"{prefix}cu_seqlens"] = edges = np.array([*bounds[:-1], length], np.int64)
        if positions:
            result["position_ids"] = np.arange(length) - edges[:-1].repeat(edges[1:] - edges[:-1])
    return result
