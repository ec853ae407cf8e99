"""BERT's masked language modelling (Devlin et al. 2019), with ALBERT's n-grams and sentence order (Lan et al. 2020)."""

from __future__ import annotations

import numpy as np

from parallel_core.data.objective import IGNORED, Objective, Sample, generator, layout, row
from parallel_core.data.spans import SpanLengths, check_rate, check_spans, choose_spans, positions_in
from parallel_core.data.token_file import TokenFile
from parallel_core.data.vocabulary import Vocabulary, check_vocabulary
from parallel_core.data.windows import Piece, Windows
from parallel_core.errors import ConfigError, require_bool

_WORD_MARGIN = 8


class MaskedLM(Objective):
    """`[CLS] A [SEP] B [SEP]` with n-grams of whole words masked, for BERT.

    A and B are consecutive text of one document, parted between sentences or, if there is only one, between
    words. Half the time they are swapped, and `pair_targets` is 1.

    A sample has `input_ids`, `targets`, `attention_mask` and `token_type_ids`; with pairs, `pair_targets`; and
    when packed, `cu_seqlens` and `position_ids`.

    Args:
        tokens: The corpus.
        vocabulary: It needs `first_id`, `separator_id` and `mask_id`.
        length: The tokens in a row.
        rate: The share of the words, and so on average of the tokens, to predict.
        spans: The lengths of the n-grams; by default 1 to 3, with weight 1/n.
        whole_words: Count and mask words. Otherwise, tokens.
        replace: Of the tokens to predict, the shares that become the mask and a random token. The rest stay.
        pairs: Otherwise a sample is `[CLS] A [SEP]`.
        packed: Put several documents in a row, each with its own `[CLS]` and pair.
        seed: Fixes the masks and the pairs.
    """

    def __init__(
        self,
        tokens: TokenFile,
        vocabulary: Vocabulary,
        *,
        length: int,
        rate: float = 0.15,
        spans: SpanLengths | None = None,
        whole_words: bool = True,
        replace: tuple[float, float] = (0.8, 0.1),
        pairs: bool = True,
        packed: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(tokens, length=length, packed=packed, seed=seed)
        require_bool(whole_words=whole_words, pairs=pairs)
        check_vocabulary(vocabulary)
        needed = ["first_id", "separator_id", "mask_id", *["word_starts"] * whole_words]
        self._first, self._separator, self._mask, *_ = vocabulary._require("MaskedLM", needed)
        check_rate(rate)
        check_spans(spans)
        if len(replace) != 2 or not (min(replace) >= 0 and sum(replace) <= 1):
            raise ConfigError(f"replace must be two shares that add up to at most 1, but is {replace!r}.")
        overhead = 2 + pairs
        if length < overhead + 2:
            raise ConfigError(f"length={length} leaves no room for text. Use at least {overhead + 2}.")
        self._vocabulary, self._rate, self._spans = vocabulary, rate, spans or SpanLengths.inverse()
        self._whole_words, self._replace, self._pairs = whole_words, replace, pairs
        self._ordinary = (~vocabulary.is_special).nonzero()[0]
        # A sample that began or ended inside a sentence would give the order of its halves away.
        has_sentences = pairs and len(tokens) > tokens.num_documents
        margin = max(2 * tokens.num_tokens // len(tokens) * has_sentences, _WORD_MARGIN)
        self._windows = Windows(
            tokens,
            length,
            packed=packed,
            overhead=overhead,
            margin=min(margin, (length - overhead) // 4),
            word_starts=vocabulary.word_starts,
        )

    def _build(self, pieces: list[Piece], key: int) -> Sample:
        rng, vocabulary = generator(key), self._vocabulary
        inputs = np.full(self.length, vocabulary.pad_id, np.int64)
        targets, types = row([], self.length, IGNORED), np.zeros(self.length, np.int64)
        lengths, orders, at = [], [], 0
        for start, stop, _ in pieces:
            text = vocabulary._checked(self.tokens.read(start, stop))
            text = (
                text[:-1] if len(text) and text[-1] in (vocabulary.end_id, vocabulary.separator_id) else text
            )
            chosen = positions_in(
                choose_spans(
                    text,
                    vocabulary,
                    rng,
                    rate=self._rate,
                    lengths=self._spans,
                    whole_words=self._whole_words,
                    most=len(text),
                    most_units=len(text),
                )
            )
            segments, order = self._segments(text, start, rng)
            wanted = row([], len(text), IGNORED)
            wanted[chosen] = text[chosen]
            text[chosen] = self._replacements(wanted[chosen], rng)
            begin, inputs[at] = at, self._first
            at += 1
            for kind, segment in enumerate(segments):
                end = at + segment.stop - segment.start
                inputs[at:end], targets[at:end] = text[segment], wanted[segment]
                inputs[end], types[at : end + 1] = self._separator, kind
                at = end + 1
            lengths.append(at - begin)
            orders.append(order)
        sample = {"input_ids": inputs, "targets": targets, "token_type_ids": types}
        if self._pairs:
            sample["pair_targets"] = np.array(orders, np.int64)
        return sample | layout(lengths, self.length, packed=self.packed)

    def _segments(self, text: np.ndarray, start: int, rng: np.random.Generator) -> tuple[list[slice], int]:
        """The segments in the order to show them, and the pair's target."""
        if not self._pairs or len(text) < 2:
            return [slice(0, len(text))], IGNORED
        cuts = [cut - start for cut in self.tokens._sentence_starts(start + 1, start + len(text) - 1)]
        if not cuts:
            starts = self._vocabulary.word_starts
            cuts = (
                list(range(1, len(text))) if starts is None else (starts[text[1:]].nonzero()[0] + 1).tolist()
            )
        if not cuts:
            return [slice(0, len(text))], IGNORED
        cut, swapped = cuts[int(rng.random() * len(cuts))], rng.random() < 0.5
        halves = [slice(0, cut), slice(cut, len(text))]
        return (halves[::-1] if swapped else halves), int(swapped)

    def _replacements(self, originals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        fate, which = rng.random((2, len(originals)))
        masked, randomised = self._replace
        result = np.where(
            fate < masked + randomised, self._ordinary[(which * len(self._ordinary)).astype(int)], originals
        )
        result[fate < masked] = self._mask
        return result
