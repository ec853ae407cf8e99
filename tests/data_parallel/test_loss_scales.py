"""A loss scale is applied once, wherever fp16 is used, and is the same on all ranks."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import models
from parallel_core.data_parallel import DistributedOptimizer, DynamicLossScale
from tests.data_parallel.training import mlp, rows, train

SGD, FP16 = torch.optim.SGD, torch.float16
TINY = models.DecoderConfig(vocab_size=37, hidden=16, layers=2, heads=2, ffn_hidden=24)
IDS = torch.randint(37, (4, 6), generator=torch.Generator().manual_seed(0))


def fp16():
    return torch.autocast("cpu", dtype=FP16)


def flat(model):
    return torch.cat([tensor.double().flatten() for _, tensor in sorted(pc.full_state_dict(model).items())])


@pytest.mark.world(1, 2)
def test_a_dynamic_scale_that_was_never_applied_is_refused(mesh, make_mesh):
    mesh = make_mesh(pp=mesh.world.size)
    model = models.build(TINY, mesh=mesh, dtype=FP16)
    optimizer, pipeline = DistributedOptimizer(model, SGD, mesh=mesh), model.pipeline()
    pipeline.step([{"input_ids": IDS, "targets": IDS}], scale=1 / 24)
    with pytest.raises(pc.ConfigError, match="divide the gradients by 65536, but that value was never read"):
        optimizer.step()
    last = mesh.pp.rank == mesh.pp.size - 1
    pipeline.step([{"input_ids": IDS, "targets": IDS}], scale=(optimizer.loss_scale if last else 1) / 2400)
    optimizer.step()
    assert not optimizer.step_skipped


@pytest.mark.world(2)
def test_a_scale_that_only_the_logging_rank_reads_is_refused(make_mesh):
    mesh, model = make_mesh(), mlp(FP16)
    optimizer = DistributedOptimizer(model, SGD, mesh=mesh)
    assert mesh.dp.rank or optimizer.loss_scale
    model(rows(0, mesh, FP16)).sum().backward()
    with pytest.raises(pc.ConfigError, match="never read"):
        optimizer.step()


def test_a_scale_that_was_read_once_is_refused_when_it_has_moved():
    model = mlp(FP16)
    optimizer = DistributedOptimizer(
        model, SGD, mesh=None, loss_scale=DynamicLossScale(initial=2, growth_interval=5)
    )
    scale = optimizer.loss_scale
    for step in range(6):
        (model(rows(step, dtype=FP16)).sum() * scale).backward()
        with pytest.raises(pc.ConfigError, match="by 4, but") if step == 5 else nullcontext():
            optimizer.step()


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("how", ["eager", "compiled", "read too early"])
def test_fp16_autocast_gets_a_dynamic_scale(make_mesh, how):
    mesh, model, twin = make_mesh(), mlp(torch.float32), mlp()
    optimizer = DistributedOptimizer(model, SGD, mesh=mesh, lr=2.0**20)
    run = torch.compile(model, backend="eager", fullgraph=True) if how == "compiled" else model
    for _ in range(2 if how == "read too early" else 1):
        early = optimizer.loss_scale
        loss = 0.0
        if mesh.dp.rank == 0:  # The other has no batch, and sees no autocast.
            with fp16():
                loss = run(rows(0, dtype=torch.float32)).float().square().mean() / 2**20
            (loss * (early if how == "read too early" else optimizer.loss_scale)).backward()
        optimizer.step()
    assert optimizer.skipped_steps == (how == "read too early")
    assert optimizer.loss_scale >= 2**15
    assert how == "compiled" or mesh.dp.rank or not model._forward_pre_hooks
    before = flat(twin)
    twin(rows(0)).square().mean().backward()
    SGD(twin.parameters(), lr=1.0).step()
    assert (flat(model) - flat(twin)).norm() < 0.002 * (flat(twin) - before).norm()


def test_autocast_is_seen_in_a_pipeline_and_its_scale_is_resumed():
    def build():
        model = models.build(TINY)
        return model.pipeline(), DistributedOptimizer(model, SGD, mesh=None)

    (pipeline, optimizer), (_, resumed) = build(), build()
    with fp16():
        pipeline.step([{"input_ids": IDS, "targets": IDS}], scale=1.0)
    with pytest.raises(pc.ConfigError, match="never read"):
        optimizer.step()
    with fp16():
        pipeline.step([{"input_ids": IDS, "targets": IDS}], scale=optimizer.loss_scale * 1e3)
    optimizer.step()
    resumed.load_state_dict(optimizer.state_dict())
    resumed.load_state_dict(resumed.state_dict())
    with fp16():
        assert resumed.loss_scale == optimizer.loss_scale == 2**15


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_torch_may_clip_in_one_process_unless_the_gradients_are_scaled(clip):
    for scaled in (False, True):
        model = mlp(torch.float32)
        optimizer = DistributedOptimizer(model, SGD, mesh=None)
        with fp16() if scaled else nullcontext():
            loss = model(rows(0, dtype=torch.float32)).float().mean()
        (loss * optimizer.loss_scale).backward()
        clip(model.parameters(), 0.01)
        with pytest.raises(pc.InputError, match="undo any loss scale") if scaled else nullcontext():
            optimizer.step()
            assert optimizer.grad_norm < 0.1


def test_other_autocasts_and_evaluation_leave_the_scale_at_one():
    model = mlp(torch.float32)
    optimizer = DistributedOptimizer(model, SGD, mesh=None)
    with torch.no_grad(), fp16():
        model(rows(0, dtype=torch.float32))
    with fp16():
        copy.deepcopy(model)(rows(0, dtype=torch.float32))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        train(model, optimizer, None, [0])
    assert optimizer.loss_scale == 1


@pytest.mark.world(1, 2)
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("axis", ["dp", "tp", "pp"])
def test_grad_scalers_skip_together_and_keep_one_scale(mesh, make_mesh, axis):
    mesh, twin = (
        make_mesh(**{} if axis == "dp" else {axis: mesh.world.size}),
        models.build(TINY, dtype=torch.float64),
    )
    model = models.build(TINY, mesh=mesh, dtype=torch.float64)
    ours, plain = (
        DistributedOptimizer(model, SGD, mesh=mesh, lr=0.1, max_grad_norm=9.0),
        SGD(twin.parameters(), lr=0.1),
    )
    scaler, pipeline = torch.amp.GradScaler("cpu", init_scale=1024.0), model.pipeline()
    mine, scales = IDS.tensor_split(mesh.dp.size)[mesh.dp.rank], []
    spoiled = next(p for p in model.parameters() if p.ndim == 2)
    for overlap, unscale, overflow in [(a, b, c) for a in (0, 1) for b in (0, 1) for c in (1, 0)]:
        factor = torch.inf if overflow and mesh.world.rank == 0 else 1
        with (
            spoiled.register_hook(lambda grad, factor=factor: grad * factor),
            ours.last_backward() if overlap else nullcontext(),
        ):
            pipeline.step([{"input_ids": mine, "targets": mine}], scale=scaler.scale(torch.ones(())).item())
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        ours.zero_grad()
        scales.append(scaler.get_scale())
        assert ours.step_skipped == overflow
        if not overflow:
            twin(IDS, targets=IDS).loss_sum.backward()
            assert ours.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(twin.parameters(), 9.0).item())
            plain.step()
            plain.zero_grad()
    assert scales == [512, 512, 256, 256, 128, 128, 64, 64]
    torch.testing.assert_close(flat(model), flat(twin), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [FP16, torch.float32])
def test_a_grad_scaler_takes_the_place_of_the_default_scale(dtype):
    def step(factor):
        with fp16():
            scaler.scale(model(rows(0, dtype=dtype)).float().sum() * factor()).backward()
        scaler.step(optimizer)
        scaler.update()

    model, twin, scaler = mlp(dtype), mlp(), torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer = DistributedOptimizer(model, SGD, mesh=None)
    step(lambda: 1)
    twin(rows(0)).sum().backward()
    assert optimizer.grad_norm == pytest.approx(
        nn.utils.clip_grad_norm_(twin.parameters(), 1).item(), rel=2e-3
    )
    assert (optimizer.loss_scale, scaler.get_scale()) == (1, 64)
    optimizer = DistributedOptimizer(model, SGD, mesh=None)
    with pytest.raises(pc.ConfigError, match="Use only one"):
        step(lambda: optimizer.loss_scale)
