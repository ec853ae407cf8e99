"""This rank's experts, as stacks of weights that one grouped product serves."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core._autograd import recompute
from parallel_core._autograd.weight_grads import WeightGradSink, accumulate
from parallel_core._devices import host_list
from parallel_core._geometry.partition import split_ranges
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Constant, Init, Uniform
from parallel_core._weights.sharding import Sharding, box_along
from parallel_core.backends import grouped_matmul
from parallel_core.backends.activation import Activation, activate, inner_unit
from parallel_core.backends.grouped_matmul import Segments
from parallel_core.backends.matmul import compute_dtype, first_order
from parallel_core.backends.native import HasBackend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, InputError, require_choice, require_positive
from parallel_kernels.activations import check_swiglu


class Experts(DeclaredModule, HasBackend):
    """MLPs that each take their own run of rows, as `TokenDispatcher.dispatch` gives them. Nothing is sent.

    | parameter     | local shape                   | logical tensors of expert `e`      |
    |---------------|-------------------------------|------------------------------------|
    | `up_weight`   | `[local, 2 × ffn / n, hidden]` | `e.gate.weight` and `e.up.weight` |
    | `down_weight` | `[local, hidden, ffn / n]`    | `e.down.weight`                    |

    Here n is the size of `expert_tp_group`. Plain experts have no gate. An expert with no rows gets zero gradients.

    Args:
        hidden: The width of input and output.
        ffn_hidden: Each expert's inner width.
        num_experts: The number of experts on all ranks together.
        group: The ranks that hold different experts.
        expert_tp_group: The ranks that split each expert's inner width. Each returns a partial sum.
        activation: `"silu"`, `"gelu"`, `"gelu_tanh"` or `"relu"`.
        gated: Compute `activation(gate(x)) * up(x)`.
        bias: Whether the linears have biases, `up_bias` and `down_bias`. One rank of `expert_tp_group` adds the second.
        swiglu_alpha: The `alpha` of `parallel_kernels.swiglu`, for gated `"silu"` experts.
        swiglu_limit: Its `limit`, to which both projections are clamped.
        swiglu_offset: Its `offset`.
        init: The weights' distribution, with which biases start at 0. By default, those of `nn.Linear`.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.

    Attributes:
        local_experts: The `range` of experts that this rank holds.
    """

    _role = "experts"
    _adapter: Any = None  # Set by `lora`.
    up_weight: nn.Parameter
    down_weight: nn.Parameter
    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        hidden: int,
        ffn_hidden: int,
        num_experts: int,
        *,
        group: GroupLike,
        expert_tp_group: GroupLike = None,
        activation: Activation = "silu",
        gated: bool = True,
        bias: bool = False,
        swiglu_alpha: float = 1.0,
        swiglu_limit: float | None = None,
        swiglu_offset: float = 0.0,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_positive(hidden=hidden, ffn_hidden=ffn_hidden, num_experts=num_experts)
        require_choice("activation", activation, get_args(Activation))
        check_swiglu(swiglu_alpha, swiglu_limit, swiglu_offset)
        if (swiglu_alpha, swiglu_limit, swiglu_offset) != (1, None, 0) and (activation, gated) != (
            "silu",
            True,
        ):
            raise ConfigError(
                f"The experts have activation={activation!r} and gated={gated}. swiglu_alpha, swiglu_limit and "
                "swiglu_offset need 'silu' and True."
            )
        group, splitters = Group.of(group), Group.of(expert_tp_group)
        local = split_ranges(num_experts, group.size)[group.rank]
        inner = split_ranges(ffn_hidden, splitters.size, unit=inner_unit(ffn_hidden, splitters.size))[
            splitters.rank
        ]
        ups = ("gate", "up") if gated else ("up",)

        def stack(
            parts: tuple[str, ...], kind: str, shape: tuple[int, ...], dim: int, held: range
        ) -> Sharding:
            boxes = [
                box_along(
                    shape,
                    dim,
                    held,
                    name=f"{expert}.{part}.{kind}",
                    local_start=(index, order * len(held), *[0] * (len(shape) - 1)),
                )
                for index, expert in enumerate(local)
                for order, part in enumerate(parts)
            ]
            default = Uniform((hidden if parts is ups else ffn_hidden) ** -0.5)
            chosen = default if init is None else init if kind == "weight" else Constant(0)
            return Sharding(tuple(boxes), split_over=(splitters, group), init=chosen, expert=True)

        records = {
            "up_weight": stack(ups, "weight", (ffn_hidden, hidden), 0, inner),
            "up_bias": stack(ups, "bias", (ffn_hidden,), 0, inner) if bias else None,
            "down_weight": stack(("down",), "weight", (hidden, ffn_hidden), 1, inner),
            "down_bias": stack(("down",), "bias", (hidden,), 0, range(hidden)) if bias else None,
        }
        # A rank with no expert has no box to tell the shapes from.
        count, width = len(local), len(ups) * len(inner)
        shapes = {"up_weight": (count, width, hidden), "up_bias": (count, width)}
        shapes |= {"down_weight": (count, hidden, len(inner)), "down_bias": (count, hidden)}
        super().__init__(
            records, shapes=shapes, copies=splitters if bias else None, device=device, dtype=dtype
        )
        self.hidden, self.ffn_hidden, self.num_experts = hidden, ffn_hidden, num_experts
        self.group, self.expert_tp_group, self.local_experts = group, splitters, local
        self.activation, self.gated, self.selective = activation, gated, False
        self.swiglu_alpha, self.swiglu_limit, self.swiglu_offset = swiglu_alpha, swiglu_limit, swiglu_offset

    def checkpoint_config(self) -> dict[str, Any]:
        """What the weights' shapes don't show, and a load must find unchanged."""
        names = ("activation", "swiglu_alpha", "swiglu_limit", "swiglu_offset")
        return {name: getattr(self, name) for name in names}

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Apply local expert i to the next `counts[i]` of the rows `[R, hidden]`. Keep `counts` on the CPU."""
        self._check_width(rows, self.hidden)
        sizes = host_list(counts)
        fits = counts.shape == (len(self.local_experts),) and not counts.is_floating_point()
        if rows.ndim != 2 or not fits or sum(sizes) != rows.shape[0] or min(sizes, default=0) < 0:
            raise InputError(
                f"rows has shape {list(rows.shape)} and counts is {sizes}. This rank's "
                f"{len(self.local_experts)} experts need [R, hidden], and a count each that add up to R."
            )
        dtype = compute_dtype(rows)
        if dtype != compute_dtype(self.up_weight):
            raise InputError(
                f"The input is {rows.dtype}, but the experts are {self.up_weight.dtype}. Cast one, or use autocast."
            )
        segments, function = Segments(sizes, rows.device), self._activation()
        widened = self._multiply("up_weight", rows.to(dtype), self.up_bias, segments, True)
        inner = function(widened)
        with recompute.discard_output(self.selective, inner, function, widened):
            # Every rank gets the whole gradient of the sum, so the copies of the bias need no reduction.
            first = self.expert_tp_group.rank == 0
            return self._multiply("down_weight", inner, self.down_bias, segments, first)

    def _multiply(
        self, weight: str, x: Tensor, bias: Tensor | None, segments: Segments, add_bias: bool
    ) -> Tensor:
        out = _GroupedLinear.apply(x, getattr(self, weight), bias, segments, add_bias)
        return out if self._adapter is None else self._adapter(self, weight, x, out, segments)

    def _activation(self) -> Callable[[Tensor], Tensor]:
        if self.activation == "silu" and self.gated:
            return partial(
                kernels.swiglu, alpha=self.swiglu_alpha, limit=self.swiglu_limit, offset=self.swiglu_offset
            )
        return partial(activate, self.activation, self.gated)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden}, {self.ffn_hidden}, {self.num_experts}, local_experts={self.local_experts}, "
            f"activation={self.activation!r}, gated={self.gated}"
        )


def grouped_linear(x: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    """Each run of the rows `[R, in]` times its own matrix of `[groups, out, in]`."""
    return _GroupedLinear.apply(x, weight, None, segments, False)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, add_bias: bool
    ) -> Tensor:
        for_input, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if for_weight else None, weight if for_input else None)
        ctx.segments, ctx.sink = segments, WeightGradSink(weight)
        bias = bias.to(x.dtype) if bias is not None and add_bias else None
        return grouped_matmul.output(x, weight.to(x.dtype), bias, segments)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), segments, grad = ctx.saved_tensors, ctx.segments, grad.contiguous()
        grad_x = None if weight is None else grouped_matmul.input_grad(grad, weight.to(grad.dtype), segments)
        compute = partial(grouped_matmul.weight_grad, grad, x, segments)
        write = partial(compute, overwrite=True)
        grad_weight = None if x is None else accumulate(ctx.sink, compute, reads=(grad, x), write=write)
        grad_bias = grouped_matmul.bias_grad(grad, segments) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, None
