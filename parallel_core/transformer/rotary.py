"""Rotary positions (Su et al. 2021), and the ways of stretching them to longer sequences."""

from __future__ import annotations

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core._devices import HOST, to_device
from parallel_core.attention import Sequences
from parallel_core.errors import ConfigError, require_bool, require_choice, require_positive


@dataclass(frozen=True)
class Rotary:
    """The angles by which attention turns queries and keys.

    It holds no tensor, so casting a model can't degrade it. Angles are computed in float64.

    Attributes:
        theta: The base of the frequencies.
        scaling: `"linear"` slows every frequency by `factor`. `"llama3"` and `"yarn"` slow only those that
            turn few times within `original_length`, and blend in between. `"longrope"` slows each by a
            factor of its own.
        factor: How much longer than `original_length` the sequences may be.
        original_length: The length that the model was first trained on.
        slow_turns: Frequencies with fewer turns than this are slowed in full. By default 1.
        fast_turns: Those with more are left alone. By default 4 for llama3 and 32 for yarn.
        magnitude: Multiplies both queries and keys. By default 1, or 1 + 0.1 ln(factor) for yarn, or
            the root of 1 + ln(factor) / ln(original_length) for longrope.
        truncate: For yarn, round the ends of the blend to whole pairs.
        short_factors: For longrope, one for each pair. They serve a row or document whose real tokens all have
            positions below `original_length`. The others in its batch have no say.
        long_factors: Those for all the tokens of any other row or document.
        fraction: Only the first `int(head_dim * fraction)` features of a head turn.
        interleaved: Feature 2i pairs with 2i + 1. By default, as in Llama, the first half pairs with the second.
        dynamic_ntk: Qwen 1.0's rule, in eval mode only. For a sequence or prompt of L real tokens, theta grows
            by a^(d / (d - 2)), where d is a head's width and a = max(1, 2^ceil(log2(L / original_length) + 1) - 1).
        log_n: Qwen 1.0's rule, in eval mode only. The query at position i, counted from 1, is multiplied by
            log(i) / log(original_length) where that exceeds 1.
    """

    theta: float = 10_000.0
    _: KW_ONLY
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: float = 1.0
    original_length: int = 0
    slow_turns: float = 1.0
    fast_turns: float | None = None
    magnitude: float | None = None
    truncate: bool = True
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    fraction: float = 1.0
    interleaved: bool = False
    dynamic_ntk: bool = False
    log_n: bool = False

    def __post_init__(self) -> None:
        require_choice("scaling", self.scaling, ("none", "linear", "llama3", "yarn", "longrope"))
        require_bool(interleaved=self.interleaved, dynamic_ntk=self.dynamic_ntk, log_n=self.log_n)
        require_choice(
            f"With scaling={self.scaling!r}, truncate", self.truncate, (True, self.scaling != "yarn")
        )
        if not 0 < self.fraction <= 1:
            raise ConfigError(f"fraction must be above 0 and at most 1, but is {self.fraction}.")
        for name in ("short_factors", "long_factors"):
            object.__setattr__(self, name, factors := tuple(getattr(self, name)))  # JSON gives lists.
            if bool(factors) != (self.scaling == "longrope") or not all(0 < x < math.inf for x in factors):
                raise ConfigError(
                    f"{name} is {factors} and scaling {self.scaling!r}. 'longrope' needs a positive number for "
                    "each pair of features, and no other scaling takes any."
                )
        if not (
            1 < self.theta < math.inf
            and 0 < self.factor < math.inf
            and 0 < self.slow_turns <= self._fast_turns
        ):
            raise ConfigError(
                f"Rotary needs finite theta > 1, factor > 0 and 0 < slow_turns <= fast_turns: {self}."
            )
        if self.scaling == "none" and self.factor != 1:
            raise ConfigError(f"factor={self.factor} would have no effect. Choose a scaling too.")
        if self.dynamic_ntk and self.scaling != "none":
            raise ConfigError(f"dynamic_ntk can't be combined with scaling={self.scaling!r}.")
        if self.scaling in ("llama3", "yarn", "longrope") or self.dynamic_ntk or self.log_n:
            require_positive(original_length=self.original_length)

    @property
    def _fast_turns(self) -> float:
        return self.fast_turns or (32.0 if self.scaling == "yarn" else 4.0)

    @property
    def _magnitude(self) -> float:
        stretch = math.log(max(self.factor, 1))
        if self.magnitude or self.scaling not in ("yarn", "longrope"):
            return self.magnitude or 1.0
        return (
            1 + 0.1 * stretch
            if self.scaling == "yarn"
            else math.sqrt(1 + stretch / math.log(max(self.original_length, 2)))
        )

    def width(self, head_dim: int) -> int:
        """How many features of such a head turn. It raises `ConfigError` if these options don't fit the head."""
        fraction: Any = self.fraction
        # A size can't come from a float that the compiler made symbolic.
        if torch.compiler.is_dynamo_compiling():
            fraction = torch.fx.experimental.symbolic_shapes.guard_scalar(fraction)
        width = head_dim if fraction == 1 else int(head_dim * fraction)
        if width % 2 or not width:
            share = "" if self.fraction == 1 else f" times fraction={self.fraction}"
            raise ConfigError(
                f"Rotary positions turn pairs of features, so head_dim={head_dim}{share} must be even."
            )
        if self.scaling == "longrope" and not len(self.short_factors) == len(self.long_factors) == width // 2:
            raise ConfigError(
                f"There are {len(self.short_factors)} short_factors and {len(self.long_factors)} long_factors, "
                f"but {width // 2} pairs of features turn. Give one of each for every pair."
            )
        return width

    def rotate(
        self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, *, training: bool
    ) -> tuple[Tensor, ...]:
        """Turn `[..., heads, head_dim]` queries and keys. `v` passes through, to lie beside them if it can."""
        cos, sin, gain = self._shared_angles(sequences, tuple(q.shape[:-2]), q.shape[-1], q, training)
        if v.shape == k.shape:
            q, k, v = kernels.rope(q, k, v, cos, sin, interleaved=self.interleaved)
        else:
            q, k, _ = kernels.rope(q, k, k.detach(), cos, sin, interleaved=self.interleaved)
        return amplified(q, gain), k, v

    def _rotate_qkv(
        self, qkv: Tensor, sequences: Sequences, *, heads: int, kv_heads: int, training: bool, **norms: Any
    ) -> tuple[Tensor, ...]:
        """`rotate` on a fused linear's output. `norms` are `norm_weights` and `eps` of `kernels.qkv_rope`."""
        *tokens, width = qkv.shape
        head_dim = width // (heads + 2 * kv_heads)
        cos, sin, gain = self._shared_angles(sequences, tuple(tokens), head_dim, qkv, training)
        q, k, v = kernels.qkv_rope(
            qkv, cos, sin, heads=heads, kv_heads=kv_heads, interleaved=self.interleaved, **norms
        )
        return amplified(q, gain), k, v

    def _shared_angles(
        self, sequences: Sequences, tokens: tuple[int, ...], head_dim: int, like: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return sequences._remember(
            (self, training, head_dim, tokens, like.dtype, like.device),
            lambda: self._angles(sequences, tokens, head_dim, like, training=training),
        )

    def _angles(
        self, sequences: Sequences, tokens: tuple[int, ...], head_dim: int, like: Tensor, *, training: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each token's cosines and sines, and under `log_n` the factor of its query."""
        positions = sequences._token_positions(tokens, like.device)
        lengths = sequences._token_lengths(tokens, like.device) if self.dynamic_ntk and not training else None
        if self.scaling == "longrope":
            if _torch.exporting() and sequences.mask is not None:
                raise ConfigError(
                    "LongRoPE chooses its factors for each document, and an exported graph has those only as a dense "
                    "mask. Export it with an attention_mask, or with no position_ids."
                )
            lengths = sequences._token_extents(tokens, like.device)
        cos, sin = self.tables(positions, head_dim, like.dtype, lengths=lengths)
        if not self.log_n or training:
            return cos, sin, None
        gain = (positions + 1).double().log() / math.log(self.original_length)
        return cos, sin, gain.clamp(min=1).to(cos.dtype)

    def tables(
        self, positions: Tensor, head_dim: int, dtype: torch.dtype, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[*positions.shape, width(head_dim) / 2]`, in fp32 or, for float64 models, float64.

        `lengths` has each position's L, for `dynamic_ntk`. For longrope it has one more than the largest position
        of each position's sequence; by default, of its row of `positions`.
        """
        width = self.width(head_dim)
        frequencies = _frequencies(self, width, positions.device)
        if self.scaling == "longrope":
            lengths = positions.amax(-1, keepdim=True) + 1 if lengths is None else lengths
            short, long = frequencies / _factors(self, positions)
            frequencies = torch.where(lengths[..., None] > self.original_length, long, short)
        elif lengths is not None:
            # Counting the doublings in integers keeps a length at an edge from falling on the wrong side.
            powers = 2 ** torch.arange(32, device=positions.device)
            stretch = 1 + 2 * ((lengths[..., None] > self.original_length * powers) * powers).sum(
                -1, keepdim=True
            )
            pairs = torch.arange(width // 2, dtype=torch.float64, device=positions.device)
            frequencies = frequencies * stretch.double() ** (-2 * pairs / max(width - 2, 1))
        if _torch.exporting():  # Few ONNX runtimes have a float64 cosine.
            frequencies = frequencies.to(torch.promote_types(dtype, torch.float32))
        angles = positions[..., None] * frequencies
        magnitude = self._magnitude
        dtype = torch.promote_types(dtype, torch.float32)
        return (angles.cos() * magnitude).to(dtype), (angles.sin() * magnitude).to(dtype)


def amplified(q: Tensor, gain: Tensor | None) -> Tensor:
    """`q` times a number for each token."""
    return q if gain is None else (q * gain[..., None, None]).to(q.dtype)


def _factors(rotary: Rotary, like: Tensor) -> Tensor:
    """LongRoPE's, as `[2, pairs]`. They are copied to a device once, since a CUDA graph could not repeat a copy."""
    values = rotary.short_factors, rotary.long_factors
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return torch.tensor(values, dtype=torch.float64, device=like.device)
    return _on_device(values, like.device)


@functools.cache
def _on_device(values: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.float64, device=HOST), device)


def _frequencies(rotary: Rotary, width: int, device: torch.device) -> Tensor:
    pairs = torch.arange(width // 2, dtype=torch.float64, device=device)
    plain = rotary.theta ** (-2 * pairs / width)
    slowed: Tensor | float = 1.0
    if rotary.scaling == "longrope":
        return plain
    if rotary.scaling == "llama3":
        turns = plain * rotary.original_length / math.tau
        slowed = ((rotary._fast_turns - turns) / max(rotary._fast_turns - rotary.slow_turns, 1e-9)).clamp(
            0, 1
        )
    elif rotary.scaling == "yarn":
        # YaRN blends by the index of the pair, between the pairs that make just so many turns.
        first, last = (
            width / 2 * math.log(rotary.original_length / (turns * math.tau)) / math.log(rotary.theta)
            for turns in (rotary._fast_turns, rotary.slow_turns)
        )
        if rotary.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        slowed = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
    return plain * (1 - slowed + slowed / rotary.factor)
