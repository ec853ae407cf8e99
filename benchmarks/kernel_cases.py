"""The kernels that `benchmarks.kernel_speed` times. To add one, add a row to `CASES`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import tensor_parallel as tp
from parallel_kernels import optimizers

Function = Callable[..., Any]
_EPS, _DROPOUT, _SCALE, _HEAD = 1e-5, 0.1, 0.125, 128


@dataclass(frozen=True)
class Shape:
    """The size of a case's main tensor, and a maker of inputs. Gradients go to those made by `normal`."""

    rows: int
    width: int
    dtype: torch.dtype
    device: torch.device

    def normal(self, *size: int) -> Tensor:
        return torch.randn(
            size or (self.rows, self.width), dtype=self.dtype, device=self.device
        ).requires_grad_()

    def integers(self, below: int) -> Tensor:
        return torch.randint(below, (self.rows,), device=self.device)


@dataclass(frozen=True)
class Case:
    """One operation, written for each contender with the same arguments and results.

    Attributes:
        name: The row's title.
        inputs: Makes the arguments.
        ours: The call to `parallel_kernels`.
        eager: Plain torch. It is also what `torch.compile` gets, and in fp32 what all must agree with.
        passes: The least traffic of forward and of backward, in tensors of `rows × width`.
        liger: The call to Liger, if it has one. It may overwrite its arguments and gradients.
        widths: The widths to time, the most typical first.
        random: The contenders draw different masks, so their results can't be compared.
        gradient_in_forward: Some contender computes the gradient in forward. Forward is then timed with no
            gradients, and backward together with forward.
    """

    name: str
    inputs: Callable[[Shape], tuple[Tensor, ...]]
    ours: Function
    eager: Function
    passes: tuple[float, float]
    liger: Function | None = None
    widths: tuple[int, ...] = (4096, 768, 8192, 16384)
    random: bool = False
    gradient_in_forward: bool = False


def _liger(name: str, **options: Any) -> Function:
    def call(*args: Any) -> Any:
        functional = importlib.import_module("liger_kernel.transformers.functional")
        return getattr(functional, f"liger_{name}")(*args, **options)

    return call


def _liger_fused_swiglu(fused: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedGateUpSiLUMulFunction

    return LigerFusedGateUpSiLUMulFunction.apply(fused, False)


def _operands(matrices: int, vectors: int) -> Callable[[Shape], tuple[Tensor, ...]]:
    return lambda s: (*(s.normal() for _ in range(matrices)), *(s.normal(s.width) for _ in range(vectors)))


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, _EPS)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, _EPS)


def _add_then(norm: Function, x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return norm(summed, *parameters), summed


def _swiglu(fused: Tensor) -> Tensor:
    gate, up = fused.chunk(2, -1)
    return F.silu(gate) * up


def _causal_softmax(scores: Tensor) -> Tensor:
    index = torch.arange(scores.shape[-1], device=scores.device)
    return (scores * _SCALE).masked_fill(index > index[:, None], -torch.inf).softmax(-1)


def _head_counts(heads: int) -> list[int]:
    """Four query heads to each key/value head."""
    return [4 * heads // 6, heads // 6, heads // 6]


def _rope_inputs(s: Shape, *, fused: bool) -> tuple[Tensor, ...]:
    length = max(n for n in range(1, 2049) if s.rows % n == 0)
    heads = [s.width // _HEAD] if fused else _head_counts(s.width // _HEAD)
    angles = torch.randn(length, _HEAD // 2, device=s.device)
    return *(s.normal(s.rows // length, length, n, _HEAD) for n in heads), angles.cos(), angles.sin()


def _rope(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin = cos[:, None].to(q.dtype), sin[:, None].to(q.dtype)
    halves = (x.chunk(2, -1) for x in (q, k))
    return *(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves), v


def _liger_rope(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    turned = _liger("rope", rotary_dim=_HEAD)(q.transpose(1, 2), k.transpose(1, 2), cos[None], sin[None])
    return *(x.transpose(1, 2) for x in turned), v


def _split_then(split: Function, rope: Function, qkv: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return rope(*split(qkv, _head_counts(qkv.shape[-2]), -2), cos, sin)


def _slots(s: Shape) -> Tensor:
    """Two rows for each token, in random order."""
    return torch.randperm(2 * s.rows, device=s.device).view(s.rows, 2)


def _permute(tokens: Tensor, _: Tensor, owners: Tensor) -> Tensor:
    return tokens.index_select(0, owners)


def _permute_inputs(s: Shape) -> tuple[Tensor, ...]:
    slots = _slots(s)
    return s.normal(), slots, slots.flatten().argsort() // 2


def _combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return (rows.index_select(0, slots.flatten()).unflatten(0, slots.shape) * weights[..., None]).sum(1)


class AdamWPass:
    """One bucket of eight parameters, stepped by our kernel or by torch's fused AdamW.

    Attributes:
        least_bytes: One read of the gradient, and a read and a write of the master, each moment and the weight.
    """

    def __init__(self, elements: int, dtype: torch.dtype, device: torch.device) -> None:
        self.grad, start = torch.randn(2, elements, device=device)
        self._start = start.to(dtype).float()
        self._masters, self._moments = self._start.clone(), torch.zeros(2, elements, device=device)
        self._weights = None if dtype == torch.float32 else self._masters.to(dtype)
        self.least_bytes = elements * (28 if self._weights is None else 32)
        size, scale = elements // 8, torch.tensor(0.5, device=device)
        self._segments = optimizers.Segments.of(
            [range(i * size, (i + 1) * size) for i in range(8)], 0, device
        )
        settings = torch.tensor([[0.1, 0.1, 0, 0.9, 0.999, 1e-8, 1]] * 8, dtype=torch.float64, device=device)
        steps = torch.ones(8, device=device)
        self._coefficients = optimizers.adam_coefficients(settings, steps, scale, steps > 0).float()

        parameters = self._masters.chunk(8)
        for parameter, grad in zip(parameters, self.grad.clone().chunk(8), strict=True):
            parameter.grad = grad
        self._torch = torch.optim.AdamW(parameters, lr=0.1, weight_decay=0.1, fused=True)

    def ours(self) -> None:
        state = (self._masters, self._weights, *self._moments)
        optimizers.step_in_place(optimizers.adam_step, state, self.grad, self._coefficients, self._segments)

    def torch_alone(self) -> None:
        self._torch.step()

    def torch_whole(self) -> None:
        self._torch.step()
        if self._weights is not None:
            self._weights.copy_(self._masters)

    def first_step(self, step: Callable[[], None]) -> Tensor:
        """How far a contender that has not stepped yet moves the masters."""
        self._masters.copy_(self._start)
        if self._weights is not None:
            self._weights.copy_(self._start)
        step()
        return self._masters - self._start


_MLP_WIDTHS, _QKV_WIDTHS, _KEYS = (14336, 3072), (6144, 3072), (2048, 8192)

CASES = (
    Case(
        "rms_norm",
        _operands(1, 1),
        partial(kernels.rms_norm, eps=_EPS),
        _rms_norm,
        (2, 3),
        _liger("rms_norm", eps=_EPS),
    ),
    Case(
        "layer_norm",
        _operands(1, 2),
        partial(kernels.layer_norm, eps=_EPS),
        _layer_norm,
        (2, 3),
        _liger("layer_norm", eps=_EPS),
    ),
    Case(
        "add_rms_norm",
        _operands(2, 1),
        partial(kernels.add_rms_norm, eps=_EPS),
        partial(_add_then, _rms_norm),
        (4, 4),
        _liger("fused_add_rms_norm", eps=_EPS),
    ),
    Case(
        "add_layer_norm",
        _operands(2, 2),
        partial(kernels.add_layer_norm, eps=_EPS),
        partial(_add_then, _layer_norm),
        (4, 4),
    ),
    Case(
        "swiglu",
        lambda s: (s.normal(s.rows, 2 * s.width),),
        kernels.swiglu,
        _swiglu,
        (3, 5),
        _liger_fused_swiglu,
        _MLP_WIDTHS,
    ),
    Case(
        "geglu",
        _operands(2, 0),
        partial(kernels.geglu, approximate="tanh"),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        (3, 5),
        _liger("geglu"),
        _MLP_WIDTHS,
    ),
    Case(
        "bias_gelu",
        _operands(1, 1),
        kernels.bias_gelu,
        lambda x, bias: F.gelu(x + bias),
        (2, 3),
        widths=_MLP_WIDTHS,
    ),
    Case(
        "dropout with bias and residual",
        lambda s: (*_operands(2, 1)(s), s.integers(2**62)),
        lambda x, residual, bias, keys: kernels.dropout(
            x, _DROPOUT, keys, key=0, bias=bias, residual=residual
        ),
        lambda x, residual, bias, _: residual + F.dropout(x + bias, _DROPOUT),
        (3, 2),
        widths=(4096, 768),
        random=True,
    ),
    # Nobody has to touch v, a sixth of the tensor, except to put its gradient into a fused buffer.
    Case(
        "rope on fused QKV",
        partial(_rope_inputs, fused=True),
        partial(_split_then, tp.split, kernels.rope),
        partial(_split_then, torch.split, _rope),
        (5 / 3, 2),
        partial(_split_then, torch.split, _liger_rope),
        _QKV_WIDTHS,
    ),
    Case(
        "rope on separate tensors",
        partial(_rope_inputs, fused=False),
        kernels.rope,
        _rope,
        (5 / 3, 5 / 3),
        _liger_rope,
        _QKV_WIDTHS[:1],
    ),
    Case(
        "masked_softmax with no mask",
        _operands(1, 0),
        kernels.masked_softmax,
        partial(torch.softmax, dim=-1),
        (2, 3),
        _liger("softmax"),
        _KEYS,
    ),
    # Forward need not read the hidden half of the scores.
    Case(
        "masked_softmax, causal",
        lambda s: (s.normal(max(1, s.rows // s.width), s.width, s.width),),
        partial(kernels.masked_softmax, scale=_SCALE, causal=True),
        _causal_softmax,
        (1.5, 3),
        widths=_KEYS,
    ),
    Case(
        "permute, top-2",
        _permute_inputs,
        lambda tokens, slots, _: kernels.permute(tokens, slots, slots.numel(), gaps=False),
        _permute,
        (3, 3),
        widths=(4096, 2048),
    ),
    Case(
        "combine, top-2",
        lambda s: (s.normal(2 * s.rows, s.width), _slots(s), s.normal(s.rows, 2)),
        partial(kernels.combine, gaps=False),
        _combine,
        (3, 5),
        widths=(4096, 2048),
    ),
    Case(
        "cross_entropy",
        lambda s: (s.normal(), s.integers(s.width)),
        kernels.cross_entropy,
        lambda logits, target: F.cross_entropy(logits.float(), target),
        (1, 2),
        _liger("cross_entropy"),
        (128256, 32000, 262144),
        gradient_in_forward=True,
    ),
)
