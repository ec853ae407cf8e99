"""What the objectives need to know of a tokenizer: its special tokens, and where its words start."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np
import numpy.typing as npt

from parallel_core.errors import ConfigError, InputError, require_positive

MODES = ("[R]", "[S]", "[X]")
_GROWN = (*(f"<extra_id_{index}>" for index in range(100)), *MODES)
# For each role: its attribute on a `transformers` tokenizer, and its usual spellings.
_ROLES = {
    "pad_id": ("pad_token_id", ("[PAD]", "<pad>", "<|pad|>")),
    "end_id": ("eos_token_id", ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")),
    "first_id": ("cls_token_id", ("[CLS]", "<cls>", "<s>")),
    "separator_id": ("sep_token_id", ("[SEP]", "<sep>")),
    "mask_id": ("mask_token_id", ("[MASK]", "<mask>")),
}
_BYTE_LEVEL_SPACES = ("Ġ", "Ċ", "ĉ", "č")  # Space, line feed, tab and carriage return.


class Vocabulary:
    """Special ids and word boundaries. Give them directly, or use `from_tokenizer`.

    Every id that is named here is special: it is never masked, and never a random replacement.

    Args:
        size: The number of tokens. The model's vocabulary must be at least as large.
        pad_id: Fills rows; by default `end_id`, or 0. Masks follow lengths, so it may equal any other id.
        end_id: Ends a document, an encoder's input and a target.
        first_id: Starts a BERT sample: `[CLS]`.
        separator_id: Ends a BERT segment, and parts a decoder's input from its target; by default `end_id`.
        mask_id: BERT's `[MASK]`.
        decoder_start_id: An encoder-decoder's first decoder input; by default `pad_id`, as in T5.
        sentinels: Stand for the spans of a sample, in this order.
        modes: The ids of UL2's mode tokens, by name.
        special: Any other ids that must never be masked.
        word_starts: `[size]` booleans: whether each id starts a word. Whole-word masking needs them.
    """

    def __init__(
        self,
        size: int,
        *,
        pad_id: int | None = None,
        end_id: int | None = None,
        first_id: int | None = None,
        separator_id: int | None = None,
        mask_id: int | None = None,
        decoder_start_id: int | None = None,
        sentinels: Iterable[int] = (),
        modes: Mapping[str, int] | None = None,
        special: Iterable[int] = (),
        word_starts: npt.ArrayLike | None = None,
    ) -> None:
        require_positive(size=size)
        sentinels, self.modes = list(sentinels), dict(modes or {})
        roles = [
            role
            for role in (pad_id, end_id, first_id, separator_id, mask_id, decoder_start_id)
            if role is not None
        ]
        named = [*roles, *sentinels, *self.modes.values(), *special]
        if wrong := [token for token in named if not hasattr(token, "__index__") or not 0 <= token < size]:
            raise ConfigError(f"Special ids must be integers from 0 to {size - 1}, but include {wrong[0]!r}.")
        if len(set(sentinels)) < len(sentinels):
            raise ConfigError("The sentinels repeat an id. Each span needs one of its own.")
        self.size, self.end_id, self.first_id, self.mask_id = size, end_id, first_id, mask_id
        self.pad_id = (end_id or 0) if pad_id is None else pad_id
        self.separator_id = end_id if separator_id is None else separator_id
        self.decoder_start_id = self.pad_id if decoder_start_id is None else decoder_start_id
        self.sentinels = np.array(sentinels, np.int64)
        self.is_special = np.zeros(size, bool)
        self.is_special[named] = True
        self.word_starts = None if word_starts is None else np.array(word_starts)
        if self.word_starts is not None:
            if self.word_starts.shape != (size,) or self.word_starts.dtype != bool:
                raise ConfigError(
                    f"word_starts must be {size} booleans, one for each id, but has shape "
                    f"{self.word_starts.shape} and type {self.word_starts.dtype}."
                )
            self.word_starts |= self.is_special

    @staticmethod
    def from_tokenizer(tokenizer: Any, *, grow: bool = False, **given: Any) -> Vocabulary:
        """Read a `tokenizers.Tokenizer` or a `transformers` tokenizer: WordPiece, SentencePiece or byte-level.

        Args:
            tokenizer: Sentinels are its `<extra_id_0>`, `<extra_id_1>` and so on, and modes its added tokens.
            grow: First add to the tokenizer whichever it lacks of 100 sentinels, `[R]`, `[S]` and `[X]`.
            **given: Arguments of `Vocabulary`, in place of what would be read.
        """
        if not hasattr(tokenizer, "get_vocab"):
            raise ConfigError(
                f"A Hugging Face tokenizer is needed, but this is a {type(tokenizer).__name__}."
            )
        ids = tokenizer.get_vocab()
        if grow:
            missing = [token for token in _GROWN if token not in ids]
            if hasattr(tokenizer, "token_to_id"):
                tokenizer.add_special_tokens(missing)
            else:
                tokenizer.add_tokens(missing, special_tokens=True)
            ids = tokenizer.get_vocab()
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        read_added = getattr(backend, "get_added_tokens_decoder", lambda: tokenizer.added_tokens_decoder)
        added = {index: token.content for index, token in read_added().items() if token.special}
        # Where a tokenizer marks its special tokens, "</s>" and the like may be ordinary text, such as HTML.
        marked = set(added.values())
        candidates = marked if marked.difference(_GROWN) else ids
        found: dict[str, Any] = {}
        for role, (attribute, spellings) in _ROLES.items():
            usual = next((ids[spelling] for spelling in spellings if spelling in candidates), None)
            found[role] = getattr(tokenizer, attribute, usual)
        size = given.pop("size", max(ids.values(), default=-1) + 1)
        unknown = [ids[token] for token in ("[UNK]", "<unk>") if token in ids]
        names = takewhile(ids.__contains__, (f"<extra_id_{index}>" for index in count()))
        found |= {
            "sentinels": [ids[name] for name in names],
            "modes": {name: ids[name] for name in (*added.values(), *MODES) if name in ids},
            "word_starts": _word_starts(ids, size, getattr(backend, "model", None)),
        }
        special = [*added, *unknown, *getattr(tokenizer, "all_special_ids", ()), *given.pop("special", ())]
        return Vocabulary(size, special=special, **(found | given))

    def _require(self, objective: str, roles: Sequence[str]) -> list[Any]:
        """The attributes of these names, or `ConfigError` if any is unknown."""
        if missing := [
            role for role in roles if getattr(self, role) is None or not np.size(getattr(self, role))
        ]:
            remedy = f"Pass {', '.join(f'{role}=' for role in missing)} to Vocabulary or from_tokenizer"
            if "sentinels" in missing:
                remedy += ", or add sentinels with from_tokenizer(tokenizer, grow=True)"
            if "word_starts" in missing:
                remedy += ", or mask tokens with whole_words=False"
            raise ConfigError(
                f"{objective} needs the vocabulary's {', '.join(missing)}, which it lacks. {remedy}."
            )
        return [getattr(self, role) for role in roles]

    def _checked(self, text: np.ndarray) -> np.ndarray:
        """`text` as int64, or `InputError` if an id is not of this vocabulary."""
        ids = text.astype(np.int64)
        as_unsigned = ids.view(np.uint64)
        if len(ids) and as_unsigned[worst := as_unsigned.argmax()] >= self.size:
            raise InputError(
                f"The corpus has the id {ids[worst]:,}, but the vocabulary has {self.size:,} tokens. Use the "
                "tokenizer that the corpus was written with."
            )
        return ids


def check_vocabulary(vocabulary: object) -> None:
    if not isinstance(vocabulary, Vocabulary):
        raise ConfigError(
            f"vocabulary is a {type(vocabulary).__name__}. Pass a Vocabulary, such as "
            "Vocabulary.from_tokenizer(tokenizer)."
        )


def _word_starts(ids: Mapping[str, int], size: int, model: Any) -> np.ndarray | None:
    """None for a scheme that does not mark the starts of words, such as one that marks their ends."""
    prefix = getattr(model, "continuing_subword_prefix", None)
    marks = {mark: sum(token.startswith(mark) for token in ids) for mark in ("##", "▁", "Ġ")}
    commonest = max(marks, key=marks.__getitem__)
    if type(model).__name__ == "WordLevel":
        starts = list(ids.values())
    elif getattr(model, "end_of_word_suffix", None) or not (prefix or marks[commonest]):
        return None
    elif prefix or commonest == "##":
        starts = [index for token, index in ids.items() if not token.startswith(prefix or "##")]
    else:
        spaces = ("▁", "<0x0A>", "\n") if commonest == "▁" else _BYTE_LEVEL_SPACES
        starts = [index for token, index in ids.items() if token.startswith(spaces)]
    return np.isin(np.arange(size), starts)
