"""Casts that are fused into norms and activations: what they save, and that they change nothing."""

import contextlib
import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import parallel_core as pc
from parallel_core import _torch, backends, models, transformer
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.backends import fp8
from tests.backends.small import LLAMA, backward, distance
from tests.harness.cards import pretending

RECIPES = list(fp8.RECIPES)


def make_block(backend, hidden=128, *, norm="rms", bias=False, activation="silu", **options):
    placed = {"group": None, "dtype": torch.bfloat16} | options.pop("placed", {})
    attention = transformer.Attention(hidden, 2, qkv_bias=bias, out_bias=bias, **placed)
    mlp = transformer.MLP(hidden, hidden, activation=activation, gated=True, bias=bias, **placed)
    block = transformer.Block(attention, mlp, norm=norm, **options)
    for name, parameter in block.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn_like(parameter) / 4
    backends.use(block, backend)
    return block


def results(block, call=None, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, 2, 9, 128, generator=generator).to(dtype)
    block.zero_grad()
    out = (block if call is None else call)(x.requires_grad_())
    out.backward(grad)
    return {"out": out.detach(), "x": x.grad} | {
        n: p.grad for n, p in block.named_parameters() if p.requires_grad
    }


@contextlib.contextmanager
def unfused(module):
    """A hook on a linear keeps its cast apart."""
    with contextlib.ExitStack() as stack:
        for name, part in module.named_modules():
            if name.endswith(("qkv", "up", "down")):
                stack.enter_context(part.register_forward_pre_hook(lambda *_: None))
        yield


@pytest.fixture
def sources(monkeypatch):
    """What the casts of activations and gradients have computed their matrices from."""
    counts, cast = Counter(), fp8.ScaledGemm.cast

    def counted(self, source, maxima, kind, rows, columns):
        if kind != "weight":
            counts["gated gradient" if source.grad is not None else source.function or kind] += 1
        return cast(self, source, maxima, kind, rows, columns)

    monkeypatch.setattr(fp8.ScaledGemm, "cast", counted)
    with pretending("H100"):
        yield counts


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", RECIPES)
@pytest.mark.parametrize(("recompute", "passes"), [("none", 1), ("selective", 2), ("full", 2)])
def test_fusion_changes_no_bit(sources, backend, recompute, passes):
    block = make_block(backend, recompute=recompute)
    fused = results(block)
    assert (sources["norm"], sources["silu"], sources["gated gradient"]) == (2 * passes, passes, 1)
    sources.clear()
    with unfused(block):
        assert_same(fused, results(block))
    assert sources.keys() == {"input", "grad"}


@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_a_sandwich_with_gains_of_one_plus_w_is_fused_too(sources, recompute):
    block = make_block("fp8_rowwise", norm_order="sandwich", norm_gain="one_plus_weight", recompute=recompute)
    fused = results(block)
    assert sources["one_plus_norm"] == (2 if recompute == "none" else 4)
    with unfused(block):
        assert_same(fused, results(block))


@pytest.mark.parametrize("backend", RECIPES)
def test_the_triton_kernels_give_a_block_what_they_give_it_unfused(backend):
    pytest.importorskip("triton")
    block = make_block(backend, norm="layer", activation="gelu_tanh", recompute="selective")
    with pretending("H100", triton=True) as card:
        fused = results(block)
        assert "_norm_maxima" in card.launches
        with unfused(block):
            assert_same(fused, results(block))


@pytest.mark.parametrize("backend", RECIPES)
def test_a_blocks_gradients_are_near_those_of_float64(sources, backend):
    block = make_block(backend)
    exact = copy.deepcopy(block).double()
    backends.use(exact, "native")
    found = distance(results(block), results(exact, dtype=torch.float64))
    assert 0.02 < found < (0.12 if backend == "fp8" else 0.1)


@pytest.mark.parametrize(
    "case", ["biases", "frozen", "autocast", "fp32 residual", "post-norm", "mixed recipes"]
)
def test_options_change_nothing_either(sources, case):
    placed = {"dtype": torch.float32} if case == "autocast" else {}
    block = make_block("fp8_rowwise", bias=case == "biases", post_norm=case == "post-norm", placed=placed)
    if case == "frozen":
        block.mlp.requires_grad_(False), block.attention_norm.requires_grad_(False)
    if case == "mixed recipes":
        backends.use(block.mlp.up, "fp8_blockwise"), backends.use(block.attention.qkv, "native")
    dtype = torch.float32 if case in ("autocast", "fp32 residual") else torch.bfloat16
    with torch.autocast("cpu", enabled=case == "autocast"):
        fused = results(block, dtype=dtype)
        assert sources["silu"] == 1
        with unfused(block):
            assert_same(fused, results(block, dtype=dtype))


@pytest.mark.parametrize(
    "path", ["attention_norm", "attention", "attention.qkv", "mlp_norm", "mlp", "mlp.up", "mlp.down"]
)
@pytest.mark.parametrize("how", ["hook", "patch"])
def test_whoever_looks_between_two_modules_sees_real_values(sources, path, how):
    block, seen = make_block("fp8"), []
    expected, module = results(block), block.get_submodule(path)

    def look(*tensors):
        for x in tensors:
            seen.append(x), x.register_hook(seen.append)

    def patched(x, *args, **options):
        out = type(module).forward(module, x, *args, **options)
        look(x, out)
        return out

    if how == "hook":
        module.register_forward_hook(lambda _, inputs, out: look(inputs[0], out))
    else:
        module.forward = patched
    assert distance(results(block), expected) < 0.1  # An add outside the norm rounds its gradient once more.
    assert len(seen) == 4
    assert all(x.isfinite().all() for x in seen)


@pytest.mark.parametrize("kind", [transformer.Attention, transformer.MLP, tp.RowParallelLinear])
def test_a_patched_class_gets_real_values(sources, kind, monkeypatch):
    block, forward = make_block("fp8"), kind.forward
    expected = results(block)
    monkeypatch.setattr(
        kind, "forward", lambda self, x, *args, **options: forward(self, 1 * x, *args, **options)
    )
    assert_same(results(block), expected)


def test_a_wrapped_linear_gets_real_values(sources):
    block = make_block("fp8")
    expected = results(block)["x"]
    for parent, name in [(block.attention, "qkv"), (block.mlp, "up"), (block.mlp, "down")]:
        setattr(parent, name, torch.nn.Sequential(torch.nn.Hardtanh(-1e4, 1e4), getattr(parent, name)))
    assert_same(results(block)["x"], expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "context", [torch.autograd.detect_anomaly, torch.autograd.graph.save_on_cpu], ids=["anomaly", "offload"]
)
def test_torchs_tools_see_no_placeholder(sources, context):
    block = make_block("fp8_blockwise", recompute="selective")
    expected = results(block)
    with context():
        assert_same(results(block), expected)


def test_inference_an_empty_batch_and_a_second_backward(sources):
    block, x = make_block("fp8_rowwise"), torch.randn(2, 9, 128, dtype=torch.bfloat16, requires_grad=True)
    out = block(x)
    with torch.inference_mode():
        assert_same(block(x.detach().clone()), out.detach())
    assert block(x[:0]).shape == (0, 9, 128)
    leaves = [x, *block.parameters()]
    first = torch.autograd.grad(out, leaves, x.detach(), retain_graph=True)
    assert_same(torch.autograd.grad(out, leaves, 4 * x.detach()), tuple(4 * each for each in first))


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_split_backward_gives_the_same(sources, recompute):
    block, queue = make_block("fp8_rowwise", recompute=recompute), WeightGradQueue()
    expected = results(block)
    with queue.collecting():
        found = results(block)
    assert len(queue.tasks) == 4
    queue.run()
    assert_same(found | {name: parameter.grad for name, parameter in block.named_parameters()}, expected)


def test_a_compiled_block_is_whole_and_agrees():
    block = make_block("fp8_blockwise", placed={"dtype": torch.float32})
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert distance(results(block, compiled, torch.float32), results(block, dtype=torch.float32)) < 1e-2


def test_a_forward_that_the_compiler_gives_up_on_hands_no_placeholder_to_one_that_it_compiles():
    block, graphs = make_block("fp8", placed={"dtype": torch.float32}), []
    expected = results(block, dtype=torch.float32)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.eval_frame.skip_code(transformer.Block.forward.__code__)
    torch._dynamo.eval_frame.skip_code(transformer.residual.norm_and_sum.__code__)
    try:
        found = results(block, torch.compile(block, backend=backend), torch.float32)
    finally:
        for function in (transformer.Block.forward, transformer.residual.norm_and_sum):
            torch._dynamo.eval_frame.reset_code(function.__code__)
    assert len(graphs) > 1
    assert distance(found, expected) < 1e-2


def test_an_eager_forwards_backward_may_be_called_from_compiled_code():
    mlp = make_block("fp8_blockwise").mlp
    expected = results(mlp)
    step = torch.compile(lambda: results(mlp, torch.compiler.disable(mlp.forward)), backend="eager")
    assert_same(step(), expected)


def held_bytes(block):
    """Those of the tensors that forward made and left alive, for each of 2,048 tokens."""
    made = []

    class Watch(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            tensors = [x for x in _torch.tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_meta]
            made.extend((StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes()) for x in tensors)
            return result

    x = torch.empty(1, 2048, 128, device="meta", dtype=torch.bfloat16, requires_grad=True)
    with pretending("H100"), Watch():
        out = block(x)
    given = {StorageWeakRef(each.untyped_storage()) for each in (x, out, *block.parameters())}
    return sum(size for storage, size in set(made) if not storage.expired() and storage not in given) / 2048


@pytest.mark.parametrize(("recompute", "less"), [("none", 2 * 128), ("selective", 0), ("full", 0)])
def test_backward_keeps_no_more_than_in_bf16(recompute, less):
    """Three inputs are kept in one byte and not two. Attention's output is kept anyway, so its cast adds one."""
    native, eight = (
        held_bytes(make_block(backend, recompute=recompute, placed={"device": "meta"}))
        for backend in ("native", "fp8")
    )
    assert eight == pytest.approx(native - less, abs=0.1)


@pytest.mark.world(2)
@pytest.mark.parametrize("backend", RECIPES)
@pytest.mark.parametrize("layout", ["plain", "sequence parallel", "rings"])
def test_tensor_parallel_ranks_fuse_what_they_do_not_gather_or_cut(mesh, sources, backend, layout):
    config = replace(LLAMA, hidden=128, heads=2, kv_heads=2, head_dim=128, ffn_hidden=256)
    rings = layout == "rings"
    options = {"sequence_parallel": layout != "plain", "overlap_gather": rings, "overlap_scatter": rings}

    def gradients(context=contextlib.nullcontext, **options):
        model = models.build(config, **options)
        with context(model):
            backward(model)
        return pc.full_grads(model)

    fused = gradients(mesh=mesh, backend=backend, **options)
    expected = {"plain": (2, 1, 1), "sequence parallel": (0, 1, 1), "rings": (0, 0, 0)}[layout]
    assert (sources["norm"], sources["silu"], sources["gated gradient"]) == expected
    assert distance(gradients(unfused, mesh=mesh, backend=backend, **options), fused) < 1e-5
    alone = gradients(backend=backend)
    assert distance(fused, alone) < distance(gradients(dtype=torch.float64), alone) / 5
