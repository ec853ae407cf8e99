import copy
import math
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import parallel_core as pc
from benchmarks.step_traffic import counting
from parallel_core import comm, models
from parallel_core import tensor_parallel as tp
from parallel_core.attention.cache import Cache
from parallel_core.transformer import GatedDeltaNet, Sequences, SplitSequences
from parallel_core.transformer.delta_rule import delta_rule
from tests.harness.cards import on_device, pretending
from tests.harness.compare import assert_exact, assert_local_grads, assert_relative, randomize, saved_bytes
from tests.harness.graphs import Graph
from tests.transformer.delta_reference import delta_net, recurrence

HIDDEN, ROWS, LENGTH = 5, 2, 138
# Documents that are empty, shorter than the convolution, longer than a chunk, and that begin where a chunk does.
BOUNDS = [0, 1, 1, 3, 64, 138, 145, 276]


def make(group=None, heads=6, key_heads=3, **options):
    options = {"key_dim": 4, "value_dim": 3, "dtype": torch.float64} | options
    layer = GatedDeltaNet(HIDDEN, heads, key_heads=key_heads, group=group, **options)
    with torch.no_grad():
        weights = randomize(layer)
        weights["A_log"] -= torch.arange(heads)  # Some heads must remember across chunks.
    pc.load_full_state_dict(layer, weights)
    return layer, weights


def expected_of(weights, key_heads, bounds, real=None):
    x = torch.randn(bounds[-1], HIDDEN, dtype=torch.float64, requires_grad=True)
    out = delta_net(weights, x, key_heads, bounds, real)
    out.backward(upstream := torch.randn_like(out))
    return x, out, upstream


def holes(rows=ROWS, length=LENGTH):
    real = torch.rand(rows, length) < 0.8
    real[0, :5], real[1, -9:] = False, False
    return real


@pytest.mark.parametrize(
    ("layout", "packed", "masked", "conv_size"),
    [("bshd", False, False, 4), ("sbhd", False, True, 1), ("thd", True, False, 4), ("thd", True, True, 3)],
)
def test_it_equals_the_recurrence_on_each_document_alone(layout, packed, masked, conv_size):
    layer, weights = make(conv_size=conv_size)
    real = holes() if masked else None
    plain, expected, upstream = expected_of(weights, 3, BOUNDS if packed else [0, LENGTH, 2 * LENGTH], real)
    arrange = {
        "bshd": lambda t: t.view(ROWS, LENGTH, -1),
        "sbhd": lambda t: t.view(ROWS, LENGTH, -1).transpose(0, 1),
        "thd": lambda t: torch.cat([t, t.new_zeros(2, HIDDEN)]),  # Alignment padding.
    }[layout]
    described = {"shape": (ROWS, LENGTH), "cu_seqlens": BOUNDS} if packed else {}
    x = plain.detach().requires_grad_()
    out = layer(arrange(x), Sequences(layout, padding_mask=real, **described))
    out.backward(arrange(upstream))
    assert_exact(out, arrange(expected))
    assert_exact(x.grad, plain.grad)
    assert_local_grads(layer, weights)


@pytest.mark.world(4)
@pytest.mark.parametrize(
    ("tp_size", "heads", "key_heads", "split"),
    [(4, 10, 5, False), (4, 6, 2, True), (2, 9, 3, True), (1, 6, 2, False), (2, 2, 1, True)],
    ids=["uneven", "copied keys", "tp and cp", "cp cuts a key's group", "fewer heads than ranks"],
)
def test_every_layout_equals_the_recurrence(make_mesh, tp_size, heads, key_heads, split):
    mesh = make_mesh(tp=tp_size, cp=4 // tp_size)
    layer, weights = make(mesh.tp, heads, key_heads, sequence_parallel=split)
    bounds, real, group = [0, 3, 14, 15, 28], holes(2, 14), mesh.tp if split else None
    plain, expected, upstream = expected_of(weights, key_heads, bounds, real)
    whole = Sequences("thd", shape=(2, 14), cu_seqlens=bounds, padding_mask=real)
    x = plain.detach().requires_grad_()
    with comm.trace() as trace:
        if mesh.cp.size == 1:
            out = tp.gather_tokens(layer(tp.scatter_tokens(x, group), whole), group)
        else:
            mine = SplitSequences(whole, group=mesh.cp, multiple=tp_size)
            out = layer(tp.scatter_tokens(mine.split.shard(x), group), mine)
            out = mine.split.gather(tp.gather_tokens(out, group))
        out.backward(upstream)
    assert trace.count("all_to_all", axis="cp") == (4 if mesh.cp.size > 1 else 0)
    for each in (x, *layer.parameters()):
        each.grad = tp.sum_partials(each.grad, mesh.cp)
    assert_exact(out, expected)
    assert_exact(x.grad, plain.grad)
    assert_local_grads(layer, weights)


@pytest.mark.world(2)
def test_it_trains_under_fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer, weights = make()
    x, expected, upstream = expected_of(weights, 3, [0, 9])
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    out = layer(x[None].detach())[0]
    out.backward(upstream)
    assert_exact(out, expected)
    assert_exact(pc.full_grads(layer), {name: weight.grad for name, weight in weights.items()})


@pytest.mark.parametrize("prompt", [1, 2, 70])
def test_cached_steps_equal_the_whole_pass_and_change_their_state_in_place(prompt):
    layer, weights = make()
    x, real = torch.randn(2, prompt + 3, HIDDEN, dtype=torch.float64), torch.ones(2, prompt + 3).bool()
    real[1, : prompt // 2] = False
    cache, outputs, held = Cache(2, prompt + 3, real, prompt), [], set()
    with torch.no_grad():
        for new in x.split([prompt, 1, 1, 1], 1):
            mask = None if outputs else real[:, :prompt]
            sequences = Sequences("thd", shape=new.shape[:2], padding_mask=mask, _cache=cache)
            outputs.append(layer(new.flatten(0, 1), sequences).view(new.shape))
            held |= {(each.data_ptr(), each.shape) for each in cache.entry(layer.conv, None)}
            cache._advance(1)
        expected = delta_net(weights, x.flatten(0, 1), 3, [0, prompt + 3, 2 * prompt + 6], real)
        assert_exact(torch.cat(outputs, 1), expected.view(x.shape))
        assert sorted(shape for _, shape in held) == [(2, 3, 42), (2, 6, 4, 3)]
        layer(x[:, 0], sequences)
        with pytest.raises(pc.ConfigError, match="twice"):
            layer(x[:, 0], sequences)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_cost_only_the_rounding_of_the_results(dtype):
    """With repeated keys, full writes, and heads that never forget beside heads that forget at once."""
    q, k, v = (torch.randn(1, 200, 3, 16).to(dtype) for _ in range(3))
    k[:, 50:150] = k[:, 50:51].clone()
    g = -torch.rand(1, 200, 3) * torch.tensor([0, 0.1, 1e4])
    g[:, 1::2, 2] /= 1e5
    inputs = [x.requires_grad_() for x in (q, k, v, g, (8 * torch.randn(1, 200, 3)).sigmoid())]
    wide, upstream = [x[0].detach().double().requires_grad_() for x in inputs], torch.randn_like(v)
    with torch.autocast("cpu", dtype):
        out = delta_rule(*inputs)
    expected, _ = recurrence(*wide, torch.zeros(3, 16, 16, dtype=torch.float64))
    found = [out, *torch.autograd.grad(out, inputs, upstream)]
    wanted = [expected, *torch.autograd.grad(expected, wide, upstream[0].double())]
    for ours, theirs in zip(found, wanted, strict=True):
        assert_relative(ours[0], theirs, max(torch.finfo(ours.dtype).eps / 2, 1e-5))


def test_ten_times_the_length_costs_ten_times_as_much_and_one_launch_a_chunk_in_each_pass():
    def costs(length):
        layer = GatedDeltaNet(32, 4, key_heads=2, group=None, dtype=torch.bfloat16)
        x = torch.randn(1, length, 32, dtype=torch.bfloat16, requires_grad=True)
        with saved_bytes(layer) as kept:
            layer(x)
        layer, x = layer.to("meta"), x.detach().to("meta").requires_grad_()
        in_place = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as flops:
            layer(x).backward(x.detach())
        with counting() as traffic:
            layer(x).backward(x.detach())
        launches = traffic.launches.total() + traffic.arithmetic.total()
        return flops.get_total_flops(), sum(traffic.moved.values()), sum(kept.values()), launches

    short, long = costs(128), costs(1280)
    assert long[0] == 10 * short[0]
    assert long[1] <= 10 * short[1]
    assert long[2] <= 10 * short[2]
    # In bf16: the input, the projection, q, k and v again, and three times the values' width. Then 4 numbers a head.
    assert long[2] - short[2] <= (1280 - 128) * (2 * (32 + 104 + 64 + 3 * 32) + 4 * 5 * 4)
    assert long[3] - short[3] == 3 * (20 - 2)  # Forward, its recomputation and backward.


def test_documents_and_padding_on_the_device_make_no_host_sync():
    layer = GatedDeltaNet(8, 2, group=None, device="meta", dtype=torch.bfloat16)
    x = torch.empty(ROWS * LENGTH, 8, device="meta", dtype=torch.bfloat16)
    bounds, real = torch.tensor(BOUNDS).to("meta"), holes().to("meta")
    with pretending("H100"), comm.count_host_syncs() as syncs:
        layer(
            x, Sequences("thd", shape=(ROWS, LENGTH), cu_seqlens=bounds, padding_mask=real)
        ).sum().backward()
    assert syncs == []
    layer, x = make()[0], torch.randn(ROWS * LENGTH, HIDDEN, dtype=torch.float64)
    there, here = (layer(x, Sequences("thd", cu_seqlens=each)) for each in (on_device(BOUNDS), BOUNDS))
    assert torch.equal(there, here)


def test_it_compiles_to_one_graph():
    layer, _ = make(conv_size=2)
    twin = copy.deepcopy(layer)
    x = torch.randn(ROWS * LENGTH, HIDDEN, dtype=torch.float64)
    sequences = Sequences("thd", shape=(ROWS, LENGTH), cu_seqlens=BOUNDS, padding_mask=holes())
    outputs = [
        each(x, sequences) for each in (torch.compile(layer, backend="aot_eager", fullgraph=True), twin)
    ]
    sum(outputs).square().sum().backward()
    assert_exact(*outputs)
    assert_exact(pc.full_grads(layer), pc.full_grads(twin))


@pytest.mark.parametrize("shape", [(0, 7), (2, 0)])
def test_no_tokens_give_zero_gradients(shape):
    layer, _ = make()
    layer(torch.zeros(*shape, HIDDEN, dtype=torch.float64)).sum().backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_what_it_cannot_follow_is_refused():
    layer, x = make()[0], torch.zeros(1, 3, HIDDEN, dtype=torch.float64)
    given = {"prefix_lengths": [2], "mask": torch.ones(3, 3).bool(), "position_bias": torch.zeros(6, 3, 3)}
    for name, value in given.items():
        with pytest.raises(pc.InputError, match=name):
            layer(x, Sequences(**{name: value}))
    with pytest.raises(pc.InputError, match="hold 2 tokens"):
        layer(x[0], Sequences("thd", cu_seqlens=[0, 2]))
    with pytest.raises(pc.ConfigError, match="equal groups"):
        make(key_heads=4)
    with pytest.raises(pc.ConfigError, match="Pass key_dim"):
        GatedDeltaNet(5, 2, group=None)


def test_a_decoder_replays_its_decoding_step_as_a_graph():
    spec = models.LayerSpec(mixer="gated_delta_net", mixer_options={"heads": 4, "key_heads": 2, "key_dim": 4})
    sizes = {"vocab_size": 50, "hidden": 16, "heads": 2, "ffn_hidden": 8, "init_std": 0.5}
    model = models.build(models.DecoderConfig(**sizes, layers=1, layer_specs=[spec]))
    prompt = torch.randint(50, (2, 5))
    expected = models.generate(model, prompt, max_new_tokens=9, use_cache=False)
    with pretending("H100"), counting_replays() as replays:
        assert torch.equal(models.generate(model, prompt, max_new_tokens=9), expected)
    assert replays.call_count == 7


def counting_replays():
    return mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay)
