"""Stand-ins for torch's CUDA-only operators, registered for CPU tensors under the real schemas.

They are NOT those kernels. Each does the arithmetic in fp32, refuses what the real one refuses, and has the traps
that torch's source shows for 2.11 to 2.14. Memory that the real one leaves unwritten holds NaN here.
"""

from collections import Counter
from itertools import pairwise

import torch

_read = torch._C.TensorBase.tolist  # A kernel's own reads are no host syncs.
_HALVES = (torch.bfloat16, torch.float16)


def _scores(q, k, scale, bias, left, right, shift):
    """`[heads, queries, keys]` from `[length, heads, width]`. Query i's own key is key i + shift."""
    scores = torch.einsum("qhd,khd->hqk", q.float(), _repeated(k, q)) * scale
    distance = torch.arange(len(k)) - torch.arange(len(q))[:, None] - shift
    hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
    return (scores if bias is None else scores + bias).masked_fill(hidden, -torch.inf)


def _repeated(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1, output_size=q.shape[1])


def _kept(scores, p, state, sequence):
    """Dropout's factors. As on a GPU, they follow the random state and the place in the call, and nothing else."""
    if not p:
        return 1.0
    generator = torch.Generator().manual_seed(hash((*state, sequence)) % 2**63)
    return (torch.rand(scores.shape, generator=generator) >= p) / (1 - p)


def _forward(scores, v, q, kept):
    lse = scores.logsumexp(-1)
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp() * kept, _repeated(v, q)), lse


def _backward(scores, grad, q, k, v, out, lse, kept, scale):
    weights = (scores - lse[..., None]).exp()
    slopes = torch.einsum("qhd,khd->hqk", grad.float(), _repeated(v, q)) * kept
    slopes = weights * (slopes - (grad.float() * out.float()).sum(-1).t()[..., None])
    dq = torch.einsum("hqk,khd->qhd", slopes, _repeated(k, q)) * scale
    dk = torch.einsum("hqk,qhd->khd", slopes, q.float()) * scale
    dv = torch.einsum("hqk,qhd->khd", weights * kept, grad.float())
    return dq, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv)), slopes


def _check_loads(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1, "the last dimension must be contiguous"
        assert x.shape[-1] % 8 == 0, "the width must be a multiple of 8"
        strides = [stride for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True) if size > 1]
        assert not any(size % 8 for size in (x.storage_offset(), *strides)), "misaligned address"


def _unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def _scale_kind(x, scale):
    """What torch takes the scales of `[outer, inner]` values for. It tries the simplest kind first."""
    (outer, inner), blocks = x.shape, -(-x.shape[1] // 128)

    def is_laid_out(shape, strides):
        pairs = zip(shape, scale.stride(), strides, strict=False)
        return scale.shape == shape and all(size == 1 or found == wanted for size, found, wanted in pairs)

    assert scale.dtype == torch.float32 and scale.data_ptr() % 16 == 0
    if scale.numel() == 1:
        return "tensor", scale
    if is_laid_out((outer, 1), (1, 1)):
        return "row", scale
    if is_laid_out((outer, blocks), (1, outer)):
        assert outer % 4 == 0, "CUBLAS_STATUS_NOT_SUPPORTED"
        return "block", scale.repeat_interleave(128, 1)[:, :inner]
    assert is_laid_out((-(-outer // 128), blocks), (blocks, 1)), "Invalid scaling configuration"
    # cuBLAS reads each row of these as if it were padded to a multiple of 4, and torch does not check that.
    scale = scale * torch.nan if blocks % 4 else scale
    return "square", scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outer, :inner]


class Operators:
    """The operators of one card.

    Attributes:
        calls: How often each has been called, by kernel and direction.
        cudnn_plans: The shapes for which cuDNN has built a plan, at about a second each.
    """

    def __init__(self, record, generator, *, rocm, padded_lse, cublas_scales):
        self.record, self.generator, self.rocm, self.padded_lse = record, generator, rocm, padded_lse
        self.calls, self.cudnn_plans, self.cublas_scales = Counter(), {}, cublas_scales

    def by_name(self):
        return {
            "_flash_attention_forward": self.flash,
            "_flash_attention_backward": self.flash_backward,
            "_scaled_dot_product_efficient_attention": self.efficient,
            "_scaled_dot_product_efficient_attention_backward": self.efficient_backward,
            "_scaled_dot_product_cudnn_attention": self.cudnn,
            "_scaled_dot_product_cudnn_attention_backward": self.cudnn_backward,
            "addmm.dtype_out": self.addmm_in_fp32,
            "_grouped_mm": self.grouped_mm,
            "_scaled_grouped_mm": self.scaled_grouped_mm,
            "_scaled_mm": self.scaled_mm,
            "_scaled_mm.out": self.scaled_mm,
        }

    def _draw(self, p):
        """A call with dropout takes the generator's seed and offset, and moves the offset on."""
        if not p:
            return 0, 0
        return self.generator.initial_seed() % 2**62, _read(
            torch.randint(2**62, (), generator=self.generator)
        )

    def _segments(self, q, k, v, cu_q, cu_k, max_q, max_k, p, causal, left, right, counts=None):
        """Each segment's queries, keys and band, after the checks that both directions make."""
        assert q.dtype in _HALVES and q.dtype == k.dtype == v.dtype, "flash attention takes fp16 and bf16"
        assert k.shape == v.shape and q.shape[2] == k.shape[2] <= self.record.flash_attention
        assert q.ndim == 3 and q.shape[1] % k.shape[1] == 0 and 0 <= p < 1
        _check_loads(q, k, v)
        for offsets in (cu_q, cu_k, *([] if counts is None else [counts])):
            assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert 1 < len(cu_q) == len(cu_k) <= 65_536, "batch size must be positive"
        assert _read(cu_q)[-1] <= len(q) and _read(cu_k)[-1] <= len(k), "illegal memory access"
        if self.rocm:
            assert counts is None, "[ROCm] seqused_k must be None"
            assert left is None and right is None, "ROCm builds disagree on what a window means"
        left, right = (-1 if side is None or side >= max_k else side for side in (left, right))
        right = 0 if causal and max_q > 1 else right
        if left >= 0 or right > 0:  # The open side of a window becomes the longest key.
            left, right = (max_k if side < 0 else side for side in (left, right))
        for index, (queries, keys) in enumerate(
            zip(pairwise(_read(cu_q)), pairwise(_read(cu_k)), strict=True)
        ):
            keys = keys if counts is None else (keys[0], keys[0] + _read(counts)[index])
            assert queries[0] <= queries[1] and keys[0] <= keys[1] <= len(k)
            shift = 0 if self.rocm else (keys[1] - keys[0]) - (queries[1] - queries[0])
            # The grid covers only the stated lengths.
            yield (
                index,
                slice(queries[0], min(queries[1], queries[0] + max_q)),
                slice(*keys),
                (left, right, shift),
            )

    def flash(
        self, q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, *, scale=None, seqused_k=None, **window
    ):  # fmt: skip
        self.calls["flash"] += 1
        sides, state = (window.get("window_size_left"), window.get("window_size_right")), self._draw(p)
        out, lse = _unwritten(*q.shape, dtype=q.dtype), _unwritten(q.shape[1], len(q))
        padded = _unwritten(len(cu_q) - 1, q.shape[1], max_q)
        segments = self._segments(q, k, v, cu_q, cu_k, max_q, max_k, p, causal, *sides, seqused_k)
        for index, queries, keys, band in segments:
            scores = _scores(q[queries], k[keys], scale or q.shape[2] ** -0.5, None, *band)
            part, total = _forward(scores, v[keys], q, _kept(scores, p, state, index))
            out[queries] = part.masked_fill((total == -torch.inf).t()[..., None], 0)
            total = total.masked_fill(total == -torch.inf, torch.inf)
            lse[:, queries] = padded[index, :, : total.shape[1]] = total
        if max_q == 1 and q.shape[1] > k.shape[1] and not p and not self.rocm:
            assert len(q) == len(cu_q) - 1, "q is reshaped as if each segment had one query"
            lse.fill_(torch.nan)
        if self.rocm:
            return out, padded if self.padded_lse else lse, *map(torch.tensor, state), q.new_empty(0)
        return (
            out,
            lse,
            torch.tensor(state).view(torch.uint64),
            q.new_empty((), dtype=torch.uint64),
            q.new_empty(0),
        )

    def flash_backward(
        self, grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, p, causal, rng_state, unused, *, scale, **window
    ):  # fmt: skip
        self.calls["flash backward"] += 1
        if self.rocm:
            assert rng_state.dtype == unused.dtype == torch.int64 and rng_state.shape == unused.shape == ()
            state = _read(rng_state), _read(unused)
        else:
            assert rng_state.dtype == torch.uint64 and rng_state.shape == (2,)
            state = _read(rng_state.view(torch.int64))
        shape = (len(cu_q) - 1, q.shape[1], max_q) if self.padded_lse else (q.shape[1], len(q))
        assert lse.shape == shape and lse.dtype == torch.float32 and lse.is_contiguous()
        assert grad.shape == out.shape == q.shape and grad.dtype == out.dtype == q.dtype
        dq, dk, dv = (_unwritten(*x.shape, dtype=x.dtype) for x in (q, k, v))
        sides = window.get("window_size_left"), window.get("window_size_right")
        for index, queries, keys, band in self._segments(
            q, k, v, cu_q, cu_k, max_q, max_k, p, causal, *sides
        ):
            keys = slice(keys.start, min(keys.stop, keys.start + max_k))
            mine = lse[index, :, : queries.stop - queries.start] if self.padded_lse else lse[:, queries]
            scores = _scores(q[queries], k[keys], scale, None, *band)
            operands = grad[queries], q[queries], k[keys], v[keys], out[queries], mine
            dq[queries], dk[keys], dv[keys], _ = _backward(
                scores, *operands, _kept(scores, p, state, index), scale
            )
        return dq, dk, dv

    def _batched(self, q, k, v, bias, p, causal, scale, state):
        """The scores and dropout factors of each sequence. The causal flag lines lengths up at their starts."""
        assert q.numel() and k.numel() and q.dtype == k.dtype == v.dtype and 0 <= p < 1
        _check_loads(q, k, v)
        for index in range(len(q)):
            operands = (x[index].transpose(0, 1) for x in (q, k))
            mine = None if bias is None else bias[index]
            scores = _scores(*operands, scale or q.shape[3] ** -0.5, mine, -1, 0 if causal else -1, 0)
            yield index, scores, _kept(scores, p, state, index)

    def _batched_forward(self, q, k, v, *options):
        """A query with no key gets NaN, and a log-sum-exp of 0."""
        sequences = self._batched(q, k, v, *options)
        parts = [
            _forward(scores, v[i].transpose(0, 1), q[i].transpose(0, 1), kept)
            for i, scores, kept in sequences
        ]
        out, lse = map(torch.stack, zip(*parts, strict=True))
        return out.to(q.dtype).transpose(1, 2), lse.nan_to_num(torch.nan, torch.inf, 0)

    def _batched_backward(self, grad, q, k, v, out, lse, bias, p, causal, scale, state):
        assert lse.dtype == torch.float32 and lse.is_contiguous()
        parts = [
            _backward(
                scores,
                *(x[i].transpose(0, 1) for x in (grad, q, k, v, out)),
                lse[i, :, : q.shape[2]],
                kept,
                scale,
            )
            for i, scores, kept in self._batched(q, k, v, bias, p, causal, scale, state)
        ]
        *grads, slopes = (torch.stack(part).to(q.dtype) for part in zip(*parts, strict=True))
        return *(x.transpose(1, 2) for x in grads), slopes

    def _check_efficient(self, q, k, v, bias):
        assert q.dtype in self.record.efficient_attention
        assert q.shape[:2] == k.shape[:2] == v.shape[:2], "it takes no grouped heads"
        assert not self.rocm or q.shape[3] == v.shape[3] <= 256
        if bias is not None:
            assert bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype == q.dtype and bias.stride(3) == 1
            strides = [
                stride for size, stride in zip(bias.shape[:3], bias.stride()[:3], strict=True) if size > 1
            ]
            assert not any(size % 8 for size in (bias.storage_offset(), *strides)), "attn_bias is not aligned"
        return q.shape[2] + (0 if self.rocm else -q.shape[2] % 32)

    def efficient(self, q, k, v, bias, with_lse, p=0.0, causal=False, *, scale=None):
        self.calls["efficient"] += 1
        padded, state = self._check_efficient(q, k, v, bias), self._draw(p)
        out, lse = self._batched_forward(q, k, v, bias, p, causal, scale, state)
        lse = torch.nn.functional.pad(lse, (0, padded - q.shape[2]), value=torch.inf)
        return out, lse if with_lse else lse[..., :0], *map(torch.tensor, state)

    def efficient_backward(
        self, grad, q, k, v, bias, out, lse, seed, offset, p, wanted, causal=False, *, scale
    ):
        self.calls["efficient backward"] += 1
        assert lse.shape == (*q.shape[:2], self._check_efficient(q, k, v, bias)), (
            "LSE is not correctly aligned"
        )
        assert out.transpose(1, 2).is_contiguous() and (bias is not None or not wanted[3])
        state = _read(seed), _read(offset)
        *grads, dbias = self._batched_backward(grad, q, k, v, out, lse, bias, p, causal, scale, state)
        return *grads, dbias if wanted[3] else q.new_empty(0)

    def _plan(self, direction, q, k, v, bias, p, causal, *others):
        """A plan is found by the forms of q, k and v. It keeps the strides that the other tensors first had."""
        assert self.record.cudnn_attention and q.dtype in _HALVES
        assert max(q.shape[3], v.shape[3]) <= 128 or (q.shape[3], v.shape[3]) == (192, 128)
        assert bias is None and not p and min(q.shape[2], k.shape[2]) > 1
        key = (direction, causal, *((x.shape, x.stride()) for x in (q, k, v)))
        strides = [x.stride() for x in others]
        assert self.cudnn_plans.setdefault(key, strides) == strides

    def cudnn(self, q, k, v, bias, with_lse, p=0.0, causal=False, debug=False, *, scale=None):
        self.calls["cudnn"] += 1
        self._plan("forward", q, k, v, bias, p, causal)
        out, lse = self._batched_forward(q, k, v, None, p, causal, scale, None)
        nothing, seed = q.new_empty(0), torch.tensor(0)
        return (
            out,
            lse[..., None] if with_lse else nothing,
            nothing,
            nothing,
            q.shape[2],
            k.shape[2],
            seed,
            seed,
            nothing,
        )

    def cudnn_backward(
        self, grad, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, p, causal, *, scale
    ):
        self.calls["cudnn backward"] += 1
        assert lse.shape == (*q.shape[:3], 1) and (max_q, max_k) == (q.shape[2], k.shape[2])
        self._plan("backward", q, k, v, bias, p, causal, grad, out)
        return self._batched_backward(grad, q, k, v, out, lse[..., 0], None, p, causal, scale, None)[:3]

    def addmm_in_fp32(self, total, left, right, out_dtype, *, beta=1, alpha=1, out):
        self.calls["fp32 accumulation"] += 1
        assert self.record.fp32_accumulation and left.dtype == right.dtype and left.dtype in _HALVES
        assert total.dtype == out.dtype == out_dtype == torch.float32 and left.numel() and right.numel()
        return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)

    def scaled_mm(
        self, a, b, a_scale, b_scale, bias=None, result_scale=None, out_dtype=None, fast=False, *, out=None
    ):
        assert a.dtype in self.record.fp8 and b.dtype in self.record.fp8 and result_scale is None
        assert a.is_contiguous() and b.t().is_contiguous(), "only row-major times column-major"
        assert a.shape[1] % 16 == 0 and b.shape[1] % 16 == 0, "sizes must be divisible by 16"
        assert self.rocm or self.record.fp8[0] in (a.dtype, b.dtype), "two e5m2 matrices"
        assert bias is None or (bias.dtype == out_dtype and out_dtype in _HALVES), "no bias in fp32"
        (kind, a_scale), (other, b_scale) = _scale_kind(a, a_scale), _scale_kind(b.t(), b_scale.t())
        kind = "row" if other == "row" and a_scale.shape == (len(a), 1) else kind  # One row has one scale.
        self.calls[f"fp8 {kind} by {other}"] += 1
        if kind in ("tensor", "row"):
            assert kind == other, "Invalid scaling configuration"
        else:
            assert {kind, other} in ({"block"}, {"block", "square"}), "Invalid scaling configuration"
            assert self.cublas_scales and not fast, "blocks need sm_90, cuBLAS 12.9 and the precise sum"
        if kind == "row" and not self.cublas_scales:
            assert out_dtype == torch.bfloat16 and b.dtype == self.record.fp8[0], "rows write only bf16"
        with torch.autocast("cpu", enabled=False):
            result = (a.float() * a_scale) @ (b.t().float() * b_scale).t()
        result = (result if bias is None else result + bias).to(out_dtype)
        if out is None:
            return result
        assert out.shape == result.shape and out.dtype == out_dtype and out.is_contiguous()
        assert out.data_ptr() % 16 == 0, "misaligned address"
        return out.copy_(result)

    def _grouped(self, a, b, offs, a_scale=1, b_scale=1):
        """Only rows times a stack. Rows past the last offset are not written."""
        assert (a.ndim, b.ndim) == (2, 3) and a.shape[1] == b.shape[1] and a.numel() and b.numel()
        assert offs.dtype == torch.int32 and offs.is_contiguous() and len(offs) == len(b) < 1024
        for x in (a, b):
            assert 1 in x.stride()[-2:] and x.data_ptr() % 16 == 0, "misaligned address"
            assert all(s == 1 or s * x.itemsize % 16 == 0 for s in x.stride()), "strides must be 16 bytes"
        assert b.shape[2] % 8 == 0, "the result's rows would be padded"
        out, a, b = _unwritten(len(a), b.shape[2]), a.float() * a_scale, b.float() * b_scale
        for matrix, (start, stop) in zip(b, pairwise([0, *_read(offs)]), strict=True):
            assert start <= stop <= len(a), "illegal memory access"
            torch.mm(a[start:stop], matrix, out=out[start:stop])
        return out.bfloat16()

    def grouped_mm(self, a, b, offs=None, bias=None, out_dtype=None):
        self.calls["grouped"] += 1
        assert self.record.grouped_matmul and a.dtype == b.dtype == torch.bfloat16, "others sync, and loop"
        assert bias is None and out_dtype in (None, a.dtype)
        return self._grouped(a, b, offs)

    def scaled_grouped_mm(
        self, a, b, a_scale, b_scale, offs=None, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False
    ):  # fmt: skip
        self.calls["fp8 grouped"] += 1
        assert self.record.fp8_grouped_matmul and a.dtype == b.dtype == torch.float8_e4m3fn
        assert bias is None and scale_result is None and out_dtype in (None, torch.bfloat16)
        assert a.stride(1) == b.stride(1) == 1, "only row-major times column-major"
        assert b.shape[1] % 16 == 0 and b.shape[2] % 16 == 0, "sizes must be divisible by 16"
        assert (a_scale.shape, b_scale.shape) == ((len(a),), (len(b), b.shape[2]))
        assert all(x.dtype == torch.float32 and x.stride(-1) == 1 for x in (a_scale, b_scale))
        return self._grouped(a, b, offs, a_scale[:, None], b_scale[:, None])
