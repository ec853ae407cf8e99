"""Muon against torch's own and against the published recipe in float64, on logical tensors."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.flop_counter import FlopCounterMode

import parallel_core as pc
from parallel_core import comm, models, testing
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer, DynamicLossScale, Muon, matrix_owners
from parallel_core.data_parallel.matrix_owners import Holder, Matrix, multiplications, plan_rounds
from tests.data_parallel.training import assert_same_weights, mlp, rows, tokens, train
from tests.harness.cards import pretending
from tests.harness.muon import PlainMuon

SETTINGS = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.9, "adamw_eps": 1e-3}
DENSE = models.DecoderConfig(
    vocab_size=37, hidden=12, layers=2, heads=3, kv_heads=1, ffn_hidden=13, qkv_bias=True, init_std=0.2
)
EXPERTS = models.MoEConfig(num_experts=3, top_k=2, ffn_hidden=7, layer_ids=(1,))
MOE = replace(DENSE, moe=EXPERTS, tie_embeddings=True, mlp_bias=True)


def backward(pipeline, mesh, step):
    batch = tokens(step).tensor_split(mesh.dp.size)[mesh.dp.rank]
    pipeline.step([{"input_ids": batch[:, :-1], "targets": batch[:, 1:]}], scale=1 / 30)


def start(config, mesh, *, dtype=torch.float64, **options):
    model = models.build(config, mesh=mesh, dtype=dtype)
    return model, model.pipeline(), DistributedOptimizer(model, Muon, mesh=mesh, **SETTINGS | options)


@pytest.mark.parametrize(
    ("layouts", "config"),
    [
        pytest.param(*case, marks=pytest.mark.world(world), id=str(case[0]))
        for world, *case in [
            (1, [{}, {}], MOE),
            (2, [{"tp": 2, "expert_tp": 2}, {"ep": 2}], MOE),
            (2, [{"pp": 2}, {"cp": 2}], MOE),
            (2, [{"shard_state": False}, {"overlap_gather": True}], DENSE),
            (4, [{"tp": 2, "ep": 2}, {"pp": 2, "expert_tp": 2}], MOE),
        ]
    ],
)
def test_any_layout_takes_the_recipes_steps_and_resumes_at_another(
    make_mesh, shared_path, monkeypatch, layouts, config
):
    monkeypatch.setattr(
        matrix_owners, "ROUND_ELEMENTS", 500
    )  # Several rounds, with several matrices in each.
    weights = pc.full_state_dict(models.build(config, dtype=torch.float64))
    plain = PlainMuon(weights, **SETTINGS)
    for phase, layout in enumerate(layouts):
        options = {key: value for key, value in layout.items() if isinstance(value, bool)}
        mesh = make_mesh(**{axis: size for axis, size in layout.items() if axis not in options})
        model, pipeline, optimizer = start(config, mesh, max_grad_norm=0.5, bucket_bytes=3000, **options)
        state = {"model": model, "optimizer": optimizer}
        if phase:
            ckpt.load(shared_path / "run", state, mesh=mesh)
        for step in (2 * phase, 2 * phase + 1):
            backward(pipeline, mesh, step)
            grads, before = pc.full_grads(model, mesh=mesh), {n: w.clone() for n, w in weights.items()}
            with optimizer.tensor_norms() as norms:
                optimizer.step()
            for name, grad in grads.items():
                weights[name].grad = grad.clone()
            assert nn.utils.clip_grad_norm_(weights.values(), 0.5) > 0.5
            plain.step()
            assert norms.keys() == grads.keys()
            for name, grad in grads.items():
                expected = grad.norm().item(), (weights[name] - before[name]).norm().item()
                assert norms[name] == pytest.approx(expected, rel=1e-9, abs=1e-13), name
        if not phase:
            ckpt.save(shared_path / "run", state, mesh=mesh)
        torch.testing.assert_close(pc.full_state_dict(model), weights, rtol=1e-10, atol=1e-10)
        testing.assert_copies_equal(model, mesh=mesh)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}]
)
def test_the_update_is_torchs_to_bf16_rounding(make_mesh, options):
    mesh = make_mesh(tp=make_mesh().world.size)
    model, pipeline, optimizer = start(DENSE, mesh, dtype=torch.float32, **options)
    first = pc.full_state_dict(model)
    theirs = {name: w.clone() for name, w in first.items() if w.ndim == 2 and name.startswith("layers")}
    plain = torch.optim.Muon(theirs.values(), lr=0.02, weight_decay=0.1, momentum=0.9, **options)
    first = {name: first[name].clone() for name in theirs}
    for step in range(2):
        backward(pipeline, mesh, step)
        for name, grad in pc.full_grads(model, mesh=mesh).items():
            if name in theirs:
                theirs[name].grad = grad.clone()
        optimizer.step()
        plain.step()
    ours = pc.full_state_dict(model)
    errors = {name: ((ours[name] - w).norm() / (w - first[name]).norm()).item() for name, w in theirs.items()}
    assert len(errors) == 14
    assert max(errors.values()) < 0.02, errors


@pytest.mark.world(1, 2)
def test_groups_schedules_loss_scales_skips_and_unfreezing(make_mesh):
    mesh, model, twin = make_mesh(), mlp(), mlp()
    for each in (model, twin):
        each[0].requires_grad_(False)
    scale = DynamicLossScale(initial=8)
    ours = DistributedOptimizer(
        model, partial(Muon, **SETTINGS), mesh=mesh, loss_scale=scale, skip_grad_norm=1e3
    )
    plains = [PlainMuon(dict(twin[2].named_parameters()), **SETTINGS)]
    scheduler = StepLR(ours, 1, gamma=0.5)
    for step in range(3):
        if step == 1:
            late = {"lr": 0.1, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"}
            ours.add_param_group({"params": model[0].requires_grad_().parameters(), **late})
            plains.append(PlainMuon(dict(twin[0].requires_grad_().named_parameters()), **SETTINGS | late))
        train(model, ours, mesh, [step])
        assert not ours.step_skipped
        twin.zero_grad()
        twin(rows(step)).square().sum().backward()
        for plain in plains:
            plain.step()
            plain.lr /= 2
        for spike in (1e6, math.inf):
            (model(rows(step)).sum() * ours.loss_scale * (spike if mesh.dp.rank == 0 else 1)).backward()
            ours.step()
            assert ours.step_skipped
        scheduler.step()
    assert (ours.skipped_steps, ours.loss_scale) == (6, 1)  # Only the three overflows have halved it.
    assert ours.state[model[0].weight].keys() == {"momentum_buffer"}
    assert ours.state[model[0].bias]["step"] == 2
    torch.testing.assert_close(pc.full_state_dict(model), twin.state_dict(), rtol=1e-10, atol=1e-10)


@pytest.mark.world(2)
def test_a_stage_with_nothing_to_train_shares_the_work_and_no_matrix_is_done_twice(make_mesh):
    mesh = make_mesh(pp=2)
    model = models.build(DENSE, mesh=mesh, stage_layers=[1, 1]).requires_grad_(mesh.pp.rank == 1)
    optimizer = DistributedOptimizer(model, Muon, mesh=mesh)
    backward(model.pipeline(), mesh, 0)
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    shapes = [(12, 12)] * 2 + [(4, 12)] * 2 + [(13, 12)] * 3
    flops = gather_values(counter.get_total_flops(), mesh.world)
    assert sum(flops) == sum(5 * 2 * (2 * min(s) ** 2 * max(s) + min(s) ** 3) for s in shapes)
    assert max(flops) < 0.6 * sum(flops)


@pytest.mark.world(2)
def test_a_gpus_step_waits_for_nothing_and_sends_the_same_for_more_layers(make_mesh):
    mesh, sent = make_mesh(tp=2), []
    for layers in (1, 3):
        config = replace(DENSE, layers=layers)
        _, pipeline, optimizer = start(config, mesh, dtype=torch.bfloat16, skip_grad_norm=100.0)
        for step in range(4):  # The first three are checked.
            backward(pipeline, mesh, step)
            with pretending("H100"), comm.trace() as trace, comm.count_host_syncs() as syncs:
                optimizer.step()
        assert syncs == []
        sent.append([event.kind for event in trace.events])
    assert sent[0] == sent[1]
    assert sent[0].count("all_to_all") == 2


@pytest.mark.parametrize(
    ("tp", "stages"), [(1, [32]), (8, [32]), (2, [9, 9, 8, 6]), (1, [5, 5, 4, 4, 4, 4, 4, 2])]
)
def test_llama_3_8b_is_balanced_over_64_ranks_within_bounded_rounds(tp, stages):
    layer = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    width, matrices = 64 // len(stages), []
    for stage, layers in enumerate(stages):
        groups = [tuple(range(stage * width + at, (stage + 1) * width, tp)) for at in range(tp)]
        for height, columns in layer * layers:
            holders = [Holder(ranks, (0, 0), (height // tp, columns), 0, 0, 0, True) for ranks in groups]
            matrices.append(Matrix("", (height, columns), False, holders))
    rounds = plan_rounds(matrices, 64)
    work, elements = torch.zeros(2, len(rounds), 64, dtype=torch.float64)
    for index, members in enumerate(rounds):
        for matrix, owner in members:
            work[index, owner] += multiplications(matrix.shape)
            elements[index, owner] += math.prod(matrix.shape)
    even = sum(multiplications(shape) for shape in layer) * 32 / 64
    assert work.sum() == 64 * even
    assert work.amax(1).sum() <= 1.2 * even  # Each round waits for its slowest rank.
    assert elements.max() <= matrix_owners.ROUND_ELEMENTS


def test_a_dry_run_counts_one_moment_for_a_matrix_and_two_for_the_rest():
    config = models.DecoderConfig(vocab_size=512, hidden=256, layers=2, heads=4, ffn_hidden=512)
    sizes = {"world_size": 8, "tp": 2, "pp": 2, "length": 8, "dtype": torch.bfloat16, "stage_layers": [1, 1]}
    report = models.dry_run(config, optimizer_class=Muon, optimizer_options={"qk_clip": 100}, rank=0, **sizes)
    matrices, rest = (4 * 256 * 256 + 3 * 256 * 512) // 2, 512 * 256 // 2 + 2 * 256
    assert report.optimizer_bytes == (8 * matrices + 12 * rest) // 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": 1}, "momentum must be"),
        ({"lr": math.nan}, "lr must be"),
        ({"adamw_betas": 0.9}, "adamw_betas must be"),
        ({"ns_coefficients": (1, 2)}, "three finite numbers"),
        ({"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ({"skip_grad_norm": 0}, "skip_grad_norm must be"),
        ({"qk_clip": 5}, "at least 20"),
        ({"qk_clip": 100}, "no attention layer"),
        ({"group": {"ns_steps": 3}}, "all of Muon's share 5"),
        ({"group": {"betas": (0.9, 0.95)}}, "adamw_betas"),
        ({"group": {"use_muon": False}}, "role decides"),
        ({"kind": lambda groups: Muon(groups), "shard_state": False}, "Pass the class itself"),
        ({"kind": torch.optim.Muon}, "data_parallel.Muon works"),
    ],
)
def test_bad_settings_are_refused(options, message):
    model, options = mlp(), dict(options)
    groups = [{"params": model.parameters(), **options.pop("group", {})}]
    with pytest.raises(pc.ConfigError, match=message):
        DistributedOptimizer(model, options.pop("kind", Muon), mesh=None, param_groups=groups, **options)


@pytest.mark.world(2)
def test_ranks_that_differ_in_the_iteration_or_train_half_a_matrix_all_raise(make_mesh):
    mesh = make_mesh(tp=2)
    model = models.build(DENSE, mesh=mesh)
    with pytest.raises(pc.CommError, match="disagree on ns_steps"):
        DistributedOptimizer(model, Muon, mesh=mesh, ns_steps=4 + mesh.tp.rank)
    model.layers["0"].mlp.down.requires_grad_(mesh.tp.rank == 0)
    with pytest.raises(pc.LayoutError, match=r"Muon needs all of layers\.0\.mlp\.down\.weight"):
        DistributedOptimizer(model, Muon, mesh=mesh)


class SideBySide(pc.DeclaredModule):
    """Two matrices in the columns of one parameter, with padding between them."""

    def __init__(self):
        boxes = [
            pc.Box((9, n), (0, 0), (9, n), name=name, local_start=(0, at))
            for name, at, n in [("a", 0, 3), ("b", 4, 7)]
        ]
        super().__init__({"weight": pc.Sharding(tuple(boxes), init=pc.Normal())}, dtype=torch.float64)


@pytest.mark.world(2)
def test_a_users_boxes_are_matrices_though_a_share_ends_inside_a_row(make_mesh):
    mesh, model = make_mesh(), SideBySide()
    optimizer = DistributedOptimizer(model, Muon, mesh=mesh, **SETTINGS)
    weights = {name: weight.clone() for name, weight in pc.full_state_dict(model).items()}
    (model.weight[:, :3].sin().sum() + model.weight[:, 4:].cos().sum()).backward()
    weights["a"].grad, weights["b"].grad = 2 * weights["a"].cos(), -2 * weights["b"].sin()
    optimizer.step()
    PlainMuon(weights, **SETTINGS).step()
    torch.testing.assert_close(pc.full_state_dict(model), weights, rtol=1e-10, atol=1e-10)


def test_triton_steps_and_skips_16_bit_weights_as_the_twins_do():
    pytest.importorskip("triton")
    masters = []
    for triton in (False, True):
        model = mlp(torch.float16)
        with pretending("H100", triton=triton):
            optimizer = DistributedOptimizer(
                model, Muon, mesh=None, loss_scale=4, skip_grad_norm=1e-3, **SETTINGS
            )
            train(model, optimizer, None, [0])
            assert_same_weights(model, mlp(torch.float16))
            optimizer.skip_grad_norm = None
            train(model, optimizer, None, [1])
        masters.append(optimizer.state_dict()["masters"])
        assert (model[0].weight - mlp(torch.float16)[0].weight).norm() > 0.02
        assert model[0].weight.flatten().equal(masters[-1]["0.weight"].half())
    torch.testing.assert_close(*masters, rtol=0, atol=1e-4)
