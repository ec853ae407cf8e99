"""Says which tokens of a call form which sequences, and who may attend to whom."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import capturing, refuse_capture, to_device
from parallel_core._geometry.packing import checked_bounds, is_per_token, of_any_size
from parallel_core._weights.dropout import Dropout, token_keys
from parallel_core.attention.cache import Cache
from parallel_core.attention.mask import Packing
from parallel_core.errors import InputError, require_choice
from parallel_kernels.checks import check_values

T = TypeVar("T")


class Sequences:
    """Describes the tokens of one call. Make one for each forward pass and hand it to every layer.

    It is immutable, since layers share what it derives. The methods serve your own mixers: their `x` is any tensor
    with one dimension of features after all the tokens, such as the output of a column-parallel linear.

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
        cu_seqlens: For `thd`: 0, and then where each sequence ends: a list, or a tensor on the host or the
            device. The host is best, since every kernel can then read it. By default all tokens are one sequence.
        shape: For `thd`: the (batch, seq) that the tokens were flattened from. Each row is then a sequence
            (which `cu_seqlens` may cut further), per-token arguments may keep that shape, and any tokens past
            batch × seq are alignment padding, so that their number divides by the group.
        padding_mask: True or 1 at real tokens. Nothing attends to the others.
        prefix_lengths: One for each sequence. So many tokens at its start all see each other.
        mask: Boolean (True = attend) or added to the scores, and broadcastable to `[batch, heads, seq, seq]`,
            with all the heads. It needs sequences of one length. Adding -32,768 or less is the same as False.
        position_bias: Added to the scores of every sequence: `[local heads, seq, seq]`, from a `RelativeBias`.
            Shorter sequences use its top left corner.
        positions: For rotary embeddings. By default each sequence counts from 0.
        sample_ids: int64, one for each row of the batch or for each sequence of `cu_seqlens`, never repeated
            in a run. With them, dropout masks are the same at every layout and batch size.
        targets: Shaped as `padding_mask`, with -100 where the loss has no target. Layers with experts weight each
            sequence's auxiliary losses by its number of targets; by default, by its real tokens.

    Attributes:
        cache: In generation, the `Cache`; otherwise `None`.
    """

    _is_split = False

    def __init__(
        self,
        layout: Literal["bshd", "sbhd", "thd"] = "bshd",
        *,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        shape: tuple[int, int] | None = None,
        padding_mask: Tensor | None = None,
        prefix_lengths: Tensor | Sequence[int] | None = None,
        mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        positions: Tensor | None = None,
        sample_ids: Tensor | None = None,
        targets: Tensor | None = None,
        _cache: Cache | None = None,
        _prompt_lengths: Tensor | None = None,
        _padding_unread: bool = False,
        _checked_bounds: Tensor | None = None,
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
            check_values(
                ((padding_mask == 0) | (padding_mask == 1)).all(),
                "A padding mask holds 1 at real tokens and 0 elsewhere. For packed documents, pass cu_seqlens.",
            )
        self.layout, self.shape, self.cache = layout, shape, _cache
        self.padding_mask, self.mask, self.position_bias = padding_mask, mask, position_bias
        self.positions, self.sample_ids, self._targets = positions, sample_ids, targets
        self.prefix_lengths = (
            None
            if prefix_lengths is None
            else of_any_size(torch.as_tensor(prefix_lengths).to(torch.int64, copy=True))
        )
        self._cu_seqlens = _checked_bounds if cu_seqlens is None else checked_bounds(cu_seqlens, shape)
        self._prompt_lengths = _prompt_lengths  # In generation, each row's number of real prompt tokens.
        self._padding_unread = _padding_unread  # The model reads no output at padding.
        given = (cu_seqlens, padding_mask, prefix_lengths, positions, sample_ids)
        self._given = (
            []
            if torch.compiler.is_compiling()
            else [(x, _version(x)) for x in given if isinstance(x, Tensor)]
        )
        self._in_capture = bool(self._given) and capturing()
        self._derived: dict[Any, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_derived"):
            raise InputError(f"A Sequences can't be changed. Make another with the {name} that you want.")
        super().__setattr__(name, value)

    def offsets(self, x: Tensor) -> Tensor:
        """`cu_seqlens` on the device of `x`, in int64; also where the sequences are rows."""
        return self._bounds(x.shape[:-1], x.device)

    def max_length(self, x: Tensor) -> int:
        """The length of the longest sequence; or of a row, if the host can't read `cu_seqlens`."""
        return self._packing(x.shape[:-1]).longest()

    def token_positions(self, x: Tensor) -> Tensor:
        """Each token's position, as `x.shape[:-1]`."""
        return self._token_positions(x.shape[:-1], x.device)

    def valid_mask(self, x: Tensor) -> Tensor | None:
        """False at masked tokens and alignment padding, as `x.shape[:-1]`; or `None` if there are none."""
        return self._membership(x.shape[:-1], x.device)[2]

    def _with_position_bias(self, bias: Tensor) -> Sequences:
        changed = copy.copy(self)
        vars(changed).update(position_bias=bias, _derived={})
        return changed

    def _check_unchanged(self) -> None:
        if self._given and not self._in_capture:
            refuse_capture("What an earlier Sequences holds", "Make the Sequences inside the capture.")
        for x, version in self._given:
            if _version(x) != version:
                raise InputError(
                    "A tensor of a Sequences was changed in place, so what the layers derived from it is out of "
                    "date. Make a Sequences for each batch."
                )

    def _remember(self, key: Any, compute: Callable[[], T], *, reads: Sequence[Tensor | None] = ()) -> T:
        """Compute something once for all the layers, so that they also share its memory.

        It is computed again if a tensor that it `reads` is another, or has been changed, as by an optimizer.
        """
        if torch.compiler.is_compiling():
            return compute()
        self._check_unchanged()
        key = (key, torch.is_grad_enabled())
        stamp = [(id(x), _version(x)) for x in reads if x is not None]
        if (found := self._derived.get(key)) is None or found[0] != stamp:
            # Holding the tensors keeps their ids their own.
            found = self._derived[key] = stamp, compute(), reads
        return found[1]

    def _packing(self, tokens: Sequence[int]) -> Packing:
        """The sequences among tokens of this shape: that of the whole hidden states, less the features."""
        if len(tokens) != (1 if self.layout == "thd" else 2):
            raise InputError(
                f"Layout {self.layout!r} does not fit hidden states with {len(tokens) + 1} dimensions. Pass "
                "Sequences('thd') for [tokens, hidden], or 'bshd' or 'sbhd' for three dimensions."
            )
        if self.layout != "thd":
            rows, length = tokens if self.layout == "bshd" else tokens[::-1]
        else:
            rows, length = self.shape or (1, tokens[0])
            if rows * length > tokens[0]:
                raise InputError(
                    f"The sequences hold {rows * length} tokens, but the hidden states have {tokens[0]}."
                )
        return Packing(self._cu_seqlens, rows, length, length)

    def _flatten(self, x: Tensor) -> Tensor:
        """`x`, which is laid out as the hidden states are, with its sequences end to end."""
        if self.layout == "thd":
            return x
        return (x if self.layout == "bshd" else x.transpose(0, 1)).flatten(0, 1)

    def _unflatten(self, x: Tensor, tokens: Sequence[int]) -> Tensor:
        """The inverse of `_flatten`. It adds zeros for any alignment padding that `x` lacks."""
        if self.layout == "thd":
            return x if x.shape[0] == tokens[0] else F.pad(x, (0, tokens[0] - x.shape[0]))
        return (
            x.unflatten(0, tokens) if self.layout == "bshd" else x.unflatten(0, tokens[::-1]).transpose(0, 1)
        )

    def _check_per_token(self, name: str, values: Tensor, tokens: Sequence[int]) -> tuple[int, int]:
        _, rows, length, _ = self._packing(tokens)
        wanted = (length,) if self.layout == "thd" and self.shape is None else (rows, length)
        if not is_per_token(values, wanted):
            raise InputError(f"{name} has shape {tuple(values.shape)}, but the tokens have {wanted}.")
        return rows, length

    def _per_token(self, name: str, values: Tensor, tokens: Sequence[int], device: torch.device) -> Tensor:
        """An argument with one value for each token, on the device and laid out as the hidden states are."""
        shape = self._check_per_token(name, values, tokens)
        return self._unflatten(to_device(values, device).expand(shape).flatten(), tokens)

    def _per_sequence(self, name: str, values: Tensor | None, packing: Packing) -> Tensor | None:
        if values is not None and values.shape != (packing.sequences,):
            raise InputError(
                f"{name} has shape {tuple(values.shape)}, but there are {packing.sequences} sequences."
            )
        return values

    def _padding(self, tokens: Sequence[int]) -> Tensor | None:
        """The padding mask as it was given, after a check of its shape."""
        if self.padding_mask is not None:
            self._check_per_token("padding_mask", self.padding_mask, tokens)
        return self.padding_mask

    def _bounds(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        """`cu_seqlens` on the device, also where the sequences are rows."""
        cu_seqlens, rows, length, _ = self._packing(tokens)
        if cu_seqlens is None:
            return torch.arange(rows + 1, device=device) * length
        return self._remember(("bounds", device), lambda: to_device(cu_seqlens, device))

    def _places(self, packing: Packing, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Each token's sequence and its place in it, with the sequences end to end and no alignment padding."""
        if packing.cu_seqlens is None:
            rows, places = (torch.arange(size, device=device) for size in (packing.rows, packing.length))
            shape = (packing.rows, packing.length)
            return rows[:, None].expand(shape).flatten(), places.expand(shape).flatten()
        bounds = self._bounds(tokens, device)
        index = torch.arange(packing.rows * packing.length, device=device)
        # The clamp keeps a cu_seqlens that ends too early in range, until attention refuses it.
        sequence = (torch.searchsorted(bounds, index, right=True) - 1).clamp(max=packing.sequences - 1)
        return sequence, index - bounds[sequence]

    def _count(self, flags: Tensor, tokens: Sequence[int]) -> Tensor:
        """For each sequence, how many of its tokens have their flag set."""
        return F.pad(self._flatten(flags).cumsum(0), (1, 0))[self._bounds(tokens, flags.device)].diff()

    def _token_positions(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        """Each token's position, laid out as the hidden states are."""
        if self.positions is not None:
            return self._per_token("positions", self.positions, tokens, device)
        return self._unflatten(self._places(self._packing(tokens), tokens, device)[1], tokens)

    def _token_lengths(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        """For each token, how many real tokens its sequence (in generation, its prompt) has."""
        if self._prompt_lengths is not None:
            counts = self._prompt_lengths
        elif self.padding_mask is not None:
            counts = self._count(
                self._per_token("padding_mask", self.padding_mask, tokens, device) != 0, tokens
            )
        else:
            counts = self._bounds(tokens, device).diff()
        return self._unflatten(counts[self._places(self._packing(tokens), tokens, device)[0]], tokens)

    def _token_extents(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        """For each token, one more than the largest position of a real token in its sequence."""
        sequence, count, real = self._membership(tokens, device)
        ends = self._token_positions(tokens, device).long() + 1
        ends = ends if real is None else ends * real
        return ends.new_zeros(count).scatter_reduce(0, sequence.flatten(), ends.flatten(), "amax")[sequence]

    def _membership(self, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, int, Tensor | None]:
        """Each token's sequence, the number of sequences, and which tokens are real (`None` if all are)."""
        packing, real = self._packing(tokens), None
        if self.padding_mask is not None:
            real = self._per_token("padding_mask", self.padding_mask, tokens, device).bool()
        elif packing.rows * packing.length < math.prod(tokens):
            real = torch.arange(tokens[0], device=device) < packing.rows * packing.length
        return self._unflatten(self._places(packing, tokens, device)[0], tokens), packing.sequences, real

    def _target_mask(self, tokens: Sequence[int], device: torch.device) -> Tensor | None:
        """Which tokens have a target, laid out as the hidden states are, if that is known."""
        if self._targets is None:
            return None
        return self._per_token("targets", self._targets != -100, tokens, device)

    def _keys_for(self, dropout: Dropout, tokens: Sequence[int], device: torch.device) -> Tensor:
        """Each token's dropout key, laid out as the hidden states are. Without sample ids, `dropout` counts."""
        if (ids := self.sample_ids) is None:
            return dropout._next_keys(0, math.prod(tokens), device).view(tuple(tokens))

        def derive() -> Tensor:
            # Keys follow the place in the sample, not `positions`, which repeat in a packed row.
            samples = self._packing(tokens)
            if self.shape is not None and ids.shape == self.shape[:1]:
                samples = Packing(None, *samples[1:])
            self._per_sequence("sample_ids", ids, samples)
            sample, place = self._places(samples, tokens, device)
            return self._unflatten(token_keys(to_device(ids, device)[sample], place), tokens)

        return self._remember(("keys", tokens, device), derive)

    def _stream_for(self, dropout: Dropout) -> tuple[Tensor, int]:
        """`stream` and `rank` of a `WeightDropout`: the sample ids if the host has them, or else a count."""
        if self.sample_ids is not None and self.sample_ids.device.type == "cpu":
            return self.sample_ids, -1
        return dropout._next_call(), dropout.group._mesh_ranks[0]


def given_or_plain(sequences: Sequences | None) -> Sequences:
    """A layer's argument, where other libraries take a mask. `None` means `[batch, seq]` with no padding."""
    if not isinstance(sequences, Sequences | None):
        raise InputError(
            f"sequences is a {type(sequences).__name__}. Pass Sequences(padding_mask=mask) for a [batch, seq] mask "
            "that is 1 at real tokens, or Sequences(mask=mask) for a dense one."
        )
    return sequences or Sequences()


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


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
