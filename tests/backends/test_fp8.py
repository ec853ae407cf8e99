"""Native FP8 linears, on torch's scaled matmul."""

import pydoc_data.topics
import warnings
from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import backends, comm, models
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.backends import fp8
from parallel_core.data_parallel import DistributedOptimizer
from tests.backends.small import GPT, LLAMA, backward, distance, grads
from tests.harness.cards import pretending
from tests.harness.compare import assert_relative


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return request.param


def rounded(x, mantissa_bits):
    """Each element to the nearest even with so many bits, whatever its size."""
    fraction, exponent = torch.frexp(x.detach().double().cpu())
    return (fraction * 2 ** (mantissa_bits + 1)).round() * 2.0 ** (exponent.double() - mantissa_bits - 1)


@pytest.mark.parametrize("kind", [tp.ColumnParallelLinear, tp.RowParallelLinear])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 8e-3)])
def test_products_are_those_of_e4m3_factors_and_e5m2_gradients(device, kind, dtype, tolerance):
    layer = kind(32, 48, group=None, backend="fp8", device=device, dtype=dtype)
    x = (1e3 * torch.randn(21, 32, device=device, dtype=dtype)).requires_grad_()
    layer.bias.data *= 1e3
    grad = 1e-9 * torch.randn(21, 48, device=device, dtype=dtype)
    out = layer(x)
    out.backward(grad)
    inputs, weight, upstream = rounded(x, 3), rounded(layer.weight, 3), rounded(grad, 2)
    assert_relative(out.cpu(), inputs @ weight.t() + layer.bias.cpu(), tolerance)
    assert_relative(x.grad.cpu(), upstream @ weight, tolerance)
    assert_relative(layer.weight.grad.cpu(), upstream.t() @ inputs, tolerance)
    assert layer(x[:0]).shape == (0, 48)


def test_an_overflow_reaches_the_gradients_so_that_a_loss_scaler_sees_it(device):
    layer = tp.RowParallelLinear(16, 16, False, group=None, backend="fp8", device=device)
    grad = torch.ones(4, 16, device=device)
    grad[1, 2] = torch.inf
    layer(torch.ones(4, 16, device=device)).backward(grad)
    assert not layer.weight.grad.isfinite().all()


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("autocast", [False, True])
def test_recompute_gives_the_same_gradients(recompute, autocast):
    with torch.autocast("cpu", enabled=autocast):
        plain, again = (
            grads(models.build(GPT, backend="fp8", recompute=mode)) for mode in ("none", recompute)
        )
    assert distance(again, plain) == 0


def test_gradients_that_are_put_off_or_go_to_the_optimizer_are_the_same():
    plain, deferred, owned = (models.build(LLAMA, backend="fp8") for _ in range(3))
    queue, optimizer = WeightGradQueue(), DistributedOptimizer(owned, torch.optim.SGD, mesh=None, lr=1.0)
    for seed in range(2):
        backward(plain, seed)
        backward(owned, seed)
        with queue.collecting():
            backward(deferred, seed)
    assert len(queue.tasks) == 8
    queue.run()
    assert distance(pc.full_grads(deferred), pc.full_grads(plain)) < 1e-6
    optimizer.step()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    assert distance(pc.full_state_dict(owned), pc.full_state_dict(plain)) < 1e-6


@pytest.mark.world(2)
@pytest.mark.parametrize("overlap", [False, True])
def test_the_layout_matters_far_less_than_fp8_does(mesh, overlap):
    split = models.build(GPT, mesh=mesh, backend="fp8", overlap_gather=overlap, overlap_scatter=overlap)
    alone = grads(models.build(GPT, backend="fp8"))
    assert distance(grads(split), alone) < distance(grads(models.build(GPT)), alone) / 5


def test_it_compiles_whole_and_never_stalls_the_host():
    layer = tp.ColumnParallelLinear(32, 16, group=None, backend="fp8")
    x = torch.randn(5, 32, requires_grad=True)

    def results(call):
        out = call(x)
        return out, torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])

    compiled = results(torch.compile(layer, backend="aot_eager", fullgraph=True))
    with comm.count_host_syncs() as syncs:
        eager = results(layer)
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)
    assert not syncs


def test_unfit_shapes_fall_back_with_one_warning_and_are_reported():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = models.build(replace(LLAMA, layers=2, ffn_hidden=20), backend="fp8")
        backward(model)
    assert len(caught) == 1
    assert "multiples of 16, so 4 linear(s)" in str(caught[0].message)
    found = backends.report(model)
    assert found["layers.1.attention.qkv"] == "fp8: torch scaled matmul in e4m3fn and e5m2, torch cast"
    assert found["layers.1.mlp.up"] == found["head"] == "native: torch matmul"
    assert found["norm"] == "native: torch kernel"
    with pytest.warns(UserWarning, match="4 linear"):
        backends.use(model, "fp8")
    assert backends.report(model) == found
    backends.use(model, "native")
    assert all(text.startswith("native") for text in backends.report(model).values())


def test_routed_experts_are_reported():
    experts = models.MoEConfig(num_experts=2, top_k=1, shared_ffn_hidden=16)
    found = backends.report(models.build(replace(LLAMA, moe=experts), backend="fp8"))
    assert found["layers.0.mlp.experts"] == "fp8: scales by row, torch matmul for each expert"
    assert found["layers.0.mlp.shared.up"].startswith("fp8")


def test_formats_follow_the_gpu():
    def formats(card):
        with pretending(card):
            return fp8.formats(torch.device("cpu"))

    assert formats("MI300") == (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    assert formats("H100") == (torch.float8_e4m3fn, torch.float8_e5m2)
    with pytest.raises(pc.ConfigError, match=r"A100.* has no FP8"):
        formats("A100")


def test_bad_choices_are_named():
    with pytest.raises(pc.ConfigError, match=r"backend='fp4'.*'fp8'"):
        models.build(LLAMA, backend="fp4")
    with pytest.raises(pc.ConfigError, match="float64"):
        backward(models.build(LLAMA, backend="fp8", dtype=torch.float64))


def test_200_steps_end_within_2_percent_of_bf16(device):
    text = "".join(pydoc_data.topics.topics[name] for name in sorted(pydoc_data.topics.topics))
    tokens = torch.tensor(list(" ".join(text.upper().split()).encode("ascii", "ignore")[:100_000])) % 64

    def losses(backend):
        model, found = models.build(LLAMA, backend=backend, device=device), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
        starts = torch.randint(len(tokens) - 33, (200, 4, 1), generator=torch.Generator().manual_seed(0))
        for batch in tokens[starts + torch.arange(33)].to(device):
            with torch.autocast(device, torch.bfloat16):
                loss = model(batch[:, :-1], targets=batch[:, 1:]).loss_sum / 128
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found[0], sum(found[-20:]) / 20

    (first, bf16), (_, eight) = losses("native"), losses("fp8")
    print(f"first loss {first:.4f}; mean of the last 20: bf16 {bf16:.4f}, FP8 {eight:.4f}")
    assert bf16 < 0.65 * first
    assert 0 < abs(eight - bf16) < 0.02 * bf16


def test_a_compiled_linear_defers_its_gradient_in_fp8():
    layer = tp.ColumnParallelLinear(32, 16, bias=False, group=None, backend="fp8")
    x, upstream, queue = torch.randn(16, 32), torch.randn(16, 16), WeightGradQueue(layer)
    (eager,) = torch.autograd.grad(layer(x), layer.weight, upstream)
    with queue.collecting():
        torch.compile(layer, backend="aot_eager", fullgraph=True)(x).backward(upstream)
    assert layer.weight.grad is None
    queue.run()
    assert not torch.allclose(eager, upstream.T @ x, atol=1e-2)
    assert torch.equal(layer.weight.grad, eager)
