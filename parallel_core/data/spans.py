"""Chooses which stretches of a text to hide. All draws are uniform numbers, whose stream NumPy keeps fixed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from parallel_core.data.vocabulary import Vocabulary
from parallel_core.errors import ConfigError, require_positive

Spans = tuple[np.ndarray, np.ndarray]  # Where each starts, and where it stops.
NO_SPANS: Spans = (np.empty(0, np.int64), np.empty(0, np.int64))
_MAX_MEAN = 1 << 20


class SpanLengths:
    """A distribution of span lengths, in tokens or in words.

    Args:
        weights: How likely each of the lengths 1, 2, 3 and so on is.

    Attributes:
        mean: The mean length.
        longest: The greatest length.
    """

    def __init__(self, weights: Sequence[float] | np.ndarray) -> None:
        table = np.asarray(weights, np.float64)
        if table.ndim != 1 or not np.isfinite(table).all() or (table < 0).any() or not table.any():
            raise ConfigError(
                f"Span weights must be finite, not negative and not all 0, but are {weights!r}."
            )
        table = np.trim_zeros(table, "b") / table.sum()
        self.mean = float(table @ np.arange(1, len(table) + 1))
        self.longest = len(table)
        self._edges = np.concatenate([[0.0], table.cumsum()[:-1]])

    @staticmethod
    def normal(mean: float, *, std: float | None = None) -> SpanLengths:
        """Normal, rounded, and kept within 1 to 2 × mean - 1 so that the mean holds. `std` defaults to √mean."""
        edges = _bin_edges(mean)
        std = math.sqrt(mean) if std is None else std
        if not 0 < std < math.inf:
            raise ConfigError(f"std must be a positive, finite number, but is {std!r}.")
        return SpanLengths(np.diff([math.erf((edge - mean) / (std * math.sqrt(2))) for edge in edges]))

    @staticmethod
    def uniform(mean: float) -> SpanLengths:
        """Uniform from 1 to 2 × mean - 1."""
        return SpanLengths(np.diff(_bin_edges(mean)))

    @staticmethod
    def geometric(p: float = 0.2, *, longest: int = 10) -> SpanLengths:
        """Geometric, with longer draws cut to `longest`: the n-grams of Megatron's T5."""
        require_positive(longest=longest)
        if not 0 < p <= 1:
            raise ConfigError(f"p must be above 0 and at most 1, but is {p!r}.")
        return SpanLengths(-np.diff((1 - p) ** np.arange(longest), append=0))

    @staticmethod
    def inverse(longest: int = 3) -> SpanLengths:
        """Length n has the weight 1/n: the n-grams of Megatron's BERT."""
        require_positive(longest=longest)
        return SpanLengths(1 / np.arange(1, longest + 1))

    def _partition(self, total: int, most: int, rng: np.random.Generator) -> np.ndarray:
        """The running sums of at most `most` lengths that add up to `total`."""
        draws = rng.random(total + 1)
        ends = self._edges.searchsorted(draws[:total], "right").cumsum()
        whole = int(ends.searchsorted(total, "right"))
        reached = int(ends[whole - 1]) if whole else 0
        if reached == total and whole <= most:
            return ends[:whole]
        # Long spans are the likeliest to cross the total. Keeping that one only as often as the share of it
        # that fits undoes this bias.
        keep = whole < most and draws[total] * (ends[whole] - reached) < total - reached
        count = max(min(whole + bool(keep), most), 1)
        minimum = np.arange(1, count + 1)
        extra = ends[:count] - minimum
        extra = extra if extra[-1] else minimum
        fitted = minimum + (extra * (total - count) + extra[-1] // 2) // extra[-1]
        stretched = count <= whole < most
        if stretched and max(fitted[0], (fitted[1:] - fitted[:-1]).max(initial=0)) > self.longest:
            return np.minimum(ends[: whole + 1], total)
        return fitted


def choose_spans(
    text: np.ndarray,
    vocabulary: Vocabulary,
    rng: np.random.Generator,
    *,
    rate: float,
    lengths: SpanLengths | None,
    whole_words: bool,
    most: int,
    most_units: int,
) -> Spans:
    """Spans that do not touch, and that hold `rate` of the words or tokens that are not special.

    There are at most `most`, but for one more wherever a special token parts a span. With no `lengths`, there
    is one span: a suffix whose share is uniform around `rate`.
    """
    special = vocabulary.is_special[text]
    places = (~special).nonzero()[0] if np.count_nonzero(special) else None
    size = len(text) if places is None else len(places)
    if not size:
        return NO_SPANS
    words = None
    if whole_words and vocabulary.word_starts is not None:
        begins = np.ones(len(text) + 1, bool)
        begins[1:-1] = vocabulary.word_starts[text[1:]] | special[:-1]
        words = (begins if places is None else np.append(begins[places], True)).nonzero()[0]
    units = size if words is None else len(words) - 1
    if lengths is None:
        rate += min(rate, 1 - rate) * (2 * rng.random() - 1)
    # Rounding up or down at random keeps the rate of short texts.
    hidden = max(min(int(rate * units + rng.random()), units - 1, most_units), 1)
    if lengths is None:
        starts, stops = np.array([units - hidden]), np.array([units])
    else:
        slots = units - hidden + 1
        ends = lengths._partition(hidden, min(most, slots), rng)
        starts = rng.random(slots).argpartition(len(ends) - 1)[: len(ends)]
        starts.sort()
        stops = starts + ends
        starts[1:] += ends[:-1]
    if words is not None:
        starts, stops = words[starts], words[stops]
    if places is None:
        return starts, stops
    covered = np.zeros(len(text) + 2, bool)
    covered[places[positions_in((starts, stops))] + 1] = True
    edges = (covered[1:] != covered[:-1]).nonzero()[0]
    return edges[::2], edges[1::2]


def positions_in(spans: Spans) -> np.ndarray:
    """Every position that lies in a span, in order."""
    starts, stops = spans
    lengths = stops - starts
    shifts = (stops - lengths.cumsum()).repeat(lengths)
    return shifts + np.arange(len(shifts))


def check_rate(rate: float) -> None:
    if not isinstance(rate, int | float) or not 0 < rate < 1:
        raise ConfigError(f"rate must be between 0 and 1, such as 0.15, but is {rate!r}.")


def check_spans(spans: object) -> None:
    if not isinstance(spans, SpanLengths | None):
        raise ConfigError(f"spans is {spans!r}. Pass one such as SpanLengths.normal(3), or None.")


def _bin_edges(mean: float) -> np.ndarray:
    """The numbers between which a draw rounds to 1, to 2 and so on."""
    if not 1 <= mean <= _MAX_MEAN:
        raise ConfigError(f"A mean span length must be from 1 to {_MAX_MEAN:,}, but is {mean!r}.")
    return np.append(np.arange(0.5, 2 * mean - 0.5), 2 * mean - 0.5)
