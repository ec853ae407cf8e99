"""A block, a training step and a decoding step as CUDA graphs: counted, replayed by a stand-in, and on a GPU."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import parallel_core as pc
from parallel_core import comm, models, moe
from parallel_core.attention import Sequences
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.models.generation.request import Request
from parallel_core.transformer import Rotary
from tests.harness.cards import on_device, pretending
from tests.harness.graphs import Graph

CONFIG = models.DecoderConfig(
    vocab_size=64, hidden=32, layers=2, heads=4, kv_heads=2, ffn_hidden=32, qk_norm=True, init_std=0.3
)
WINDOW = dataclasses.replace(CONFIG, layer_specs=[models.LayerSpec(mixer_options={"window": 4})])
EXPERTS = dataclasses.replace(CONFIG, moe=models.MoEConfig(num_experts=4, top_k=2, bias_rate=0.1))
LONG = Rotary(scaling="longrope", original_length=11, short_factors=[1.0] * 4, long_factors=[3.0] * 4)
IDS = torch.randint(64, (4, 2, 12), generator=torch.Generator().manual_seed(0))
BOUNDS = torch.tensor([[0, 5, 12, 24], [0, 12, 13, 24], [0, 1, 12, 24], [0, 12, 20, 24]])
CPU = torch.device("cpu")
MASK = torch.tensor([[1] * 12, [0] * 5 + [1] * 7])


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu":
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            yield torch.device("cuda", 0)
        stream.synchronize()
    else:
        with pretending("H100"):
            yield torch.device("cpu")


def build(place, config=CONFIG, **options):
    return models.build(config, mesh=pc.Mesh.single(place), dtype=torch.bfloat16, **options)


@contextlib.contextmanager
def captured(device):
    graph = torch.cuda.CUDAGraph() if device.type == "cuda" else Graph()
    with comm.count_host_syncs() as syncs:
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()
    assert not syncs


def placed(x, device):
    return x.to(device, copy=True) if device.type == "cuda" else on_device(x.clone())


def assert_same(found, expected, device):
    """Flash attention's backward adds in an order of its own on a GPU."""
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(
            x, y, rtol=0, atol=0.02 * y.abs().max().item() if device.type == "cuda" else 0
        )


@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_a_captured_block_follows_new_tokens_and_new_documents(device, recompute):
    block, bounds = build(device, recompute=recompute).layers["0"], placed(BOUNDS[0], device)
    x = torch.zeros(24, 32, dtype=torch.bfloat16, device=device, requires_grad=True)

    def run():
        out = block(x, Sequences("thd", shape=(2, 12), cu_seqlens=bounds))
        return out.detach(), *torch.autograd.grad(out.square().sum(), [x, *block.parameters()])

    run()
    with captured(device) as graph:
        found = run()
    for new in BOUNDS[1:]:
        x.data.normal_()
        bounds.copy_(new)
        graph.replay()
        assert_same(found, run(), device)


@pytest.mark.parametrize("packed", [False, True])
def test_a_captured_training_step_equals_ordinary_ones(device, packed):
    ids, bounds = IDS[0].to(device, copy=True), placed(BOUNDS[0], device)
    samples = torch.arange(2, device=device)

    def trainer():
        model = build(device, dataclasses.replace(CONFIG, hidden_dropout=0.1, tie_embeddings=True))
        options = {"lr": torch.tensor(0.01, device=device), "eps": 1e-2, "max_grad_norm": 1.0}
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=model.mesh, **options)

        def step():
            model(
                ids, targets=ids, cu_seqlens=bounds if packed else None, sample_ids=samples
            ).loss_sum.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return model, step

    (ours, step), (plain, plain_step) = trainer(), trainer()
    before = copy.deepcopy(plain.state_dict())
    with captured(device) as graph:
        step()
    for index in range(1, 4):
        ids.copy_(IDS[index])
        bounds.copy_(BOUNDS[index])
        samples += 2
        graph.replay()
        plain_step()
    assert_same(ours.parameters(), plain.parameters(), device)
    assert not torch.equal(before["embedding.weight"], plain.embedding.weight)


def test_a_captured_router_counts_every_replay_toward_its_bias(device):
    ours, x = moe.Router(8, 4, 2, bias_rate=0.1, device=device), torch.randn(9, 8, device=device)
    ours(x)
    moe.update_biases(ours, mesh=None)
    plain = copy.deepcopy(ours)
    with captured(device) as graph:
        ours(x)
    for _ in range(3):
        for _ in range(2):
            x.normal_()
            graph.replay()
            plain(x)
        moe.update_biases(nn.ModuleList([ours, plain]), mesh=None)
        assert torch.equal(ours.bias, plain.bias)


class Calls(TorchDispatchMode):
    """The operators that meta tensors get, with all that a graph would freeze of them."""

    def __init__(self):
        super().__init__()
        self.calls, self.from_host = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, given = func(*args, **(kwargs or {})), tree_leaves((args, kwargs))
        tensors = [x for x in given + tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tensors):
            self.from_host += [func for x in tensors if x.is_cpu and x.ndim]
            forms = [
                (x.shape, x.stride(), x.storage_offset()) if isinstance(x, torch.Tensor) else x for x in given
            ]
            self.calls.append((func, forms))
        return result


@pytest.mark.parametrize(
    ("config", "length"), [(CONFIG, 12), (CONFIG, 512), (EXPERTS, 12)], ids=["flash", "cuDNN", "experts"]
)
def test_a_training_pass_takes_nothing_from_the_host(config, length):
    with pretending("H100", fp32_accumulation=False):  # torch 2.11 has no meta form of that matmul.
        model, ids = (
            build(torch.device("meta"), config, device="meta"),
            torch.zeros(2, length, dtype=torch.int64, device="meta"),
        )
        with Calls() as seen:
            model(ids, targets=ids).loss_sum.backward()
    assert len(seen.calls) > 100
    assert not seen.from_host


@pytest.mark.parametrize(
    ("config", "on_host", "message"),
    [
        (CONFIG, True, "A tensor on the host"),
        (dataclasses.replace(CONFIG, hidden_dropout=0.1), False, "Pass sample_ids"),
        (dataclasses.replace(CONFIG, attention_dropout=0.1), False, "attention dropout"),
    ],
)
def test_what_a_graph_would_freeze_is_refused(config, on_host, message):
    with pretending("H100"):
        device = torch.device("meta" if on_host else "cpu")
        model = build(device, config, device=device)
        samples = torch.arange(2) if config.attention_dropout else None
        with pytest.raises(pc.ConfigError, match=message), captured(device):
            model(IDS[0], targets=IDS[0], sample_ids=samples)


def generated(model):
    return models.generate(
        model, IDS[0], MASK, max_new_tokens=9, do_sample=True, seed=3, log_probs=True, repetition_penalty=1.5
    )


@pytest.mark.parametrize(
    ("config", "passes"),
    [
        (CONFIG, 3),
        (WINDOW, 3),
        (
            dataclasses.replace(
                CONFIG,
                layer_specs=[
                    models.LayerSpec(
                        mixer_options={"chunk": 5, "position_scale": 1.0, "position_scale_length": 3}
                    )
                ],
            ),
            3,
        ),
        (
            dataclasses.replace(WINDOW, rotary=LONG),
            5,
        ),  # The shorter row outgrows its factors: a new cache and graph.
        (dataclasses.replace(CONFIG, layer_specs=[models.LayerSpec(mixer_options={"sinks": True})]), 3),
        (dataclasses.replace(CONFIG, rotary=None, qk_norm=False), 3),
        (dataclasses.replace(CONFIG, layer_specs=[models.LayerSpec(mixer_options={"softcap": 5.0})]), 9),
        (EXPERTS, 3),
    ],
    ids=["plain", "window", "chunks", "longrope", "sinks", "learned positions", "soft cap", "experts"],
)
def test_decoding_is_replayed_where_it_can_be_and_gives_the_same_tokens(device, config, passes, monkeypatch):
    # The stand-in can't record Triton's launches, so there torch's grouped matmul serves the experts.
    monkeypatch.setattr("parallel_core.models.generation.replay.backend_for", lambda _: "triton")
    model, calls, forward = build(device, config), [], models.Decoder._embed
    monkeypatch.setattr(
        models.Decoder, "_embed", lambda *args, **more: calls.append(1) or forward(*args, **more)
    )
    found = generated(model)
    assert len(calls) == passes
    model.layers["1"].mlp.register_forward_hook(lambda *_: None)  # A hook has to run for every token.
    expected = generated(model)
    assert len(calls) == passes + 9 + 1  # And one more pass checks the cache.
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0)


def test_every_decoding_step_is_the_same_calls_on_the_device():
    with pretending("H100"), torch.no_grad():
        model = build(torch.device("meta"), WINDOW, device="meta").eval()
        request, steps = Request(model, IDS[0], MASK, None, None), []
        model(**request.first_call(4, False))
        for _ in range(3):
            arguments = request.next_call(torch.zeros(2, dtype=torch.int64, device="meta"))
            with Calls() as seen, comm.count_host_syncs() as syncs:
                model(**arguments)
            assert seen.from_host == syncs == []
            steps.append(seen.calls)
    assert steps[0] == steps[1] == steps[2] != []


def test_a_sequences_from_before_the_capture_is_refused():
    with pretending("H100"):
        block, x = build(CPU).layers["0"], torch.zeros(24, 32, dtype=torch.bfloat16)
        block(x, sequences := Sequences("thd", shape=(2, 12), cu_seqlens=on_device(BOUNDS[0])))
        with pytest.raises(pc.ConfigError, match="Sequences inside the capture"), captured(CPU):
            block(x, sequences)


def test_a_step_outside_the_graph_of_its_backward_is_refused():
    with pretending("H100"):
        model = build(CPU)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=None)
        with captured(CPU) as graph:
            model(IDS[0], targets=IDS[0]).loss_sum.backward()
        graph.replay()
        with pytest.raises(pc.ConfigError, match="in one graph"):
            optimizer.step()


def test_calls_of_generate_share_one_pool_and_go_on_when_it_can_not_grow(monkeypatch):
    pools, begin, predict = [], Graph.capture_begin, models.decoder.apply_output_layer

    def short_of_memory(*args, **options):
        if Graph.recording:
            raise torch.OutOfMemoryError
        return predict(*args, **options)

    monkeypatch.setattr(
        Graph, "capture_begin", lambda self, **more: begin(self, **more) or pools.append(self.pool())
    )
    with pretending("H100"):
        model = build(CPU)
        expected = generated(model)
        monkeypatch.setattr(models.decoder, "apply_output_layer", short_of_memory)
        torch.testing.assert_close(tuple(generated(model)), tuple(expected), rtol=0, atol=0)
    assert pools == [pools[0]] * 2


@pytest.mark.gpu
def test_many_calls_of_generate_reserve_no_more_memory_than_a_few():
    model, reserved = build(torch.device("cuda", 0)), []
    for _ in range(30):
        generated(model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[4]
