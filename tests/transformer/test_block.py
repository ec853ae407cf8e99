import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import parallel_core as pc
from parallel_core import comm
from parallel_core import tensor_parallel as tp
from parallel_core.transformer import MLP, Attention, Block, Rotary, Sequences
from tests.harness import reference
from tests.harness.compare import assert_exact, assert_local_grads, randomize, saved_bytes

MODES = ["none", "selective", "full"]


def make_block(
    group, *, llama=True, hidden=16, dtype=torch.float64, split=True, dropout=0.0, scores="auto", **options
):
    shared = {"group": group, "sequence_parallel": split, "dtype": dtype}
    kind = {"kv_heads": 2, "rotary": Rotary(), "qkv_bias": False, "out_bias": False} if llama else {}
    attention = Attention(hidden, 8, dropout=dropout, scores=scores, **kind, **shared)
    mlp = MLP(
        hidden, hidden * 7 // 2, activation="silu" if llama else "gelu", gated=llama, bias=not llama, **shared
    )
    block = Block(attention, mlp, norm="rms" if llama else "layer", dropout=dropout, **options)
    pc.initialize(block, seed=0)
    return block


@pytest.mark.world(1, 2, 3, 4)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_the_mlp_equals_plain_torch(mesh, activation, gated):
    mlp = MLP(
        5, 11, group=mesh.tp, activation=activation, gated=gated, sequence_parallel=True, dtype=torch.float64
    )
    weights = randomize(mlp)
    plain = torch.randn(12, 5, dtype=torch.float64, requires_grad=True)
    x = plain.detach().requires_grad_()
    out, expected = (
        tp.gather_tokens(mlp(tp.scatter_tokens(x, mesh.tp)), mesh.tp),
        reference.mlp(weights, plain, activation),
    )
    out.sin().sum().backward()
    expected.sin().sum().backward()
    assert_exact((out, x.grad), (expected, plain.grad))
    assert_local_grads(mlp, weights)


@pytest.mark.world(2)
@pytest.mark.parametrize("recompute", ["none", "selective"])
@pytest.mark.parametrize("llama", [False, True])
def test_a_sequence_parallel_layer_sends_the_minimum_and_never_syncs(mesh, llama, recompute):
    block, x = (
        make_block(mesh.tp, llama=llama, recompute=recompute),
        torch.randn(4, 3, 16).double().requires_grad_(),
    )
    with comm.count_host_syncs() as syncs:
        with comm.trace() as forward:
            out = block(x, Sequences("sbhd"))
        with comm.trace() as backward:
            out.sum().backward()
    kinds = ("all_gather", "reduce_scatter", "all_reduce")
    assert [forward.count(kind) for kind in kinds] == [2, 2, 0]
    assert [backward.count(kind) for kind in kinds] == [4, 2, 2]
    assert forward.bytes_sent() == 4 * x.nbytes
    assert syncs == []


@pytest.mark.world(1, 2)
@settings(max_examples=12)
@given(
    llama=st.booleans(),
    dropout=st.sampled_from([0.0, 0.3]),
    scores=st.sampled_from(["auto", "explicit"]),
    layout=st.sampled_from(["bshd", "sbhd"]),
    samples=st.booleans(),
    trained=st.lists(st.booleans(), min_size=13, max_size=13),
)
def test_recompute_changes_no_gradient_whatever_is_frozen(
    mesh, llama, dropout, scores, layout, samples, trained
):
    source, results = torch.randn(4 // mesh.tp.size, 4, 16, dtype=torch.float64), []
    for mode in MODES:
        block = make_block(mesh.tp, llama=llama, dropout=dropout, scores=scores, recompute=mode)
        tensors = [source.clone(), *block.parameters()]
        for tensor, wanted in zip(tensors, trained, strict=False):
            tensor.requires_grad_(wanted)
        sequences = Sequences(
            layout, padding_mask=torch.ones(4, 4).tril(1), sample_ids=torch.arange(4) if samples else None
        )
        outputs = [block(tensors[0], sequences) for _ in range(2)]
        for out in outputs:
            if out.requires_grad:
                out.sin().sum().backward()
        results.append([outputs, [tensor.grad for tensor in tensors]])
    assert_exact(results[1], results[0])
    assert_exact(results[2], results[0])


def kept_per_token_and_feature(block, x, sequences):
    """Counts through saved-tensor hooks, apart from what all layers share."""
    with saved_bytes(block) as shared:
        first = block(x.clone(), sequences)
    with saved_bytes(block) as saved:
        second = block(x.clone(), sequences)
    assert first.requires_grad
    assert second.requires_grad
    return sum(size for address, size in saved.items() if address not in shared) / x.numel()


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize(("recompute", "most"), [("none", 35), ("selective", 24), ("full", 2)])
def test_bytes_kept_by_a_bf16_llama_layer(mesh, layout, recompute, most):
    block = make_block(mesh.tp, hidden=256, dtype=torch.bfloat16, recompute=recompute)
    shape = (128 // mesh.tp.size,) if layout == "thd" else (4 // mesh.tp.size, 32)
    x = torch.randn(*shape, 256, dtype=torch.bfloat16, requires_grad=True)
    sequences = Sequences(layout, cu_seqlens=[0, 50, 128] if layout == "thd" else None)
    # x holds this rank's tokens, so a bound on this ratio is one that falls as 1 / tp.
    assert most - 1.01 < kept_per_token_and_feature(block, x, sequences) <= most


@pytest.mark.parametrize("autocast", [False, True])
def test_selective_recompute_frees_the_memory_and_runs_no_linear_twice(autocast):
    flops = {}
    for mode in ("none", "selective"):
        block, inputs = make_block(None, dtype=torch.float32, recompute=mode), []
        for linear in (block.attention.qkv, block.mlp.up, block.mlp.down):
            linear.register_forward_pre_hook(
                lambda _, args, seen=inputs: seen.append(weakref.ref(args[0].untyped_storage()))
            )
        with FlopCounterMode(display=False) as counter:
            with torch.autocast("cpu", enabled=autocast):
                out = block(torch.randn(2, 4, 16, requires_grad=True))
            gc.collect()
            assert [storage() is None for storage in inputs] == [mode == "selective"] * 3
            out.sum().backward()
        flops[mode] = counter.get_total_flops()
    assert flops["selective"] == flops["none"] > 0


def test_explicit_scores_are_not_kept():
    def kept(length, mode):
        block = make_block(None, scores="explicit", dropout=0.1, recompute=mode)
        x = torch.randn(1, length, 16, dtype=torch.float64, requires_grad=True)
        return kept_per_token_and_feature(block, x, Sequences())

    assert kept(64, "selective") == kept(16, "selective")
    assert kept(64, "none") == kept(16, "none")


def test_selective_recompute_notices_an_input_changed_in_place():
    x = torch.randn(1, 4, 16, dtype=torch.float64)
    block = make_block(None, recompute="selective").requires_grad_(False)
    block.attention.qkv.requires_grad_()
    out = block(x)
    x += 1
    with pytest.raises(pc.InputError, match="changed in place"):
        out.sum().backward()


@pytest.mark.world(2)
@pytest.mark.deadline(400)
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("inductor", {"recompute": "selective", "dropout": 0.2}),
        ("aot_eager", {}),
        ("aot_eager", {"llama": False, "split": False, "recompute": "full", "dropout": 0.2}),
    ],
)
def test_a_compiled_block_has_no_graph_break_and_gives_eagers_gradients(mesh, backend, options):
    torch.compiler.reset()
    source, results = torch.randn(4, 3, 16, dtype=torch.float64), []
    for compiled in (False, True):
        block, x = make_block(mesh.tp, **options), source.clone().requires_grad_()
        call = torch.compile(block, fullgraph=True, backend=backend) if compiled else block
        with torch._dynamo.config.patch(error_on_recompile=True):
            for _ in range(2):
                out = call(x + mesh.tp.rank * block.attention.sequence_parallel, Sequences("sbhd"))
                out.sin().sum().backward()
        results.append([out, x.grad, [parameter.grad for parameter in block.parameters()]])
    assert_exact(results[1], results[0])


@pytest.mark.world(2)
def test_attention_and_mlp_must_be_split_alike(mesh):
    with pytest.raises(pc.ConfigError, match="same sequence_parallel"):
        Block(Attention(8, 2, group=mesh.tp), MLP(8, 8, group=mesh.tp, sequence_parallel=True))
