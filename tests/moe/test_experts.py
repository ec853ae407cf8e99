"""`Experts` on every route against a loop over rows in float64, and exact counts of what it launches and keeps."""

import contextlib
import math

import pytest
import torch

import parallel_core as pc
from parallel_core import backends, comm, lora, moe
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.cards import on_device, pretending
from tests.harness.compare import assert_relative
from tests.harness.experts import mlp

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
TOLERANCE = {BF16: 2**-5, FP16: 2**-8, FP32: 2e-5, FP64: 1e-12}
CLAMPED = {"bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 0.5, "swiglu_offset": 1.0}
COUNTS = [0, 19, 1, 0, 6]


def build(dtype, sizes=(16, 32), experts=5, **options):
    torch.manual_seed(0)
    return moe.Experts(*sizes, experts, group=None, dtype=dtype, **options)


def draw(layer, counts, *, tokens):
    """Rows and weights, with 4 rows of NaN past the total; or tokens with two choices, some of which have no row."""
    dtype, total, routing = layer.up_weight.dtype, sum(counts), {}
    shape = ((total + 5) // 2, 2) if tokens else (total + 4,)
    x, weights = (
        torch.randn(shape[0], layer.hidden).to(dtype),
        torch.rand(shape).to(FP64 if dtype == FP64 else FP32),
    )
    if tokens:
        slots = torch.randperm(math.prod(shape)).view(shape)
        routing["slots"] = slots.where(slots < total, -1)
    else:
        x[total:] = weights[total:] = math.nan
    return x.requires_grad_(), {"weights": weights.requires_grad_(), **routing}


def upstream(out):
    return torch.arange(out.numel()).cos().mul(8).round().div(8).view(out.shape).to(out)


def by_loop(layer, x, counts, weights, slots=None):
    """The output, the gradients of the input and the routing weights, and those of the logical tensors."""
    state = {f"e.{name}": w.double().requires_grad_() for name, w in pc.full_state_dict(layer).items()}
    x, weights = (each.detach().double().requires_grad_() for each in (x, weights))
    owners = [expert for expert, count in enumerate(counts) for _ in range(count)]
    rows = torch.arange(len(x))[:, None] if slots is None else slots
    options = {name: getattr(layer, name) for name in ("activation", *list(CLAMPED)[1:])}
    merged = {
        name: w + 2 * state[f"{name[:-6]}lora_B"] @ state[f"{name[:-6]}lora_A"]
        for name, w in state.items()
        if name.endswith("weight") and f"{name[:-6]}lora_A" in state
    }
    out = torch.zeros_like(x).requires_grad_().clone()
    for token, choices in enumerate(rows.tolist()):
        for row, weight in zip(choices, weights[token].reshape(-1), strict=True):
            if 0 <= row < len(owners):
                out[token] += weight * mlp(state | merged, f"e.{owners[row]}", x[token], **options)
    leaves = [x, weights, *state.values()]
    grads = torch.autograd.grad(out, leaves, upstream(out), materialize_grads=True)
    return [out, *grads[:2]], {name[2:]: grad for name, grad in zip(state, grads[2:], strict=True)}


def assert_equals_the_loop(layer, counts=COUNTS, *, tokens, tolerance=None, call=None, after=lambda: None):
    x, routing = draw(layer, counts, tokens=tokens)
    expected, grads = by_loop(layer, x, counts, **routing)
    out = (call or layer)(x, on_device(counts), **routing)
    out.backward(upstream(out))
    after()
    found = [out, x.grad, routing["weights"].grad]
    trained = {name: grad for name, grad in pc.full_grads(layer).items() if grad is not None}
    assert bool(trained) == any(weight.requires_grad for weight in layer.parameters())
    if trained:  # An idle expert's gradient has no size to compare with, so they are joined.
        for kind in {name.split(".", 1)[1] for name in trained}:
            names = [name for name in trained if name.endswith(f".{kind}")]
            found.append(torch.stack([trained[name] for name in names]))
            expected.append(torch.stack([grads[name] for name in names]))
    for actual, wanted in zip(found, expected, strict=True):
        if wanted.any():
            assert_relative(actual, wanted, tolerance or TOLERANCE[x.dtype])
        else:
            assert torch.equal(actual.double(), wanted)


def on(card, triton=False):
    if triton:
        pytest.importorskip("triton")
    return pretending(card, triton=triton)


@pytest.mark.parametrize(
    ("card", "triton", "dtype", "tokens", "options", "by_torch"),
    [
        ("cpu", False, FP64, False, CLAMPED, 0),
        ("cpu", False, FP64, True, {"sizes": (5, 7), "gated": False, "activation": "relu", "bias": True}, 0),
        ("cpu", False, BF16, True, {"activation": "gelu"}, 0),
        ("H100", False, BF16, False, {}, 4),
        ("H100", True, BF16, False, {}, 4),
        ("H100", True, BF16, True, {"bias": True}, 2),
        ("H100", True, BF16, True, {"sizes": (20, 9)}, 0),
        ("H100", True, FP16, False, {"gated": False, "activation": "gelu"}, 0),
        ("A100", True, FP32, True, {"sizes": (37, 18), **CLAMPED}, 0),
        ("MI300", True, FP32, False, {"sizes": (130, 1), "activation": "relu", "bias": True}, 0),
    ],
)
def test_every_route_equals_the_loop(card, triton, dtype, tokens, options, by_torch):
    with on(card, triton) as operators:
        assert_equals_the_loop(build(dtype, **options), tokens=tokens)
    assert card == "cpu" or operators.calls["grouped"] == by_torch


def test_tokens_that_are_columns_of_a_wider_message_take_torchs_kernel():
    layer = build(BF16)

    def call(x, counts, **routing):
        return layer(torch.cat([x, x], 1)[:, : layer.hidden], counts, **routing)

    with on("H100") as operators:
        assert_equals_the_loop(layer, tokens=True, call=call)
    assert operators.calls["grouped"] == 4


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize(("triton", "backend"), [(False, "native"), (True, "native"), (False, "fp8")])
def test_a_rank_with_no_rows_gives_zeros(triton, backend, tokens):
    layer = build(BF16, experts=2, bias=tokens)
    backends.use(layer, backend)
    with on("H100", triton):
        assert_equals_the_loop(layer, [0, 0], tokens=tokens)
        for rows in (0, 3):
            x = torch.ones(rows, 16, dtype=BF16, requires_grad=True)
            slots = {"slots": torch.full((rows, 2), -1)} if tokens else {}
            layer(x, torch.tensor([0, 0]), **slots).sum().backward()
            assert not any(each.grad.any() for each in (x, *layer.parameters()))


@pytest.mark.parametrize(
    ("card", "triton", "dtype", "tokens", "by_torch"),
    [("cpu", False, FP32, True, 0), ("H100", False, BF16, True, 4), ("B200", True, BF16, False, 0)],
)
def test_fp8_experts_are_near_the_loop(card, triton, dtype, tokens, by_torch):
    layer = build(dtype, bias=not by_torch)
    layer.down_weight.detach().mul_(
        2.0 ** (torch.arange(5)[:, None, None] % 2 + torch.arange(16)[:, None] % 3)
    )
    backends.use(layer, "fp8_rowwise")
    with on(card, triton) as operators:
        assert_equals_the_loop(layer, tokens=tokens, tolerance=0.12)
        assert card == "cpu" or (operators.calls["fp8 grouped"], operators.calls["grouped"]) == (by_torch, 0)
    layer.zero_grad()
    with pytest.raises(AssertionError):  # It does round.
        assert_equals_the_loop(layer, tokens=tokens, tolerance=2**-6)


def test_fp8_experts_cast_their_weights_once_for_all_microbatches(monkeypatch):
    layer, heights, cast = build(BF16), [], backends.fp8.fp8.cast
    backends.use(layer, "fp8")
    monkeypatch.setattr(backends.fp8.fp8, "cast", lambda s, *more: heights.append(len(s.x)) or cast(s, *more))
    with backends.reuse_weight_casts(layer):
        for _ in range(2):
            layer.zero_grad()
            assert_equals_the_loop(layer, tokens=True, tolerance=0.12)
    assert [height for height in heights if height >= 5 * 16] == [5 * 64, 5 * 16]
    with pytest.warns(UserWarning, match="multiples of 16"):
        backends.use(odd := build(BF16, (16, 24)), "fp8")
    assert backends.report(odd)[""].startswith("native")


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("change", ["adapters", "frozen", "selective"])
def test_adapted_frozen_and_recomputed_experts_equal_the_loop(change, tokens):
    layer = build(FP64, **CLAMPED)
    if change == "adapters":
        lora.apply(layer, rank=2, alpha=4, targets=["gate", "down"])
        for weight in layer.parameters():
            torch.nn.init.normal_(weight, std=0.2)
    layer.selective = change != "frozen"
    assert_equals_the_loop(layer.requires_grad_(False) if change == "frozen" else layer, tokens=tokens)


@pytest.mark.parametrize(("backend", "deferred"), [("native", False), ("native", True), ("fp8", False)])
def test_it_compiles_whole_and_still_defers(backend, deferred):
    torch.compiler.reset()
    layer = build(FP32, bias=True)
    backends.use(layer, backend)
    layer.selective, queue = deferred, WeightGradQueue(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=deferred)

    def call(x, counts, **routing):
        with queue.collecting() if deferred else contextlib.nullcontext():
            return compiled(x, counts.as_subclass(torch.Tensor), **routing)

    def after():
        assert (len(queue.tasks), layer.up_weight.grad is None) == (2 * deferred, deferred)
        queue.run()

    assert_equals_the_loop(layer, tokens=True, call=call, after=after, tolerance=0.12 * (backend == "fp8"))


@pytest.mark.parametrize("triton", [False, True])
def test_weight_gradients_reach_the_bucket_unrounded_and_with_no_sync(triton):
    layer, counts = build(BF16, experts=3, gated=False, activation="relu"), on_device([9, 0, 7])
    layer.up_weight.detach().copy_(torch.eye(32, 16))
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=None, lr=0.1)
    x, grad = torch.rand(16, 16).bfloat16(), torch.randn(16, 16).bfloat16()
    with on("H100", triton), comm.count_host_syncs() as syncs:
        for _ in range(2):
            layer(x, counts).backward(grad)
    assert triton or not syncs  # The interpreter itself reads tensors.
    found = pc.full_grads(layer)
    assert_relative(found["2.down.weight"][:, :16], 2 * grad[9:].double().t() @ x[9:].double(), 1e-6)
    assert not found["1.down.weight"].any()
    optimizer.close()


@pytest.mark.parametrize("triton", [False, True])
def test_bad_counts_are_refused(triton):
    layer, x = build(FP32, experts=2), torch.ones(3, 16)
    for counts in ([2, 2], [-1, 2], [2**32, 1]):
        with pytest.raises(pc.InputError, match="add up to no more"):
            layer(x, torch.tensor(counts))
        with on("A100", triton), pytest.raises(pc.InputError, match="add up to no more"):
            layer(x, on_device(counts))
    for counts, options, message in [
        ([1, 1, 1], {}, "an integer each"),
        ([1.0, 1.0], {}, "an integer each"),
        ([1, 1], {"weights": torch.ones(3, 1)}, "weights has shape"),
        ([1, 1], {"slots": torch.ones(2, 1).long()}, "slots has shape"),
        ([1, 1], {"num_rows": 2}, "only with slots"),
    ]:
        with pytest.raises(pc.InputError, match=message):
            layer(x, torch.tensor(counts), **options)


def qwen_inputs(layer):
    x = torch.empty(8192, 2048, dtype=BF16, device="meta", requires_grad=True)
    slots, counts = x.new_empty(8192, 8, dtype=torch.int64), x.new_empty(layer.num_experts, dtype=torch.int64)
    return x, counts, {"slots": slots, "weights": slots.float().requires_grad_()}


@pytest.mark.parametrize("bias", [False, True])
def test_launches_do_not_grow_with_the_experts(bias):
    pytest.importorskip("triton")
    from benchmarks.step_traffic import counting

    launches = []
    for experts in (8, 128):
        layer = build(BF16, (2048, 768), experts, bias=bias, device="meta")
        x, counts, routing = qwen_inputs(layer)
        with counting() as traffic, comm.count_host_syncs() as syncs:
            out = layer(x, counts, **routing)
            out.backward(torch.empty_like(out))
        assert not syncs
        launches.append(traffic.launches + traffic.arithmetic)
    assert launches[0] == launches[1]
    assert launches[0]["_grouped_mm"] == (2 if bias else 4)


def test_qwen3s_layer_keeps_no_permuted_rows_and_no_outputs():
    pytest.importorskip("triton")
    from benchmarks.step_traffic import counting

    layer, kept = moe.MoE(2048, 768, 128, 8, group=None, dtype=BF16, device="meta"), set()
    x = torch.empty(8192, 2048, dtype=BF16, device="meta", requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.untyped_storage()), lambda _: None)
    with counting(), hooks:
        layer(x)
    kept -= {weight.untyped_storage() for weight in layer.parameters()}
    *routing, tokens, inner, widened = sorted(storage.nbytes() for storage in kept)
    assert (tokens, inner, widened) == (x.nbytes, 8 * 8192 * 768 * 2, 8 * 8192 * 2 * 768 * 2)
    assert sum(routing) < 15e6
