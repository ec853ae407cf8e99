"""What a layer holds and computes once it has an adapter. All of it follows from the records of its weights.

The factors are parameters of the layer itself, so `q.lora_A` and `q.lora_B` stand beside `q.weight` in logical
names. A fused layer stacks its parts' factors. The factor on the side of the weight that ranks split is split
likewise, and the other is whole on each rank, which computes a part of its gradient.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core._autograd.adapters import FACTORS, factor_names
from parallel_core._autograd.grouped_linear import grouped_linear
from parallel_core._autograd.linear import WHOLE, Settings, apply_linear
from parallel_core._weights.boxes import Box
from parallel_core._weights.dtensors import is_dtensor
from parallel_core._weights.inner_dropout import InnerDropout
from parallel_core._weights.randomness import Constant, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core.backends.grouped_matmul import Segments
from parallel_core.backends.matmul import compute_dtype, no_autocast
from parallel_core.comm.collectives import rows_per_rank
from parallel_core.comm.differentiable import sum_grads
from parallel_core.comm.group import Group
from parallel_core.errors import ConfigError, InputError
from parallel_core.lora.functions import Down, Mask, Term, Up
from parallel_core.moe.experts import Experts
from parallel_core.tensor_parallel import RowParallelLinear
from parallel_kernels.dispatch import apply
from parallel_kernels.rows import wide_dtype


class Spec(NamedTuple):
    """The adapter of one logical linear adds `scale * B @ A` to its weight, and drops that share of A's input."""

    rank: int
    scale: float
    dropout: float = 0.0


def parts_of(layer: Any) -> dict[str, list[str]]:
    """The logical linears in each weight of a layer. A plain linear's one is `""`, and all experts share theirs."""
    if isinstance(layer, Experts):
        return {"up_weight": ["gate", "up"] if layer.gated else ["up"], "down_weight": ["down"]}
    return {"weight": [part_of(box) for box in layer._records["weight"].boxes]}


def part_of(box: Box) -> str:
    return box.name.rpartition(".")[0].rpartition(".")[2]


def require_plain(layer: nn.Module, weight: str) -> Tensor:
    tensor = layer._parameters.get(weight)
    if tensor is None or is_dtensor(tensor):
        raise ConfigError(
            f"The {weight} of a {type(layer).__name__} is {'parametrized' if tensor is None else 'under FSDP2'}. "
            "Apply adapters before that. To merge them, save them and load them into a plain model."
        )
    return tensor


class Adapter(nn.Module):
    """A layer's child that has the settings and the arithmetic of its adapters. It is called with that layer.

    Attributes:
        specs: By logical linear, in the layer's order.
        terms: For each adapted weight, where each logical linear lies in it and in its factors.
    """

    def __init__(self, layer: Any, specs: Mapping[str, Spec]) -> None:
        super().__init__()
        self.specs, self.terms = dict(specs), dict[str, dict[str, Term]]()
        for weight, parts in parts_of(layer).items():
            terms, first_output, first_b, first_a = {}, 0, 0, 0
            for part, outputs in zip(parts, self._heights(layer, weight, len(parts)), strict=True):
                if part in specs:
                    rank, scale, _ = specs[part]
                    terms[part] = Term(first_output, outputs, first_b, first_a, rank, scale)
                    first_b, first_a = first_b + outputs, first_a + rank
                first_output += outputs
            if terms:
                self.terms[weight] = terms

    def _heights(self, layer: Any, weight: str, parts: int) -> list[int]:
        raise NotImplementedError

    def _copied_over(self, layer: Any, factor: str, box: Box) -> Group | None:
        """The ranks that each compute a part of the gradient of a factor's box, which belongs to the weight's `box`."""
        raise NotImplementedError

    def declare(self, layer: Any, weight: str) -> dict[str, tuple[Sharding, tuple[int, ...]]]:
        """The record and the local shape of a weight's A and of its B, by attribute."""
        record, terms = layer._records[weight], self.terms[weight]
        boxes: dict[str, list[Box]] = {factor: [] for factor in FACTORS}
        for box in record.boxes:
            if (term := terms.get(part_of(box))) is None:
                continue
            for factor, dim, first in (("lora_A", 0, term.first_a), ("lora_B", 1, term.first_b)):
                shape, start, size = list(box.shape), list(box.start), list(box.size)
                shape[dim], start[dim], size[dim] = term.rank, 0, term.rank
                boxes[factor].append(
                    Box(
                        tuple(shape),
                        tuple(start),
                        tuple(size),
                        name=box.name.removesuffix("weight") + factor,
                        local_start=(*box.local_start[:-2], first, 0),
                        partial_over=self._copied_over(layer, factor, box),
                    )
                )
        *stack, _, width = layer._parameters[weight].shape
        ranks, heights = [term.rank for term in terms.values()], [term.outputs for term in terms.values()]
        shapes = (*stack, sum(ranks), width), (*stack, sum(heights), max(ranks))
        inputs = record.boxes[0].shape[1] if record.boxes else 1
        inits, declared = (Uniform(inputs**-0.5), Constant(0)), {}
        for attribute, factor, local, init in zip(factor_names(weight), FACTORS, shapes, inits, strict=True):
            split = record.expert or isinstance(layer, RowParallelLinear) == (factor == "lora_A")
            groups = record.split_over if split else ()
            declared[attribute] = (
                replace(record, boxes=tuple(boxes[factor]), split_over=groups, init=init),
                local,
            )
        return declared

    def merged(self, layer: Any, weight: str, index: int) -> Tensor | None:
        """A box of a weight with its adapter added, or `None` if it has none. Nothing is sent."""
        box = layer._records[weight].boxes[index] if weight in self.terms else None
        if box is None or (term := self.terms[weight].get(part_of(box))) is None:
            return None
        values = box.view(require_plain(layer, weight).detach())
        wide, stack = wide_dtype(values), box.local_start[:-2]
        a, b = (require_plain(layer, name).detach()[stack].to(wide) for name in factor_names(weight))
        with no_autocast(values.device):
            total = torch.addmm(values.to(wide), term.of_b(b), term.of_a(a), alpha=term.scale)
        return total.to(values.dtype)

    def checkpoint_config(self) -> dict[str, Any]:
        """Enough to apply the adapters again."""
        ranks, scales, dropouts = zip(*self.specs.values(), strict=True)
        return {
            "adapted": list(self.specs),
            "ranks": list(ranks),
            "scales": list(scales),
            "dropout": dropouts[0],
        }

    def config_changes(self, stored: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """With another scale, the same factors are another adapter."""
        for part, scale in zip(stored["adapted"], stored["scales"], strict=True):
            if (spec := self.specs.get(part)) and not math.isclose(scale, spec.scale, rel_tol=1e-12):
                return {"alpha": (scale * spec.rank, spec.scale * spec.rank)}
        return {}

    def extra_repr(self) -> str:
        return ", ".join(
            f"{part}{part and ': '}rank={spec.rank}, alpha={spec.scale * spec.rank:g}"
            for part, spec in self.specs.items()
        )


class LinearAdapter(Adapter):
    """Stands in for `apply_linear`. The layer's own matmul stays with its back end, and the factors' are torch's.

    It adds no collective to the layer's, but for a reduce-scatter of `[T, ranks]` in the backward of a
    sequence-parallel column linear. That takes the place of the all-gather for the weight's gradient.
    """

    def __init__(self, layer: Any, specs: Mapping[str, Spec]) -> None:
        super().__init__(layer, specs)
        self._terms, self._alone = tuple(self.terms["weight"].values()), Group()
        record = layer._records["weight"]
        self._first_feature, self.dropout = record.boxes[0].start[1], None
        if p := next(iter(specs.values())).dropout:
            # A layer that ranks split sees all the tokens. One that they copy sees a share if its gradient is partial.
            sharers = None if record.split_over else record.boxes[0].partial_over
            group = record.split_over[0] if record.split_over else sharers or layer._copies
            group = group if group is not None and group.size > 1 else None
            self.dropout = InnerDropout(p, group=group, sequence_parallel=sharers is not None)

    def _heights(self, layer: Any, weight: str, parts: int) -> list[int]:
        return [box.size[0] for box in layer._records[weight].boxes]

    def _copied_over(self, layer: Any, factor: str, box: Box) -> Group | None:
        groups = layer._records["weight"].split_over
        whole = isinstance(layer, RowParallelLinear) == (factor == "lora_B")
        return groups[0] if groups and whole else box.partial_over

    def forward(
        self,
        layer: Any,
        kind: Literal["column", "row"],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
    ) -> Tensor:
        group, alone, site, row = settings.group, self._alone, self.dropout, kind == "row"
        split, dtype = settings.sequence_parallel and group.size > 1, compute_dtype(x)
        if settings.sequence_parallel and x.ndim < 2:
            raise InputError(
                f"Sequence parallelism needs tokens on dimension 0, but the shape is {tuple(x.shape)}."
            )
        if not dtype.is_floating_point or dtype != compute_dtype(weight):
            raise InputError(
                f"The input is {x.dtype} and the weight is {weight.dtype}. Cast one, or use autocast."
            )
        *leading, width = x.shape
        tokens = x.to(dtype).reshape(math.prod(leading), width)
        if split:
            leading = [rows_per_rank(leading[0], group) if row else leading[0] * group.size, *leading[1:]]
        keys, mask = None, Mask(0.0, 0, 0)
        if site is not None and site._active:
            keys = site.take_keys(tokens.shape[0] if row else math.prod(leading), x.device)
            mask = Mask(site.p, site.key, self._first_feature)
        if row and bias is not None and group.rank:
            # The sum must count the bias once, and every rank needs its gradient.
            bias = bias - bias.detach() if bias.requires_grad and torch.is_grad_enabled() else None
        a, b = layer._with_grad_reduction("lora_A"), layer._with_grad_reduction("lora_B")
        whole, low = apply(Down, tokens, a, keys, mask, alone if row else group, split and not row)
        whole = whole if tokens.requires_grad else whole.detach()
        out = apply_linear("column", whole, weight, bias, Settings(alone, False, WHOLE, settings.backend))
        out = apply(Up, out, low, b, self._terms, group if row else alone, split and row)
        return out if x.ndim == 2 else out.view(*leading, weight.shape[0])


class ExpertsAdapter(Adapter):
    """Two more grouped products for each stack. With `expert_tp`, backward all-reduces one factor's gradient."""

    def _heights(self, layer: Any, weight: str, parts: int) -> list[int]:
        return [layer._parameters[weight].shape[1] // parts] * parts

    def _copied_over(self, layer: Any, factor: str, box: Box) -> Group | None:
        return None

    def forward(self, layer: Any, weight: str, x: Tensor, out: Tensor, segments: Segments) -> Tensor:
        """`out`, which is the product of `x` and that weight, with the adapters' terms added."""
        if weight not in self.terms:
            return out
        a, b = (getattr(layer, name) for name in factor_names(weight))
        if weight == "up_weight":
            a = sum_grads(a, layer.expert_tp_group)
        else:
            b = sum_grads(b, layer.expert_tp_group)
        b = b.to(x.dtype)  # Backward keeps the padded copy.
        # One block-diagonal B serves the gate and the up projection.
        blocks = [
            F.pad(
                term.of_b(b) * term.scale,
                (
                    *(term.first_a, a.shape[1] - term.first_a - term.rank),
                    *(term.first_output, out.shape[1] - term.first_output - term.outputs),
                ),
            )
            for term in self.terms[weight].values()
        ]
        up, b = weight == "up_weight", sum(blocks[1:], blocks[0])
        low = grouped_linear(x, a, segments, tokens="input" if up else "")
        return out.add_(grouped_linear(low, b, segments, tokens="" if up else "output"))
