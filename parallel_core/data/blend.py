"""Which source gives the sample at each position of a run. Any position is found directly, with no table."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence, Set
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple

from torch.utils.data import Dataset
from xxhash import xxh3_64_hexdigest

from parallel_core.data.objective import outer_epoch, sample_of
from parallel_core.data.token_file import checked_weights
from parallel_core.errors import ConfigError


class Blend(Dataset[Mapping[str, Any]]):
    """Draws from several datasets in given proportions, which every stretch of a run keeps closely.

    Each source goes through its own epochs, so it repeats a sample only after it has given all the others. A
    `Loader` keeps a cursor for each, so the weights may change, and sources may come or go, at a resume. The
    sources of a blend inside a blend count one by one. `len()` is the sum of their lengths.

    Args:
        datasets: Their samples must have the same keys and shapes.
        weights: Each one's share of the samples, which may be 0; by default, in proportion to its length. A
            schedule says from how many of the run's samples on each list applies, as in
            `{0: [9, 1], 10_000: [1, 1]}`.
    """

    _as_released = False

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float] | Mapping[int, Sequence[float]] | None = None,
    ) -> None:
        if isinstance(datasets, str | Mapping | Set | Dataset):
            raise ConfigError(f"datasets is {datasets!r:.80}. Pass a list, as in Blend([web, code], [7, 3]).")
        self.datasets = list(datasets)
        lengths = [size_of(dataset) for dataset in self.datasets]
        self._length, self._by_length = sum(lengths), weights is None
        self._schedule = _schedule(lengths if weights is None else weights, len(lengths))

    @property
    def weights(self) -> list[float]:
        """The weights at the start of the run."""
        return list(self._schedule[0])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        before = 0 if self._as_released else outer_epoch.get() * len(self)
        source, position = self._mixture.locate(before + range(len(self))[index])
        dataset = self._mixture.sources[source]
        epoch, index = divmod(position, len(dataset))
        return sample_of(dataset, index, epoch)

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture(self)


class _Split(NamedTuple):
    """Of every `whole` samples, `part` go to the left. Exact integers, so that no long run rounds differently."""

    part: int
    whole: int
    left: _Split | int
    right: _Split | int

    def left_of(self, samples: int) -> int:
        return (2 * samples * self.part + self.whole) // (2 * self.whole)


class Mixture:
    """A dataset as a list of sources that are no blends, and the turns that they take from position 0 on.

    Each stage of the schedules has a binary tree whose leaves are the sources' numbers. A tree is given the run's
    position, and not the position within its stage, so that short stages do not starve a source of small weight.
    """

    def __init__(self, dataset: Any) -> None:
        self.paths, self.sources = zip(*_sources(dataset, ()), strict=True)
        self._starts = sorted(_stage_starts(dataset))
        self._trees = [_tree(dataset, start, count()) for start in self._starts]
        # For each stage and source: the turns taken before the stage, less those that its tree would have given.
        self._shifts = [[0] * len(self.sources)]
        for start, (old, new) in zip(self._starts[1:], pairwise(self._trees), strict=True):
            taken, assumed = (self._shares(tree, 0, start) for tree in (old, new))
            self._shifts.append([s + t - a for s, t, a in zip(self._shifts[-1], taken, assumed, strict=True)])

    def locate(self, position: int) -> tuple[int, int]:
        """Which source gives the sample at `position`, and how many it has given before."""
        stage = bisect_right(self._starts, position) - 1
        node = self._trees[stage]
        while isinstance(node, _Split):
            before = node.left_of(position)
            goes_left = node.left_of(position + 1) > before
            node, position = (node.left, before) if goes_left else (node.right, position - before)
        return node, position + self._shifts[stage][node]

    def counts(self, start: int, stop: int) -> list[int]:
        """How many of the samples from `start` to `stop` each source gives."""
        first, last = (bisect_right(self._starts, position) - 1 for position in (start, stop))
        if first == last:
            return self._shares(self._trees[first], start, stop)
        if start:
            return [b - a for a, b in zip(self.counts(0, start), self.counts(0, stop), strict=True)]
        shares = self._shares(self._trees[last], 0, stop)
        return [share + shift for share, shift in zip(shares, self._shifts[last], strict=True)]

    def digest(self) -> str:
        return xxh3_64_hexdigest(repr((self._starts, self._trees)).encode())

    def _shares(self, tree: _Split | int, start: int, stop: int) -> list[int]:
        shares, waiting = [0] * len(self.sources), [(tree, start, stop)]
        while waiting:
            node, start, stop = waiting.pop()
            if not isinstance(node, _Split):
                shares[node] = stop - start
            elif start < stop:
                low, high = node.left_of(start), node.left_of(stop)
                waiting += (node.left, low, high), (node.right, start - low, stop - high)
        return shares


def with_sources(dataset: Any, sources: Iterator[Any]) -> Any:
    """The same blend of other sources."""
    if not isinstance(dataset, Blend):
        return next(sources)
    parts = [with_sources(part, sources) for part in dataset.datasets]
    return Blend(parts, None if dataset._by_length else dataset._schedule)


def size_of(dataset: Any) -> int:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise ConfigError(
            f"A dataset needs len(), indexing and at least one sample, but this is {dataset!r:.80}. Use an "
            "objective such as CausalLM, or a list of dicts."
        )
    return len(dataset)


def _schedule(weights: Any, datasets: int) -> dict[int, list[float]]:
    if not isinstance(weights, Mapping):
        weights = {0: weights}
    elif 0 not in weights or not all(
        hasattr(start, "__index__") and start >= 0 and hasattr(row, "__len__")
        for start, row in weights.items()
    ):
        raise ConfigError(
            f"weights is {weights!r:.80}. Pass a list with one for each dataset; or a schedule that maps sample "
            "counts, from 0 on, to such lists, as in {0: [9, 1], 10_000: [1, 1]}."
        )
    schedule = {int(start): checked_weights(weights[start], zeros=True) for start in sorted(weights)}
    if wrong := [row for row in schedule.values() if len(row) != datasets]:
        raise ConfigError(f"There are {datasets} datasets and {len(wrong[0])} weights. Give one each.")
    return schedule


def _sources(dataset: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(dataset, Blend):
        for index, part in enumerate(dataset.datasets):
            yield from _sources(part, (*path, index))
    else:
        yield path, dataset


def _stage_starts(dataset: Any) -> set[int]:
    if not isinstance(dataset, Blend):
        return {0}
    return set(dataset._schedule).union(*map(_stage_starts, dataset.datasets))


def _tree(dataset: Any, position: int, numbers: Iterator[int]) -> _Split | int:
    if not isinstance(dataset, Blend):
        return next(numbers)
    stage = max(start for start in dataset._schedule if start <= position)
    exact = [Fraction(weight) for weight in dataset._schedule[stage]]
    scale = max(weight.denominator for weight in exact)  # The denominator of a float is a power of two.
    sums = [0, *accumulate(int(weight * scale) for weight in exact)]

    def halve(low: int, high: int) -> _Split | int:
        if high - low == 1:
            return _tree(dataset.datasets[low], position, numbers)
        middle = (low + high) // 2
        return _Split(
            sums[middle] - sums[low], sums[high] - sums[low], halve(low, middle), halve(middle, high)
        )

    return halve(0, len(exact))
