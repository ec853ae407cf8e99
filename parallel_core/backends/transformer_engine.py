"""Transformer Engine's GEMM, quantizers, norms and attention, on our parameters and between our collectives.

Every call into the package starts at `te.`, which is how the tests find them and compare
them with its published source.
"""

from __future__ import annotations

import copy
import importlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from parallel_core.backends.delayed_scaling import History, replayed
from parallel_core.backends.native import PLAIN, Backend, Products, Role
from parallel_core.backends.packages import check_tensor, require
from parallel_core.backends.te_kernels import KINDS, MODULE, NAME, Gemms, norm, package
from parallel_core.errors import ConfigError

OLDEST = (2, 21)
_INSTALL = (
    "On a machine with CUDA, run `pip install --no-build-isolation 'transformer-engine[pytorch]>={}.{}'`."
).format(*OLDEST)
_RECIPES = ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling")
_UNSUPPORTED = (
    "fp8_dpa",
    "fp8_mha",
    "backward_override",
    "scaling_factor_compute_algo",
    "enable_2d_quantization",
)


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
        require(MODULE, NAME, _INSTALL)
        self._version = importlib.import_module("transformer_engine").__version__
        if tuple(map(int, re.findall(r"\d+", self._version)[:2])) < OLDEST:
            raise ConfigError(f"{NAME} {self._version} is too old. {_INSTALL}")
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
        check_tensor(x, NAME)
        if not x.numel():
            return PLAIN
        recipe, te = self._recipe, package()
        if recipe is None:
            return Gemms(None, [], 1)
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
            types = [te.quantization.get_fp8_te_dtype(recipe, kind != "grad") for kind in KINDS]
            quantizers = [te.Float8Quantizer(scales[i], seen[i : i + 1], types[i]) for i in range(3)]
        return Gemms(recipe, quantizers, _multiple(recipe))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if not x.numel():
            return super().layer_norm(x, weight, bias, eps)
        return norm(x, weight, torch.zeros_like(weight) if bias is None else bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm(x, weight, None, eps) if x.numel() else super().rms_norm(x, weight, eps)

    @torch._disable_dynamo
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, p: float
    ) -> Tensor | None:
        same_length = q.shape[2] == k.shape[2]
        if not q.numel() or not k.numel() or (causal and not same_length):
            return None
        # The format follows the memory of this call, so that neither side has to transpose.
        time_major = q.shape[0] > 1 and q.stride(2) > q.stride(0)
        there, back = ((2, 0, 1, 3), (1, 2, 0, 3)) if time_major else ((0, 2, 1, 3), (0, 2, 1, 3))
        attend = self._attention(q, k, "causal" if causal else "no_mask", scale, p, same_length)
        out = attend(
            _dense(q.permute(there)),
            _dense(k.permute(there)),
            _dense(v.permute(there)),
            qkv_format="sbhd" if time_major else "bshd",
        )
        return out.unflatten(-1, (q.shape[1], -1)).permute(back)

    @torch._disable_dynamo
    def packed_attention(
        self, qkv: Sequence[Sequence[Tensor]], causal: bool, scale: float, p: float
    ) -> list[Tensor] | None:
        queries, keys, _ = qkv
        shapes = [(q.shape[0], q.shape[2]) for q in queries]
        fits = all(q.numel() and q.shape[2] == k.shape[2] for q, k in zip(queries, keys, strict=True))
        if not fits or queries[0].element_size() != 2:  # Its fused kernels take 16 bits.
            return None
        lengths = [length for count, length in shapes for _ in range(count)]
        ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        ends = ends.to(queries[0].device, non_blocking=True)
        q, k, v = (torch.cat([x.transpose(1, 2).flatten(0, 1) for x in batches]) for batches in qkv)
        mask = "padding_causal" if causal else "padding"
        attend = self._attention(queries[0], keys[0], mask, scale, p, True)
        out = attend(
            q,
            k,
            v,
            qkv_format="thd",
            cu_seqlens_q=ends,
            cu_seqlens_kv=ends,
            max_seqlen_q=max(lengths),
            max_seqlen_kv=max(lengths),
        )
        pieces = out.unflatten(-1, q.shape[1:]).split([count * length for count, length in shapes])
        return [x.unflatten(0, shape).transpose(1, 2) for x, shape in zip(pieces, shapes, strict=True)]

    def _attention(self, q: Tensor, k: Tensor, mask: str, scale: float, p: float, same_length: bool) -> Any:
        """A module takes its window from its own mask type, and warns in every call that passes another."""
        check_tensor(q, NAME)
        key, te = (q.shape[1], k.shape[1], q.shape[3], mask, scale, p, same_length), package()
        if key not in self._attentions:
            self._attentions[key] = te.DotProductAttention(
                q.shape[1],
                q.shape[3],
                num_gqa_groups=k.shape[1],
                attention_dropout=p,
                attn_mask_type=mask,
                attention_type="self" if same_length else "cross",
                softmax_scale=scale,
            )
        return self._attentions[key]

    def checkpoint(self, linears: Sequence[Backend], function: Callable[..., Any], *args: Any) -> Any:
        histories = [each._history for each in linears if isinstance(each, TransformerEngine)]
        contexts, te = partial(replayed, [history for history in histories if history]), package()
        return te.checkpoint(function, *args, use_reentrant=False, context_fn=contexts)

    def magnitudes(self) -> list[float]:
        return [] if self._history is None else self._history.magnitudes()

    def restore_magnitudes(self, magnitudes: Sequence[float]) -> None:
        if self._history is not None:
            self._history.restore(magnitudes)


def _dense(x: Tensor) -> Tensor:
    """`x` with the plain strides of its shape, from the start of its storage.

    The package guesses the layout from offsets, and cuDNN then works the strides out from the shape. It would
    misread a view of the key/value cache, and refuse a document that is not the first.
    """
    if x.storage_offset() or not x.is_contiguous():
        return x.clone(memory_format=torch.contiguous_format)
    return x.view(-1).view(x.shape)  # A dimension of size 1 may have any stride.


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
