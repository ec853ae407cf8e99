"""Transformer Engine's GEMM, quantizers, norms and attention, on our parameters and between our collectives.

Every call into the package is in this file and starts at `te.`, which is how the tests find them and compare
them with its published source.
"""

from __future__ import annotations

import copy
import importlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core.backends.delayed_scaling import History, replayed
from parallel_core.backends.native import PLAIN, Backend, Factor, Products, Role
from parallel_core.backends.packages import check_tensor, require
from parallel_core.errors import ConfigError

OLDEST = (2, 21)
_NAME, _MODULE = "Transformer Engine", "transformer_engine.pytorch"
_INSTALL = (
    "On a machine with CUDA, run `pip install --no-build-isolation 'transformer-engine[pytorch]>={}.{}'`."
).format(*OLDEST)
_RECIPES = ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling")
_UNSUPPORTED = ("fp8_dpa", "fp8_mha", "backward_override", "scaling_factor_compute_algo")
_KINDS = ("input", "weight", "grad")


def _package() -> Any:
    return importlib.import_module(_MODULE)


class TransformerEngine(Backend):
    """Transformer Engine as the back end of linears, norms and attention.

    Args:
        recipe: Turns FP8 on in the linears: a `DelayedScaling`, `Float8CurrentScaling`, `Float8BlockScaling`
            or `MXFP8BlockScaling` from `transformer_engine.common.recipe`. The package's own `autocast`
            context has no part in this.

    Raises:
        ConfigError: The package is missing or too old, or the recipe is not one of these.
    """

    traceable = False
    adds_residual = False

    def __init__(self, *, recipe: Any = None) -> None:
        require(_MODULE, _NAME, _INSTALL)
        self._version = importlib.import_module("transformer_engine").__version__
        if tuple(map(int, re.findall(r"\d+", self._version)[:2])) < OLDEST:
            raise ConfigError(f"{_NAME} {self._version} is too old. {_INSTALL}")
        if recipe is not None:
            _check_recipe(recipe)
        self._recipe, self.recomputes = recipe, recipe is not None
        self._history: History | None = None
        self._attentions: dict[tuple[Any, ...], Any] = {}

    def for_linear(self, shape: Sequence[int]) -> tuple[Backend, int]:
        recipe = self._recipe
        if recipe is None or 0 in shape:
            return TransformerEngine(), 0
        if any(side % _multiple(recipe) for side in shape):
            return TransformerEngine(), _multiple(recipe)
        own = copy.copy(self)
        if recipe.delayed():
            own._history, own.has_history = History(recipe), True
        return own, 0

    def describe(self, role: Role, like: Tensor) -> str:
        gemm = "GEMM" if self._recipe is None else f"FP8 GEMM with {type(self._recipe).__name__}"
        kernel = {"linear": gemm, "norm": "norm", "attention": "DotProductAttention; torch's under a mask"}
        return f"transformer_engine {self._version}: {kernel[role]}"

    def products(self, x: Tensor) -> Products:
        check_tensor(x, _NAME)
        if not x.numel():
            return PLAIN
        recipe, te = self._recipe, _package()
        if recipe is None:
            return _Gemms([], 1)
        te.quantization.check_recipe_support(recipe)
        if self._history is None:
            forward = te.quantization.RecipeState.create(
                recipe, mode="forward", num_quantizers=3, device=x.device
            )
            backward = te.quantization.RecipeState.create(
                recipe, mode="backward", num_quantizers=2, device=x.device
            )
            quantizers = [*forward.make_quantizers()[:2], backward.make_quantizers()[0]]
        else:
            scales, seen = self._history.begin(x.device)
            types = [te.quantization.get_fp8_te_dtype(recipe, kind != "grad") for kind in _KINDS]
            quantizers = [te.Float8Quantizer(scales[i], seen[i : i + 1], types[i]) for i in range(3)]
        return _Gemms(quantizers, _multiple(recipe))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if not x.numel():
            return super().layer_norm(x, weight, bias, eps)
        return _norm(x, weight, torch.zeros_like(weight) if bias is None else bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _norm(x, weight, None, eps) if x.numel() else super().rms_norm(x, weight, eps)

    @torch._disable_dynamo
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, p: float
    ) -> Tensor | None:
        same_length = q.shape[2] == k.shape[2]
        if not q.numel() or not k.numel() or (causal and not same_length):
            return None
        check_tensor(q, _NAME)
        heads, width, te = q.shape[1], q.shape[3], _package()
        key = (heads, k.shape[1], width, scale, p, same_length)
        if key not in self._attentions:
            self._attentions[key] = te.DotProductAttention(
                heads,
                width,
                num_gqa_groups=k.shape[1],
                attention_dropout=p,
                attention_type="self" if same_length else "cross",
                softmax_scale=scale,
            )
        # The format follows the memory of this call, so that neither side has to transpose.
        time_major = q.shape[0] > 1 and q.stride(2) > q.stride(0)
        there, back = ((2, 0, 1, 3), (1, 2, 0, 3)) if time_major else ((0, 2, 1, 3), (0, 2, 1, 3))
        attend = self._attentions[key]
        out = attend(
            q.permute(there),
            k.permute(there),
            v.permute(there),
            qkv_format="sbhd" if time_major else "bshd",
            attn_mask_type="causal" if causal else "no_mask",
        )
        return out.unflatten(-1, (heads, width)).permute(back)

    def checkpoint(self, linears: Sequence[Backend], function: Callable[..., Any], *args: Any) -> Any:
        histories = [each._history for each in linears if isinstance(each, TransformerEngine)]
        contexts, te = partial(replayed, [history for history in histories if history]), _package()
        return te.checkpoint(function, *args, use_reentrant=False, context_fn=contexts)

    def magnitudes(self) -> list[float]:
        return [] if self._history is None else self._history.magnitudes()

    def restore_magnitudes(self, magnitudes: Sequence[float]) -> None:
        if self._history is not None:
            self._history.restore(magnitudes)


def _multiple(recipe: Any) -> int:
    return 32 if recipe.mxfp8() else 16


def _check_recipe(recipe: Any) -> None:
    if not any(kind.__name__ in _RECIPES for kind in type(recipe).__mro__):
        raise ConfigError(f"recipe is {recipe!r}. Pass an instance of one of {', '.join(_RECIPES)}.")
    found = [name for name in _UNSUPPORTED if getattr(recipe, name, None)]
    if recipe.delayed() and recipe.amax_compute_algo not in ("max", "most_recent"):
        found.append("amax_compute_algo")
    if found:
        raise ConfigError(f"The recipe sets {', '.join(found)}, which is not supported. Keep the default.")


class _Gemms(Products):
    """A factor is a matrix, quantized if FP8 is on, with its own number of rows and its original type."""

    def __init__(self, quantizers: Sequence[Any], multiple: int) -> None:
        self._quantizers, self._multiple = dict(zip(_KINDS, quantizers, strict=False)), multiple

    def factor(self, x: Tensor, kind: Factor, *, rows: bool = False, columns: bool = False) -> Any:
        count = x.shape[0]
        if not self._quantizers:
            return x.contiguous(), count, x
        padded = F.pad(x, (0, 0, 0, -count % self._multiple)) if count % self._multiple else x.contiguous()
        quantizer = self._quantizers[kind]
        # The per-tensor casts make the transpose from the plain values, so those are always asked for.
        quantizer.set_usage(rowwise=True, columnwise=columns)
        return quantizer.quantize(padded), count, x

    def output(self, x: Any, weight: Any, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        if bias is not None and self._quantizers and bias.dtype == torch.float32:
            return self._by_weight(x, weight, "TN", None, out).add_(bias)  # FP8 GEMMs take a 16-bit bias.
        return self._by_weight(x, weight, "TN", bias, out)

    def input_grad(self, grad: Any, weight: Any, out: Tensor | None = None) -> Tensor:
        return self._by_weight(grad, weight, "NN", None, out)

    def _by_weight(self, x: Any, weight: Any, layout: str, bias: Tensor | None, out: Tensor | None) -> Tensor:
        (values, count, original), te = x, _package()
        if not weight[2].numel() or not original.numel():
            plain = partial(PLAIN.output, bias=bias) if layout == "TN" else PLAIN.input_grad
            return plain(original, weight[2], out=out)
        padded = count % self._multiple != 0
        result = te.cpp_extensions.general_gemm(
            weight[0],
            values,
            out_dtype=original.dtype,
            layout=layout,
            out=None if padded else out,
            bias=bias,
            use_split_accumulator=layout != "TN" or not self._quantizers,
            grad=layout != "TN",
        )[0]
        if not padded:
            return result
        return result[:count].clone() if out is None else out.copy_(result[:count])

    def weight_grad(self, grad: Any, x: Any, into: Tensor | None) -> Tensor:
        if not grad[2].numel():
            return PLAIN.weight_grad(grad[2], x[2], into)
        te = _package()
        direct = into is not None and into.is_contiguous() and into.dtype in (torch.float32, grad[2].dtype)
        result = te.cpp_extensions.general_gemm(
            x[0],
            grad[0],
            out_dtype=into.dtype if into is not None and direct else grad[2].dtype,
            accumulate=direct,
            layout="NT",
            out=into if direct else None,
            use_split_accumulator=True,
            grad=True,
        )[0]
        return result if into is None or direct else into.add_(result)


@torch._disable_dynamo
def _norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    check_tensor(x, _NAME)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return _Norm.apply(rows, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), eps).view(
        x.shape
    )


class _Norm(torch.autograd.Function):
    """LayerNorm, or with no bias RMSNorm. The package's modules own their weights, and free their input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        te = _package()
        dtype = te.constants.TE_DType[x.dtype]
        if bias is None:
            out, mean, scale = te.cpp_extensions.rmsnorm_fwd(x, weight, eps, None, None, dtype, 0, False)
        else:
            out, mean, scale = te.cpp_extensions.layernorm_fwd(
                x, weight, bias, eps, None, None, dtype, 0, False
            )
        ctx.save_for_backward(x, weight, None if bias is None else mean, scale)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, scale), te = ctx.saved_tensors, _package()
        if mean is None:
            return *te.cpp_extensions.rmsnorm_bwd(grad.contiguous(), x, scale, weight, 0, False), None, None
        return *te.cpp_extensions.layernorm_bwd(grad.contiguous(), x, mean, scale, weight, 0, False), None
