"""The options that today's models need of `Attention`, against each document alone in plain float64 torch."""

import math
import os

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import tensor_parallel as tp
from parallel_core.comm.collectives import all_reduce
from parallel_core.transformer import Attention, Rotary, Sequences, SplitSequences
from tests.harness.compare import assert_exact, assert_local_grads, randomize

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
LENGTHS, HIDDEN, WIDTH = [13, 1, 6, 4], 7, 8
LONG = Rotary(
    50.0,
    scaling="longrope",
    factor=4.0,
    original_length=6,
    fraction=0.5,
    short_factors=[1, 1.5],
    long_factors=[2, 7],
)
NORM = {"qk_norm": True, "qk_norm_eps": 0.1}
OPTIONS = {
    "qwen3-next": {
        "rotary": Rotary(50.0, fraction=0.25),
        "output_gate": True,
        "qk_norm_gain": "one_plus_weight",
        **NORM,
    },
    "glm": {"rotary": Rotary(50.0, fraction=0.5, interleaved=True), **NORM},
    "olmo": {"rotary": Rotary(50.0), "qk_norm_over": "all_heads", "window": 3, **NORM},
    "llama4": {
        "rotary": Rotary(50.0, interleaved=True, magnitude=1.5),
        **{"qk_norm_gain": "none", "qk_norm_after_rotary": True, "chunk": 5, **NORM},
    },
    "no rotary": {"position_scale": 0.5, "position_scale_length": 3, "output_gate": True, "value_dim": 3},
    "late weights": {
        "rotary": LONG,
        "qk_norm_after_rotary": True,
        "qk_norm_over": "all_heads",
        "qk_norm_gain": "one_plus_weight",
        **NORM,
    },
    "gemma and gpt-oss": {"rotary": LONG, "window": 4, "softcap": 1.5, "sinks": True},
}


def turned(x, rotary):
    pairs, length = int(WIDTH * rotary.fraction) // 2, len(x)
    frequencies, size = rotary.theta ** -(torch.arange(pairs).double() / pairs), rotary.magnitude or 1
    if rotary is LONG:
        frequencies = frequencies / torch.tensor([2, 7] if length > 6 else [1, 1.5])
        size = math.sqrt(1 + math.log(4) / math.log(6))
    angles, out = torch.arange(length)[:, None, None] * frequencies, x.clone()
    first, second = (
        torch.arange(2 * pairs).view(-1, 2).T if rotary.interleaved else torch.arange(2 * pairs).view(2, -1)
    )
    product = torch.complex(x[..., first], x[..., second]) * size * torch.exp(1j * angles)
    out[..., first], out[..., second] = product.real, product.imag
    return out


def one_document(weights, x, heads, kv_heads, options):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normed(name, x):
        flat = x.flatten(1) if options.get("qk_norm_over") == "all_heads" else x
        gain = weights.get(f"{name}_norm.weight", 1) + (options.get("qk_norm_gain") == "one_plus_weight")
        return (flat * (flat.square().mean(-1, keepdim=True) + 0.1).rsqrt() * gain).view(x.shape)

    def prepared(name, count):
        steps = [lambda x: normed(name, x)] * ("qk_norm" in options)
        steps += [lambda x: turned(x, options["rotary"])] * ("rotary" in options)
        out = linear(name, x).unflatten(1, (count, -1))
        for step in reversed(steps) if "qk_norm_after_rotary" in options else steps:
            out = step(out)
        return out

    place, v = torch.arange(len(x)), linear("v", x).unflatten(1, (kv_heads, -1))
    q = (
        prepared("q", heads)
        * (1 + options.get("position_scale", 0) * ((place + 1) // 3).double().log1p())[:, None, None]
    )
    k, v = (part.repeat_interleave(heads // kv_heads, 1) for part in (prepared("k", kv_heads), v))
    scores, behind, chunks = (
        torch.einsum("qhd,khd->hqk", q, k) / WIDTH**0.5,
        place[:, None] - place,
        place // options.get("chunk", 99),
    )
    scores = 1.5 * (scores / 1.5).tanh() if "softcap" in options else scores
    seen = scores.exp() * ((behind >= 0) & (behind < options.get("window", 99)) & (chunks[:, None] == chunks))
    total = seen.sum(-1, keepdim=True) + (weights["sinks"].exp()[:, None, None] if "sinks" in options else 0)
    out = torch.einsum("hqk,khd->qhd", seen / total, v).flatten(1)
    return linear("out", out * linear("gate", x).sigmoid() if "output_gate" in options else out)


def check(name, heads, kv_heads, *, group=None, cp_group=None, method=None, wrap=lambda layer: layer):
    sizes = {"kv_heads": kv_heads, "head_dim": WIDTH, "dtype": torch.float64}
    layer = Attention(HIDDEN, heads, group=group, sequence_parallel=True, **sizes, **OPTIONS[name])
    weights, plain = (
        randomize(layer),
        torch.randn(sum(LENGTHS), HIDDEN, dtype=torch.float64, requires_grad=True),
    )
    expected = torch.cat(
        [one_document(weights, x, heads, kv_heads, OPTIONS[name]) for x in plain.split(LENGTHS)]
    )
    expected.sin().sum().backward()
    x, sequences = plain.detach().requires_grad_(), Sequences("thd", cu_seqlens=[0, 13, 14, 20, 24])
    if method:
        sequences = SplitSequences(sequences, group=cp_group, method=method)
        out = sequences.split.gather(wrap(layer)(sequences.split.shard(x), sequences))
    else:
        out = tp.gather_tokens(wrap(layer)(tp.scatter_tokens(x, group), sequences), group)
    out.sin().sum().backward()
    for tensor in (x, *layer.parameters()) if method else ():
        all_reduce(tensor.grad, cp_group).wait()
    assert_exact(out, expected)
    assert_exact(x.grad, plain.grad)
    assert_local_grads(layer, weights)


def recomputed(layer):
    return lambda *arguments: checkpoint(layer, *arguments, use_reentrant=False)


@pytest.mark.world(1, 2, 4)
@pytest.mark.parametrize("name", OPTIONS)
def test_uneven_and_copied_heads_equal_plain_torch(mesh, name):
    check(name, 5, 5, group=mesh.tp)
    check(name, 6, 2 if WORLD == 4 else 1, group=mesh.tp, wrap=recomputed)


@pytest.mark.world(2)
@pytest.mark.parametrize("method", ["ring", "all_to_all"])
def test_context_parallelism_equals_plain_torch(make_mesh, method):
    group = make_mesh(cp=2).cp
    for name in OPTIONS:
        check(name, 6, 2, cp_group=group, method=method)


@pytest.mark.parametrize("name", ["qwen3-next", "llama4", "late weights"])
def test_one_compiled_graph_equals_plain_torch(name):
    check(name, 4, 2, wrap=lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True))


def test_padding_and_other_rows_do_not_choose_longropes_factors():
    layer = Attention(HIDDEN, 2, head_dim=WIDTH, rotary=LONG, group=None, dtype=torch.float64)
    x, real = torch.randn(2, 9, HIDDEN, dtype=torch.float64), torch.arange(9) < torch.tensor([[6], [7]])
    out = layer(x, Sequences(padding_mask=real))
    for row, length in enumerate((6, 7)):
        assert_exact(
            out[row, :length],
            one_document(dict(pc.full_state_dict(layer)), x[row, :length], 2, 2, {"rotary": LONG}),
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"chunk": 4, "window": 4}, "no window"),
        (lambda: {"chunk": 4, "causal": False}, "causal"),
        (lambda: {"qk_norm_gain": "zero"}, "one_plus_weight"),
        (lambda: {"cross": True, "output_gate": True}, "no output_gate"),
        (lambda: {"position_scale": -1.0}, "from 0 up"),
        (lambda: {"rotary": Rotary(fraction=0.25)}, "fraction=0.25 must be even"),
        (lambda: {"rotary": LONG}, "but 1 pairs"),
        (lambda: {"rotary": Rotary(long_factors=[1.0])}, "no other scaling"),
        (lambda: {"rotary": Rotary(truncate=False)}, "truncate"),
    ],
)
def test_options_that_do_not_fit_are_refused(make, message):
    with pytest.raises(pc.ConfigError, match=message):
        Attention(8, 2, group=None, **make())


def test_an_export_of_longrope_refuses_documents_in_a_dense_mask():
    layer = Attention(HIDDEN, 2, head_dim=WIDTH, rotary=LONG, group=None)

    class Masked(torch.nn.Sequential):
        def forward(self, x, mask):
            return self[0](x, Sequences(mask=mask))

    with pytest.raises(pc.ConfigError, match="with no position_ids"):
        torch.export.export(Masked(layer), (torch.ones(1, 3, HIDDEN), torch.ones(3, 3).bool()))


@pytest.mark.parametrize("described", [{"prefix_lengths": [1]}, {"mask": torch.ones(3, 3).bool()}])
def test_chunks_refuse_prefixes_and_dense_masks(described):
    with pytest.raises(pc.InputError, match="Chunked attention takes no"):
        Attention(8, 2, chunk=2, group=None)(torch.ones(1, 3, 8), Sequences(**described))
