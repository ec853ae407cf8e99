"""Writes Megatron's `.bin`/`.idx` pairs."""

from __future__ import annotations

import operator
import os
import uuid
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import numpy.typing as npt
import torch

from parallel_core.data.token_file import DTYPES, HEADER, MAGIC, paths_of
from parallel_core.errors import ConfigError, InputError, require_choice, require_positive

_MAX_SENTENCE = 2**31 - 1


class TokenWriter:
    """Writes a corpus that `TokenFile` and megatron-core read. Use it in a `with` block.

    The files get their names when the block ends. If it raises, a corpus of the same name stays as it was.
    Empty sentences and documents are left out. A refused document leaves the writer usable.

    Args:
        prefix: The path of `prefix.bin` and `prefix.idx`, without the suffix. Its folder is made if need be.
        vocab_size: Ids must be below it. Up to 65,536, the default type is uint16; otherwise it is int32.
        dtype: The type of the stored ids.
        end_id: A token to add to the end of every document.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str],
        *,
        vocab_size: int | None = None,
        dtype: npt.DTypeLike | None = None,
        end_id: int | None = None,
    ) -> None:
        if vocab_size is not None:
            require_positive(vocab_size=vocab_size)
        small = vocab_size is not None and vocab_size <= 2**16
        name = ("uint16" if small else "int32") if dtype is None else np.dtype(dtype).name
        require_choice("dtype", name, tuple(DTYPES.values()))
        self._dtype, self._vocab_size = np.dtype(name), vocab_size
        self._largest = int(np.iinfo(name).max)
        if vocab_size is not None and vocab_size - 1 > self._largest:
            raise ConfigError(f"{name} can't hold the ids of {vocab_size:,} tokens. Use dtype='int32'.")
        self._end = None if end_id is None else self._checked([end_id], "end_id")
        self._lengths, self._firsts = array("i"), array("q", [0])
        self._paths = paths_of(prefix)
        self._drafts = [Path(f"{path}.{uuid.uuid4().hex[:8]}.partial") for path in self._paths]
        self._paths[0].parent.mkdir(parents=True, exist_ok=True)
        self._file = self._drafts[0].open("wb")

    def add(self, tokens: Iterable[int]) -> None:
        """Add a document of one sentence, from a list, an array, a tensor or any iterable of ids."""
        self.add_sentences([tokens])

    def add_sentences(self, sentences: Iterable[Iterable[int]]) -> None:
        """Add one document, keeping the boundaries of its sentences."""
        if self._file.closed:
            raise ConfigError(
                f"The writer of {self._paths[0]} is closed. Add documents inside its with block."
            )
        where = f"Document {len(self._firsts) - 1}"
        kept = [ids for sentence in sentences if len(ids := self._checked(sentence, where))]
        if not kept:
            return
        if self._end is not None:
            kept[-1] = np.concatenate([kept[-1], self._end])
        for ids in kept:
            self._file.write(ids.data)
            self._lengths.append(len(ids))
        self._firsts.append(len(self._lengths))

    def close(self) -> None:
        """Write the index and give both files their names."""
        if self._file.closed:
            return
        try:
            if not self._lengths:
                raise InputError(f"The corpus for {self._paths[0]} is empty. Add at least one token.")
            _flush(self._file)
            with self._drafts[1].open("wb") as index:
                self._write_index(index)
                _flush(index)
            # A kill between the renames then leaves a pair that is refused, never one that is misread.
            self._paths[1].unlink(missing_ok=True)
            for draft, path in zip(self._drafts, self._paths, strict=True):
                draft.replace(path)
        finally:
            self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()

    def _discard(self) -> None:
        for draft in self._drafts:
            draft.unlink(missing_ok=True)
        self._file.close()

    def _write_index(self, index: BinaryIO) -> None:
        code = next(code for code, name in DTYPES.items() if name == self._dtype.name)
        offsets = np.zeros(len(self._lengths), np.int64)
        np.cumsum(np.asarray(self._lengths)[:-1], dtype=np.int64, out=offsets[1:])
        offsets *= self._dtype.itemsize
        index.write(HEADER.pack(MAGIC, 1, code, len(self._lengths), len(self._firsts)))
        for table in (self._lengths, offsets.data, self._firsts):
            index.write(table)

    def _checked(self, tokens: Any, where: str) -> np.ndarray:
        if isinstance(tokens, torch.Tensor):
            tokens = tokens.detach().cpu().numpy()
        try:
            if not isinstance(tokens, np.ndarray):
                tokens = np.fromiter(map(operator.index, tokens), np.int64)
        except (TypeError, OverflowError) as error:
            raise InputError(
                f"{where} must be integer token ids ({error}). Tokenize the text first."
            ) from None
        if not tokens.size:
            return np.empty(0, self._dtype)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or len(tokens) >= _MAX_SENTENCE:
            raise InputError(
                f"{where} has shape {tokens.shape} and type {tokens.dtype}. A sentence is one row of fewer than "
                f"{_MAX_SENTENCE:,} integers."
            )
        low, high = int(tokens.min()), int(tokens.max())
        if low < 0:
            raise InputError(f"{where} has the id {low}. Token ids start at 0.")
        if self._vocab_size is not None and high >= self._vocab_size:
            raise InputError(
                f"{where} has the id {high:,}, but vocab_size is {self._vocab_size:,}. Raise it."
            )
        if high > self._largest:
            raise InputError(
                f"{where} has the id {high:,}, but {self._dtype} holds at most {self._largest:,}. Use a wider "
                "dtype, such as int32 or int64."
            )
        return np.ascontiguousarray(tokens, self._dtype)


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
