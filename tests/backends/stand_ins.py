"""Stand-ins for Transformer Engine and Apex, in plain torch. They are NOT those packages.

They let the adapters' own logic run on a CPU: layouts, padding, scales, recompute and checkpoints. Whether the
real packages behave like this is what the `real` runs of the same tests show, where the packages import.
"""

import enum
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace as Namespace

import torch
import torch.nn.functional as F

from parallel_core.backends.vendor import packages
from tests.harness.cards import record_of


class Format(enum.Enum):
    HYBRID = Namespace(max_fwd=448.0, max_bwd=57344.0)


@dataclass
class Recipe:
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False

    def delayed(self):
        return isinstance(self, DelayedScaling)

    def mxfp8(self):
        return False

    def float8_current_scaling(self):
        return isinstance(self, Float8CurrentScaling)


class Float8CurrentScaling(Recipe):
    fp8_quant_fwd_inp = fp8_quant_fwd_weight = fp8_quant_bwd_grad = Namespace(
        power_2_scale=False, amax_epsilon=0.0
    )


@dataclass
class DelayedScaling(Recipe):
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"


class Quantizer:
    force_pow_2_scales, amax_epsilon = False, 0.0

    def __init__(self, scale, amax, fp8_dtype):
        self.scale, self.amax, self.dtype = scale, amax, fp8_dtype

    def set_usage(self, *, rowwise, columnwise):
        self.columnwise = columnwise

    def quantize(self, tensor):
        assert not any(side % 16 for side in tensor.shape)
        largest, limit = tensor.abs().max().float(), torch.finfo(self.dtype).max
        if self.amax is not None:
            self.amax.copy_(self.amax.maximum(largest))
        scale = limit / largest.clamp(min=self.amax_epsilon or 1e-30) if self.scale is None else self.scale
        scale = scale.log2().floor().exp2() if self.force_pow_2_scales else scale
        values = (tensor.float() * scale).clamp(-limit, limit).to(self.dtype).float() / scale
        return Namespace(values=values, columnwise=self.columnwise)


def _fp8_type(recipe, forward):
    return torch.float8_e4m3fn if forward else torch.float8_e5m2


def _recipe_state(recipe, *, mode, num_quantizers, device):
    made = [Quantizer(None, None, _fp8_type(recipe, mode == "forward")) for _ in range(num_quantizers)]
    return Namespace(make_quantizers=lambda: made)


def _gemm(a, b, *, out_dtype, layout, out, grad, bias=None, accumulate=False):
    def matrix(x, columnwise):
        if isinstance(x, torch.Tensor):
            assert x.is_contiguous()
            assert x.dtype != torch.float32, "it would round the factors to TF32"
            return x.float()
        assert x.columnwise or not columnwise
        return x.values

    a, b = matrix(a, layout[0] == "N"), matrix(b, layout[1] == "T")
    with torch.autocast("cpu", enabled=False):
        result = (b.t() if layout[1] == "T" else b) @ (a.t() if layout[0] == "T" else a)
    result = (result + (0 if bias is None else bias) + (out if accumulate else 0)).to(out_dtype)
    return result if out is None else out.copy_(result), None, None, None


def _layernorm_fwd(x, weight, bias, eps, *_):
    return torch.native_layer_norm(x, weight.shape, weight, bias, eps)


def _layernorm_bwd(grad, x, mean, scale, weight, *_):
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(grad, x, weight.shape, mean, scale, weight, weight, [True] * 3)


def _rmsnorm_fwd(x, weight, eps, *_):
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * scale * weight, None, scale


def _rmsnorm_bwd(grad, x, scale, weight, *_):
    unit, scaled = x * scale, grad * weight
    return scale * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)), (grad * unit).sum(0)


def _attention(formats, contexts):
    def build(
        heads, width, *, num_gqa_groups, attention_dropout, attn_mask_type, window_size, softmax_scale, **_
    ):
        assert ("causal" in attn_mask_type) == (window_size[1] == 0), (
            "it would overrule the window, with a warning"
        )

        def attend(q, k, v, *, qkv_format, **packed):
            formats.append("fp8" if contexts[-1] else qkv_format)
            for x in (q, k, v):  # cuDNN is given a pointer and a shape.
                assert (x.storage_offset(), x.stride()) == (0, torch.empty(x.shape).stride())
            assert ("padding" in attn_mask_type) == (qkv_format == "thd")
            if qkv_format == "bshd":
                return batched(q, k, v)
            sides = []
            for x, side in zip((q, k, v), ("q", "kv", "kv"), strict=True):
                offsets = packed[f"cu_seqlens_{side}"]
                assert offsets.dtype == torch.int32
                assert 0 < offsets.diff().min() <= offsets.diff().max() <= packed[f"max_seqlen_{side}"]
                sides.append(x[None].split(offsets.diff().tolist(), 1))
            return torch.cat([batched(*document)[0] for document in zip(*sides, strict=True)])

        def batched(q, k, v):
            assert (q.shape[2:], k.shape[2:]) == ((heads, width), (num_gqa_groups, width))
            ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
            left, right = (torch.inf if side < 0 else side for side in window_size)
            operands = *(x.transpose(1, 2) for x in (q, k, v)), (ahead >= -left) & (ahead <= right)
            out = F.scaled_dot_product_attention(
                *operands, attention_dropout, scale=softmax_scale, enable_gqa=True
            )
            return out.transpose(1, 2).flatten(-2)

        return attend

    return build


def install_transformer_engine(monkeypatch, version="2.21.0"):
    formats, split, contexts = [], [], [False]

    def gemm(*factors, use_split_accumulator, **options):
        split.append(use_split_accumulator)
        return _gemm(*factors, **options)

    @contextmanager
    def autocast(enabled=True):
        contexts.append(enabled)
        yield
        contexts.pop()

    pytorch = Namespace(
        cpp_extensions=Namespace(
            general_gemm=gemm,
            layernorm_fwd=_layernorm_fwd,
            layernorm_bwd=_layernorm_bwd,
            rmsnorm_fwd=_rmsnorm_fwd,
            rmsnorm_bwd=_rmsnorm_bwd,
        ),
        constants=Namespace(TE_DType={torch.float32: "fp32", torch.bfloat16: "bf16"}),
        quantization=Namespace(
            check_recipe_support=lambda recipe: None,
            get_fp8_te_dtype=_fp8_type,
            RecipeState=Namespace(create=_recipe_state),
        ),
        Float8Quantizer=Quantizer,
        DotProductAttention=_attention(formats, contexts),
        autocast=autocast,
    )
    modules = {"transformer_engine": Namespace(__version__=version), "transformer_engine.pytorch": pytorch}
    _install(monkeypatch, modules)
    return Namespace(formats=formats, split=split, autocast=autocast)


class FusedAdam(torch.optim.Optimizer):
    """Like Apex's, it counts steps in each group, and pairs by position with a list that it makes once.

    It refuses the empty tensors that Apex does not expect.
    """

    def __init__(self, params, lr=1e-3, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.param_groups_master = [{"params": [None] * len(group["params"])} for group in self.param_groups]

    def step(self, closure=None):
        for group, masters in zip(self.param_groups, self.param_groups_master, strict=False):
            if not group["params"]:
                continue
            group["step"] = step = group.get("step", 0) + 1
            for p, _ in zip(group["params"], masters["params"], strict=False):
                if p.grad is None:
                    continue
                assert p.numel()
                mean = self.state[p].setdefault("exp_avg", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                square = self.state[p].setdefault("exp_avg_sq", torch.zeros_like(p)).lerp_(p.grad**2, 0.001)
                update = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
                p.data -= group["lr"] * (update + group["weight_decay"] * p.data)


def install_apex(monkeypatch):
    norms = Namespace(
        fused_layer_norm_affine=lambda x, weight, bias, shape, eps=1e-6: F.layer_norm(
            x, shape, weight, bias, eps
        ),
        fused_rms_norm_affine=lambda x, weight, shape, eps=1e-6: F.rms_norm(x, shape, weight, eps),
    )
    modules = {
        "apex.normalization.fused_layer_norm": norms,
        "apex.optimizers": Namespace(FusedAdam=FusedAdam),
    }
    _install(monkeypatch, modules | {"fused_layer_norm_cuda": Namespace(), "amp_C": Namespace()})
    return norms


def _install(monkeypatch, modules):
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(packages, "capabilities", lambda device: record_of("H100"))
