"""The scales of tensors, rows and blocks, on each card's rules for the FP8 matmul."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import backends, comm
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.cards import pretending

RECIPES = ["fp8", "fp8_rowwise", "fp8_blockwise"]
CARDS = [
    *[(backend, card) for backend in RECIPES for card in ("cpu", "H100")],
    *[("fp8_rowwise", card) for card in ("H100, CUDA 12.8", "B200", "MI300")],
    *[pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in RECIPES],
]


def error(actual, expected):
    return ((actual.double().cpu() - expected).norm() / expected.norm()).item()


def products(layer, x, grad):
    x = x.clone().requires_grad_()
    out = layer(x)
    return out.detach(), *torch.autograd.grad(out, [x, layer.weight], grad)


def exact_products(layer, x, grad):
    weight, x, grad = (each.detach().double().cpu() for each in (layer.weight, x, grad))
    bias = 0 if layer.bias is None else layer.bias.detach().double().cpu()
    return x @ weight.t() + bias, grad @ weight, grad.t() @ x


@pytest.mark.parametrize(("backend", "card"), CARDS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((131, 512, 256), torch.bfloat16), ((32, 128, 512), torch.float32), ((1, 256, 128), torch.float16)],
)
def test_each_product_is_within_its_formats_rounding_of_float64(backend, card, shape, dtype):
    """Rounding to e4m3 has an error of 2.7%, and to e5m2 one of 5.3%. Two factors' errors add in squares."""
    device, (tokens, inputs, outputs) = "cuda" if card == "cuda" else "cpu", shape
    layer = tp.ColumnParallelLinear(inputs, outputs, group=None, backend=backend, device=device, dtype=dtype)
    x, grad = (torch.randn(tokens, width, device=device, dtype=dtype) for width in (inputs, outputs))
    if card == "cuda":
        try:
            backends.report(layer)
        except pc.ConfigError as refusal:
            pytest.skip(str(refusal))
    with nullcontext() if card == "cuda" else pretending(card):
        found = products(layer, x, grad)
    backward = 0.059 if backend == "fp8" else 0.038
    for actual, expected, typical in zip(
        found, exact_products(layer, x, grad), (0.038, backward, backward), strict=True
    ):
        assert actual.dtype == dtype
        assert actual.shape == expected.shape
        assert error(actual, expected) == pytest.approx(typical, rel=0.3 if tokens == 1 else 0.1)


@pytest.mark.parametrize(
    ("backend", "small_token", "small_features"),
    [("fp8", False, False), ("fp8_rowwise", True, False), ("fp8_blockwise", True, True)],
)
def test_finer_scales_save_small_values_beside_large_ones(backend, small_token, small_features):
    layer = tp.RowParallelLinear(256, 128, False, group=None, backend=backend)
    layer.weight.data[:, :128] = 0
    x = torch.randn(2, 256)
    x[0, :128] *= 2**20
    with pretending("H100"):
        found = layer(x).detach()
    expected = F.linear(x.double(), layer.weight.detach().double())
    assert [error(found[row], expected[row]) < 0.06 for row in (1, 0)] == [small_token, small_features]


def test_weights_have_one_scale_for_a_square_where_cublas_reads_those_rightly():
    layer = tp.ColumnParallelLinear(512, 384, False, group=None, backend="fp8_blockwise")
    with pretending("H100") as card:
        products(layer, torch.randn(256, 512), torch.randn(256, 384))
    assert card.calls == {"fp8 block by square": 1, "fp8 block by block": 2}


@pytest.mark.parametrize("card", ["H100, CUDA 12.8", "B200", "MI300"])
def test_block_scales_are_refused_where_torch_has_none(card):
    layer = tp.ColumnParallelLinear(128, 128, group=None, backend="fp8_blockwise")
    with pretending(card), pytest.raises(pc.ConfigError, match=r"block scales.*12\.9.*fp8_rowwise"):
        layer(torch.ones(4, 128))


def test_row_scales_are_refused_where_torch_has_none():
    layer = tp.ColumnParallelLinear(16, 16, group=None, backend="fp8_rowwise")
    with pretending("MI300", fp8_row_outputs=()), pytest.raises(pc.ConfigError, match="for each row"):
        layer(torch.ones(4, 16))


def test_blocks_need_sides_of_128_and_the_report_names_the_recipe():
    with pytest.warns(UserWarning, match="multiples of 128"):
        narrow = tp.ColumnParallelLinear(128, 64, group=None, backend="fp8_blockwise")
    assert backends.report(narrow) == {"": "native: torch matmul"}
    backends.use(narrow, "fp8_rowwise")
    assert backends.report(narrow) == {"": "fp8_rowwise: torch scaled matmul in e4m3fn, torch cast"}


@pytest.mark.parametrize("backend", RECIPES[1:])
def test_an_overflow_reaches_both_gradients(backend):
    layer, grad = tp.RowParallelLinear(128, 256, False, group=None, backend=backend), torch.ones(4, 256)
    grad[1, 2] = torch.inf
    with pretending("H100"):
        _, *grads = products(layer, torch.ones(4, 128), grad)
    assert not any(each.isfinite().all() for each in grads)


@pytest.mark.parametrize(("backend", "card"), [("fp8_rowwise", "B200"), ("fp8_blockwise", "H100")])
def test_gradients_are_written_and_added_to_an_optimizers_bucket(backend, card):
    layer = tp.RowParallelLinear(256, 128, False, group=None, backend=backend, dtype=torch.bfloat16)
    x, grad = (torch.randn(140, width, dtype=torch.bfloat16) for width in (256, 128))
    with pretending(card), comm.count_host_syncs() as syncs:
        once = products(layer, x, grad)[2].double()
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=None, lr=1.0)
    with pretending(card):
        for _ in range(2):
            layer(x).backward(grad)
    assert error(pc.full_grads(layer)["weight"], 2 * once) < 2**-8
    assert not syncs
    optimizer.close()


@pytest.mark.parametrize("backend", RECIPES[1:])
def test_compiled_linears_give_the_same_also_when_they_defer(backend):
    layer = tp.ColumnParallelLinear(256, 128, group=None, backend=backend)
    x, grad, queue = torch.randn(5, 256, requires_grad=True), torch.randn(5, 128), WeightGradQueue(layer)
    with pretending("H100"):
        eager = products(layer, x.detach(), grad)
        with queue.collecting():
            out = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
            out.backward(grad)
        assert layer.weight.grad is None
        queue.run()
    torch.testing.assert_close((out, x.grad, layer.weight.grad), eager, rtol=0, atol=0)
