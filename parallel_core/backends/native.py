"""What a back end does, as the native one does it. The others override the parts that they serve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from torch import Tensor

import parallel_kernels as kernels
from parallel_core.backends import grouped_matmul
from parallel_core.backends.matmul import PLAIN, Gemm

Role: TypeAlias = Literal["linear", "norm", "attention", "experts"]


class Backend:
    """torch's matmul and attention, and the norms of `parallel_kernels`.

    Attributes:
        roles: The kinds of layer that it serves.
        traceable: Whether `torch.compile` can follow its linears.
        adds_residual: Whether the norms that add a residual in the same pass are its own.
        casts_to_fp8: Whether its linears take casts that were made earlier, of weights and of inputs.
        recomputes: Whether a recomputed region must go through its `checkpoint`.
        has_history: Whether it has `magnitudes` for a checkpoint to keep.
        has_attention: Whether the attention core should offer it the calls that `attention` can describe.
    """

    roles: ClassVar[tuple[Role, ...]] = ("linear", "norm", "attention", "experts")
    traceable: ClassVar[bool] = True
    adds_residual: ClassVar[bool] = True
    casts_to_fp8: ClassVar[bool] = False
    recomputes = False
    has_history = False
    has_attention = False

    def for_linear(self, shape: Sequence[int]) -> tuple[Backend, int]:
        """What serves a local weight or stack of this shape; and, for a fallback, what its sides must divide by."""
        return self, 0

    def describe(self, role: Role, like: Tensor) -> str:
        """The back end and the kernels of a layer whose parameters are like this one."""
        if role == "norm":
            return f"native: {kernels.backend_for(like)} kernel"
        if role == "experts":
            return f"native: {grouped_matmul.describe(like)}"
        return "native: torch matmul" if role == "linear" else "native: torch attention"

    def gemm(self, x: Tensor) -> Gemm:
        """Called once for each forward of a linear."""
        return PLAIN

    def grouped_gemm(self, x: Tensor) -> grouped_matmul.GroupedGemm:
        """Called once for each forward of a rank's experts."""
        return grouped_matmul.PLAIN_GROUPED

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return kernels.layer_norm(x, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return kernels.rms_norm(x, weight, eps)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets: Tensor | None = None,
        longest: tuple[int, int] | None = None,
        *,
        band: tuple[int | None, int | None],
        cross: bool,
        scale: float,
        p: float,
    ) -> Tensor:
        """Attention on `[batch, length, heads, width]`, or with `offsets` on `[tokens, heads, width]`.

        `offsets` holds the `cu_seqlens` of the queries and of the keys. `band` is how many keys before and after
        its own a query sees, with `None` for all.
        """
        raise NotImplementedError

    def checkpoint(self, linears: Sequence[Backend], function: Callable[..., Any], *args: Any) -> Any:
        """Recompute `function`, whose linears have these back ends, in backward. Only if `recomputes`."""
        raise NotImplementedError

    def magnitudes(self) -> list[float]:
        """The state of delayed scaling: the largest input, weight and gradient that it remembers."""
        return []

    def restore_magnitudes(self, magnitudes: Sequence[float]) -> None:
        """Take what `magnitudes` gave. A back end with no such state has no use for it."""


NATIVE = Backend()


class HasBackend:
    """A layer whose local arithmetic a back end does."""

    _role: ClassVar[Role]
    _backend: Backend = NATIVE
    _stays_native = False
