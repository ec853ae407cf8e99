"""The options and edges of the norms, activations, RoPE, dropout and softmax."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import parallel_kernels as kernels
from parallel_kernels import blocks as twin_blocks
from parallel_kernels.hashing import mix64
from tests.kernels.cases import reference_mask, reference_rope, reference_softmax, splitmix
from tests.kernels.compare import assert_close, assert_matches, output_grads, randn


@pytest.fixture(params=["whole", "blocks"])
def blocks(request, device, monkeypatch):
    """The twins also in blocks, so small that they cut several dimensions."""
    if request.param == "blocks":
        if kernels.backend_for(torch.empty(0, device=device)) != "torch":
            pytest.skip("only the twins work in blocks")
        monkeypatch.setattr(twin_blocks, "_ELEMENTS_PER_THREAD", 12 // torch.get_num_threads())
        monkeypatch.setattr(twin_blocks, "_DEVICE_ELEMENTS", 12)


def side_by_side(parts, dim):
    """Whether the parts are, in order, all of one contiguous buffer."""
    joined = torch.cat(parts, dim)
    same_buffer = len({part.untyped_storage().data_ptr() for part in parts}) == 1
    return same_buffer and torch.equal(parts[0].as_strided(joined.shape, joined.stride()), joined)


def test_norms_without_parameters(device):
    x = [randn(2, 3, 20, device=device)]
    assert_matches(
        lambda x: kernels.layer_norm(x, None, None, 0.1), lambda x: F.layer_norm(x, [20], eps=0.1), x
    )
    assert_matches(lambda x: kernels.rms_norm(x, None, 0.1), lambda x: F.rms_norm(x, [20], eps=0.1), x)


def test_an_fp32_residual_and_weight_with_a_bf16_branch(device):
    inputs = [
        randn(3, 20, device=device, dtype=torch.bfloat16),
        randn(3, 20, device=device),
        randn(20, device=device),
    ]
    assert kernels.rms_norm(inputs[0], inputs[2], 0.1).dtype == torch.bfloat16
    normed, summed = kernels.add_rms_norm(*inputs, 0.1)
    assert torch.equal(summed, inputs[0] + inputs[1])
    assert_close(normed, F.rms_norm(summed, [20], inputs[2], 0.1), dtype=torch.float32)
    assert_matches(
        partial(kernels.add_rms_norm, eps=0.1),
        lambda x, r, w: (F.rms_norm(x + r, [20], w, 0.1), x + r),
        inputs,
    )


@pytest.mark.parametrize("width", [300, 17_000])
def test_a_large_mean_does_not_cancel_the_variance(device, width):
    x = (torch.randn(2, width) + 50).to(device)
    assert_close(kernels.layer_norm(x, None, None, 1e-5), F.layer_norm(x.double(), [width]))


def test_the_gradient_of_a_residual_beside_a_norm_is_kept(device):
    inputs = [randn(3, 20, device=device), randn(3, 20, device=device)]
    assert_matches(
        lambda r, h: r + kernels.rms_norm(h, None, 0.1), lambda r, h: r + F.rms_norm(h, [20], eps=0.1), inputs
    )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelus_at_large_inputs_too(device, approximate):
    x = torch.tensor([-60.0, -9, -2, 0, 0.5, 3, 9, 60], device=device, requires_grad=True)
    gelu = partial(F.gelu, approximate=approximate)
    assert_matches(lambda x: kernels.bias_gelu(x, None, approximate=approximate), gelu, [x])
    assert_matches(lambda x: kernels.geglu(x, x, approximate=approximate), lambda x: gelu(x) * x, [x / 10])


def test_a_clamped_swiglu_keeps_nans_and_has_a_gradient_at_its_limit(device):
    gate = torch.tensor([7.0, 8, -8, torch.nan, 1], device=device, requires_grad=True)
    up = torch.tensor([-7.0, 8, -8, 1, torch.nan], device=device, requires_grad=True)
    out = kernels.swiglu(gate, up, limit=7)
    assert out.isnan().tolist() == [False, False, False, True, True]
    moved = [(grad[:3] != 0).tolist() for grad in torch.autograd.grad(out.sum(), [gate, up])]
    assert moved == [[True, False, True], [True, False, False]]


def test_gate_and_up_gradients_share_one_buffer(device):
    halves = randn(2, 3, 10, device=device).chunk(2, -1)
    assert side_by_side(torch.autograd.grad(kernels.swiglu(*halves).sum(), halves), -1)


@pytest.mark.parametrize(
    ("leading", "table"), [((5, 2), (5, 1)), ((2, 5), (5,)), ((7,), (7,)), ((), ()), ((2, 3, 2), (2, 1, 2))]
)
@pytest.mark.parametrize(("heads", "dim", "pairs"), [((3, 1, 1), 10, 3), ((18, 3, 3), 80, 40)])
def test_rope_on_fused_qkv_in_every_layout(device, blocks, leading, table, heads, dim, pairs):
    fused = randn(*leading, sum(heads), dim, device=device)
    cos, sin = torch.randn(2, *table, pairs).to(device)
    assert_matches(
        lambda x: kernels.rope(*x.split(heads, -2), cos, sin),
        lambda x: reference_rope(*x.split(heads, -2), cos, sin),
        [fused],
    )
    parts = fused.split(heads, -2)
    outputs = kernels.rope(*parts, cos, sin)
    assert side_by_side(outputs, -2)
    assert side_by_side(torch.autograd.grad(outputs, parts, output_grads(outputs)), -2)


def test_mix64_is_splitmix64():
    values = [0, 1, -1, 2**63 - 1, -(2**63), 0x9E3779B97F4A7C15 - 2**64]
    x = torch.tensor(values)
    mixed = [value % 2**64 for value in mix64(x).tolist()]
    assert mixed == [splitmix(value) for value in values]
    assert mixed[-1] == 0xE220A8397B1DCDAF  # The generator's first output from seed 0.
    assert x.tolist() == values


@pytest.mark.parametrize("key", [0, 1, -1, 2**31, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("offset", [0, 1, 6, 2**35 + 3])
def test_the_dropout_mask_is_the_documented_function(device, key, offset):
    row_keys = torch.tensor([[0], [-(2**62)], [2**40]], device=device)
    kept = kernels.dropout(torch.ones(3, 2, 21, device=device), 0.5, row_keys, key=key, first_feature=offset)
    assert torch.equal(kept, 2.0 * reference_mask(row_keys.expand(3, 2), 21, 0.5, key, offset))


@pytest.mark.parametrize("p", [0.0, 1.0])
def test_dropout_of_nothing_and_of_everything(device, p):
    inputs, keys = [randn(3, 9, device=device), randn(9, device=device)], torch.arange(3, device=device)
    assert_matches(
        lambda x, b: kernels.dropout(x, p, keys, key=3, bias=b), lambda x, b: (x + b) * (1 - p), inputs
    )


def test_dropout_masks_have_the_rate_and_no_correlation():
    p, size = 0.1, 1024
    masks = [kernels.dropout(torch.ones(size, size), p, torch.arange(size), key=key) == 0 for key in (0, 1)]
    first, second = ((mask.double() - p) / math.sqrt(p * (1 - p)) for mask in masks)
    others = [1, second, second.roll(1, 0), second.roll(-1, 0), first.roll(1, 0), first.T.triu(1)]
    for other in [*others, *(first.roll(shift, 1) for shift in (1, 2, 3, 4))]:
        assert abs((first * other).mean()) < 4 / size


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("shape", "mask_shape", "bias_shape"),
    [
        ((2, 3, 4, 37), (2, 1, 1, 37), (3, 4, 37)),
        ((2, 6, 3), (6, 1), (3,)),
        ((2, 2, 2, 3, 5), (2, 1, 1, 3, 5), ()),
    ],
)
def test_softmax_broadcasts_its_mask_and_bias(device, blocks, causal, shape, mask_shape, bias_shape):
    options = {"mask": torch.rand(mask_shape).to(device) < 0.7, "scale": 0.3, "causal": causal}
    inputs = [randn(*shape, device=device), randn(*bias_shape, device=device)]
    assert_matches(
        lambda x, b: kernels.masked_softmax(x, bias=b, **options) + b,
        lambda x, b: reference_softmax(x, bias=b, **options) + b,
        inputs,
    )


@pytest.mark.parametrize("keys", [5, 16_400])
def test_a_row_with_no_key_is_exactly_zero(device, keys):
    scores = randn(3, keys, device=device)
    mask, bias = torch.ones_like(scores, dtype=torch.bool), torch.zeros_like(scores)
    mask[0], mask[2, :-1], bias[1] = False, False, -math.inf
    probs = kernels.masked_softmax(scores.where(mask, math.nan), mask, bias=bias)
    (grad,) = torch.autograd.grad(probs, scores, torch.randn_like(probs))
    assert not probs[:2].any()
    assert not grad[:2].any()
    assert probs[2, -1] == 1
