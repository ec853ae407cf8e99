"""Every public kernel beside its definition in plain torch. A new kernel adds its rows to `CASES`.

The tests of values, strides, compilation and saved bytes, and the traffic table, all run over this list.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import parallel_kernels as kernels
from parallel_kernels.routing import route

EPS = 1e-5
KEY = -0x1234_5678_9ABC_DEF0


class Case(NamedTuple):
    """`shapes(rows, width)` are those of the inputs. `saves` are the inputs that backward needs, or "out"."""

    name: str
    shapes: Callable
    kernel: Callable
    reference: Callable
    saves: tuple

    def inputs(self, rows, width, dtype=torch.float32, device="cpu"):
        shapes = self.shapes(rows, width)
        if device == "meta":
            return [torch.empty(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
        generator = torch.Generator().manual_seed(rows * 1000 + width)
        tensors = [torch.randn(shape, generator=generator) for shape in shapes]
        return [x.to(device, dtype).requires_grad_() for x in tensors]


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def splitmix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def reference_mask(row_keys, width, p, key, offset=0):
    """The documented dropout mask, in Python's own integers."""
    golden, rows = 0x9E3779B97F4A7C15, []
    for row_key in row_keys.flatten().tolist():
        seed = splitmix(splitmix(row_key + golden) ^ key % 2**64)
        features = range(offset, offset + width)
        bits = [splitmix(seed + (f // 4 + 1) * golden) >> 16 * (f % 4) & 0xFFFF for f in features]
        rows.append([b ^ 0x8000 >= round(p * 2**16) for b in bits])
    return torch.tensor(rows, dtype=torch.bool, device=row_keys.device).view(*row_keys.shape, width)


def reference_rope(q, k, v, cos, sin, interleaved=False):
    if interleaved:
        pairs = cos.shape[-1]
        order = torch.tensor(
            [*range(0, 2 * pairs, 2), *range(1, 2 * pairs, 2), *range(2 * pairs, q.shape[-1])]
        )
        q, k, _ = reference_rope(q[..., order], k[..., order], v, cos, sin)
        return q[..., order.argsort()], k[..., order.argsort()], v
    cos, sin = (torch.cat([table, table], -1).unsqueeze(-2).to(q.dtype) for table in (cos, sin))
    pairs = cos.shape[-1] // 2

    def turn(x):
        turned = torch.cat([-x[..., pairs : 2 * pairs], x[..., :pairs]], -1)
        return torch.cat([x[..., : 2 * pairs] * cos + turned * sin, x[..., 2 * pairs :]], -1)

    return turn(q), turn(k), v


def reference_qkv_rope(qkv, cos, sin, *, heads, kv_heads, norm_weights=None, eps=1e-6, interleaved=False):
    parts = qkv.unflatten(-1, (heads + 2 * kv_heads, qkv.shape[-1] // (heads + 2 * kv_heads)))
    q, k, v = parts.split([heads, kv_heads, kv_heads], -2)
    if norm_weights is not None:
        q, k = (
            x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w
            for x, w in zip((q, k), norm_weights, strict=True)
        )
    return reference_rope(q, k, v, cos, sin, interleaved)


def reference_softmax(scores, mask=None, *, scale=1.0, causal=False, bias=None):
    visible = torch.ones_like(scores, dtype=torch.bool)
    if causal:
        visible = visible.tril(scores.shape[-1] - scores.shape[-2])
    if mask is not None:
        visible = visible & mask
    logits = (scores * scale + (0 if bias is None else bias)).masked_fill(~visible, -math.inf)
    empty = logits.isneginf().all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def reference_loss(
    logits,
    target,
    *,
    ignore_index=-100,
    label_smoothing=0.0,
    z_loss=0.0,
    logit_scale=1.0,
    softcap=None,
    reduction="mean",
):
    logits = logits * logit_scale if softcap is None else softcap * (logits * logit_scale / softcap).tanh()
    flat, counted = logits.reshape(target.numel(), logits.shape[-1]), target != ignore_index
    losses = F.cross_entropy(
        flat,
        target.flatten().long(),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction="none",
    )
    losses = losses.view(target.shape) + z_loss * logits.logsumexp(-1).square() * counted
    if reduction == "none":
        return losses
    return losses.sum() / (counted.sum().clamp(min=1) if reduction == "mean" else 1)


def transformed(logits, scale=1.0, cap=None, temperature=1.0):
    return (logits * scale if cap is None else cap * (logits * scale / cap).tanh()) / temperature


def reference_policy(logits, target, *, logit_scale=1.0, softcap=None, temperature=1.0, **options):
    """The loss, the log-probabilities and the entropy."""
    logits = transformed(logits, logit_scale, softcap, temperature)
    logs, counted = logits.log_softmax(-1), target != -100
    picked = logs.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    entropy = -(logs.exp() * logs.masked_fill(logs.isneginf(), 0)).sum(-1)
    return reference_loss(logits, target, **options), picked.where(counted, 0), entropy.where(counted, 0)


def reference_kl(
    hidden,
    weight,
    teacher_hidden,
    teacher_weight,
    *,
    temperature=1.0,
    reduction="mean",
    mask=None,
    bias=None,
    logit_scale=1.0,
    softcap=None,
    teacher_bias=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
    chunk_size=None,
):
    teacher = F.linear(
        *(None if x is None else x.detach().double() for x in (teacher_hidden, teacher_weight, teacher_bias))
    )
    teacher = transformed(teacher, teacher_logit_scale, teacher_softcap, temperature).softmax(-1)
    student = transformed(F.linear(hidden, weight, bias), logit_scale, softcap, temperature).log_softmax(-1)
    losses = F.kl_div(student.masked_fill(teacher == 0, 0), teacher.to(student), reduction="none").sum(-1)
    mask = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask
    losses = losses.where(mask, 0)
    if reduction == "none":
        return losses
    return losses.sum() / (mask.sum().clamp(min=1) if reduction == "mean" else 1)


def reference_permute(tokens, slots, rows, *, gaps=True):
    used = (slots >= 0) & (slots < rows)
    copies = tokens[:, None].expand(-1, slots.shape[1], -1)
    return tokens.new_zeros(rows, tokens.shape[1]).index_put((slots[used].long(),), copies[used])


def reference_combine(rows, slots, weights, *, gaps=True):
    used = (slots >= 0) & (slots < len(rows))
    return (F.pad(rows, (0, 0, 0, 1))[slots.where(used, -1)] * weights[..., None]).sum(1)


def reference_route(
    logits,
    top_k,
    *,
    sigmoid=False,
    renormalize=True,
    scale=1,
    groups=1,
    top_groups=1,
    bias=None,
    padding_mask=None,
    forced=None,
):
    scores, rows = logits.sigmoid() if sigmoid else logits.softmax(-1), []
    size = logits.shape[1] // groups
    for merits in (scores if bias is None else scores + bias).tolist():
        runs = [range(first, first + size) for first in range(0, len(merits), size)]
        runs.sort(key=lambda run: -sum(sorted(merits[e] for e in run)[-2:]))
        rows.append(
            sorted((e for run in runs[:top_groups] for e in run), key=lambda e: (-merits[e], e))[:top_k]
        )
    ids = torch.tensor(rows, dtype=torch.int64, device=logits.device).view(-1, top_k)
    ids = ids if forced is None else ids.where(forced < 0, forced)
    weights = scores.gather(1, ids)
    weights = scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)
    return weights if padding_mask is None else weights * padding_mask[:, None], ids


def _two_slots(x):
    return torch.arange(2 * x.shape[0], dtype=torch.int32, device=x.device).flip(0).view(2, x.shape[0]).t()


def _row_ids(x):
    return torch.arange(x.shape[0], device=x.device)


def _targets(x, classes):
    return _row_ids(x) * 7 % classes


def _head_shapes(rows, width):
    dim = 128 if width % 128 == 0 and width else width
    heads = width // dim if dim else 1
    return [(rows, heads, dim), *[(rows, max(1, heads // 4), dim)] * 2]


def _tables(q):
    angles = _row_ids(q)[:, None] + torch.arange(q.shape[-1] // 2, device=q.device) / 8
    # Rounded, so that compiled and eager trigonometry agree.
    return (angles.cos() * 64).round() / 64, (angles.sin() * 64).round() / 64


def _qkv_shapes(rows, width):
    (_, heads, dim), (_, kv_heads, _), _ = _head_shapes(rows, width + width % 2)
    return [(rows, (heads + 2 * kv_heads) * dim), (dim,), (dim,)]


def _with_norms(function, qkv, q_weight, k_weight):
    dim = len(q_weight)
    total = qkv.shape[-1] // dim if dim else 3
    kv_heads = max(1, total // 6)
    tables = _tables(qkv[:, :dim])
    options = {"norm_weights": (q_weight, k_weight), "eps": EPS}
    return function(qkv, *tables, heads=total - 2 * kv_heads, kv_heads=kv_heads, **options)


def _key_mask(x):
    return torch.arange(x.shape[-1], device=x.device) % 5 != 3


def _shapes(matrices, vectors=0):
    return lambda rows, width: [(rows, width)] * matrices + [(width,)] * vectors


def _pair(kernel, reference, call):
    """One way of calling both a kernel and a reference with its signature."""
    return (lambda *inputs: call(kernel, *inputs)), (lambda *inputs: call(reference, *inputs))


def _layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def _rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def _clamped_swiglu(gate, up):
    gate = gate.where(gate <= 0.75, 0.75)
    return gate * (1.702 * gate).sigmoid() * (up.where(up.abs() <= 0.75, 0.75 * up.sign()) + 1)


def _linear_loss(hidden, weight, target, *, bias=None, chunk_size=None, **options):
    return reference_loss(F.linear(hidden, weight, bias), target, **options)


def _policy(logits, target, **options):
    return kernels.cross_entropy(logits, target, log_probs=True, entropy=True, **options)[:3]


def _distilled(function, hidden, weight, bias):
    """The teacher is a constant made from the student's inputs by exact steps, so every dtype has the same one."""
    x, w = hidden.detach(), weight.detach()
    teacher = torch.cat([x, -x[:, :1]], 1), torch.cat([w.flip(1), w[:, :1]], 1)
    options = {"softcap": 2.5, "teacher_logit_scale": 0.7, "temperature": 1.5, "chunk_size": 4}
    return function(hidden, weight, *teacher, bias=bias, mask=_row_ids(x) % 3 != 1, **options)


def _head_layer(rows, width):
    return [(rows, 2), (max(1, width), 2), (max(1, width),)]


_LOSS_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01}
_CAPPED = {"logit_scale": 0.7, "softcap": 2.5, **_LOSS_OPTIONS}

CASES = [
    Case("layer_norm", _shapes(1, 2), lambda *a: kernels.layer_norm(*a, EPS), _layer_norm, (0, 1)),
    Case("rms_norm", _shapes(1, 1), lambda *a: kernels.rms_norm(*a, EPS), _rms_norm, (0, 1)),
    Case(
        "add_layer_norm",
        _shapes(2, 2),
        lambda *a: kernels.add_layer_norm(*a, EPS),
        lambda x, r, w, b: (_layer_norm(x + r, w, b), x + r),
        (0, 2),
    ),
    Case(
        "add_rms_norm",
        _shapes(2, 1),
        lambda *a: kernels.add_rms_norm(*a, EPS, one_plus=True),
        lambda x, r, w: (_rms_norm(x + r, 1 + w), x + r),
        (0, 2),
    ),
    Case("swiglu", _shapes(2), kernels.swiglu, lambda gate, up: F.silu(gate) * up, (0, 1)),
    Case(
        "clamped_swiglu",
        _shapes(2),
        lambda *a: kernels.swiglu(*a, alpha=1.702, limit=0.75, offset=1.0),
        _clamped_swiglu,
        (0, 1),
    ),
    Case(
        "geglu",
        lambda rows, width: [(rows, 2 * width)],
        kernels.geglu,
        lambda x: F.gelu(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :],
        (0,),
    ),
    Case(
        "bias_gelu",
        _shapes(1, 1),
        lambda x, bias: kernels.bias_gelu(x, bias, approximate="tanh"),
        lambda x, bias: F.gelu(x + bias, approximate="tanh"),
        (0, 1),
    ),
    Case("qkv_rope", _qkv_shapes, *_pair(kernels.qkv_rope, reference_qkv_rope, _with_norms), (0, 1, 2)),
    Case(
        "rope",
        _head_shapes,
        *_pair(kernels.rope, reference_rope, lambda f, q, k, v: f(q, k, v, *_tables(q))),
        (),
    ),
    Case(
        "dropout",
        _shapes(2, 1),
        lambda x, r, b: kernels.dropout(x, 0.25, _row_ids(x), key=KEY, bias=b, residual=r),
        lambda x, r, b: r + (x + b) * reference_mask(_row_ids(x), x.shape[1], 0.25, KEY) / 0.75,
        (),
    ),
    Case(
        "permute",
        _shapes(1),
        *_pair(
            kernels.permute, reference_permute, lambda f, x: f(x, _two_slots(x), 2 * x.shape[0], gaps=False)
        ),
        (),
    ),
    Case(
        "combine",
        lambda rows, width: [(2 * rows, width), (rows, 2)],
        *_pair(kernels.combine, reference_combine, lambda f, x, w: f(x, _two_slots(w), w, gaps=False)),
        (0, 1),
    ),
    Case(
        "route",
        lambda rows, width: [(rows, min(max(2, width), 256))],
        *_pair(route, reference_route, lambda f, x: f(x, 2, renormalize=False, scale=2.5)[0]),
        (0, "out"),
    ),
    Case(
        "masked_softmax",
        _shapes(1),
        *_pair(kernels.masked_softmax, reference_softmax, lambda f, x: f(x, _key_mask(x), scale=0.7)),
        ("out",),
    ),
    Case(
        "causal_softmax",
        _shapes(2),
        *_pair(kernels.masked_softmax, reference_softmax, lambda f, x, b: f(x, causal=True, bias=b)),
        ("out",),
    ),
    Case(
        "cross_entropy",
        lambda rows, width: [(rows, max(1, width))],
        *_pair(
            kernels.cross_entropy,
            reference_loss,
            lambda f, x: f(x, _targets(x, x.shape[1]), reduction="none", **_LOSS_OPTIONS),
        ),
        (0,),
    ),
    Case(
        "entropy",
        lambda rows, width: [(rows, max(1, width))],
        *_pair(
            _policy, reference_policy, lambda f, x: f(x, _targets(x, x.shape[1]), temperature=0.8, **_CAPPED)
        ),
        (0,),
    ),
    Case(
        "linear_kl_divergence",
        _head_layer,
        *_pair(kernels.linear_kl_divergence, reference_kl, _distilled),
        (0, 1, 2),
    ),
    Case(
        "linear_cross_entropy",
        _head_layer,
        *_pair(
            kernels.linear_cross_entropy,
            _linear_loss,
            lambda f, x, w, b: f(x, w, _targets(x, w.shape[0]), bias=b, chunk_size=4, **_CAPPED),
        ),
        (0, 1, 2),
    ),
]
