"""Says which tokens of a call form which sequences, and who may attend to whom."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core.dropout import Dropout, token_keys
from parallel_core.errors import InputError, require_choice
from parallel_core.packing import read_bounds
from parallel_core.transformer.cache import Cache

T = TypeVar("T")


class Run(NamedTuple):
    """`count` consecutive sequences of one `length`, which attention takes as one batch."""

    first_token: int
    first_sequence: int
    count: int  # type: ignore[assignment]
    length: int


class Sequences:
    """Describes the tokens of one call. Make one for each forward pass and hand it to every layer.

    It always describes all the tokens, also when sequence parallelism gives a rank only some.

    | layout | hidden states     | `padding_mask`, `positions` |
    |--------|-------------------|-----------------------------|
    | `bshd` | `[batch, seq, h]` | `[batch, seq]`              |
    | `sbhd` | `[seq, batch, h]` | `[batch, seq]`              |
    | `thd`  | `[tokens, h]`     | `[tokens]`                  |

    All masks apply together: a causal layer stays causal whatever else is given, except within a prefix.
    A query that may attend to nothing gives zeros.

    Args:
        layout: See the table. `thd` packs sequences end to end, and none attends to another.
        cu_seqlens: For `thd`: 0, and then where each sequence ends. Keep it on the CPU, or reading it stalls
            the GPU. By default all tokens are one sequence.
        shape: For `thd`: the (batch, seq) that the tokens were flattened from. Each row is then a sequence
            (which `cu_seqlens` may cut further), per-token arguments may keep that shape, and any tokens past
            batch × seq are filler that makes their number divide by the group.
        padding_mask: True or 1 at real tokens. Nothing attends to the others.
        prefix_lengths: One for each sequence. So many tokens at its start all see each other.
        mask: Boolean (True = attend) or added to the scores, and broadcastable to `[batch, heads, seq, seq]`,
            with all the heads. It needs sequences of one length.
        position_bias: Added to the scores of every sequence: `[local heads, seq, seq]`, from a `RelativeBias`.
            Shorter sequences use its top left corner.
        positions: For rotary embeddings. By default each sequence counts from 0.
        sample_ids: int64, one for each row of the batch (for plain `thd`, each sequence), never repeated in a
            run. With them, dropout masks are the same at every layout and batch size.
    """

    def __init__(
        self,
        layout: Literal["bshd", "sbhd", "thd"] = "bshd",
        *,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        shape: tuple[int, int] | None = None,
        padding_mask: Tensor | None = None,
        prefix_lengths: Tensor | None = None,
        mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        positions: Tensor | None = None,
        sample_ids: Tensor | None = None,
    ) -> None:
        require_choice("layout", layout, ("bshd", "sbhd", "thd"))
        if layout != "thd" and (cu_seqlens is not None or shape is not None):
            raise InputError(
                f"cu_seqlens and shape describe packed tokens. Use layout 'thd', not {layout!r}."
            )
        if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
            raise InputError(
                f"mask must be boolean (True = attend) or floating (added), but is {mask.dtype}."
            )
        if padding_mask is not None and padding_mask.dtype != torch.bool:
            # It might be an additive mask, in which 0 means the opposite, or hold the ids of packed documents.
            valid = ((padding_mask == 0) | (padding_mask == 1)).all()
            try:
                torch._assert_async(valid, "A padding mask holds only 0 and 1.")
            except RuntimeError as error:
                raise InputError(
                    "A padding mask holds 1 at real tokens and 0 elsewhere. For packed documents, pass cu_seqlens."
                ) from error
        self.layout, self.shape = layout, shape
        self.padding_mask, self.prefix_lengths, self.mask = padding_mask, prefix_lengths, mask
        self.positions, self.sample_ids = positions, sample_ids
        self.position_bias = position_bias
        # Generation sets these: the earlier tokens, and each row's number of prompt tokens.
        self._cache: Cache | None = None
        self._prompt_lengths: Tensor | None = None
        bounds = [] if cu_seqlens is None else read_bounds(cu_seqlens, shape)
        self._bounds = bounds if len(bounds) > 1 else None  # A batch of no rows has no documents.
        self._derived: dict[Any, Any] = {}

    def _remember(self, key: Any, compute: Callable[[], T]) -> T:
        """Compute something once for all the layers, so that they also share its memory."""
        if torch.compiler.is_compiling():
            return compute()
        key = (key, torch.is_grad_enabled())
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    def _runs(self, tokens: Sequence[int]) -> list[Run]:
        """The sequences among tokens of this shape: that of the whole hidden states, less the features."""
        if len(tokens) != (1 if self.layout == "thd" else 2):
            raise InputError(
                f"Layout {self.layout!r} does not fit hidden states with {len(tokens) + 1} dimensions. Pass "
                "Sequences('thd') for [tokens, hidden], or 'bshd' or 'sbhd' for three dimensions."
            )
        if self.layout != "thd":
            batch, length = tokens if self.layout == "bshd" else tokens[::-1]
            return [Run(0, 0, batch, length)]
        if self._bounds is None:
            runs = [Run(0, 0, *(self.shape or (1, tokens[0])))]
        else:
            runs, first = [], 0
            for length, same in groupby([end - start for start, end in pairwise(self._bounds)]):
                runs.append(Run(self._bounds[first], first, len(list(same)), length))
                first += runs[-1].count
        covered = runs[-1].first_token + runs[-1].count * runs[-1].length
        if covered > tokens[0] or (covered < tokens[0] and self.shape is None):
            raise InputError(f"The sequences hold {covered} tokens, but the hidden states have {tokens[0]}.")
        return runs

    def _batches(self, x: Tensor, runs: list[Run]) -> list[Tensor]:
        """Views of `x`, which is laid out as the hidden states are, as `[count, length, ...]` for each run."""
        if self.layout != "thd":
            return [x if self.layout == "bshd" else x.transpose(0, 1)]
        sizes = [run.count * run.length for run in runs]
        pieces = [x] if sizes == [x.shape[0]] else x.split([*sizes, x.shape[0] - sum(sizes)])
        return [piece.unflatten(0, (run.count, run.length)) for piece, run in zip(pieces, runs, strict=False)]

    def _join(self, batches: Sequence[Tensor], tokens: Sequence[int]) -> Tensor:
        """The inverse of `batches`, with zeros for filler."""
        if self.layout != "thd":
            return batches[0] if self.layout == "bshd" else batches[0].transpose(0, 1)
        pieces = [batch.flatten(0, 1) for batch in batches]
        filler = tokens[0] - sum([piece.shape[0] for piece in pieces])
        if filler:
            pieces.append(pieces[0].new_zeros(filler, *pieces[0].shape[1:]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _per_token(self, name: str, values: Tensor, tokens: Sequence[int]) -> Tensor:
        """An argument with one value for each token, laid out as the hidden states are."""
        run = self._runs(tokens)[0]
        wanted = (self.shape or tuple(tokens)) if self.layout == "thd" else (run.count, run.length)
        if tuple(values.shape) not in (wanted, wanted[-1:], (1, wanted[-1])):
            raise InputError(f"{name} has shape {tuple(values.shape)}, but the tokens have {tuple(wanted)}.")
        if self.layout != "thd":
            return self._join([values.expand(wanted)], tokens)
        flat = values.expand(wanted if self.shape else values.shape).flatten()
        return F.pad(flat, (0, tokens[0] - flat.shape[0]))

    def _per_sequence(self, name: str, values: Tensor, runs: list[Run]) -> list[Tensor]:
        """An argument with one value for each sequence, as `[count]` for each run."""
        counts = [run.count for run in runs]
        if values.shape != (sum(counts),):
            raise InputError(
                f"{name} has shape {tuple(values.shape)}, but there are {sum(counts)} sequences."
            )
        return list(values.split(counts))

    def _token_positions(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        """Each token's position, laid out as the hidden states are."""
        if self.positions is not None:
            return self._per_token("positions", self.positions.to(device), tokens)
        runs = self._runs(tokens)
        return self._join(
            [torch.arange(run.length, device=device).expand(run.count, -1) for run in runs], tokens
        )

    def _token_lengths(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        """For each token, how many real tokens its sequence (in generation, its prompt) has."""
        runs = self._runs(tokens)
        if self._prompt_lengths is not None:
            counts = [self._prompt_lengths]
        elif self.padding_mask is not None:
            real = self._per_token("padding_mask", self.padding_mask.to(device) != 0, tokens)
            counts = [batch.sum(1) for batch in self._batches(real, runs)]
        else:
            counts = [torch.full((run.count,), run.length, device=device) for run in runs]
        return self._join(
            [n[:, None].expand(-1, run.length) for n, run in zip(counts, runs, strict=True)], tokens
        )

    def _membership(self, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, int, Tensor | None]:
        """Each token's sequence, the number of sequences, and which tokens are real (`None` if all are)."""
        runs = self._runs(tokens)
        ids = [
            torch.arange(first, first + count, device=device)[:, None].expand(count, length)
            for _, first, count, length in runs
        ]
        real = None
        if self.padding_mask is not None:
            real = self._per_token("padding_mask", self.padding_mask.to(device), tokens).bool()
        elif (covered := sum([run.count * run.length for run in runs])) < math.prod(tokens):
            real = torch.arange(tokens[0], device=device) < covered
        return self._join(ids, tokens), runs[-1].first_sequence + runs[-1].count, real

    def _keys_for(self, dropout: Dropout, tokens: Sequence[int], device: torch.device) -> Tensor:
        """Each token's dropout key, laid out as the hidden states are. Without sample ids, `dropout` counts."""
        if self.sample_ids is None:
            return dropout._next_keys(0, math.prod(tokens), device).view(tuple(tokens))
        ids = self.sample_ids
        return self._remember(("keys", tokens, device), lambda: self._sample_keys(ids.to(device), tokens))

    def _sample_keys(self, ids: Tensor, tokens: Sequence[int]) -> Tensor:
        # Keys follow the place in the sample, not `positions`, which repeat in a packed row.
        rows = self._runs(tokens) if self.shape is None else [Run(0, 0, *self.shape)]
        keys = [
            token_keys(some[:, None], torch.arange(run.length, device=ids.device))
            for some, run in zip(self._per_sequence("sample_ids", ids, rows), rows, strict=True)
        ]
        return self._join(keys, tokens)


class Memory(NamedTuple):
    """What cross attention reads.

    Attributes:
        hidden: The other sequences' hidden states, split over the group as the queries' are.
        sequences: Describes them. Of its masks, only the padding mask applies to cross attention.
        position_bias: Added to the scores: `[local heads, queries, keys]`.
    """

    hidden: Tensor
    sequences: Sequences
    position_bias: Tensor | None = None


def paired_runs(queries: list[Run], keys: list[Run]) -> tuple[list[Run], list[Run]]:
    """Cut two lists of runs at the same sequences, so that each pair has one query length and one key length."""
    ends = [[run.first_sequence + run.count for run in runs] for runs in (queries, keys)]
    if ends[0][-1] != ends[1][-1]:
        raise InputError(
            f"Cross attention pairs sequences, but there are {ends[0][-1]} and, in the memory, {ends[1][-1]}."
        )
    if len(queries) == len(keys) == 1:
        return queries, keys
    edges = list(pairwise([0, *sorted({*ends[0], *ends[1]})]))

    def cut(runs: list[Run], stops: list[int]) -> list[Run]:
        within = [(runs[bisect_right(stops, first)], first, stop) for first, stop in edges]
        return [
            Run(run.first_token + (first - run.first_sequence) * run.length, first, stop - first, run.length)
            for run, first, stop in within
        ]

    return cut(queries, ends[0]), cut(keys, ends[1])
