"""When an FP8 weight is cast again. A cast that outlived its weight would train another model in silence."""

import copy
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

import parallel_core as pc
from parallel_core import backends, models
from parallel_core import tensor_parallel as tp
from parallel_core.backends import fp8, weight_casts
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.pipeline_parallel import Pipeline
from tests.backends.small import LLAMA, backward, distance
from tests.harness.cards import pretending

LINEARS = 4


@pytest.fixture(autouse=True)
def _card():
    with pretending("H100"):
        yield


@pytest.fixture
def casts(monkeypatch):
    """How many casts there have been of each kind of operand."""
    counts, cast = Counter(), fp8.ScaledGemm.cast

    def counted(self, source, maxima, kind, rows, columns):
        counts[kind] += 1
        return cast(self, source, maxima, kind, rows, columns)

    monkeypatch.setattr(fp8.ScaledGemm, "cast", counted)
    return counts


def linear(backend="fp8"):
    return tp.ColumnParallelLinear(128, 128, False, group=None, backend=backend)


def results(layer):
    """The output and the input's gradient, which read the weight's two layouts."""
    x = torch.arange(512.0).cos().view(4, 128).requires_grad_()
    out = layer(x)
    out.backward(x.detach())
    return out.detach(), x.grad


def assert_follows_its_weight(layer):
    fresh = linear()
    fresh.load_state_dict(layer.state_dict())
    torch.testing.assert_close(results(layer), results(fresh), rtol=0, atol=0)


def microbatches(count):
    ids = torch.randint(64, (count, 2, 11), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": each, "targets": each.roll(1, 1)} for each in ids]


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("autocast", [False, True])
def test_three_microbatches_share_one_cast_and_get_the_same_gradients(casts, recompute, autocast):
    plain, reusing = (models.build(LLAMA, backend="fp8_rowwise", recompute=recompute) for _ in range(2))
    with torch.autocast("cpu", enabled=autocast):
        with backends.reuse_weight_casts(reusing):
            for seed in range(3):
                backward(reusing, seed)
        assert casts["weight"] == LINEARS
        for seed in range(3):
            backward(plain, seed)
    assert distance(pc.full_grads(reusing), pc.full_grads(plain)) == 0


def test_a_pipeline_step_casts_once_with_no_flag_and_again_in_the_next(casts):
    model, reference = (models.build(LLAMA, backend="fp8") for _ in range(2))
    pipeline, batches = model.pipeline(), microbatches(3)
    for _ in range(2):
        casts.clear()
        pipeline.step(batches)
        assert casts["weight"] == LINEARS
        for batch in batches:
            reference(**batch).loss_sum.backward()
        assert distance(pc.full_grads(model), pc.full_grads(reference)) < 1e-6
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            theirs.data.copy_(ours.data.sub_(0.01 * ours.grad))
            ours.grad = theirs.grad = None


class Noisy(torch.nn.Module):
    """A stage that writes to its weight in every forward, as a momentum teacher does."""

    def __init__(self):
        super().__init__()
        self.layer, self.losses = linear(), []

    def forward(self, _previous, microbatch):
        self.layer.weight.data.neg_()
        self.losses.append(self.layer(microbatch).sum())
        return self.losses[-1]


def test_a_pipeline_reuses_nothing_around_a_module_that_may_write_weights():
    stage = Noisy()
    Pipeline({0: stage}, group=None).step([torch.ones(2, 128)] * 2)
    assert stage.losses[0] == -stage.losses[1] != 0


@pytest.mark.parametrize("hooked", ["", "layers.0.mlp", "gradient"])
def test_a_pipeline_reuses_nothing_around_a_hook(casts, hooked):
    model = models.build(LLAMA, backend="fp8")
    if hooked == "gradient":
        model.norm.weight.register_post_accumulate_grad_hook(lambda _: None)
    else:
        model.get_submodule(hooked).register_forward_pre_hook(lambda *_: None)
    model.pipeline().step(microbatches(2))
    assert casts["weight"] == 2 * 2 * LINEARS


def test_under_the_optimizer_backward_takes_forwards_cast_and_only_one_waits(casts):
    layer = linear()
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=None, lr=0.1)
    results(layer)
    assert casts["weight"] == 1
    outs = [layer(torch.ones(4, 128, requires_grad=True)) for _ in range(3)]
    assert len(fp8._waiting) == 1
    sum(outs).sum().backward()
    assert casts["weight"] == 1 + 3 + 2
    assert not fp8._waiting
    optimizer.close()


def _by_data(layer):
    layer.weight.data.mul_(-3)


def _by_assignment(layer):
    layer.weight.data = -3 * layer.weight.data


def _by_loading(layer):
    layer.load_state_dict({"weight": -3 * layer.weight.detach()})


def _by_replacement(layer):
    layer.weight = torch.nn.Parameter(-3 * layer.weight.detach())


def _by_fused_step(layer):
    torch.optim.AdamW(layer.parameters(), lr=1.0, fused=True).step()


def _by_distributed_step(layer):
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=None, lr=1.0)
    results(layer)
    optimizer.step()


SEEN = [_by_assignment, _by_loading, _by_replacement, _by_fused_step, _by_distributed_step]


@pytest.mark.parametrize("write", [_by_data, *SEEN])
def test_any_write_is_followed_outside_the_context(write):
    layer = linear()
    with backends.reuse_weight_casts(layer):
        results(layer)
    write(layer)
    assert_follows_its_weight(layer)


def test_a_write_between_two_microbatches_is_followed_under_the_optimizer():
    """Adversarial training perturbs weights through `.data`, and adds a second gradient to the first."""
    layer = linear()
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=None, lr=0.1)
    results(layer)
    _by_data(layer)
    assert_follows_its_weight(layer)
    optimizer.close()


@pytest.mark.parametrize("write", SEEN)
def test_a_write_that_torch_can_see_ends_the_reuse(write):
    """So a context that is put around a whole training loop by mistake survives later swaps of an average."""
    layer = linear()
    with backends.reuse_weight_casts(layer):
        results(layer)
        for each in (write, _by_data, _by_data):
            each(layer)
            assert_follows_its_weight(layer)


def test_evaluation_copies_and_nested_contexts(casts):
    layer = linear()
    with backends.reuse_weight_casts(layer):
        with backends.reuse_weight_casts(layer), torch.inference_mode():
            layer(layer(torch.ones(2, 128)))
        assert casts["weight"] == 1
        first = results(layer)
        torch.testing.assert_close(results(layer), first, rtol=0, atol=0)
        assert casts["weight"] == 2  # Evaluation had no use for the transpose.
        other = copy.deepcopy(layer)
        _by_data(other)
        assert_follows_its_weight(other)


def test_the_casts_are_freed_when_the_context_ends_even_by_an_error():
    layer = linear()
    with pytest.raises(KeyError), backends.reuse_weight_casts(layer):  # noqa: PT012
        results(layer)
        kept = [weakref.ref(each) for each in weight_casts._entries[id(layer.weight)].cast.cast]
        raise KeyError
    assert [each() for each in kept] == [None] * 4


@pytest.mark.parametrize(("entered_in_capture", "captured_casts"), [(False, 4), (True, 1)])
def test_a_captured_graph_holds_every_cast_that_it_reads(casts, entered_in_capture, captured_casts):
    def capture():
        return mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
        )

    layer = linear()
    with (
        mock.patch("parallel_core._devices.torch", torch),
        capture() if entered_in_capture else nullcontext(),
        backends.reuse_weight_casts(layer),
    ):
        if not entered_in_capture:
            results(layer)
        casts.clear()
        with capture():
            results(layer), results(layer)
    assert casts["weight"] == captured_casts


def test_a_compiled_layer_casts_in_its_graph():
    layer = linear()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with backends.reuse_weight_casts(layer):
        results(layer), results(compiled)
    _by_data(layer)
    torch.testing.assert_close(results(compiled), results(layer), rtol=0, atol=0)


@pytest.mark.world(2)
@pytest.mark.lenient
def test_weights_that_fsdp_gathers_are_never_kept(casts):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    sharded, plain = (torch.nn.Sequential(linear(), linear()) for _ in range(2))
    for ours, theirs in zip(sharded, plain, strict=True):
        torch.distributed.broadcast(ours.weight.data, 0)
        theirs.load_state_dict(ours.state_dict())
        fully_shard(ours, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    for _ in range(2):
        casts.clear()
        with backends.reuse_weight_casts(sharded):
            found = results(sharded)
        assert casts["weight"] == 4
        torch.testing.assert_close(found, results(plain), rtol=0, atol=0)
        for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
            ours.to_local().data.mul_(-3), theirs.data.mul_(-3)


@pytest.mark.world(2)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}, {}], ids=["tp", "pp", "dp"])
def test_training_with_reuse_equals_training_without(casts, layout):
    """One key/value head makes tensor-parallel ranks hold copies, and so pass views of their weights."""
    mesh, config = pc.init_mesh(**layout), replace(LLAMA, layers=2, kv_heads=1)
    options = {"schedule": "zero_bubble"} if "pp" in layout else {}

    def trained():
        model = models.build(config, mesh=mesh, backend="fp8", **options)
        pipeline = model.pipeline()
        optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.01, overlap_gather=True)
        for _ in range(2):
            pipeline.step(microbatches(2))
            optimizer.step()
        optimizer.close()
        return pc.full_state_dict(model)

    reusing = trained()
    assert casts["weight"] == 2 * 2 * LINEARS // mesh.pp.size
    with mock.patch.object(weight_casts, "_fp8_weights", return_value=[]):
        assert distance(reusing, trained()) == 0
