"""Activation offload: the same gradients, exact counts of what travels, and no race between the streams."""

import contextlib
import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import _devices, comm, models
from parallel_core._autograd import host_memory, offload
from parallel_core.attention import Sequences
from parallel_core.data_parallel import fully_shard
from tests.harness.cards import pretending
from tests.harness.graphs import Graph
from tests.harness.streams import Races

PAGE, ROWS, WIDTH = 1024, 24, 16
ONE = ROWS * WIDTH * 4  # The bytes of one activation of `Stack`: a page and a half.
SIZES = {"vocab_size": 64, "hidden": 32, "layers": 4, "heads": 4, "ffn_hidden": 48}
DENSE = models.DecoderConfig(**SIZES, kv_heads=2, hidden_dropout=0.1)
MOE = replace(DENSE, layers=3, moe=models.MoEConfig(num_experts=4, top_k=2, balance_loss=0.1))
BERT = models.BertConfig(**SIZES | {"layers": 3})
T5 = models.T5Config(**SIZES | {"layers": 2}, decoder_layers=2, head_dim=8)
IDS = torch.randint(64, (3, 2, 16), generator=torch.Generator().manual_seed(0))
BF16 = {"dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def _tiny_pages(monkeypatch):
    monkeypatch.setattr(host_memory, "PAGE_BYTES", PAGE)
    monkeypatch.setattr(offload, "MIN_BYTES", 256)
    monkeypatch.setattr(offload, "_offloaders", offload._Offloaders())


@contextlib.contextmanager
def watched():
    with pretending("H100") as card, Races(card.streams) as races:
        yield races
    assert not card.calls["synchronize"]


class Stack(nn.Module):
    """Each layer saves a transposed weight, its input, and its hidden values through three views."""

    def __init__(self, layers=4):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 4 for _ in range(layers))

    def forward(self, x, offloaded=None):
        x = x.clone()  # The caller holds its own.
        for index, weight in enumerate(self.weights):
            with (
                contextlib.nullcontext()
                if offloaded is None
                else pc.offload_activations(x.device, enabled=index < offloaded)
            ):
                x = self.layer(x, weight)
        return x.sum()

    @staticmethod
    def layer(x, weight):
        hidden = x @ weight.t()
        return (
            hidden.t().sin().t() + hidden[:, 1::2].repeat(1, 2) + hidden[3].expand_as(x).cos() + hidden.sin()
        )

    def grads(self, x, offloaded=None):
        return torch.autograd.grad(self(x, offloaded), list(self.weights))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def free_bytes():
    return PAGE * sum(len(each.pool._free) for each in offload._offloaders.all.values())


@pytest.mark.parametrize(("offloaded", "travel"), [(0, 0), (1, 1), (3, 3), (4, 3)])
def test_each_storage_travels_once_and_no_weight_does(offloaded, travel):
    stack, x = Stack(), torch.randn(ROWS, WIDTH)
    expected = stack.grads(x)
    with watched() as races, comm.count_host_syncs() as syncs:
        found = stack.grads(x, offloaded)
    assert_equal(found, expected)
    # The last layer has none behind which to leave.
    assert races.copied["out"] == races.copied["in"] == travel * 2 * ONE
    assert not syncs


def test_a_layer_leaves_during_the_next_and_returns_one_layer_ahead():
    stack, inputs, alive, fetched = Stack(), [], [], []

    def layer(x, weight):
        alive.append([index for index, storage in enumerate(inputs) if storage() is not None])
        inputs.append(weakref.ref(x.untyped_storage()))
        out = Stack.layer(x, weight)
        out.register_hook(lambda _: fetched.append(races.copied["in"]))
        return out

    stack.layer = layer
    with watched() as races:
        stack.grads(torch.randn(ROWS, WIDTH), 4)
    assert alive == [[], [0], [1], [2]]
    assert fetched == [0, 2 * ONE, 4 * ONE, 6 * ONE]


@pytest.mark.parametrize("missing", ["follow", "join"])
def test_the_stand_in_catches_each_missing_wait(missing, monkeypatch):
    stack, x, real = Stack(2), torch.randn(ROWS, WIDTH), getattr(_devices.CopyStream, missing)
    # The first call is on the way out, and the last on the way back.
    for skipped in (0, 1 if missing == "follow" else 2):
        calls = iter(range(99))

        def forgetful(*args, calls=calls, skipped=skipped):
            return None if next(calls) in (skipped, skipped + (missing == "join")) else real(*args)

        monkeypatch.setattr(_devices.CopyStream, missing, forgetful)
        with pytest.raises(AssertionError, match="another stream"), watched():
            stack.grads(x, 2)


def test_pinned_pages_are_reused_at_any_shape_and_after_a_forward_with_no_backward():
    stack = Stack()
    gc.disable()
    try:
        with watched():
            for rows in (ROWS, 17, ROWS, 5, 23):
                stack(torch.randn(rows, WIDTH), 4)
                stack.grads(torch.randn(rows, WIDTH), 4)
                assert offload.host_bytes()[0] == free_bytes() == 3 * 2 * ONE
                assert not offload.is_pending()
    finally:
        gc.enable()


def test_a_retained_graph_goes_back_to_the_host_and_no_grad_copies_nothing():
    stack, x = Stack(), torch.randn(ROWS, WIDTH)
    expected = stack.grads(x)
    with watched() as races:
        with torch.no_grad():
            stack(x, 4)
        assert not races.copied
        loss = stack(x, 4)
        for _ in range(2):
            assert_equal(torch.autograd.grad(loss, list(stack.weights), retain_graph=True), expected)
        assert races.copied == {"out": 6 * ONE, "in": 12 * ONE}
        # This pass ends with a fetch that nothing reads.
        assert_equal(torch.autograd.grad(loss, stack.weights[2])[0], expected[2])
        del loss
    assert offload.host_bytes()[0] == free_bytes()


def test_second_derivatives_and_checkpoints_around_it_work():
    stack, x = Stack(3), torch.randn(ROWS, WIDTH, requires_grad=True)

    def second(offloaded):
        (grad,) = torch.autograd.grad(stack(x, offloaded), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), list(stack.weights))

    with watched():
        assert_equal(second(3), second(None))
        found = torch.autograd.grad(checkpoint(stack, x, 3, use_reentrant=False), list(stack.weights))
        assert_equal(found, stack.grads(x))


def test_a_change_in_place_before_backward_raises():
    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    with pc.offload_activations("cpu"):
        out = x.exp().add_(1).sum()
    with pc.offload_activations("cpu"), pytest.raises(pc.InputError, match="changed in place"):
        out.backward()


def test_what_it_cannot_do_is_refused():
    stack, x = Stack(2), torch.randn(ROWS, WIDTH)
    with torch.autograd.graph.save_on_cpu(), pytest.raises(pc.ConfigError, match="other saved_tensors_hooks"):
        stack(x, 2)
    with pretending("H100"):
        kept, graph = stack(x, 2), Graph()
        graph.capture_begin()
        try:
            stack(x, 0)
            with pytest.raises(pc.ConfigError, match="CUDA graph"):
                stack(x, 2)
        finally:
            graph.capture_end()
        kept.backward()
    for options in (
        {"offload_layers": 1},
        {"offload": "yes"},
        {"offload": True, "offload_layers": 5},
        {"offload": True, "offload_layers": [1, 1]},
    ):
        with pytest.raises(pc.ConfigError, match="offload"):
            models.build(DENSE, device="meta", **options)


def microbatches(config):
    paired = isinstance(config, models.T5Config)
    return [
        {"input_ids": ids, "targets": ids, "sample_ids": torch.arange(2) + 2 * index}
        | ({"decoder_input_ids": ids} if paired else {})
        for index, ids in enumerate(IDS)
    ]


def step_grads(config, mesh, count=3, **options):
    model = models.build(config, mesh=mesh, **options)
    model.pipeline().step(microbatches(config)[model.mesh.dp.rank :][:count])
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("config", "options", "layers"),
    [
        (DENSE, BF16, None),
        (DENSE, BF16 | {"recompute": "selective", "backend": "fp8"}, 2),
        (DENSE, BF16 | {"backend": "fp8_rowwise"}, 2),
        (BERT, {"recompute": "selective"}, None),
        (T5, {}, 3),
    ],
    ids=["bf16", "fp8-selective", "fp8", "bert", "t5"],
)
def test_it_changes_no_gradient_of_a_model(config, options, layers):
    with pretending("H100"):
        expected = step_grads(config, None, 1, **options)
    with watched() as races:
        found = step_grads(config, None, 1, **options, offload=True, offload_layers=layers)
    assert_equal(found, expected)
    assert races.copied["out"] == races.copied["in"] > 0


@pytest.mark.parametrize(("recompute", "widths"), [("none", 11.5), ("selective", 8), ("full", 1)])
def test_the_bytes_that_a_layer_sends(recompute, widths):
    """In hiddens: two sums, two norms' outputs, q, k and v of 2, attention's 1, and 3 × 1.5 in the MLP."""
    config, sent = replace(DENSE, hidden_dropout=0.0), []
    for layers in (1, 2):
        with watched() as races:
            step_grads(config, None, 1, **BF16, recompute=recompute, offload=True, offload_layers=layers)
        sent.append(races.copied["out"])
    log_sum_exp = 0 if recompute == "full" else 32 * 4 * 4
    assert sent == [layers * (widths * 32 * 32 * 2 + log_sum_exp) for layers in (1, 2)]


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("config", "sizes", "options"),
    [
        (DENSE, {"tp": 2}, {"recompute": "selective", "overlap_gather": True}),
        (DENSE, {"cp": 2}, {}),
        (MOE, {"ep": 2}, {}),
        (DENSE, {"pp": 2}, {"schedule": "gpipe", "recompute": "full"}),
        (T5, {"pp": 2}, {"schedule": "1f1b"}),
        *(
            (DENSE, {"pp": 2}, {"schedule": name})
            for name in ("interleaved", "zero_bubble", "zero_bubble_v", "v_half")
        ),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else type(value).__name__,
)
def test_it_changes_no_gradient_at_any_layout(config, sizes, options, make_mesh):
    mesh, count = make_mesh(**sizes), 3 if "pp" in sizes else 1
    with pretending("H100"):
        expected = step_grads(config, mesh, count, **options)
    with watched() as races:
        found = step_grads(config, mesh, count, **options, offload=True)
    assert_equal(found, expected)
    assert races.copied["out"] == races.copied["in"] > 0
    assert offload.host_bytes()[0] == free_bytes()


@pytest.mark.world(2)
def test_under_fsdp_no_gathered_weight_travels(mesh):
    def run(sharded, **options):
        model, before = models.build(DENSE, mesh=mesh, **options), offload.host_bytes()[1]
        model = fully_shard(model, mesh=mesh) if sharded else model
        model(**microbatches(DENSE)[mesh.dp.rank]).loss_sum.backward()
        return [p.grad.to_local() for p in model.parameters() if sharded], offload.host_bytes()[1] - before

    found, sent = run(True, offload=True)
    assert_equal(found, run(True)[0])
    assert sent == run(False, offload=True)[1] > 0


def test_blocks_compile_whole_and_a_model_breaks_its_graph_between_them():
    plain = models.build(replace(DENSE, layers=2, hidden_dropout=0.0))
    x, sequences = torch.randn(32, 32), Sequences("thd", shape=(2, 16))

    def grads(blocks):
        hidden = x.clone().requires_grad_()
        for block in blocks:
            hidden = block(hidden, sequences)
        return torch.autograd.grad(hidden.square().sum(), [p for block in blocks for p in block.parameters()])

    torch.compiler.reset()
    first, second = copy.deepcopy(plain).layers.values()
    first.compile(backend="aot_eager", fullgraph=True)
    blocks = [first, torch.compile(second, backend="aot_eager", fullgraph=True)]
    expected = grads(blocks)
    first.offload = second.offload = True
    assert_equal(grads(blocks), expected)
    assert (sent := offload.host_bytes()[1]) > 0

    def both(hidden):
        return second(first(hidden, sequences), sequences)

    with pytest.raises(Exception, match="Compile each layer"):
        torch.compile(both, backend="aot_eager", fullgraph=True)(x)
    out = torch.compile(both, backend="aot_eager")(x.clone().requires_grad_())
    assert_equal(
        torch.autograd.grad(out.square().sum(), [*first.parameters(), *second.parameters()]), expected
    )
    assert offload.host_bytes()[1] > sent
    torch.compiler.reset()
