import pytest
import torch

import parallel_core as pc
from benchmarks.step_traffic import counting
from parallel_core import tensor_parallel as tp
from parallel_core.transformer import Attention, Rotary, Sequences
from parallel_core.transformer.heads import split_heads
from tests.attention.cases import Case
from tests.harness import reference
from tests.harness.compare import assert_exact, assert_local_grads, randomize

BATCH, LENGTH, HIDDEN = 12, 12, 7
CAUSAL = torch.ones(LENGTH, LENGTH).tril().bool()


def check(mesh, *, layout="bshd", split=False, described=None, expected_with=None, heads=5, **options):
    """Compare output and all gradients with the reference, for hidden states in any layout."""
    layer = Attention(
        HIDDEN, heads, head_dim=4, group=mesh.tp, sequence_parallel=split, dtype=torch.float64, **options
    )
    weights = randomize(layer)
    plain = torch.randn(BATCH, LENGTH, HIDDEN, dtype=torch.float64, requires_grad=True)
    theta = layer.rotary and layer.rotary.theta
    expected = reference.attention(weights, plain, heads=heads, theta=theta, **(expected_with or {}))
    upstream = torch.randn_like(expected)
    expected.backward(upstream)

    arrange = {"bshd": lambda t: t, "sbhd": lambda t: t.transpose(0, 1), "thd": lambda t: t.flatten(0, 1)}[
        layout
    ]
    described = {"shape": (BATCH, LENGTH)} | (described or {}) if layout == "thd" else described or {}
    x, group = plain.detach().requires_grad_(), mesh.tp if split else None
    out = tp.gather_tokens(layer(tp.scatter_tokens(arrange(x), group), Sequences(layout, **described)), group)
    out.backward(arrange(upstream))
    assert_exact(out, arrange(expected))
    assert_exact(x.grad, plain.grad)
    assert_local_grads(layer, weights)


@pytest.mark.world(1, 2, 3, 4)
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 5), (10, 5), (4, 1), (7, 1), (4, 2)])
def test_any_heads_equal_plain_torch(mesh, heads, kv_heads, split):
    options = {"heads": heads, "kv_heads": kv_heads, "split": split}
    if kv_heads == 2 and mesh.tp.size == 3:
        with pytest.raises(pc.LayoutError, match="Use tp = 1, 2 or 4"):
            check(mesh, **options)
        return
    check(mesh, **options)
    check(mesh, **options, qk_norm=True, rotary=Rotary(100.0), layout="sbhd")


def masks():
    real = torch.rand(BATCH, LENGTH) < 0.7
    real[0], real[1, :4] = False, False
    prefixes, anything = torch.arange(BATCH), torch.rand(BATCH, 5, LENGTH, LENGTH) < 0.5
    positions, bias = (
        torch.randint(5000, (BATCH, LENGTH)),
        torch.randn(5, LENGTH, LENGTH, dtype=torch.float64),
    )
    prefix = CAUSAL | (torch.arange(LENGTH) < prefixes[:, None, None, None])
    return {
        "none": (True, {}, {}),
        "open": (False, {}, {"allowed": CAUSAL | True}),
        "padding": (True, {"padding_mask": real}, {"allowed": CAUSAL & real[:, None, None]}),
        "open padding": (False, {"padding_mask": real.long()}, {"allowed": real[:, None, None]}),
        "prefix": (
            True,
            {"prefix_lengths": prefixes, "padding_mask": real},
            {"allowed": prefix & real[:, None, None]},
        ),
        "any": (False, {"mask": anything}, {"allowed": anything}),
        "any and causal": (True, {"mask": anything[0, 0]}, {"allowed": anything[0, 0] & CAUSAL}),
        "added": (True, {"mask": bias}, {"bias": bias}),
        "positions": (True, {"positions": positions}, {"positions": positions}),
    }


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("scores", ["fused", "explicit"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("kind", masks())
def test_every_mask_holds_on_every_path(mesh, kind, layout, scores):
    causal, described, expected_with = masks()[kind]
    options = {"causal": causal, "scores": scores, "rotary": Rotary(), "kv_heads": 1}
    check(mesh, layout=layout, split=True, described=described, expected_with=expected_with, **options)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("scores", ["fused", "explicit"])
def test_a_learned_mask_gets_its_whole_gradient(mesh, scores):
    ours, theirs = (
        torch.linspace(0, 9, 720).double().view(5, 12, 12).sin().requires_grad_() for _ in range(2)
    )
    check(mesh, described={"mask": ours}, expected_with={"bias": theirs}, scores=scores)
    assert_exact(ours.grad, theirs.grad)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("scores", ["fused", "explicit"])
@pytest.mark.parametrize("causal", [False, True])
def test_packed_documents_are_attended_one_by_one(mesh, causal, scores):
    options = {"causal": causal, "scores": scores, "rotary": Rotary(), "dtype": torch.float64}
    layer = Attention(8, 2, group=mesh.tp, **options)
    x, packed = (
        torch.randn(14, 8, dtype=torch.float64),
        Sequences("thd", cu_seqlens=torch.tensor([0, 3, 6, 6, 7, 14])),
    )
    out = layer(x, packed)
    assert_exact(out, torch.cat([layer(document[None])[0] for document in x.split([3, 3, 1, 7])]))
    x[:3] += 1
    assert torch.equal(layer(x, packed)[3:], out[3:])


@pytest.mark.parametrize("qk_norm", [False, True])
def test_the_gradient_of_fused_qkv_is_written_once(qk_norm):
    layer = Attention(16, 4, kv_heads=2, rotary=Rotary(), qk_norm=qk_norm, group=None, device="meta")
    with counting() as traffic:
        layer(torch.randn(2, 5, 16, device="meta")).sum().backward()
    assert sum(count for name, count in traffic.launches.items() if "rotate" in name) == 2
    assert not [name for name in traffic.launches if name.endswith(("cat", "norm_forward"))]


def test_heads_that_can_not_be_shared_name_the_sizes_that_work():
    with pytest.raises(
        pc.LayoutError, match=r"3 key/value heads can't be shared by tp=4\. Use tp = 1, 2, 3, 6 or 9"
    ):
        split_heads(9, 3, 4)
    queries, keys = split_heads(9, 3, 6)
    assert [list(heads) for heads in queries] == [[0, 1], [2], [3, 4], [5], [6, 7], [8]]
    assert [list(heads) for heads in keys] == [[0], [0], [1], [1], [2], [2]]


@pytest.mark.parametrize(
    ("shape", "layout", "described", "message"),
    [
        ((6, 8), "bshd", {}, "does not fit"),
        ((6, 8), "thd", {"cu_seqlens": [0, 4]}, "hold 4 tokens"),
        ((6, 8), "thd", {"cu_seqlens": [0, 4, 2, 6]}, "never fall"),
        ((6, 8), "thd", {"cu_seqlens": [0, 4, 6], "mask": torch.ones(6, 6).bool()}, "one length"),
        ((2, 3, 8), "bshd", {"cu_seqlens": [0, 6]}, "Use layout 'thd'"),
        ((2, 3, 8), "sbhd", {"padding_mask": torch.ones(2, 3)}, r"tokens have \(3, 2\)"),
        ((2, 3, 8), "bshd", {"mask": torch.ones(3, 3).long()}, "boolean"),
        ((2, 3, 8), "bshd", {"mask": torch.ones(2, 3).bool()}, "does not broadcast"),
        ((2, 3, 8), "bshd", {"prefix_lengths": torch.ones(3).long()}, "2 sequences"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(shape, layout, described, message):
    with pytest.raises(pc.InputError, match=message):
        Attention(8, 2, group=None)(torch.ones(shape), Sequences(layout, **described))


def test_casting_to_bf16_does_not_degrade_the_angles():
    layer = Attention(8, 2, rotary=Rotary(), group=None).bfloat16()
    cos, _ = layer.rotary.tables(torch.tensor([100_001]), 4, torch.bfloat16)
    assert cos.dtype == torch.float32
    assert torch.equal(cos[0], torch.tensor([100_001, 1000.01], dtype=torch.float64).cos().float())


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_the_layer_passes_on_its_window_cap_sinks_and_value_width(mesh, layout):
    options = {
        "window": 4,
        "softcap": 1.5,
        "sinks": True,
        "value_dim": 24,
        "scale": 0.3,
        "dtype": torch.float64,
    }
    biases = {"qkv_bias": False, "out_bias": False}
    layer = Attention(7, 6, kv_heads=2, head_dim=16, rotary=Rotary(), group=mesh.tp, **options, **biases)
    weights, case = randomize(layer), Case(window=4, extra="all")
    x = torch.randn(3, 21, 7, dtype=torch.float64)
    q, k, v = (
        (x.flatten(0, 1) @ weights[f"{name}.weight"].T).unflatten(1, (heads, -1))
        for name, heads in {"q": 6, "k": 2, "v": 2}.items()
    )
    angles = (case.place[:, None] * 10_000 ** -(torch.arange(8).double() / 8))[:, None]
    q, k = (
        torch.complex(*part.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles) for part in (q, k)
    )
    q, k = (torch.cat([part.real, part.imag], -1) for part in (q, k))
    expected = case.reference(q, k, v, weights["sinks"], None).flatten(1) @ weights["out.weight"].T
    expected.square().sum().backward()

    arrange = (lambda t: t) if layout == "bshd" else (lambda t: t.transpose(0, 1))
    out = arrange(layer(arrange(x), Sequences(layout)))
    out.square().sum().backward()
    assert_exact(out.flatten(0, 1), expected)
    assert_local_grads(layer, weights)
