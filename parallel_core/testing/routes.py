"""The routes that `check_device` tries. Sizes are odd on purpose, so that edges and tails are part of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import backends
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.offload import offload_activations
from parallel_core._autograd.tables import lookup
from parallel_core._devices import HOST, Graph
from parallel_core._weights.dropout import Dropout
from parallel_core.attention import Memory, Sequences, attention
from parallel_core.attention.cache import Cache
from parallel_core.backends.grouped_matmul import weight_grad
from parallel_core.comm import collectives
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.point_to_point import exchange, warm_up
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.moe import Experts
from parallel_core.transformer import MLP, Attention, Block, Rotary
from parallel_core.transformer.delta_rule import delta_rule
from parallel_core.transformer.residual import Unsummed, norm_and_sum
from parallel_kernels.backend import forced_backend
from parallel_kernels.hardware import DISABLE, capabilities
from parallel_kernels.products import add_product
from parallel_kernels.routing import route as route_tokens
from parallel_kernels.routing import sort_choices

_Results = tuple[Sequence[Tensor], Sequence[Tensor]]
_Draw = Callable[..., Tensor]
_ROUNDING = {
    torch.float32: 2e-3,
    torch.bfloat16: 4e-2,
    torch.float16: 5e-3,
}  # fp32 may be multiplied as TF32.


class Check(NamedTuple):
    """`run` gives the route's results and its twin's. `advice` says how to do without the route."""

    route: str
    case: str
    tolerance: float
    advice: str
    run: Callable[[], _Results]


def selected_checks(mesh: Mesh) -> Iterator[Check]:
    device, record = mesh.device, capabilities(mesh.device)
    dtype = torch.bfloat16 if record.bf16 else torch.float16 if record.gpu else torch.float32

    def draw(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, device=HOST).to(device, dtype)

    def optional(
        route: str, case: str, run: Callable[[], _Results], dtype: torch.dtype = dtype
    ) -> Iterator[Check]:
        if getattr(record, route):
            yield Check(route, case, _ROUNDING[dtype], f"To turn it off, set {DISABLE}={route}.", run)

    if mesh.world.size > 1:
        advice = "There is no other route. Check the network, with NCCL_DEBUG=WARN on GPUs."
        yield Check(
            "collectives", f"{mesh.world.size} ranks", 0, advice, partial(_collectives, mesh.world, device)
        )
    if kernels.backend_for(draw(1)) == "triton":
        advice = "To turn Triton off, set PARALLEL_KERNELS_BACKEND=torch."
        for name, (function, shapes) in _kernel_cases(device).items():
            yield Check(
                "triton", name, _ROUNDING[dtype], advice, partial(_against_twin, function, shapes, draw)
            )
        yield Check("triton", "experts", _ROUNDING[dtype], advice, partial(_experts, draw, bias=True))
        yield Check("triton", "experts' gradients in a bucket", 2e-3, advice, partial(_expert_buckets, draw))
        for kind, options in ((torch.optim.AdamW, {"eps": 1e-3}), (torch.optim.SGD, {"momentum": 0.9})):
            yield Check("triton", kind.__name__, 1e-4, advice, partial(_optimizer, draw, kind, **options))

    for route in ("flash_attention", "cpu_attention"):
        for case, arguments in _attention_cases(
            device, bands=route == "flash_attention" and record.flash_bands
        ):
            yield from optional(route, case, partial(_attention, draw, **arguments))
        yield from optional(route, "a decoding step", partial(_decoding, draw))
    yield from optional("flash_attention", "dropout", partial(_dropout, draw))
    # Sinks read the log-sum-exp, as the ring does. Its blocks also have unequal lengths.
    rows, wide = partial(_attention, draw, 1024, sinks=True), partial(draw, dtype=torch.float32)
    yield from optional("cudnn_attention", "rows of 512", partial(rows, shape=(2, 512)))
    yield from optional("cudnn_attention", "1,024 queries, 512 keys", partial(rows, theirs=[0, 512]))
    cases: dict[str, Any] = dict(_attention_cases(device, bands=False))
    for case in ("sinks, and narrower values", "prefixes", "padding on the left"):
        yield from optional(
            "efficient_attention", f"fp32, {case}", partial(_attention, wide, **cases[case]), torch.float32
        )
    yield from optional(
        "efficient_attention", "a learned bias", partial(_attention, draw, shape=(3, 67), bias=True)
    )
    yield from optional("efficient_attention", "dropout", partial(_dropout, wide), torch.float32)
    yield from optional(
        "fp32_accumulation", "a weight's gradient", partial(_accumulation, draw), torch.float32
    )
    if record.flash_attention:
        yield from optional("cuda_graphs", "replayed decoding steps", partial(_replayed, draw))
    yield from optional("grouped_matmul", "uneven and empty experts", partial(_experts, draw))
    yield from optional("fla", "the delta rule on packed documents", partial(_delta_rule, draw))
    yield from optional("fla", "a prompt's state", partial(_delta_state, draw))
    if record.gpu:
        advice = "It runs only on request: use recompute in its place."
        yield Check("offload", "four layers, twice", 0, advice, partial(_offload, draw))
    recipes = {
        "fp8": record.fp8,
        "fp8_rowwise": record.fp8_row_outputs,
        "fp8_blockwise": record.fp8_block_scales,
    }
    for backend in (name for name, served in recipes.items() if record.gpu and served):
        advice = "It runs only on request: use another backend=."
        yield Check(backend, "a linear", 0.2, advice, partial(_fp8, draw, backend))
        yield Check(backend, "fused casts", 0.05, advice, partial(_fused_casts, draw, backend))
        if backend == "fp8":
            yield Check(backend, "experts", 0.2, advice, partial(_experts, draw, backend=backend))


def _with_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [x.clone().requires_grad_() for x in inputs]
    result = function(*leaves)
    outputs = result if isinstance(result, tuple) else (result,)
    upstream = [
        torch.arange(x.numel(), device=x.device).cos().bfloat16().to(x.dtype).view(x.shape) for x in outputs
    ]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def _kernel_cases(device: torch.device) -> dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]]:
    index, matrix, vector = torch.arange(67, device=device), (67, 1000), (1000,)
    angles, slots = index[:, None] / (index[:32] + 1), torch.stack([index, 133 - index], 1).int()
    heads = [(67, count, 64) for count in (6, 2, 2)]
    return {
        "layer norm": (partial(kernels.add_layer_norm, eps=1e-5), [matrix, matrix, vector, vector]),
        "RMS norm": (partial(kernels.add_rms_norm, eps=1e-5), [matrix, matrix, vector]),
        "SwiGLU": (kernels.swiglu, [matrix, matrix]),
        "GeGLU": (kernels.geglu, [matrix]),
        "bias and GELU": (kernels.bias_gelu, [matrix, vector]),
        "rotary": (lambda q, k, v: kernels.rope(q, k, v, angles.cos(), angles.sin()), [*heads]),
        "dropout": (lambda x: kernels.dropout(x, 0.25, index, key=1), [matrix]),
        "softmax": (partial(kernels.masked_softmax, causal=True), [matrix]),
        "permute": (lambda x: kernels.permute(x, slots, 134), [matrix]),
        "combine": (lambda rows, weights: kernels.combine(rows, slots, weights), [(134, 1000), (67, 2)]),
        "router": (lambda logits: _routed(logits, renormalize=False), [(67, 40)]),
        "router, with groups and a bias": (
            partial(
                _routed,
                sigmoid=True,
                groups=4,
                top_groups=2,
                bias=index[:40] % 3 / 7,
                padding_mask=index != 5,
            ),
            [(67, 40)],
        ),
        "embedding, with a frequent token": (
            partial(lookup, torch.cat([index, 0 * index, 0 * index + 3]), padding_row=1),
            [matrix],
        ),
        "loss in chunks": (
            lambda hidden, weight: kernels.linear_cross_entropy(hidden / 4, weight, index[:5], chunk_size=3),
            [(5, 16), (1000, 16)],
        ),
        "log-probabilities and entropy": (
            lambda hidden, weight: kernels.linear_cross_entropy(
                hidden / 4, weight, index[:5], temperature=1.25, log_probs=True, entropy=True, chunk_size=3
            )[:3],
            [(5, 16), (1000, 16)],
        ),
        "KL divergence": (
            lambda hidden, weight: kernels.linear_kl_divergence(
                hidden / 4,
                weight,
                hidden[:, :8] / 4,
                weight[:, 8:],
                mask=index[:5] != 1,
                softcap=9,
                chunk_size=3,
            ),
            [(5, 16), (1000, 16)],
        ),
        "loss over 50,257 classes": (
            lambda hidden, weight: kernels.linear_cross_entropy(
                hidden / 4, weight, 50_256 - 9000 * index[:5]
            ),
            [(5, 16), (50_257, 16)],
        ),
    }


def _routed(logits: Tensor, **options: Any) -> Tensor:
    """The weights in the order of the sorted choices, so that a wrong expert, place or count shows too."""
    weights, ids = route_tokens(logits, 5, **options)
    slots, counts = sort_choices(ids, logits.shape[1])
    return torch.cat([kernels.permute(weights.view(-1, 1), slots.view(-1, 1), ids.numel())[:, 0], counts / 8])


def _against_twin(function: Callable[..., Any], shapes: list[tuple[int, ...]], draw: _Draw) -> _Results:
    inputs = [draw(*shape) for shape in shapes]
    with kernels.use_backend("torch"):
        expected = _with_gradients(function, [x.double() for x in inputs])
    return _with_gradients(function, inputs), expected


def _optimizer(draw: _Draw, kind: Callable[..., torch.optim.Optimizer], **options: Any) -> _Results:
    """Two clipped steps of two groups in one bucket, beside torch's own in float64."""
    model = torch.nn.ParameterList([draw(67, 67), draw(5), draw(1000)])
    twins = [parameter.detach().double() for parameter in model]

    def groups(tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
        return [{"params": tensors[::2], "weight_decay": 0.1}, {"params": tensors[1:2], "lr": 0.3}]

    plain = kind(groups(twins), lr=0.1, **options)
    ours = DistributedOptimizer(
        model,
        kind,
        mesh=None,
        param_groups=groups(list(model)),
        max_grad_norm=9.0,
        loss_scale=1,
        lr=0.1,
        **options,
    )
    for _ in range(2):
        for parameter, twin in zip(model, twins, strict=True):
            parameter.grad = draw(*twin.shape)
            twin.grad = parameter.grad.double()
        torch.nn.utils.clip_grad_norm_(twins, 9.0)
        ours.step()
        plain.step()
    masters = [
        ours.state_dict()["masters"].get(name, p).view(p.shape) for name, p in model.named_parameters()
    ]
    # Taking the masters out adopts any weight that they do not round to, so a wrong weight shows in them too.
    return masters, twins


def _attention_cases(device: torch.device, *, bands: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    bounds, columns = torch.tensor([0, 150, 151, 151, 170, 201], device=HOST), torch.arange(67, device=HOST)
    left = columns >= torch.tensor([[0], [40], [67]], device=HOST)
    yield "packed documents", {"cu_seqlens": bounds}
    yield "cu_seqlens on the device", {"cu_seqlens": bounds.to(device)}
    yield "prefixes", {"cu_seqlens": bounds, "prefix_lengths": bounds.diff() // 2}
    yield "padding on the left", {"shape": (3, 67), "padding_mask": left}
    yield "padding on the right", {"shape": (3, 67), "padding_mask": left.flip(1), "causal": False}
    yield "padding on the device", {"shape": (3, 67), "padding_mask": left.to(device)}
    yield "cross attention", {"cu_seqlens": bounds, "theirs": [0, 3, 90, 100, 100, 201]}
    yield "sinks, and narrower values", {"cu_seqlens": bounds, "sinks": True, "value_width": 40}
    if bands:
        yield "a window", {"cu_seqlens": bounds, "window": 17}


def _attention(
    draw: _Draw,
    tokens: int = 201,
    *,
    causal: bool | None = None,
    window: int | None = None,
    value_width: int = 64,
    sinks: bool = False,
    bias: bool = False,
    theirs: list[int] | None = None,
    **described: Any,
) -> _Results:
    keys = tokens if theirs is None else theirs[-1]
    inputs = [draw(tokens, 4, 64), draw(keys, 2, 64), draw(keys, 2, value_width)]
    inputs += [draw(4)] if sinks else [draw(4, 67, 67)] if bias else []

    def attend(scores: str, q: Tensor, k: Tensor, v: Tensor, learned: Tensor | None = None) -> Tensor:
        sequences = Sequences("thd", **described, position_bias=learned if bias else None)
        memory = None if theirs is None else Memory(k, Sequences("thd", cu_seqlens=theirs))
        options: dict[str, Any] = {"causal": causal, "window": window, "sinks": learned if sinks else None}
        return attention(q, k, v, sequences, memory=memory, scores=scores, **options)

    expected = _with_gradients(partial(attend, "explicit"), [x.double() for x in inputs])
    return _with_gradients(partial(attend, "auto"), inputs), expected


def _decoding(draw: _Draw) -> _Results:
    real = torch.arange(600, device=HOST) >= torch.tensor([[0], [300], [532]], device=HOST)
    q, k, v = draw(3, 4, 64), draw(3, 600, 2, 64), draw(3, 600, 2, 64)
    cache = Cache(3, 600, real, 532, q.device)
    cache._advance(1)
    sequences = Sequences("thd", shape=(3, 1), _cache=cache)
    with torch.no_grad():
        return [attention(q, k, v, sequences)], [
            attention(q.double(), k.double(), v.double(), sequences, scores="explicit")
        ]


@torch.no_grad()
def _replayed(draw: _Draw) -> _Results:
    like, results = draw(1), []
    placed: dict[str, Any] = {"group": None, "device": like.device, "dtype": like.dtype}
    block = Block(Attention(128, 2, kv_heads=1, rotary=Rotary(), **placed), MLP(128, 64, **placed))
    prompt, tokens = draw(3 * 5, 128), draw(4, 3, 128)
    for replaying in (True, False):
        cache, graph, x, outputs = (
            Cache(3, 9, None, 5, like.device),
            Graph(like.device),
            tokens[0].clone(),
            [],
        )
        block(prompt, Sequences("thd", shape=(3, 5), _cache=cache))
        for step, token in enumerate(tokens):
            cache._advance(1)
            x.copy_(token)
            if step < 2 or not replaying:
                with graph.recording() if step and replaying else graph.warming_up():
                    out = block(x, Sequences("thd", shape=(3, 1), _cache=cache))
            if step and replaying:
                graph.replay()
            outputs.append(out.clone())
        results.append(outputs)
    return results[0], results[1]


def _dropout(draw: _Draw) -> _Results:
    """With equal scores and one-hot values the output is the mask, and each value's gradient counts its keepers."""
    site, zeros = Dropout(0.5), 0 * draw(128, 4, 64)
    v = (torch.eye(64, device=zeros.device).repeat(2, 1)[:, None] + zeros).to(zeros.dtype).requires_grad_()

    def attend(first_sample: int) -> Tensor:
        samples = torch.tensor([first_sample, 9], device=HOST)
        return attention(
            zeros, zeros, v, Sequences("thd", shape=(2, 64), sample_ids=samples), causal=False, dropout=site
        )

    out = attend(0)
    (dv,), kept = torch.autograd.grad(out, v, torch.ones_like(out)), out > 0
    shares = [kept.double().mean(), (kept == (attend(1) > 0)).double().mean()]
    if not all(abs(share - 0.5) < 0.02 for share in shares):
        raise AssertionError(
            f"it kept {shares[0]:.0%}, and {shares[1]:.0%} of another sample's mask was the same"
        )
    return [32 * dv[..., 0].view(2, 64, 4), attend(0)], [kept.view(2, 64, 4, 64).sum(1).mT, out]


def _accumulation(draw: _Draw) -> _Results:
    total, left, right = draw(72, 200, dtype=torch.float32), draw(301, 72).t(), draw(301, 200)
    expected = total.double() + left.double() @ right.double()
    return [add_product(total, left, right)], [expected]


def _experts(draw: _Draw, *, bias: bool = False, backend: Any = "native") -> _Results:
    """Uneven and empty experts, with counts on the device and rows that no expert takes."""
    layer = Experts(64, 80, 4, group=None, bias=bias, device="meta")
    names = [name for name, _ in layer.named_parameters()]
    inputs = [draw(103, 64), draw(103, 2), *(draw(*weight.shape) / 8 for weight in layer.parameters())]
    counts = torch.tensor([150, 0, 1, 50], device=inputs[0].device)
    slots = torch.arange(206, device=counts.device).flip(0).view(2, 103).t() - 5

    def experts(backend: Any, x: Tensor, weights: Tensor, *parameters: Tensor) -> Tensor:
        backends.use(layer, backend)
        routing = {"weights": weights, "slots": slots, "num_rows": 206}
        return torch.func.functional_call(
            layer, dict(zip(names, parameters, strict=True)), (x, counts), routing
        )

    expected = _with_gradients(partial(experts, "native"), [x.double() for x in inputs])
    return _with_gradients(partial(experts, backend), inputs), expected


def _expert_buckets(draw: _Draw) -> _Results:
    """The largest tile, which real layers get. A step's first gradient replaces NaN, and the next is added to it."""
    grad, tokens = draw(150, 144), draw(50, 128)
    ends = torch.tensor([131, 131, 150], dtype=torch.int32, device=grad.device)
    sources = torch.arange(150, dtype=torch.int32, device=grad.device) * 7 % 50
    total = draw(3, 144, 128, dtype=torch.float32).fill_(torch.nan)
    for first in (True, False):
        weight_grad(forced_backend(), grad.dtype, grad, tokens, ends, None, sources, total, overwrite=first)
    runs = (x.double().split([131, 0, 19]) for x in (grad, tokens[sources]))
    return [total], [torch.stack([2 * left.t() @ right for left, right in zip(*runs, strict=True)])]


def _delta_inputs(draw: _Draw) -> list[Tensor]:
    """Heads of the published width, since a kernel may be miscompiled for one size alone."""
    g, beta = (draw(2, 201, 4, dtype=torch.float32).sigmoid() for _ in range(2))
    return [draw(2, 201, 2, 128), draw(2, 201, 2, 128), draw(2, 201, 4, 128), g / -8, beta]


def _delta_rule(draw: _Draw) -> _Results:
    inputs = _delta_inputs(draw)
    inputs[3][0, 70:72] = inputs[3][1, 128] = -torch.inf  # Documents begin here.
    return _with_gradients(delta_rule, inputs), _with_gradients(delta_rule, [x.double() for x in inputs])


def _delta_state(draw: _Draw) -> _Results:
    inputs = [*_delta_inputs(draw), draw(2, 4, 128, 128, dtype=torch.float32)]
    twins = [x.double() for x in inputs]
    return [delta_rule(*inputs), inputs[-1]], [delta_rule(*twins), twins[-1]]


def _offload(draw: _Draw) -> _Results:
    """The kernels are far quicker than the copies, so a missing wait shows. The second pass reuses the pages."""

    def layers(enabled: bool, x: Tensor) -> Tensor:
        for _ in range(4):
            with offload_activations(x.device, enabled=enabled):
                x = (x + 1).t().sin()
        return x

    inputs = [draw(1031, 1000), draw(1000, 517)]
    found, expected = (
        [y for x in inputs for y in _with_gradients(partial(layers, enabled), [x])]
        for enabled in (True, False)
    )
    return found, expected


def _fp8(draw: _Draw, backend: str) -> _Results:
    """Sizes differ among rows and among blocks, so that a scale in the wrong place shows."""

    def uneven(rows: int) -> Tensor:
        x = draw(rows, 512)
        row, column = (torch.arange(size, device=x.device) for size in x.shape)
        return x * 2 ** ((row[:, None] % 2 + row[:, None] // 128 + column // 128) % 3)

    def linear(backend: Any, x: Tensor, weight: Tensor) -> Tensor:
        layer = tp.ColumnParallelLinear(512, 256, bias=False, group=None, backend=backend, device="meta")
        return torch.func.functional_call(layer, {"weight": weight}, x)

    inputs = [uneven(131), uneven(256)]
    return _with_gradients(partial(linear, backend), inputs), _with_gradients(
        partial(linear, "native"), inputs
    )


def _fused_casts(draw: _Draw, backend: Any) -> _Results:
    inputs = [draw(37, 128), draw(37, 128)]
    placed: dict[str, Any] = {"group": None, "device": inputs[0].device, "dtype": inputs[0].dtype}
    norm = tp.SequenceParallelRMSNorm(128, **placed)
    mlp = MLP(128, 128, activation="silu", gated=True, bias=False, **placed)
    backends.use(mlp, backend)

    def results() -> list[Tensor]:
        out = mlp(norm_and_sum(norm, Unsummed(*inputs), reader=mlp)[0])
        return [out, *torch.autograd.grad(out, [norm.weight, *mlp.parameters()], inputs[0])]

    fused = results()
    for linear in (mlp.up, mlp.down):  # A hook keeps a linear's casts apart.
        linear.register_forward_pre_hook(lambda *_: None)
    return fused, results()


def _collectives(group: Group, device: torch.device) -> _Results:
    size, rank = group.size, group.rank
    table = (torch.arange(size * size * 33, device=device) % 61 + 1).view(size, size, 33).float()
    warm_up(group, device)
    arrived = torch.empty_like(table[rank])
    exchange([(table[rank], (rank + 1) % size)], [(arrived, (rank - 1) % size)], group).wait()
    found = [
        collectives.all_reduce(table[rank].clone(), group).wait(),
        collectives.all_gather(table[rank], group).wait(),
        collectives.reduce_scatter(table[rank], group).wait(),
        collectives.all_to_all(table[rank], group).wait(),
    ]
    expected = [table.sum(0), table.flatten(0, 1), table.sum(0)[rank, None], table[:, rank]]
    return [*found, arrived], [*expected, table[rank - 1]]
