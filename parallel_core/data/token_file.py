"""Reads Megatron's `.bin`/`.idx` pairs in place. Opening one reads a few pages, whatever its size.

The `.bin` is the tokens, end to end. The `.idx` is a header; each sentence's length (int32) and byte offset
(int64); and each document's first sentence (int64), closed by the number of sentences.
"""

from __future__ import annotations

import copy
import math
import operator
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from parallel_core._storage import refuse_url
from parallel_core.data.mapping import map_file
from parallel_core.errors import ConfigError, InputError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type code, sentences, documents + 1.
DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_PROBES = 16
_PROBED_TOKENS, _PROBED_DOCUMENTS = 4096, 256
_VERIFY_CHUNK = 1 << 20
_REMEDY = "Copy or write both files again."


def paths_of(prefix: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The `.bin` and the `.idx`, from their common prefix or the name of either."""
    refuse_url(prefix)
    name = os.path.expanduser(prefix)
    if name.endswith((".bin", ".idx")) and not os.path.exists(f"{name}.idx"):
        name = name[:-4]
    return Path(f"{name}.bin"), Path(f"{name}.idx")


class TokenFile:
    """A memory-mapped corpus in Megatron's format: documents, each made of one or more sentences.

    `len(file)` counts sentences, and `file[i]` is one of them, as a read-only NumPy array. Opening checks the
    header, both files' sizes and a few entries; `verify` checks every entry.

    Args:
        prefix: The path of `prefix.bin` and `prefix.idx`, without the suffix.

    Attributes:
        dtype: The type of the stored ids.
        num_documents: How many documents there are.
        num_tokens: How many tokens there are.
    """

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self._bin, self._idx = (path.absolute() for path in paths_of(prefix))
        index = _map(self._idx)
        self.dtype, sentences, entries = self._read_header(index)
        edges = list(accumulate([HEADER.size, 4 * sentences, 8 * sentences, 8 * entries]))
        # Multimodal files end with one more byte for each sentence.
        if len(index) not in (edges[-1], edges[-1] + sentences):
            raise InputError(
                f"{self._idx} has {len(index):,} bytes, but its header promises {edges[-1]:,}. {_REMEDY}"
            )
        if not sentences:
            raise InputError(f"{self._idx} describes an empty corpus. Write at least one document.")
        # The header leaves the tables unaligned, and NumPy would copy a whole unaligned array to search it.
        self._lengths = index[edges[0] : edges[1]].cast("i")
        self._offsets = index[edges[1] : edges[2]].cast("q")
        self._firsts = index[edges[2] : edges[3]].cast("q")
        if entries < 2 or self._firsts[0] != 0 or self._firsts[-1] != sentences:
            raise InputError(
                f"The documents of {self._idx} do not cover its {sentences:,} sentences. Its writer must end "
                "every document, the last one too."
            )
        data = _map(self._bin)
        expected = self._offsets[-1] + self._lengths[-1] * self.dtype.itemsize
        if len(data) != expected or expected % self.dtype.itemsize:
            raise InputError(
                f"{self._bin} has {len(data):,} bytes, but {self._idx.name} describes {expected:,}. One is "
                f"truncated, or they are from different corpora. {_REMEDY}"
            )
        self._tokens = np.frombuffer(data, self.dtype)
        for probe in range(_PROBES):
            self._check_sentences(first := probe * sentences // _PROBES, first + 1)
        self._select(range(entries - 1))

    def __len__(self) -> int:
        return len(self._sentences)

    def __getitem__(self, index: int) -> np.ndarray:
        sentence = self._sentences[_within(index, len(self), "sentences")]
        start, stop = self._position(sentence), self._position(sentence + 1)
        if start < 0 or stop - start != self._lengths[sentence]:
            raise self._damaged(f"sentence {sentence}")
        return self.read(start - self._origin, stop - self._origin)

    def document(self, index: int) -> np.ndarray:
        """All the tokens of one document."""
        index = _within(index, self.num_documents, "documents")
        return self.read(self._document_start(index), self._document_start(index + 1))

    def sentences(self, document: int) -> range:
        """The indices of a document's sentences."""
        at = self._documents[_within(document, self.num_documents, "documents")]
        return range(self._firsts[at] - self._sentences.start, self._firsts[at + 1] - self._sentences.start)

    def read(self, start: int, stop: int) -> np.ndarray:
        """A stretch of the corpus's tokens, whatever boundaries it crosses."""
        if not 0 <= start <= stop <= self.num_tokens:
            raise InputError(
                f"Tokens {start:,} to {stop:,} are not among the {self.num_tokens:,} of {self._bin}. If those "
                "positions came from its index, run verify()."
            )
        return self._tokens[self._origin + start : self._origin + stop]

    def _document_start(self, index: int) -> int:
        """How many tokens come before a document. `num_documents` gives the end."""
        return self._position(self._firsts[self._documents.start + index]) - self._origin

    def _document_starts(self, first: int, last: int) -> np.ndarray:
        """`_document_start` from `first` to `last`, both included, or to the end."""
        documents = self._documents[first:last]
        sentences = np.array(self._firsts[documents.start : documents.stop + 1])
        if (
            sentences[0] >= 0
            and (sentences[1:] >= sentences[:-1]).all()
            and sentences[-1] <= len(self._offsets)
        ):
            inside = sentences.searchsorted(len(self._offsets))
            starts = np.full(len(sentences), self._tokens.nbytes)
            starts[:inside] = np.asarray(self._offsets)[sentences[:inside]]
            if (starts[1:] >= starts[:-1]).all():
                return starts // self.dtype.itemsize - self._origin
        raise self._damaged(f"documents {documents.start} to {documents.stop - 1}")

    def _digest(self) -> str:
        """Of the ids and the documents' bounds in a few evenly spaced stretches, which cover a small corpus whole."""
        digest = xxh3_64()
        for start in _spread(self.num_tokens, _PROBED_TOKENS):
            digest.update(
                self.read(start, min(start + _PROBED_TOKENS, self.num_tokens)).astype(np.int64).data
            )
        for first in _spread(self.num_documents, _PROBED_DOCUMENTS):
            digest.update(self._document_starts(first, first + _PROBED_DOCUMENTS).data)
        return digest.hexdigest()

    def _sentence_starts(self, start: int, stop: int) -> list[int]:
        """The positions from `start` to `stop`, both included, at which a sentence begins."""
        width, origin, span = self.dtype.itemsize, self._origin, self._sentences
        low = bisect_left(self._offsets, (origin + start) * width, span.start, span.stop)
        high = bisect_right(self._offsets, (origin + stop) * width, low, span.stop)
        return [offset // width - origin for offset in self._offsets[low:high]]

    def split(self, weights: Sequence[float]) -> list[TokenFile]:
        """Consecutive runs of whole documents in these proportions, as in `train, valid = file.split([99, 1])`."""
        weights = checked_weights(weights)
        total = sum(weights)
        ends = [round(self.num_documents * part / total) for part in accumulate(weights)]
        parts = []
        for weight, (start, stop) in zip(weights, pairwise([0, *ends]), strict=True):
            if start == stop:
                raise ConfigError(
                    f"A weight of {weight:g} in {total:g} gets none of the {self.num_documents:,} documents. Raise "
                    "it, or write more and shorter documents."
                )
            parts.append(copy.copy(self))
            parts[-1]._select(self._documents[start:stop])
        return parts

    def verify(self) -> None:
        """Check the whole index, a chunk at a time. The format has no checksum, so the ids can't be checked."""
        for first in range(0, len(self._lengths), _VERIFY_CHUNK):
            self._check_sentences(first, first + _VERIFY_CHUNK)
        for first in range(0, len(self._firsts), _VERIFY_CHUNK):
            falls = np.diff(np.asarray(self._firsts[first : first + _VERIFY_CHUNK + 1])) < 0
            if falls.any():
                raise self._damaged(f"document {first + falls.argmax()}")

    def _damaged(self, where: str) -> InputError:
        return InputError(f"{self._idx} is damaged at {where}: its entries contradict each other. {_REMEDY}")

    def __repr__(self) -> str:
        return f"TokenFile({str(self._bin)[:-4]!r}, {self.num_documents:,} documents, {self.num_tokens:,} tokens)"

    def __copy__(self) -> TokenFile:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the files itself.
        return type(self), (str(self._bin)[:-4],), self._documents

    def __setstate__(self, documents: range) -> None:
        self._select(documents)

    def _select(self, documents: range) -> None:
        self._documents, self.num_documents = documents, len(documents)
        self._sentences = range(self._firsts[documents.start], self._firsts[documents.stop])
        self._origin = self._position(self._sentences.start)
        self.num_tokens = self._position(self._sentences.stop) - self._origin
        if self.num_tokens <= 0:
            raise InputError(
                f"Documents {documents.start} to {documents.stop - 1} of {self._bin} are an empty corpus. Write "
                "at least one token."
            )

    def _position(self, sentence: int) -> int:
        if 0 <= sentence < len(self._offsets):
            return self._offsets[sentence] // self.dtype.itemsize
        if sentence != len(self._offsets):
            raise self._damaged(f"a document that starts at sentence {sentence}")
        return len(self._tokens)

    def _read_header(self, index: memoryview) -> tuple[np.dtype, int, int]:
        if len(index) < HEADER.size or index[: len(MAGIC)] != MAGIC:
            raise InputError(
                f"{self._idx} does not start with the {HEADER.size}-byte header of a token index (MMIDIDX). It "
                "is truncated or of another format. Write it with TokenWriter."
            )
        _, version, code, sentences, entries = HEADER.unpack_from(index)
        if version != 1 or code not in DTYPES:
            raise InputError(
                f"{self._idx} has version {version} and type code {code}. Only version 1 is read, with integer "
                f"ids: {', '.join(f'{name} ({code})' for code, name in DTYPES.items())}."
            )
        return np.dtype(DTYPES[code]), sentences, entries

    def _check_sentences(self, first: int, stop: int) -> None:
        lengths = np.asarray(self._lengths[first:stop]).astype(np.int64)
        offsets = np.append(np.asarray(self._offsets[first : stop + 1]), self._tokens.nbytes)
        wrong = (np.diff(offsets)[: len(lengths)] != lengths * self.dtype.itemsize) | (lengths < 0)
        if wrong.any() or self._offsets[0]:
            raise self._damaged(f"sentence {first + wrong.argmax()}")


def checked_weights(weights: Any, *, zeros: bool = False) -> list[float]:
    """A list of finite numbers that are positive, or with `zeros`, not negative and not all 0."""
    with suppress(TypeError, ValueError, OverflowError):
        # Each of these can be iterated, and would give digits, keys or an order of its own.
        if not isinstance(weights, str | bytes | Mapping | Set):
            values = [float(weight) for weight in weights]
            if any(values) and all(0 <= value < math.inf for value in values) and (zeros or all(values)):
                return values
    raise ConfigError(
        f"Weights must be a list of positive, finite numbers, as in [98, 2], but are {weights!r:.80}."
        + " Some may be 0, but not all." * zeros
    )


def _spread(count: int, width: int) -> Sequence[int]:
    """The starts of at most `_PROBES` stretches, of which the first and the last touch the ends."""
    if count <= _PROBES * width:
        return range(0, count, width)
    return [probe * (count - width) // (_PROBES - 1) for probe in range(_PROBES)]


def _within(index: int, count: int, what: str) -> int:
    index = operator.index(index)
    if not -count <= index < count:
        raise IndexError(f"Index {index} is outside the {count:,} {what}.")
    return index % count


def _map(path: Path) -> memoryview:
    try:
        return map_file(path)
    except OSError as error:
        raise InputError(
            f"Can't read {path}: {error.strerror}. A token file is a pair, prefix.bin and prefix.idx."
        ) from None
