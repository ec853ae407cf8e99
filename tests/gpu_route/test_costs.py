"""Exact counts on the route that a GPU takes: calls, plans, graphs, bytes, copies and reads."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import parallel_core as pc
import parallel_kernels as kernels
from parallel_core import comm, data, models
from parallel_core.attention import Memory, Sequences, attention
from parallel_core.attention.kernels.reference import TILE_SCORES
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.transformer import MLP, Attention, Block, Rotary, SplitSequences
from tests.data.corpora import ORDINARY, SIZE, vocabulary
from tests.harness.cards import on_device, pretending
from tests.harness.compare import assert_relative
from tests.harness.operations import Operations

SIZES = {"vocab_size": 50, "hidden": 32, "layers": 2, "heads": 2, "ffn_hidden": 48}
LLAMA = models.DecoderConfig(**SIZES, kv_heads=1)
GPT = replace(LLAMA, rotary=None, max_positions=64, hidden_dropout=0.1, attention_dropout=0.1)


def packing(rng, tokens, documents):
    return torch.tensor([0, *sorted(rng.sample(range(1, tokens), documents - 1)), tokens])


def step(model, **batch):
    output = model(**batch)
    (output.logits.sum() if output.loss_sum is None else output.loss_sum).backward()


def calls_of(card, work):
    work()  # The first backward of a process also asks the operator how it lays its results out.
    card.calls.clear()
    work()
    return {name: count for name, count in card.calls.items() if "accumulation" not in name}


COLUMNS, BOUNDS = torch.arange(64), torch.tensor([0, *accumulate([1, 2, 3, 10] * 8)])
RIGHT = torch.tensor([[64], [40]]) > COLUMNS
BATCHES = {
    "32 documents": ({"cu_seqlens": BOUNDS}, 1),
    "32 documents on the device": ({"cu_seqlens": on_device(BOUNDS)}, 1),
    "padding on the right": ({"attention_mask": RIGHT}, 1),
    "padding on the left": ({"attention_mask": RIGHT.flip(1)}, 1),
    "padding on the device": ({"attention_mask": on_device(RIGHT)}, 1),
    "prefixes": ({"cu_seqlens": BOUNDS, "prefix_lengths": BOUNDS.diff() // 2}, 2),
    "prefixes on the device": ({"cu_seqlens": BOUNDS, "prefix_lengths": on_device(BOUNDS.diff() // 2)}, 2),
    "all at once": ({"cu_seqlens": BOUNDS, "prefix_lengths": BOUNDS.diff() // 2, "attention_mask": RIGHT}, 2),
}


@pytest.mark.parametrize("name", ["H100", "A100", "MI300"])
@pytest.mark.parametrize("case", BATCHES)
def test_a_layer_makes_one_call_or_two_with_prefixes_and_reads_nothing(name, case):
    (batch, calls), model = BATCHES[case], models.build(LLAMA, dtype=torch.bfloat16)
    ids = torch.randint(50, (2, 64))
    with pretending(name) as card, comm.count_host_syncs() as syncs:
        found = calls_of(card, lambda: step(model, input_ids=ids, targets=ids, **batch))
    assert found == {"flash": 2 * calls, "flash backward": 2 * calls}
    assert not syncs


@pytest.mark.parametrize(("ignored", "width"), [(True, 16), (False, 24)])
def test_padding_on_the_right_costs_nothing_where_its_targets_are_ignored(ignored, width):
    model, ids = models.build(LLAMA, dtype=torch.bfloat16), torch.randint(50, (2, 64))
    batch = {
        "input_ids": ids,
        "targets": ids.masked_fill(~RIGHT, -100) if ignored else ids,
        "attention_mask": RIGHT,
    }
    with pretending("H100"), Operations() as operations:
        loss = model(**batch).loss_sum
    assert {args[0].shape[2] for name, args, _ in operations.seen if "flash" in name} == {width}
    assert_relative(loss, model(**batch | {"attention_mask": on_device(RIGHT)}).loss_sum, 1e-3)


def operands(tokens, dtype=torch.bfloat16, device="cpu"):
    return [torch.randn(tokens, 1, 8, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]


def test_cudnn_gets_only_shapes_that_repeat():
    rng = random.Random(0)
    with pretending("H100") as card:
        for _ in range(10):
            length, packed = rng.randrange(513, 768), Sequences("thd", cu_seqlens=packing(rng, 1024, 3))
            attention(*operands(1024), packed).sum().backward()
            attention(*operands(length), Sequences("thd")).sum().backward()
        models.generate(
            models.build(LLAMA, dtype=torch.bfloat16), torch.ones(1, 512).long(), max_new_tokens=3
        )
        assert not card.cudnn_plans
        for _ in range(3):
            attention(*operands(1024), Sequences("thd", shape=(2, 512))).sum().backward()
        assert (card.calls["cudnn"], len(card.cudnn_plans)) == (3, 2)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            attention(*operands(1024), Sequences("thd", shape=(2, 512)))
        assert card.calls["cudnn"] == 3


@pytest.mark.world(2)
def test_the_ring_takes_cudnn_for_rows_and_one_flash_call_a_step_for_documents(make_mesh):
    def attend(whole, **options):
        sequences = SplitSequences(whole, group=make_mesh(cp=2).cp)
        attention(*operands(sequences.split.tokens), sequences, **options).sum().backward()

    rows, packed = (
        Sequences("thd", shape=(1, 2048)),
        Sequences("thd", cu_seqlens=packing(random.Random(0), 999, 32)),
    )
    with pretending("H100") as card:
        # Backward takes this rank's own keys in three parts, to hide two transfers.
        assert calls_of(card, lambda: attend(rows)) == {"cudnn": 2, "cudnn backward": 4}
        assert calls_of(card, lambda: attend(packed)) == {"flash": 2, "flash backward": 4}
        assert calls_of(card, lambda: attend(rows, dropout=pc.Dropout(0.1))).keys() == {
            "flash",
            "flash backward",
        }


def test_a_decoding_step_reads_the_cache_in_place_with_one_call():
    model, mask = models.build(LLAMA, dtype=torch.bfloat16), RIGHT[:, 30:]
    with pretending("H100") as card, Operations() as operations:
        models.generate(model, torch.randint(50, (2, 34)), mask, max_new_tokens=4, eos_token_id=[])
    calls = [args for name, args, _ in operations.seen if "flash" in name]
    assert card.calls == {"flash": 2 * 4}
    assert len({args[1].data_ptr() for args in calls}) == 2
    assert [args[5] for args in calls[2:]] == [1] * 6


LONG = 8192
LONG_MASK = torch.arange(LONG)[None] > 0


@pytest.mark.parametrize("card", ["meta", "H100", "MI300"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("described", "options"),
    [
        ({"padding_mask": LONG_MASK}, {}),
        ({"padding_mask": LONG_MASK.flip(1).to("meta")}, {"causal": False}),
        ({"padding_mask": LONG_MASK, "prefix_lengths": torch.tensor([5000])}, {}),
        ({}, {"window": 3000}),
        ({}, {"softcap": 30.0}),
    ],
)
def test_no_tensor_grows_as_the_length_squared(card, dtype, described, options):
    q, k, v = operands(LONG, dtype, "meta")
    with pretending("cpu" if card == "meta" else card), Operations() as operations:
        attention(q, k, v, Sequences("thd", shape=(1, LONG), **described), **options).sum().backward()
    assert max(storage.nbytes() // size for storage, size in operations.storages().items()) <= TILE_SCORES


def test_all_layers_share_one_aligned_copy_of_a_dense_mask():
    model, ids = models.build(LLAMA, dtype=torch.bfloat16), torch.randint(50, (2, 31))
    with pretending("H100"), Operations() as operations:
        step(model, input_ids=ids, attention_mask=torch.rand(2, 31, 31) < 0.8)
    biases = [
        args[4 if "backward" in name else 3] for name, args, _ in operations.seen if "efficient" in name
    ]
    assert [bias.data_ptr() for bias in biases if bias is not None] == [biases[0].data_ptr()] * 4


@pytest.mark.parametrize(
    ("card", "compiler", "prefixes"),
    [("H100", "aot_eager", False), ("H100", "aot_eager", True), ("cpu", "inductor", False)],
)
def test_a_compiled_block_needs_at_most_two_graphs_for_any_packings(card, compiler, prefixes):
    torch._dynamo.reset()
    placed = {"group": None, "dtype": torch.float32 if card == "cpu" else torch.bfloat16}
    layer = Attention(32, 4, kv_heads=2, rotary=Rotary(), window=20, sinks=True, dropout=0.1, **placed)
    block, rng, counter = (
        Block(layer, MLP(32, 48, **placed)),
        random.Random(0),
        CompileCounterWithBackend(compiler),
    )
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for index, documents in enumerate([3, 3, 7, 1, 2, 32, 1, 64, 5]):
        bounds, x = (
            packing(rng, 64, documents),
            torch.randn(64, 32, dtype=placed["dtype"], requires_grad=True),
        )
        described = {"cu_seqlens": bounds, "prefix_lengths": bounds.diff() // 2 if prefixes else None}
        results = []
        for function in (compiled, block):
            with pretending(card):
                out = function(
                    x, Sequences("thd", shape=(1, 64), sample_ids=torch.tensor([index]), **described)
                )
                results.append([out, *torch.autograd.grad(out.square().sum(), [x, layer.sink_logits.sinks])])
        for ours, theirs in zip(*results, strict=True):
            assert_relative(ours, theirs, 1e-5 if card == "cpu" else 0.03)
    assert counter.frame_count == 1 + prefixes


def test_compiled_cross_attention_gives_a_learned_bias_its_gradient():
    layer, bias = Attention(8, 2, cross=True, group=None), torch.randn(2, 9, 9, requires_grad=True)
    x, real = torch.randn(2, 5, 8), torch.rand(2, 7) < 0.7
    memory = Memory(torch.randn(2, 7, 8), Sequences(padding_mask=real), bias)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    ours, theirs = (torch.autograd.grad(f(x, memory=memory).square().sum(), bias) for f in (compiled, layer))
    torch.testing.assert_close(ours, theirs)


@pytest.fixture
def corpus(tmp_path):
    rng = random.Random(0)
    with data.TokenWriter(tmp_path / "corpus", vocab_size=SIZE) as writer:
        for _ in range(6):
            writer.add_sentences(
                [[ORDINARY + rng.randrange(9) for _ in range(rng.randrange(2, 9))] for _ in range(3)]
            )
    return data.TokenFile(tmp_path / "corpus")


def loader_batches(corpus):
    """Configs with the first microbatch of their objectives."""
    sizes = SIZES | {"vocab_size": SIZE}
    wide = models.DecoderConfig(**sizes)
    for config, objective in [
        (LLAMA, data.CausalLM(corpus, length=64)),
        (GPT, data.CausalLM(corpus, length=64, packed=False)),
        (wide, data.UL2(corpus, vocabulary(), length=64, architecture="prefix_lm", packed=True)),
        (models.BertConfig(**sizes), data.MaskedLM(corpus, vocabulary(), length=64)),
        (
            models.T5Config(**sizes, decoder_layers=1, head_dim=8),
            data.UL2(corpus, vocabulary(), length=64, packed=True),
        ),
    ]:
        yield config, next(iter(data.Loader(objective, group=None, batch_size=2))).microbatches[0]


def test_a_step_on_the_loaders_batch_makes_no_blocking_copy_and_no_read(corpus):
    """The meta device stands for the GPU, so that each copy is a real one."""
    for config, batch in loader_batches(corpus):
        model = models.build(config, dtype=torch.bfloat16, device="meta")
        # torch 2.11 has no working meta form of the matmul that adds in fp32.
        with (
            pretending("H100", fp32_accumulation=False),
            comm.count_host_syncs() as syncs,
            Operations() as operations,
        ):
            step(model, **batch)
        assert not syncs, config
        copies = [
            args[0]
            for name, args, out in operations.seen
            if name == "_to_copy" and out.device != args[0].device
        ]
        assert len(copies) <= len(batch) + 3


@pytest.mark.world(2)
@pytest.mark.sampled
@pytest.mark.parametrize("sizes", [{}, {"tp": 2}, {"pp": 2}], ids=["dp", "tp", "pp"])
@pytest.mark.parametrize("config", [GPT, replace(LLAMA, qk_norm=True)], ids=["gpt", "qwen"])
def test_a_training_step_has_no_host_sync(make_mesh, corpus, sizes, config):
    mesh = make_mesh(**sizes)

    def syncs_of(dtype, place):
        pipeline = models.build(replace(config, vocab_size=ORDINARY + 9), mesh=mesh, dtype=dtype).pipeline()
        optimizer = DistributedOptimizer(pipeline, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0)
        loader = data.Loader(data.CausalLM(corpus, length=32), group=mesh.dp, batch_size=4, steps=4)
        batches = iter(loader)
        for _ in range(4):  # The checks between ranks read the inputs of the first three steps.
            with pretending("H100"), comm.count_host_syncs() as syncs:
                batch = next(batches)
                microbatches = [
                    each | {"cu_seqlens": place(each["cu_seqlens"])} for each in batch.microbatches
                ]
                with optimizer.last_backward():
                    pipeline.step(microbatches, scale=optimizer.loss_scale / batch.num_targets)
                optimizer.step()
                optimizer.zero_grad()
        assert optimizer.state
        return syncs

    assert syncs_of(torch.bfloat16, torch.as_tensor) == []
    assert syncs_of(torch.bfloat16, on_device) == []
    # In fp32 each document is a call, so the lengths are read. That is free only while they are on the host.
    assert syncs_of(torch.float32, torch.as_tensor) == []
    assert "tolist" in syncs_of(torch.float32, on_device)


def test_the_counter_sees_lengths_that_a_kernel_must_read_and_a_blocking_copy():
    sequences = Sequences("thd", cu_seqlens=on_device([0, 3, 9]))
    with pretending("H100"), comm.count_host_syncs() as syncs:
        attention(*operands(9), sequences)
        assert not syncs
        attention(*operands(9, torch.float32), sequences)  # In fp32, each document is a call.
        assert set(syncs) == {"tolist"}
        syncs.clear()
        attention(*operands(9, torch.float32), sequences)  # The layers share one read.
        torch.tensor([0, 3, 9]).to("meta")
    assert syncs == ["_to_copy"]


def test_a_vocabulary_of_50257_is_multiplied_in_aligned_parts():
    hidden, weight = (torch.randn(n, 8).bfloat16().requires_grad_() for n in (3, 50_257))
    targets = torch.tensor([0, 50_239, 50_256])
    with pretending("H100", triton=True), Operations() as operations:
        loss = kernels.linear_cross_entropy(hidden, weight, targets)
        found = [loss, *torch.autograd.grad(loss, [hidden, weight])]
    wide = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    expected = torch.nn.functional.cross_entropy(wide[0] @ wide[1].T, targets)
    for ours, theirs in zip(found, [expected, *torch.autograd.grad(expected, wide)], strict=True):
        assert_relative(ours, theirs, 0.02)
    products = [(*args, out) for name, args, out in operations.seen if name in ("mm", "addmm", "addmm_")]
    large = [x for product in products for x in product if isinstance(x, torch.Tensor) and max(x.shape) > 64]
    assert len(products) == 6
    assert not any(max(x.shape) % 64 or max(x.stride()) % 8 for x in large)
