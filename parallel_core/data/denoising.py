"""Span corruption (Raffel et al. 2020), and UL2's mixture of denoisers (Tay et al. 2022)."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Literal, TypeAlias, get_args

import numpy as np

from parallel_core.data.objective import IGNORED, Objective, Sample, generator, layout, row
from parallel_core.data.spans import SpanLengths, Spans, check_rate, check_spans, choose_spans, positions_in
from parallel_core.data.token_file import TokenFile, checked_weights
from parallel_core.data.vocabulary import Vocabulary, check_vocabulary
from parallel_core.data.windows import Piece, Windows
from parallel_core.errors import ConfigError, require_bool, require_choice, require_positive

Architecture: TypeAlias = Literal["encoder_decoder", "prefix_lm", "causal"]
_LEAST_TARGET = 3  # A sentinel, a token and the end.
_WORD_MARGIN = 8


@dataclass(frozen=True)
class Denoiser:
    """One way to corrupt a text.

    Attributes:
        rate: The share of the text to hide.
        spans: The lengths of the spans. `None` hides one suffix, whose share is uniform around `rate`.
        mode: The token to put in front: an id, or a name among the vocabulary's `modes`.
        whole_words: Count and hide words. Otherwise, tokens.
        weight: How often it is drawn, relative to the others.
    """

    rate: float
    spans: SpanLengths | None
    _: KW_ONLY
    mode: str | int | None = None
    whole_words: bool = False
    weight: float = 1.0

    def __post_init__(self) -> None:
        check_rate(self.rate)
        require_bool(whole_words=self.whole_words)
        checked_weights([self.weight])
        check_spans(self.spans)

    @staticmethod
    def ul2(lengths: Literal["normal", "uniform"] = "normal") -> list[Denoiser]:
        """The seven denoisers of the UL2 paper, with span lengths of this distribution."""
        require_choice("lengths", lengths, ("normal", "uniform"))
        around = SpanLengths.normal if lengths == "normal" else SpanLengths.uniform
        extreme = ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5))
        return [
            *(Denoiser(0.15, around(mean), mode="[R]") for mean in (3, 8)),
            Denoiser(0.25, None, mode="[S]"),
            *(Denoiser(rate, around(mean), mode="[X]") for mean, rate in extreme),
        ]


class UL2(Objective):
    """Each piece of a document is corrupted by one of several denoisers.

    The input is the mode token and then the text, with a sentinel in place of each span. The target is each
    sentinel followed by its span, and then the end token.

    | `architecture`    | `input_ids`              | other arguments                               |
    |-------------------|--------------------------|-----------------------------------------------|
    | `encoder_decoder` | input, end               | `decoder_input_ids`, `decoder_attention_mask` |
    | `prefix_lm`       | input, separator, target | `prefix_lengths`, through the separator       |
    | `causal`          | input, separator, target |                                               |

    All have `targets` and `attention_mask`. Packing adds `cu_seqlens`, and `decoder_cu_seqlens` or
    `position_ids`. Where sentinels or room run short, a sample gets fewer and longer spans at the same rate.

    Args:
        tokens: The corpus.
        vocabulary: It needs `end_id`, `sentinels` and the denoisers' `modes`.
        length: The tokens in a row of `input_ids`.
        target_length: The tokens in a row of an encoder-decoder's targets; by default, what the denoisers need.
            Samples have as much text as fits both lengths under every denoiser.
        denoisers: By default `Denoiser.ul2()`.
        architecture: See the table.
        packed: Put several documents in a row, each with its own denoiser.
        seed: Fixes the denoisers and the spans.
    """

    def __init__(
        self,
        tokens: TokenFile,
        vocabulary: Vocabulary,
        *,
        length: int,
        target_length: int | None = None,
        denoisers: Sequence[Denoiser] | None = None,
        architecture: Architecture = "encoder_decoder",
        packed: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(tokens, length=length, packed=packed, seed=seed)
        require_choice("architecture", architecture, get_args(Architecture))
        check_vocabulary(vocabulary)
        self.denoisers = tuple(Denoiser.ul2() if denoisers is None else denoisers)
        if not self.denoisers or not all(isinstance(denoiser, Denoiser) for denoiser in self.denoisers):
            raise ConfigError(f"denoisers is {denoisers!r:.80}. Pass a list of at least one Denoiser.")
        words = any(denoiser.whole_words for denoiser in self.denoisers)
        needed = ["end_id", "separator_id", "sentinels", *["word_starts"] * words]
        self._end, self._separator, *_ = vocabulary._require(type(self).__name__, needed)
        self._vocabulary, self._architecture = vocabulary, architecture
        self._encoder_decoder = architecture == "encoder_decoder"
        self._modes = [_mode_ids(denoiser.mode, vocabulary) for denoiser in self.denoisers]
        self._thresholds = list(accumulate(denoiser.weight for denoiser in self.denoisers))
        # Beside its text, a piece takes a mode and an end; in one row, also a separator and a span's sentinels.
        self._least = max(map(len, self._modes)) + (1 if self._encoder_decoder else 3)
        if target_length is not None:
            require_positive(target_length=target_length)
            if not self._encoder_decoder:
                raise ConfigError(f"A {architecture} row holds its target too, so leave target_length out.")
        room, overhead, self.target_length = self._plan(target_length)
        margin = min(_WORD_MARGIN, (room - overhead) // 4) * words
        self._windows = Windows(
            tokens, room, packed=packed, overhead=overhead, margin=margin, word_starts=vocabulary.word_starts
        )

    def _plan(self, target_length: int | None) -> tuple[int, int, int]:
        """The room and the overhead for `Windows`, and the length of a row of targets."""

        def spans(denoiser: Denoiser, text: int) -> float:
            mean = denoiser.spans.mean if denoiser.spans else math.inf
            usual = denoiser.rate * text / mean
            most = text if self.packed else len(self._vocabulary.sentinels)
            return min(usual + 2 * math.sqrt(usual), most)

        def hidden(denoiser: Denoiser, text: int) -> float:
            usual = text * (denoiser.rate if denoiser.spans else min(2 * denoiser.rate, 1))
            return usual + 3 * math.sqrt(usual) * denoiser.whole_words

        def need(room: int) -> int:
            if self._encoder_decoder:
                return (
                    math.ceil(max(hidden(d, room) + spans(d, room) for d in self.denoisers)) + _LEAST_TARGET
                )
            return room + 2 * int(max(spans(d, room - self._least) for d in self.denoisers))

        least = self._least + 2
        if self.length < least:
            raise ConfigError(f"length={self.length} leaves no room for text. Use at least {least}.")
        if not self._encoder_decoder:
            room = least + bisect_right(range(least + 1, self.length + 1), self.length, key=need)
            return room, self._least, self.length
        target_length = target_length or need(self.length)
        if target_length < need(least):
            raise ConfigError(
                f"target_length={target_length} leaves no room for text. Use at least {need(least)}."
            )
        room = least + bisect_right(range(least + 1, self.length + 1), target_length, key=need)
        # This spacing leaves every document of a packed row its least target, however short they all are.
        spacing = math.ceil(_LEAST_TARGET * room / target_length) * self.packed
        return room, min(max(self._least, spacing), room - 2), target_length

    def _build(self, pieces: list[Piece], key: int) -> Sample:
        rng, vocabulary = generator(key), self._vocabulary
        texts = [vocabulary._checked(self.tokens.read(start, stop)) for start, stop, _ in pieces]
        texts = [text[:-1] if len(text) and text[-1] == self._end else text for text in texts]
        if self._encoder_decoder:
            spare = self.target_length - _LEAST_TARGET * len(texts)
        else:
            spare = self.length - sum(len(text) + self._least for text in texts)
        sources, targets = [], []
        for text in texts:
            which = bisect_right(
                self._thresholds, rng.random() * self._thresholds[-1], hi=len(self._modes) - 1
            )
            starts, stops = self._choose(text, self.denoisers[which], spare, rng)
            source, target = self._corrupt(text, (starts, stops), self._modes[which])
            spare -= len(target) - _LEAST_TARGET if self._encoder_decoder else 2 * (len(starts) - 1)
            sources.append(source)
            targets.append(target)
        return (
            self._for_encoder_decoder(sources, targets)
            if self._encoder_decoder
            else self._for_decoder(sources, targets)
        )

    def _choose(self, text: np.ndarray, denoiser: Denoiser, spare: int, rng: np.random.Generator) -> Spans:
        """Spans that take at most `spare` more room than a single span of one token would."""
        most = min(len(self._vocabulary.sentinels), 1 + spare // 2)
        if self._encoder_decoder:
            most = max(
                min(len(self._vocabulary.sentinels), 2 + spare - math.ceil(denoiser.rate * len(text))), 1
            )
        # Tokens are the last resort of a text whose first chosen word is longer than the whole target may be.
        for whole_words in (True, False)[not denoiser.whole_words :]:
            starts, stops = choose_spans(
                text,
                self._vocabulary,
                rng,
                rate=denoiser.rate,
                lengths=denoiser.spans,
                whole_words=whole_words,
                most=most,
                most_units=spare + 1 if self._encoder_decoder else len(text),
            )
            count = min(len(starts), len(self._vocabulary.sentinels) if self._encoder_decoder else most)
            if self._encoder_decoder:
                costs = (stops - starts + 1)[:: 1 if denoiser.spans else -1]
                count = min(count, int(costs.cumsum().searchsorted(spare + 2, "right")))
            if count:
                break
        # A special token can part a suffix, and then it is the last parts that must stay.
        kept = slice(count) if denoiser.spans else slice(len(starts) - count, None)
        return starts[kept], stops[kept]

    def _corrupt(self, text: np.ndarray, spans: Spans, mode: list[int]) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = spans
        sentinels, lengths = self._vocabulary.sentinels[: len(starts)], stops - starts + 1
        marked = np.empty(len(text) + 2, np.int64)
        marked[1:-1], marked[-1] = text, self._end if self._encoder_decoder else self._separator
        # Each span is read together with the place before it, which then takes its sentinel.
        places = positions_in((starts, stops + 1))
        target = np.empty(len(places) + 1, np.int64)
        target[:-1], target[-1] = marked[places], self._end
        target[lengths.cumsum() - lengths] = sentinels
        shown = np.ones(len(marked), bool)
        shown[places] = False
        shown[starts] = shown[stops] = True
        marked[stops], marked[: len(mode)], shown[0] = sentinels, mode, bool(mode)
        return marked[shown], target

    def _for_encoder_decoder(self, sources: list[np.ndarray], targets: list[np.ndarray]) -> Sample:
        vocabulary, width = self._vocabulary, self.target_length
        start = np.array([vocabulary.decoder_start_id])
        shifted = [part for target in targets for part in (start, target[:-1])]
        return {
            "input_ids": row(sources, self.length, vocabulary.pad_id),
            "decoder_input_ids": row(shifted, width, vocabulary.pad_id),
            "targets": row(targets, width, IGNORED),
            **layout([*map(len, sources)], self.length, packed=self.packed, positions=False),
            **layout([*map(len, targets)], width, packed=self.packed, positions=False, prefix="decoder_"),
        }

    def _for_decoder(self, sources: list[np.ndarray], targets: list[np.ndarray]) -> Sample:
        inputs: list[np.ndarray] = []
        wanted, lengths, at = row([], self.length, IGNORED), [], 0
        for source, target in zip(sources, targets, strict=True):
            inputs += source, target[:-1]  # The end token is predicted, and never read.
            lengths.append(len(source) + len(target) - 1)
            at += lengths[-1]
            wanted[at - len(target) : at] = target
        sample = {"input_ids": row(inputs, self.length, self._vocabulary.pad_id), "targets": wanted}
        if self._architecture == "prefix_lm":
            sample["prefix_lengths"] = np.array([*map(len, sources)], np.int64)
        return sample | layout(lengths, self.length, packed=self.packed)


class SpanCorruption(UL2):
    """T5's objective: `UL2` with a single denoiser and no mode token.

    Args:
        tokens: As for `UL2`.
        vocabulary: As for `UL2`.
        length: As for `UL2`.
        target_length: As for `UL2`.
        rate: The share of the text to hide.
        spans: The lengths of the spans; by default geometric with p = 0.2, up to 10.
        whole_words: Count and hide words. Otherwise, tokens.
        architecture: As for `UL2`.
        packed: As for `UL2`.
        seed: As for `UL2`.
    """

    def __init__(
        self,
        tokens: TokenFile,
        vocabulary: Vocabulary,
        *,
        length: int,
        target_length: int | None = None,
        rate: float = 0.15,
        spans: SpanLengths | None = None,
        whole_words: bool = True,
        architecture: Architecture = "encoder_decoder",
        packed: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(
            tokens,
            vocabulary,
            length=length,
            target_length=target_length,
            denoisers=[Denoiser(rate, spans or SpanLengths.geometric(), whole_words=whole_words)],
            architecture=architecture,
            packed=packed,
            seed=seed,
        )


def _mode_ids(mode: str | int | None, vocabulary: Vocabulary) -> list[int]:
    if mode is None:
        return []
    token = vocabulary.modes.get(mode, -1) if isinstance(mode, str) else mode
    if not 0 <= token < vocabulary.size:
        raise ConfigError(
            f"The vocabulary has no mode token {mode!r}. Add [R], [S] and [X] with "
            "Vocabulary.from_tokenizer(tokenizer, grow=True), or pass modes= to it."
        )
    return [token]
