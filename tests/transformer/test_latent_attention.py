import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import parallel_core as pc
from parallel_core import comm, models, testing
from parallel_core import tensor_parallel as tp
from parallel_core.attention import Cache
from parallel_core.transformer import LatentAttention, Rotary, Sequences, SplitSequences
from tests.harness import reference
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact, assert_local_grads, assert_relative, randomize

HIDDEN, HEADS, THETA, DOCUMENTS = 19, 5, 50.0, [7, 1, 16]
SIZES = {"kv_rank": 3, "rotary_dim": 4, "value_dim": 5}
PUBLISHED = {"kv_rank": 512, "head_dim": 192, "rotary_dim": 64, "value_dim": 128}


def make(group, **options):
    usual = {**SIZES, "head_dim": 10, "rotary": Rotary(THETA), "dtype": torch.float64}
    return LatentAttention(HIDDEN, HEADS, group=group, **usual | options)


def plain(weights, x):
    """One document, as the paper writes it."""

    def heads(y):
        return y.unflatten(-1, (HEADS, -1)).transpose(0, 1)

    def turned(y):
        return reference.rotate(y[None], torch.arange(len(x))[None], THETA)[0]

    source = x
    if "q_down.weight" in weights:
        source = reference.norm(weights, "q_norm", reference.linear(weights, "q_down", x), 1e-6)
    q, q_position = heads(reference.linear(weights, "q", source)).split([6, 4], -1)
    latent, k_position = reference.linear(weights, "kv_down", x).split([3, 4], -1)
    latent = reference.norm(weights, "kv_norm", latent, 1e-6)
    k, v = (heads(reference.linear(weights, name, latent)) for name in "kv")
    scores = (q @ k.mT + turned(q_position) @ turned(k_position[None]).mT) / 10**0.5
    scores = scores.masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), -torch.inf)
    return reference.linear(weights, "out", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))


def check(layer, run):
    weights = randomize(layer)
    x, upstream = torch.randn(2, sum(DOCUMENTS), HIDDEN, dtype=torch.float64)
    theirs, ours = x.clone().requires_grad_(), x.clone().requires_grad_()
    expected = torch.cat([plain(weights, document) for document in theirs.split(DOCUMENTS)])
    expected.backward(upstream)
    out = run(ours, Sequences("thd", cu_seqlens=[0, 7, 8, 24]))
    out.backward(upstream)
    assert_exact(out, expected)
    assert_exact(ours.grad, theirs.grad)
    return weights


@pytest.mark.world(1, 3)
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("q_rank", [None, 6])
def test_packed_documents_equal_plain_torch(mesh, q_rank, split):
    layer = make(mesh.tp, q_rank=q_rank, sequence_parallel=split, down_bias=True, out_bias=True)
    group = mesh.tp if split else None
    weights = check(
        layer, lambda x, packed: tp.gather_tokens(layer(tp.scatter_tokens(x, group), packed), group)
    )
    assert_local_grads(layer, weights)


@pytest.mark.world(2)
@pytest.mark.parametrize("method", ["ring", "all_to_all"])
def test_split_sequences_equal_plain_torch(mesh, method):
    layer, group = make(None, q_rank=6), mesh.tp

    def run(x, packed):
        mine = SplitSequences(packed, group=group, method=method)
        return mine.split.gather(layer(mine.split.shard(tp.sum_grads(x, group)), mine))

    weights = check(layer, run)
    for parameter in layer.parameters():
        parameter.grad = tp.sum_partials(parameter.grad, group)
    assert_local_grads(layer, weights)


def test_it_compiles_as_one_graph():
    layer = make(None, q_rank=6)
    assert_local_grads(layer, check(layer, torch.compile(layer, backend="aot_eager", fullgraph=True)))


@pytest.mark.world(2)
def test_sequence_parallelism_gathers_only_the_latents(mesh):
    torch.manual_seed(mesh.tp.rank)
    layer = make(mesh.tp, q_rank=6, sequence_parallel=True)
    testing.assert_copies_equal(layer, mesh=mesh)
    with comm.trace() as trace:
        layer(torch.zeros(12, HIDDEN, dtype=torch.float64), Sequences("thd"))
    assert (
        sum(event.bytes_sent for event in trace.events if event.kind == "all_gather") == 12 * (6 + 3 + 4) * 8
    )


def decoder(mesh=None, *, dtype=torch.float64, options=SIZES | {"q_rank": 6}, dropout=0.0, **built):
    config = models.DecoderConfig(
        **{"vocab_size": 37, "hidden": 16, "layers": 2, "heads": 4, "head_dim": 10, "ffn_hidden": 8},
        layer_specs=[models.LayerSpec(mixer="latent_attention", mixer_options=options)],
        init_std=0.3,
        attention_dropout=dropout,
    )
    return models.build(config, mesh=mesh, dtype=dtype, **built)


@pytest.mark.world(4)
@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recompute_dropout_and_the_split_backward_equal_one_process(recompute):
    ids = torch.randint(37, (4, 7))
    rows = [
        {"input_ids": ids[i : i + 1], "targets": ids[i : i + 1], "sample_ids": torch.tensor([i])}
        for i in range(4)
    ]
    mesh = pc.init_mesh(tp=2, pp=2)
    testing.assert_matches_single_process(
        lambda mesh: decoder(mesh, dropout=0.2, recompute=recompute, schedule="zero_bubble"), rows, mesh=mesh
    )
    mesh.close()


def generated(model, **options):
    ids, real = torch.arange(15).view(3, 5), torch.arange(5) >= torch.tensor([0, 3, 1])[:, None]
    return models.generate(model, ids, attention_mask=real, max_new_tokens=4, log_probs=True, **options)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("hooked", [False, True])
def test_decoding_equals_the_whole_pass(mesh, hooked):
    model = decoder(mesh)
    if hooked:
        model.layers["0"].attention.kv.register_forward_hook(lambda module, inputs, out: out.tanh())
    assert_exact(*(tuple(generated(model, use_cache=cached)) for cached in (True, False)))


class Flops(TorchDispatchMode):
    """torch's own counter hooks every module, and a layer would then not go around any."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=out)
        return out


@torch.no_grad()
def test_the_cache_holds_latents_and_a_step_expands_none():
    layer, cache, rows = make(None, scores="explicit"), Cache(2, 50, None, 40), 2

    def step(new):
        x = torch.randn(rows * new, HIDDEN, dtype=torch.float64)
        with Flops() as counter:
            layer(x, Sequences("thd", shape=(rows, new), _cache=cache))
        cache._advance(1)
        return counter.total

    assert step(40) == rows * layer.flops(40)
    assert -step(1) + step(1) == rows * HEADS * 2 * 2 * (3 + 4)  # One more key, for scores and for values.
    assert [buffer.shape for buffer in cache.entry(layer, list)] == [(rows, 50, 1, 3 + 4)]


@pytest.mark.parametrize(("card", "kernel"), [("A100", "flash"), ("H100", "cudnn"), ("MI300", "flash")])
def test_the_published_widths_train_in_a_fused_kernel(card, kernel):
    layer = LatentAttention(8, 1, group=None, **PUBLISHED, rotary=Rotary(), dtype=torch.bfloat16)
    x = torch.randn(1, 512, 8, dtype=torch.bfloat16)
    expected = layer(x)
    with pretending(card) as operators:
        layer(x).sum().backward()  # The first backward probes the operator.
        operators.calls.clear()
        with comm.count_host_syncs() as syncs:
            out = layer(x)
            out.sum().backward()
    assert operators.calls[kernel] == operators.calls[f"{kernel} backward"] == 1
    assert not syncs
    assert_relative(out, expected, 0.02)


def test_the_published_widths_decode_in_a_fused_kernel():
    model = decoder(dtype=torch.bfloat16, options=PUBLISHED)
    with pretending("H100") as operators:
        generated(model)
    assert (operators.calls["flash"], operators.calls["efficient"]) == (2, 2 * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotary_dim": 3}, "must be even"),
        ({"rotary_dim": 10}, "less than head_dim"),
        ({"q_rank": 0}, "q_rank"),
        ({"rotary": Rotary(fraction=0.5)}, "set rotary_dim"),
    ],
)
def test_bad_sizes_are_refused(options, message):
    with pytest.raises(pc.ConfigError, match=message):
        make(None, **options)
