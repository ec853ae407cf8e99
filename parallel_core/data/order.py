"""Which sample stands at each position of a run. Any position is found directly, with no table."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

from torch.utils.data import Dataset
from xxhash import xxh3_64_intdigest

from parallel_core.data.objective import Objective
from parallel_core.data.token_file import check_weights
from parallel_core.errors import ConfigError

_ROUNDS = 6
_BLOCK = struct.Struct("<QQQ")


class Blend(Dataset[Mapping[str, Any]]):
    """Draws from several datasets in fixed proportions, which every stretch of a run keeps closely.

    Each dataset goes through its own epochs, so it repeats a sample only after it has given all the others.
    `len()` is the sum of their lengths.

    Args:
        datasets: Their samples must have the same keys and shapes.
        weights: Each one's share of the samples; by default, in proportion to its length.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float] | None = None) -> None:
        self.datasets = list(datasets)
        lengths = [size_of(dataset) for dataset in self.datasets]
        self.weights = [float(weight) for weight in (lengths if weights is None else weights)]
        check_weights(self.weights)
        if len(self.weights) != len(lengths):
            raise ConfigError(
                f"There are {len(lengths)} datasets and {len(self.weights)} weights. Give one each."
            )
        # Exact integers, so that no rank and no position of a long run rounds differently.
        exact = [Fraction(weight) for weight in self.weights]
        scale = max(weight.denominator for weight in exact)
        self._sums = [0, *accumulate(int(weight * scale) for weight in exact)]
        self._length = sum(lengths)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return sample_at(self, range(len(self))[index], None)

    def _locate(self, position: int) -> tuple[int, int]:
        """Which dataset gives the sample at `position`, and how many it has given before."""
        low, high = 0, len(self.datasets)
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
            before, after = ((2 * count * part + whole) // (2 * whole) for count in (position, position + 1))
            low, high, position = (
                (low, middle, before) if after > before else (middle, high, position - before)
            )
        return low, position


def sample_at(dataset: Any, position: int, seed: int | None) -> Mapping[str, Any]:
    """The sample at a position of an endless run through `dataset`, shuffled in each epoch if there is a seed."""
    if isinstance(dataset, Blend):
        source, position = dataset._locate(position)
        own_seed = None if seed is None else xxh3_64_intdigest(_BLOCK.pack(source, 0, _ROUNDS), seed)
        return sample_at(dataset.datasets[source], position, own_seed)
    epoch, index = divmod(position, len(dataset))
    if seed is not None:
        index = permuted(index, len(dataset), seed, epoch)
    return dataset.sample(index, epoch=epoch) if isinstance(dataset, Objective) else dataset[index]


def permuted(index: int, count: int, seed: int, epoch: int) -> int:
    """One value of a random permutation of `range(count)`: a Feistel network, applied until it lands inside."""
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for step in range(_ROUNDS):
            left, right = right, left ^ (xxh3_64_intdigest(_BLOCK.pack(right, epoch, step), seed) & mask)
        index = (left << bits) | right
        if index < count:
            return index


def size_of(dataset: Any) -> int:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise ConfigError(
            f"A dataset needs len(), indexing and at least one sample, but this is {dataset!r:.80}. Use an "
            "objective such as CausalLM, or a list of dicts."
        )
    return len(dataset)


def identity_of(dataset: Any) -> dict[str, Any]:
    """What a resumed run must find unchanged, as plain values."""
    if isinstance(dataset, Blend):
        return {"weights": dataset.weights, "datasets": [identity_of(part) for part in dataset.datasets]}
    return dataset._identity() if isinstance(dataset, Objective) else {"samples": len(dataset)}
