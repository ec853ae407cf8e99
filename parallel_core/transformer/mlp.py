"""The feed-forward half of a block, with its inner width split across a group."""

from __future__ import annotations

import math
from typing import Any, get_args

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._autograd import recompute
from parallel_core._autograd.adapters import Adaptable
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Constant, Init
from parallel_core.backends.activation import Activation, activate, inner_unit
from parallel_core.backends.matmul import compute_dtype
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import require_bool, require_choice, require_positive
from parallel_core.transformer.fused_casts import activation_for, takes_casts


def is_untouched(module: nn.Module, kinds: type | tuple[type, ...]) -> bool:
    """Whether a fused path may go around the module's call: nobody has replaced, adapted or hooked it."""
    return (
        type(module) in (kinds if isinstance(kinds, tuple) else (kinds,))
        and _torch.runs_plainly(module)
        and not (isinstance(module, Adaptable) and module._adapter is not None)
    )


class MLP(nn.Module):
    """A column linear, an activation and a row linear.

    Input and output are whole on every rank, or split on dimension 0 under sequence parallelism. The logical
    tensors are `up`, `down` and, if gated, `gate`, each with `.weight` and `.bias`.

    Args:
        hidden: The width of input and output.
        ffn_hidden: The inner width.
        group: The ranks that share the inner width.
        activation: `"gelu"`, `"gelu_tanh"`, `"silu"` or `"relu"`.
        gated: Compute `activation(gate(x)) * up(x)`, from one fused linear. With `"silu"` this is SwiGLU.
        bias: Whether the linears have biases.
        dropout: The probability of dropping an element of the activation's output, as T5 does.
        sequence_parallel: See above.
        init: The weights' distribution, with which biases start at 0. By default, those of `nn.Linear`.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.
    """

    def __init__(
        self,
        hidden: int,
        ffn_hidden: int,
        *,
        group: GroupLike,
        activation: Activation = "gelu",
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
        sequence_parallel: bool = False,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(hidden=hidden, ffn_hidden=ffn_hidden)
        require_bool(gated=gated)
        require_choice("activation", activation, get_args(Activation))
        self.group, self.sequence_parallel = Group.of(group), sequence_parallel
        self.hidden, self.ffn_hidden, self.activation, self.gated = hidden, ffn_hidden, activation, gated
        self.selective = False
        linear: dict[str, Any] = {"group": group, "sequence_parallel": sequence_parallel, "init": init}
        linear |= {"bias_init": init and Constant(0), "device": device, "dtype": dtype}
        linear["unit"] = inner_unit(ffn_hidden, self.group.size)
        widths = {"gate": ffn_hidden, "up": ffn_hidden} if gated else ffn_hidden
        self.up = tp.ColumnParallelLinear(hidden, widths, bias, **linear)
        self.down = tp.RowParallelLinear(ffn_hidden, hidden, bias, **linear)
        self.dropout = Dropout(dropout, group=group) if dropout else None
        self._first_feature = self.down.local_range.start
        # T5 sets a power of two: in fp16 its bias-free `down` runs at that fraction, and the result is fp32.
        self._headroom = 1

    def logical_names(self) -> dict[str, str]:
        """Fusing is no part of a name."""
        return {"up": ""} if self.gated else {}

    def checkpoint_config(self) -> dict[str, Any]:
        """What the weights' shapes don't show, and a load must find unchanged."""
        return {"activation": self.activation}

    def forward(self, x: Tensor, *, dropout_keys: Tensor | None = None) -> Tensor:
        """Apply the MLP. `dropout_keys` has a key for every token, also those of other ranks."""
        keys = dropout_keys
        fuse_bias = not self.gated and self.activation in ("gelu", "gelu_tanh")
        if fuse_bias and is_untouched(self.up, tp.ColumnParallelLinear) and self.up.bias is not None:
            inputs = [self.up._apply_with(x, None), self.up.bias]
        else:
            inputs = [self.up(x)]
        dropout = self.dropout if self.dropout is not None and self.dropout._active else None
        if dropout is not None and keys is None:
            tokens = inputs[0].shape[:-1]
            keys = dropout._next_keys(0, math.prod(tokens), x.device).view(tokens)

        shrunk = self._headroom > 1 and compute_dtype(inputs[0]) == torch.float16

        down = self.down
        if self.gated and dropout is None and not shrunk and takes_casts(down):
            cast = activation_for(down, self.up, inputs[0], self.activation, self.selective)
            if cast is not None:
                return down(cast)

        def between(up: Tensor, bias: Tensor | None = None) -> Tensor:
            inner = activate(self.activation, self.gated, up, bias)
            inner = inner / self._headroom if shrunk else inner
            return inner if dropout is None else dropout(inner, keys, first_feature=self._first_feature)

        inner = recompute.cheap(self.selective, between, *inputs)
        with recompute.discard_output(self.selective, inner, between, *inputs):
            out = down(inner)
        return out.float() * self._headroom if shrunk else out

    def flops(self, length: float) -> float:
        """Those of forward's matrix products for one sequence, on all ranks together."""
        return 2 * length * (2 + self.gated) * self.hidden * self.ffn_hidden

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, gated={self.gated}"
