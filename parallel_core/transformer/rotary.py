"""Rotary positions (Su et al. 2021), and the ways of stretching them to longer sequences."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core.attention import Sequences
from parallel_core.errors import ConfigError, require_choice, require_positive


@dataclass(frozen=True)
class Rotary:
    """The angles by which attention turns queries and keys, in the rotate-half form of Llama.

    It holds no tensor, so casting a model can't degrade it. Angles are computed in float64.

    Attributes:
        theta: The base of the frequencies.
        scaling: `"linear"` slows every frequency by `factor`. `"llama3"` and `"yarn"` slow only those that
            turn few times within `original_length`, and blend in between.
        factor: How much longer than `original_length` the sequences may be.
        original_length: The length that the model was first trained on.
        slow_turns: Frequencies with fewer turns than this are slowed in full. By default 1.
        fast_turns: Those with more are left alone. By default 4 for llama3 and 32 for yarn.
        magnitude: Multiplies both queries and keys. By default 1, or 1 + 0.1 ln(factor) for yarn.
        dynamic_ntk: Qwen 1.0's rule, in eval mode only. For a sequence or prompt of L real tokens, theta grows
            by a^(d / (d - 2)), where d is a head's width and a = max(1, 2^ceil(log2(L / original_length) + 1) - 1).
        log_n: Qwen 1.0's rule, in eval mode only. The query at position i, counted from 1, is multiplied by
            log(i) / log(original_length) where that exceeds 1.
    """

    theta: float = 10_000.0
    _: KW_ONLY
    scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    factor: float = 1.0
    original_length: int = 0
    slow_turns: float = 1.0
    fast_turns: float | None = None
    magnitude: float | None = None
    dynamic_ntk: bool = False
    log_n: bool = False

    def __post_init__(self) -> None:
        require_choice("scaling", self.scaling, ("none", "linear", "llama3", "yarn"))
        if not (
            1 < self.theta < math.inf
            and 0 < self.factor < math.inf
            and 0 < self.slow_turns < self._fast_turns
        ):
            raise ConfigError(
                f"Rotary needs finite theta > 1, factor > 0 and 0 < slow_turns < fast_turns: {self}."
            )
        if self.scaling == "none" and self.factor != 1:
            raise ConfigError(f"factor={self.factor} would have no effect. Choose a scaling too.")
        if self.dynamic_ntk and self.scaling != "none":
            raise ConfigError(f"dynamic_ntk can't be combined with scaling={self.scaling!r}.")
        if self.scaling in ("llama3", "yarn") or self.dynamic_ntk or self.log_n:
            require_positive(original_length=self.original_length)

    @property
    def _fast_turns(self) -> float:
        return self.fast_turns or (32.0 if self.scaling == "yarn" else 4.0)

    def rotate(
        self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, *, training: bool
    ) -> tuple[Tensor, ...]:
        """Turn `[..., heads, head_dim]` queries and keys. `v` passes through, to lie beside them if it can."""
        cos, sin, gain = self._shared_angles(sequences, tuple(q.shape[:-2]), q.shape[-1], q, training)
        if v.shape == k.shape:
            q, k, v = kernels.rope(q, k, v, cos, sin)
        else:
            q, k, _ = kernels.rope(q, k, k.detach(), cos, sin)
        return _amplified(q, gain), k, v

    def rotate_qkv(
        self, qkv: Tensor, sequences: Sequences, *, heads: int, kv_heads: int, training: bool, **norms: Any
    ) -> tuple[Tensor, ...]:
        """`rotate` on a fused linear's output. `norms` are `norm_weights` and `eps` of `kernels.qkv_rope`."""
        *tokens, width = qkv.shape
        head_dim = width // (heads + 2 * kv_heads)
        cos, sin, gain = self._shared_angles(sequences, tuple(tokens), head_dim, qkv, training)
        q, k, v = kernels.qkv_rope(qkv, cos, sin, heads=heads, kv_heads=kv_heads, **norms)
        return _amplified(q, gain), k, v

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
        cos, sin = self.tables(positions, head_dim, like.dtype, lengths=lengths)
        if not self.log_n or training:
            return cos, sin, None
        gain = (positions + 1).double().log() / math.log(self.original_length)
        return cos, sin, gain.clamp(min=1).to(cos.dtype)

    def tables(
        self, positions: Tensor, head_dim: int, dtype: torch.dtype, *, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[*positions.shape, head_dim / 2]`, in fp32 or, for float64 models, float64.

        `lengths` has each position's L, for `dynamic_ntk`.
        """
        frequencies = _frequencies(self, head_dim, positions.device)
        if lengths is not None:
            # Counting the doublings in integers keeps a length at an edge from falling on the wrong side.
            powers = 2 ** torch.arange(32, device=positions.device)
            stretch = 1 + 2 * ((lengths[..., None] > self.original_length * powers) * powers).sum(
                -1, keepdim=True
            )
            pairs = torch.arange(head_dim // 2, dtype=torch.float64, device=positions.device)
            frequencies = frequencies * stretch.double() ** (-2 * pairs / max(head_dim - 2, 1))
        if _torch.exporting():  # Few ONNX runtimes have a float64 cosine.
            frequencies = frequencies.to(torch.promote_types(dtype, torch.float32))
        angles = positions[..., None] * frequencies
        magnitude = self.magnitude or (1 + 0.1 * math.log(max(self.factor, 1)) * (self.scaling == "yarn"))
        dtype = torch.promote_types(dtype, torch.float32)
        return (angles.cos() * magnitude).to(dtype), (angles.sin() * magnitude).to(dtype)


def _amplified(q: Tensor, gain: Tensor | None) -> Tensor:
    return q if gain is None else (q * gain[..., None, None]).to(q.dtype)


def _frequencies(rotary: Rotary, head_dim: int, device: torch.device) -> Tensor:
    pairs = torch.arange(head_dim // 2, dtype=torch.float64, device=device)
    plain = rotary.theta ** (-2 * pairs / head_dim)
    slowed: Tensor | float = 1.0
    if rotary.scaling == "llama3":
        turns = plain * rotary.original_length / math.tau
        slowed = ((rotary._fast_turns - turns) / (rotary._fast_turns - rotary.slow_turns)).clamp(0, 1)
    elif rotary.scaling == "yarn":
        # YaRN blends by the index of the pair, between the pairs that make just so many turns.
        fast, slow = (
            head_dim / 2 * math.log(rotary.original_length / (turns * math.tau)) / math.log(rotary.theta)
            for turns in (rotary._fast_turns, rotary.slow_turns)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
        slowed = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
    return plain * (1 - slowed + slowed / rotary.factor)
