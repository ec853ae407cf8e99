"""This rank's experts, as stacks of weights that one grouped product serves."""

from __future__ import annotations

from typing import Any, get_args

import torch
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core._autograd import recompute
from parallel_core._autograd.grouped_linear import grouped_linear
from parallel_core._geometry.partition import split_ranges
from parallel_core._weights.boxes import box_along
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Constant, Init, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core.backends.activation import Activation, inner_unit
from parallel_core.backends.grouped_matmul import segments_of
from parallel_core.backends.matmul import compute_dtype
from parallel_core.backends.native import HasBackend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, InputError, require_choice, require_positive
from parallel_kernels.activations import check_swiglu, weighted_activation
from parallel_kernels.checks import check_operand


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

    def forward(
        self,
        rows: Tensor,
        counts: Tensor,
        *,
        weights: Tensor | None = None,
        slots: Tensor | None = None,
        num_rows: int | None = None,
    ) -> Tensor:
        """Apply local expert i to the next `counts[i]` rows. The host does not wait for the device.

        Args:
            rows: `[R, hidden]`. Those past the sum of `counts` may hold anything, and get zeros.
            counts: Integers, on the host or on the device of `rows`.
            weights: `[R]`: what multiplies each row's output. It is applied within the activation, so backward
                keeps no output for its gradient.
            slots: `[T, k]`, as for `parallel_kernels.permute`, naming each counted row once. Then `rows` holds the
                tokens `[T, hidden]` and `weights` is `[T, k]`; the result is the sum of each token's rows, and
                backward keeps no permuted copy.
            num_rows: With `slots` and counts on the device, a bound on their sum. By default T × k.
        """
        self._check_inputs(rows, counts, weights, slots, num_rows)
        x = rows.to(compute_dtype(rows))
        segments, gemm = segments_of(x, counts, slots, num_rows), self._backend.grouped_gemm(x)
        if weights is not None and slots is not None and segments.sources is not None:
            choices = weights.reshape(-1, 1), slots.reshape(-1, 1)
            weights = kernels.permute(*choices, segments.sources.shape[0]).squeeze(1)

        widened = grouped_linear(x, self.up_weight, segments, tokens="input", bias=self.up_bias, gemm=gemm)
        if self._adapter is not None:
            widened = self._adapter(self, "up_weight", x, widened, segments)
        inputs = (widened,) if weights is None else (widened, weights)
        inner = recompute.cheap(self.selective, self._activate, *inputs)
        with recompute.discard_output(self.selective, inner, self._activate, *inputs):
            out = grouped_linear(
                inner,
                self.down_weight,
                segments,
                tokens="output",
                bias=self.down_bias,
                bias_factors=weights,
                # Every rank gets the whole gradient of the sum, so the copies of the bias need no reduction.
                add_bias=self.expert_tp_group.rank == 0,
                gemm=gemm,
            )
            return out if self._adapter is None else self._adapter(self, "down_weight", inner, out, segments)

    def _check_inputs(
        self, rows: Tensor, counts: Tensor, weights: Tensor | None, slots: Tensor | None, num_rows: int | None
    ) -> None:
        self._check_width(rows, self.hidden)
        local = self.local_experts.stop - self.local_experts.start
        if rows.ndim != 2 or counts.shape != (local,) or counts.is_floating_point():
            raise InputError(
                f"rows has shape {list(rows.shape)}, and counts is {counts.dtype} of shape {list(counts.shape)}. "
                f"This rank's {local} experts need [R, hidden], and an integer each."
            )
        if compute_dtype(rows) != compute_dtype(self.up_weight):
            raise InputError(
                f"The input is {rows.dtype}, but the experts are {self.up_weight.dtype}. Cast one, or use autocast."
            )
        shape = (rows.shape[0],) if slots is None else (rows.shape[0], slots.shape[-1] if slots.ndim else 1)
        check_operand(slots, shape, rows, what="slots", dtypes=(torch.int64, torch.int32))
        check_operand(weights, shape, rows, what="weights")
        if num_rows is not None and (slots is None or num_rows < 0):
            raise InputError(f"num_rows is {num_rows}. Pass it only with slots, and from 0 up.")

    def _activate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return weighted_activation(
            x,
            weights,
            activation=self.activation,
            gated=self.gated,
            alpha=self.swiglu_alpha,
            limit=self.swiglu_limit,
            offset=self.swiglu_offset,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.hidden}, {self.ffn_hidden}, {self.num_experts}, local_experts={self.local_experts}, "
            f"activation={self.activation!r}, gated={self.gated}"
        )
