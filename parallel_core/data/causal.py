"""Next-token prediction."""

from __future__ import annotations

from parallel_core.data.objective import IGNORED, Objective, Sample, layout, row
from parallel_core.data.token_file import TokenFile
from parallel_core.data.windows import Piece, Windows
from parallel_core.errors import ConfigError, require_bool


class CausalLM(Objective):
    """Rows of text with each position's next token as its target, for a decoder.

    A sample has `input_ids`, `targets` and `attention_mask`; and with isolated, packed documents, `cu_seqlens`
    and `position_ids`. End tokens are those of the file, and are targets like any other.

    Args:
        tokens: The corpus.
        length: The tokens in a row.
        packed: Fill each row, across documents. Otherwise a row has a piece of one document.
        isolate: Documents neither see nor predict each other. Otherwise a packed row is one sequence.
        pad_id: The id that fills short rows.
    """

    def __init__(
        self, tokens: TokenFile, *, length: int, packed: bool = True, isolate: bool = True, pad_id: int = 0
    ) -> None:
        super().__init__(tokens, length=length, packed=packed, seed=0)
        require_bool(isolate=isolate)
        if not hasattr(pad_id, "__index__") or pad_id < 0:
            raise ConfigError(
                f"pad_id is {pad_id!r}, but must be a token id. Any will do: masks follow lengths."
            )
        self._joined, self._pad = packed and not isolate, pad_id
        self._windows = Windows(tokens, length, packed=packed)

    def _build(self, pieces: list[Piece], key: int) -> Sample:
        start, stop = pieces[0][0], pieces[-1][1]
        if self._joined:
            pieces = [(start, stop, self.tokens.num_tokens)]
        text = self.tokens.read(start, min(stop + 1, pieces[-1][2]))
        targets = row([text[1:]], self.length, IGNORED)
        for _, end, _ in pieces[:-1]:
            targets[end - start - 1] = IGNORED
        return {
            "input_ids": row([text[: stop - start]], self.length, self._pad),
            "targets": targets,
            **layout([b - a for a, b, _ in pieces], self.length, packed=self.packed and not self._joined),
        }
