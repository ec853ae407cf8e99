"""FP8 linears, after Micikevicius et al. 2022 and, for blocks, DeepSeek-V3. Scales follow the current values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core.backends import grouped_matmul
from parallel_core.backends.fp8_experts import SCALED_GROUPED
from parallel_core.backends.matmul import PLAIN, Gemm, Operand
from parallel_core.backends.native import NATIVE, Backend, Role
from parallel_core.backends.placeholders import Precast, Quantized, placeholder, precast_of
from parallel_core.backends.scaled_matmul import scaled_matmul
from parallel_core.backends.weight_casts import parameter_of, reused_cast
from parallel_core.errors import ConfigError
from parallel_kernels import fp8
from parallel_kernels.hardware import capabilities

Recipe: TypeAlias = Literal["tensor", "row", "block"]
RECIPES: dict[str, Recipe] = {"fp8": "tensor", "fp8_rowwise": "row", "fp8_blockwise": "block"}


def formats(device: torch.device, recipe: Recipe = "tensor") -> tuple[torch.dtype, ...]:
    """The types of the forward operands and of the gradients. Finer scales leave gradients no need of e5m2's range."""
    record = capabilities(device)
    if not record.fp8:
        raise ConfigError(
            f'{record.name} has no FP8 matmul, which needs compute capability 8.9 or gfx942. Use backend="native".'
        )
    if recipe == "row" and not record.fp8_row_outputs:
        raise ConfigError(f'{record.name} has no FP8 matmul with a scale for each row. Use backend="fp8".')
    if recipe == "block" and not record.fp8_block_scales:
        raise ConfigError(
            f"torch has no FP8 matmul with block scales here, on {record.name}. It needs compute capability 9.0, "
            'and a torch built for CUDA 12.9 or later. Use backend="fp8_rowwise" or "fp8".'
        )
    return record.fp8 if recipe == "tensor" else (record.fp8[0], record.fp8[0])


class ScaledGemm(Gemm):
    """The matmuls of one recipe. It has no state, so the compiler can trace it."""

    recipe: Recipe

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def cast(
        self, source: fp8.Source, maxima: Tensor | None, kind: Operand, rows: bool, columns: bool
    ) -> Quantized:
        dtype = formats(source.x.device, self.recipe)[1 if kind == "grad" else 0]
        scaling: fp8.Scaling = "square" if kind == "weight" and self.recipe == "block" else self.recipe
        return Quantized(
            fp8.cast(source, maxima, dtype, scaling, rows, columns), source.x.shape[0], source.dtype
        )

    def quantize(self, x: Tensor, kind: Operand, *, rows: bool = False, columns: bool = False) -> Any:
        source = fp8.Source(x, x.dtype)
        return self.cast(source, fp8.find_maxima(source, self.recipe), kind, rows, columns)

    def quantize_weight(self, weight: Tensor, dtype: torch.dtype, *, columns: bool = False) -> Any:
        source = fp8.Source(weight, dtype)
        return self.cast(source, fp8.find_maxima(source, self.recipe), "weight", not columns, columns)

    def output(self, x: Any, weight: Any, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        fast = self.recipe != "block"  # A block's sum leaves the tensor cores to be scaled.
        return scaled_matmul(x.cast[:2], weight.cast[:2], x.dtype, out, rows=x.rows, bias=bias, fast=fast)

    def input_grad(self, grad: Any, weight: Any, out: Tensor | None = None) -> Tensor:
        return scaled_matmul(grad.cast[:2], weight.cast[2:], grad.dtype, out, rows=grad.rows)

    def weight_grad(
        self,
        grad: Tensor,
        x: Tensor,
        into: Tensor | None,
        quantized_grad: Any = None,
        *,
        overwrite: bool = False,
    ) -> Tensor:
        left = (self.quantize(grad, "grad", columns=True) if quantized_grad is None else quantized_grad).cast[
            2:
        ]
        right = self.quantize(x, "input", columns=True).cast[2:]
        if into is not None and overwrite and into.dtype != torch.float64 and into.is_contiguous():
            return scaled_matmul(left, right, into.dtype, into)
        # The matmul can't add to a sum. A temporary in bf16 rounds far less than FP8 has, and has fp32's range.
        wide = into is not None and into.element_size() > 2 and grad.dtype != torch.bfloat16
        result = scaled_matmul(left, right, torch.float32 if wide else grad.dtype)
        return result if into is None else (into.copy_ if overwrite else into.add_)(result)


SCALED: dict[str, ScaledGemm] = {recipe: ScaledGemm(recipe) for recipe in RECIPES.values()}

# The transposed casts that wait for a backward, by the parameter's `id`.
_waiting: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class Fp8Call(ScaledGemm):
    """One eager call of a linear. Backward gets from forward the casts that it can, and else their maxima."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._maxima: dict[Operand, tuple[int, Tensor | None] | None] = {}
        self._weight: Quantized | None = None

    def begin(
        self, x: Tensor, *, for_input: bool, for_weight: bool, whole: bool, resident: bool
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The input for forward to go on with, and any tensors to save in its place, for `restore`.

        Args:
            x: The input, or a placeholder.
            for_input: Whether it needs a gradient.
            for_weight: Whether the weight does.
            whole: Whether `x` is multiplied as it is, neither gathered nor cut into chunks.
            resident: Whether the weight stays in memory, so that a cast beside it defeats no sharding.
        """
        self._for_input, self._resident, precast = for_input, resident, precast_of(x)
        # Hooks may be there to rebuild the input, which a cast would only add to.
        if precast is None and for_weight and whole and _torch.saved_tensors_hooks() is None:
            precast = Precast(super().quantize(x, "input", rows=True, columns=True))
            x = placeholder(x.shape, x.device, precast)
        if precast is None or not for_weight:
            return x, ()
        (cast, *_), source, maxima = precast
        self._input = x.shape, x.dtype, None if source is None else source.function
        if cast.columns is not None or source is None:
            return x, cast[2:]
        return x, (source.x, source.mean, source.rstd, source.weight, source.bias, maxima)

    def restore(self, saved: Sequence[Any]) -> Tensor:
        """A placeholder for the input, for `weight_grad`."""
        shape, dtype, function = self._input
        if len(saved) == 2:
            quantized = Quantized(fp8.Cast(None, None, *saved), shape[0], dtype)
        else:
            x, *norm, maxima = saved
            quantized = self.cast(
                fp8.Source(x, dtype, function or "", None, *norm), maxima, "input", False, True
            )
        return placeholder(shape, saved[0].device, Precast(quantized))

    def quantize(self, x: Tensor, kind: Operand, *, rows: bool = False, columns: bool = False) -> Any:
        precast = precast_of(x)
        return (
            self._cast(fp8.Source(x, x.dtype), kind, rows, columns) if precast is None else precast.quantized
        )

    def quantize_weight(self, weight: Tensor, dtype: torch.dtype, *, columns: bool = False) -> Any:
        source = fp8.Source(weight, dtype)
        if columns:
            kept, self._weight = self._weight, None
            return self._cast(source, "weight", False, True) if kept is None else kept
        make = partial(self._cast, source, "weight", True)
        quantized = reused_cast(weight, (self.recipe, dtype), self._for_input, make)
        if quantized is None:
            # Only one call keeps a transpose, or each microbatch in flight would add a byte for each weight.
            key = id(parameter_of(weight))
            quantized = make(self._for_input and self._resident and key not in _waiting)
            if quantized.cast.columns is not None:
                _waiting[key] = quantized.cast.columns
        if self._for_input and quantized.cast.columns is not None:
            self._weight = Quantized(fp8.Cast(None, None, *quantized.cast[2:]), *quantized[1:])
        return quantized

    def _cast(self, source: fp8.Source, kind: Operand, rows: bool, columns: bool) -> Quantized:
        known = None if rows else self._maxima.get(kind)
        count = source.x.shape[0]
        maxima = known[1] if known is not None and known[0] == count else fp8.find_maxima(source, self.recipe)
        if rows:  # A second matrix of one kind is a ring's chunk or another backward's, and they can't be told apart.
            self._maxima[kind] = None if kind in self._maxima else (count, maxima)
        return self.cast(source, maxima, kind, rows, columns)


class Fp8(Backend):
    roles = ("linear", "experts")
    casts_to_fp8 = True

    def __init__(self, recipe: Recipe = "tensor") -> None:
        self.recipe = recipe

    def for_linear(self, shape: Sequence[int]) -> tuple[Backend, int]:
        if 0 in shape:
            return NATIVE, 0
        multiple = fp8.BLOCK if self.recipe == "block" and len(shape) == 2 else 16
        return (NATIVE, multiple) if any(side % multiple for side in shape[-2:]) else (self, 0)

    def describe(self, role: Role, like: Tensor) -> str:
        name = next(name for name, recipe in RECIPES.items() if recipe == self.recipe)
        if role == "experts":
            return f"{name}: scales by row, {grouped_matmul.describe(like, fp8=True)}"
        types = dict.fromkeys(
            str(dtype).removeprefix("torch.float8_") for dtype in formats(like.device, self.recipe)
        )
        return f"{name}: torch scaled matmul in {' and '.join(types)}, {kernels.backend_for(like)} cast"

    def gemm(self, x: Tensor) -> Gemm:
        _refuse_float64(x)
        if not x.shape[0]:
            return PLAIN
        return SCALED[self.recipe] if _torch.may_compile() else Fp8Call(self.recipe)

    def grouped_gemm(self, x: Tensor) -> grouped_matmul.GroupedGemm:
        """Experts have row-wise scales in every recipe, since no grouped matmul of torch's takes the others."""
        _refuse_float64(x)
        formats(x.device)
        return SCALED_GROUPED


def _refuse_float64(x: Tensor) -> None:
    if x.dtype == torch.float64:
        raise ConfigError('FP8 linears take 16 or 32 bits, but the input is float64. Use backend="native".')
