"""FP8 linears on torch's scaled matmul, after Micikevicius et al. 2022. Scales follow the current values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core.backends.matmul import PLAIN, Gemm, Operand
from parallel_core.backends.native import NATIVE, Backend, Role
from parallel_core.errors import ConfigError
from parallel_kernels.hardware import capabilities

_MULTIPLE = 16


def formats(device: torch.device) -> tuple[torch.dtype, ...]:
    """The types of the forward operands and of the gradients."""
    record = capabilities(device)
    if not record.fp8:
        raise ConfigError(
            f'{record.name} has no FP8 matmul, which needs compute capability 8.9 or gfx942. Use backend="native".'
        )
    return record.fp8


def _multiply(
    a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor], dtype: torch.dtype, out: Tensor | None, **more: Any
) -> Tensor:
    """`a @ b.T`, the one layout that FP8 tensor cores take."""
    if out is not None:
        more["out"] = out
    return _torch.scaled_mm(a, b.t(), *scales, out_dtype=dtype, **more)


class ScaledGemm(Gemm):
    """A quantized operand is its FP8 values, their transpose, its scale and its original type."""

    def quantize(self, x: Tensor, kind: Operand, *, rows: bool = False, columns: bool = False) -> Any:
        dtype = formats(x.device)[1 if kind == "grad" else 0]
        return *kernels.to_fp8(x, dtype, plain=rows, transposed=columns), x.dtype

    def output(self, x: Any, weight: Any, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        (values, _, scale, dtype), (weights, _, weight_scale, _) = x, weight
        inside = None if dtype == torch.float32 else bias  # cuBLAS adds no bias to an fp32 result.
        fast = capabilities(values.device).gpu
        result = _multiply(
            values, weights, (scale, weight_scale), dtype, out, bias=inside, use_fast_accum=fast
        )
        if bias is None or inside is not None:
            return result
        # torch 2.11 compiles a Function whose result was last written in place to gradients of zero.
        return result + bias if out is None and torch.compiler.is_compiling() else result.add_(bias)

    def input_grad(self, grad: Any, weight: Any, out: Tensor | None = None) -> Tensor:
        (values, _, scale, dtype), (_, weights, weight_scale, _) = grad, weight
        return _multiply(values, weights, (scale, weight_scale), dtype, out)

    def weight_grad(
        self,
        grad: Tensor,
        x: Tensor,
        into: Tensor | None,
        quantized_grad: Any = None,
        *,
        overwrite: bool = False,
    ) -> Tensor:
        _, values, scale, dtype = quantized_grad or self.quantize(grad, "grad", columns=True)
        _, inputs, input_scale, _ = self.quantize(x, "input", columns=True)
        wide = into is not None and into.element_size() > 2
        if into is not None and overwrite and into.dtype != torch.float64 and into.is_contiguous():
            return _multiply(values, inputs, (scale, input_scale), into.dtype, into)
        result = _multiply(values, inputs, (scale, input_scale), torch.float32 if wide else dtype, None)
        return result if into is None else (into.copy_ if overwrite else into.add_)(result)


SCALED = ScaledGemm()


class Fp8(Backend):
    roles = ("linear",)

    def for_linear(self, shape: Sequence[int]) -> tuple[Backend, int]:
        if 0 in shape:
            return NATIVE, 0
        return (NATIVE, _MULTIPLE) if any(side % _MULTIPLE for side in shape) else (self, 0)

    def describe(self, role: Role, like: Tensor) -> str:
        types = " and ".join(str(dtype).removeprefix("torch.float8_") for dtype in formats(like.device))
        return f"fp8: torch scaled matmul in {types}, {kernels.backend_for(like)} cast"

    def gemm(self, x: Tensor) -> Gemm:
        if x.dtype == torch.float64:
            raise ConfigError(
                'FP8 linears take 16 or 32 bits, but the input is float64. Use backend="native".'
            )
        return SCALED if x.shape[0] else PLAIN
