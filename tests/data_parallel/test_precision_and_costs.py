"""16-bit training, and exact counts of what is held and sent."""

import gc
import math

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import comm, testing, transformer
from parallel_core.comm.checks import Checks
from parallel_core.data_parallel import DistributedOptimizer, DynamicLossScale
from parallel_core.data_parallel.agreement import Agreement
from parallel_core.data_parallel.grad_edits import Watched
from tests.data_parallel.training import ADAM, backward, decoder, mlp, rows, train
from tests.harness.configs import CONFIGS
from tests.harness.resources import settled

AdamW = torch.optim.AdamW


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, None), (torch.float16, 128)])
def test_16_bit_weights_are_the_rounded_fp32_masters(make_mesh, dtype, scale):
    mesh, model, half = make_mesh(), mlp(dtype), mlp(dtype)
    masters = [parameter.detach().float() for parameter in half.parameters()]
    settings = {**ADAM, "lr": 1e-4}  # Too small for one step to move most 16-bit weights.
    ours = DistributedOptimizer(model, AdamW, mesh=mesh, loss_scale=scale, max_grad_norm=1.0, **settings)
    plain = AdamW(masters, **settings)
    assert ours.loss_scale == (scale or 1)
    for step in range(6):
        batches = [rows(4 * step + index, dtype=dtype) for index in range(4)]
        for x in batches[mesh.dp.rank :: mesh.dp.size]:
            (model(x).float().square().sum() * ours.loss_scale).backward()
        ours.step()
        losses = [half(x).float().square().sum() * ours.loss_scale for x in batches]
        grads = [torch.autograd.grad(loss, list(half.parameters())) for loss in losses]
        for master, *parts in zip(masters, *grads, strict=True):
            master.grad = sum(part.float() for part in parts) / ours.loss_scale
        assert ours.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(masters, 1.0).item(), rel=1e-5)
        plain.step()
        for parameter, master in zip(half.parameters(), masters, strict=True):
            parameter.data.copy_(master)
    states = ours._parameter_states()
    for parameter, master in zip(model.parameters(), masters, strict=True):
        span, mine = (
            slice(states[parameter].span.start, states[parameter].span.stop),
            states[parameter].master,
        )
        torch.testing.assert_close(mine, master.flatten()[span], rtol=0, atol=1e-7)
        assert torch.equal(parameter.flatten()[span], mine.to(dtype))
    testing.assert_copies_equal(model, mesh=mesh)


def attempt(model, optimizer, *, overflow):
    (model[0].weight.float().sum() * (1e6 if overflow else 1) * optimizer.loss_scale).backward()
    optimizer.step()
    return optimizer.loss_scale


@pytest.mark.world(2, 4)
def test_an_overflow_on_one_rank_skips_the_step_on_all(mesh, make_mesh):
    mesh = make_mesh(pp=mesh.world.size // 2)
    model = mlp(torch.float16 if mesh.pp.rank == 0 else torch.float32)
    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh)
    assert optimizer.loss_scale == 2**16
    before = pc.full_state_dict(model)
    (model[0].weight.float().sum() * (1e6 if mesh.world.rank == 1 else 1)).backward()
    optimizer.step()
    assert optimizer.step_skipped
    assert (optimizer.skipped_steps, optimizer.loss_scale, optimizer.grad_norm) == (1, 2**15, math.inf)
    torch.testing.assert_close(pc.full_state_dict(model), before, rtol=0, atol=0)
    assert not optimizer.state
    attempt(model, optimizer, overflow=False)
    assert not optimizer.step_skipped
    assert optimizer.grad_norm == pytest.approx(2 * (35 * mesh.pp.size) ** 0.5)


@pytest.mark.world(2)
def test_an_overflow_in_a_copy_that_the_norm_leaves_out_skips_the_step_too(mesh):
    model = mlp(torch.float16)
    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh)
    (model[0].weight.float().sum() * (1e6 if mesh.tp.rank else 0.1) * optimizer.loss_scale).backward()
    optimizer.step()
    assert optimizer.step_skipped
    testing.assert_copies_equal(model, mesh=mesh)


def test_the_dynamic_scale_follows_interval_hysteresis_and_minimum():
    model = mlp(torch.float16)
    rule = DynamicLossScale(initial=8, growth_interval=2, hysteresis=2, minimum=3)
    optimizer = DistributedOptimizer(model, AdamW, mesh=None, loss_scale=rule)
    scales = [attempt(model, optimizer, overflow=mark == "x") for mark in "..x.x..xxxx"]
    assert scales == [8, 16, 16, 16, 8, 8, 16, 16, 8, 4, 3]
    with pytest.warns(RuntimeWarning, match="step was skipped"):
        assert attempt(model, optimizer, overflow=True) == 3
    assert optimizer.skipped_steps == 7


def test_a_constant_scale_warns_of_a_skipped_step():
    model = mlp(torch.float16)
    optimizer = DistributedOptimizer(model, AdamW, mesh=None, loss_scale=64)
    with pytest.warns(RuntimeWarning, match="step was skipped"):
        assert attempt(model, optimizer, overflow=True) == 64
    assert model[0].weight.isfinite().all()


@pytest.mark.parametrize(
    "settings", [{"initial": 0}, {"minimum": 2.0**20}, {"hysteresis": 0}, {"initial": math.nan}]
)
def test_a_senseless_scale_is_refused(settings):
    with pytest.raises(pc.ConfigError):
        DynamicLossScale(**settings)


def blocks(dtype):
    return nn.Sequential(*[transformer.MLP(37, 149, group=None, dtype=dtype) for _ in range(4)])


def live_storages():
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = [
        t.untyped_storage() for t in tensors if t.is_cpu and not t.is_sparse and torch._C._has_storage(t)
    ]
    return {storage._cdata: storage for storage in storages}


@pytest.mark.world(1, 2, 3)
@pytest.mark.lenient
def test_bf16_adam_holds_6_plus_12_over_dp_bytes_a_parameter(make_mesh):
    mesh, before = make_mesh(), live_storages()
    model = blocks(torch.bfloat16)
    model[0].requires_grad_(False)
    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh, bucket_bytes=40_000)
    for step in (True, False):
        model(torch.randn(2, 37).bfloat16()).sum().backward()
        if step:
            optimizer.step()
    held = settled(lambda: sum(each.nbytes() for key, each in live_storages().items() if key not in before))
    needed = sum(p.numel() * (6 + 12 / mesh.dp.size if p.requires_grad else 2) for p in model.parameters())
    assert 0.99 * needed <= held <= 1.03 * needed


@pytest.mark.world(2, 3)
@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_step_sends_each_gradient_and_parameter_once_with_no_host_sync(make_mesh, microbatches):
    mesh, model = make_mesh(), blocks(torch.bfloat16)
    optimizer = DistributedOptimizer(
        model, AdamW, mesh=mesh, max_grad_norm=1.0, bucket_bytes=40_000, fused=True
    )
    x = torch.randn(2, 37).bfloat16()
    with comm.trace(votes=True) as trace, comm.count_host_syncs() as syncs:
        for _ in range(microbatches - 1):
            model(x).sum().backward()
        assert not trace.events
        with optimizer.last_backward():
            first = model[0](x)
            first.register_hook(lambda _: started.append(trace.count("reduce_scatter")))
            started = []
            model[1:](first).sum().backward()
        optimizer.step()
    assert started[0] >= 2
    assert trace.count("reduce_scatter") == trace.count("all_gather") > started[0]
    once = sum(p.numel() for p in model.parameters()) * (4 + 2) * (mesh.dp.size - 1) / mesh.dp.size
    assert once <= trace.bytes_sent() <= 1.01 * once
    assert not syncs


@pytest.mark.world(2)
def test_a_steady_step_has_one_vote_and_one_norm_and_no_check(make_mesh, monkeypatch):
    mesh, model = make_mesh(), mlp(torch.float32)
    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh, max_grad_norm=1.0)
    train(model, optimizer, mesh, range(3))
    monkeypatch.setattr(Checks, "compare", None)
    monkeypatch.setattr(Agreement, "share", None)
    monkeypatch.setattr(
        Watched, "__torch_function__", classmethod(lambda *_: pytest.fail("An edit was seen."))
    )
    with comm.trace(votes=True) as trace, comm.count_host_syncs() as syncs:
        train(model, optimizer, mesh, range(12))
    assert (trace.count("all_reduce"), trace.count("reduce_scatter"), trace.count("all_gather")) == (
        24,
        12,
        12,
    )
    assert not syncs
    assert not model._forward_pre_hooks


@pytest.mark.world(2)
def test_the_next_forward_starts_before_the_last_gather_is_waited_for(make_mesh):
    model = blocks(torch.float32)
    optimizer = DistributedOptimizer(model, AdamW, mesh=make_mesh(), overlap_gather=True, bucket_bytes=40_000)
    x = torch.randn(2, 37)
    model(x).sum().backward()
    optimizer.step()
    with comm.trace(votes=True) as trace:
        model[0](x)
        early = trace.count("wait")
        model[1:](x)
    assert 0 < early < trace.count("wait")


@pytest.mark.world(2)
@pytest.mark.parametrize("microbatches", [1, 3])
def test_the_small_tensor_parallel_sums_are_one_collective_a_step(mesh, microbatches):
    model, _ = decoder(CONFIGS["qwen"], mesh)

    def reductions(optimizer):
        with comm.trace(votes=True) as trace:
            backward(model, optimizer, mesh, 0, microbatches=microbatches)
            optimizer.step()
        return trace.count("all_reduce", axis="tp")

    partial = sum(bool(held.sharding._partial_boxes) for held in pc._weights.logical.held_tensors(model))
    plain = reductions(AdamW(model.parameters()))
    assert partial > 10
    assert reductions(DistributedOptimizer(model, AdamW, mesh=mesh)) == plain - partial * microbatches + 1
