"""The one-pass step gives the answer of torch's optimizers in float64, on the twin and in Triton."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import parallel_core as pc
from parallel_core import comm
from parallel_core import dist_checkpointing as ckpt
from parallel_core.data_parallel import DistributedOptimizer
from tests.data_parallel.training import ADAM, assert_same_weights, mlp, pair, rows, train
from tests.harness.cards import pretending

SHAPES = [(3, 700), (), (0, 3), (17,), (5, 7), (33,), (2, 16)]  # The first is longer than a tile.
RULES = {
    "adamw": (AdamW, ADAM, {"betas": (0.8, 0.9), "weight_decay": 0.0, "maximize": True}),
    "adam": (Adam, ADAM, {"decoupled_weight_decay": True, "eps": 0.1}),
    "sgd": (SGD, {"lr": 0.1, "weight_decay": 0.1}, {"maximize": True}),
    "momentum": (SGD, {"lr": 0.1, "momentum": 0.9}, {"nesterov": True, "weight_decay": 0.1}),
    "some momentum": (SGD, {"lr": 0.1}, {"momentum": 0.5}),
}


def weights(dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return nn.ParameterList(torch.randn(shape, generator=generator).to(device, dtype) for shape in SHAPES)


def assert_trains_as_torch(mesh, rule, dtype, **options):
    """Two groups share each bucket. Parameters sit steps out, one step overflows, and weights are edited."""
    kind, settings, second = RULES[rule]
    model = weights(dtype, mesh.device)
    twin = nn.ParameterList(p.detach().cpu().double().clone() for p in model)

    def groups(module):
        module[5].requires_grad_(False)
        return [{"params": list(module)[::2]}, {"params": list(module)[1::2], **second}]

    options |= {"max_grad_norm": 20.0, "loss_scale": 4, "bucket_bytes": 300}
    ours = DistributedOptimizer(model, kind, mesh=mesh, param_groups=groups(model), **settings, **options)
    plain = kind(groups(twin), **settings)
    for step in range(6):
        used = [index for index in (0, 1, 2, 3, 4, 6) if (step + index) % 4]
        generator = torch.Generator().manual_seed(step)
        for index in used:
            grads = torch.randn(mesh.dp.size, *SHAPES[index], generator=generator).to(dtype)
            model[index].grad = 4 * grads[mesh.dp.rank].to(mesh.device)
            twin[index].grad = grads.double().sum(0)
        if step == 3:
            for module in (model, twin):
                module[0].data[1, :9] = 0.75
        if step in (0, 4):
            model[3].grad[5] = torch.nan if step else torch.inf
            with pytest.warns(RuntimeWarning, match="step was skipped"):
                ours.step(), ours.step_skipped
            assert ours.step_skipped
        else:
            norm = nn.utils.clip_grad_norm_(twin.parameters(), 20.0).item()
            plain.step()
            ours.step()
            assert (ours.grad_norm, ours.step_skipped) == (pytest.approx(norm, rel=1e-6), False)
        for optimizer in (ours, plain):
            optimizer.zero_grad()
            optimizer.param_groups[step % 2]["lr"] *= 0.7
            if step == 2:
                optimizer.param_groups[0]["betas" if kind is not SGD else "momentum"] = (
                    (0.5, 0.7) if kind is not SGD else 0
                )
    assert ours.skipped_steps == 2
    close = partial(torch.testing.assert_close, rtol=0, atol=1e-12 if dtype == torch.float64 else 2e-6)
    states = ours._parameter_states()
    for mine, theirs in zip(model, twin, strict=True):
        if not mine.requires_grad:
            assert torch.equal(mine.cpu().double(), theirs)
            continue
        state, expected = states[mine], plain.state[theirs]
        span = slice(state.span.start, state.span.stop)
        master = mine.detach().flatten()[span] if state.master is None else state.master
        close(master.cpu().double(), theirs.detach().flatten()[span])
        assert torch.equal(mine.flatten()[span], master.to(dtype))
        assert {*state.moments, *state.scalars} == expected.keys()
        assert all(state.scalars[key].item() == expected[key] for key in state.scalars)
        for key, moment in state.moments.items():
            close(moment.cpu().double(), expected[key].flatten()[span])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_twin_trains_as_torch(rule, dtype):
    assert_trains_as_torch(pc.Mesh.single(), rule, dtype)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [(rule, torch.bfloat16) for rule in RULES] + [("adamw", torch.float16), ("adamw", torch.float32)],
    ids=str,
)
def test_triton_trains_as_torch(rule, dtype):
    pytest.importorskip("triton")
    with pretending("H100", triton=True) as card:
        assert_trains_as_torch(pc.Mesh.single(), rule, dtype)
    assert set(card.launches) == {"_sgd_step" if RULES[rule][0] is SGD else "_adam_step"}


@pytest.mark.world(2, 3)
@pytest.mark.parametrize("shard_state", [True, False])
@pytest.mark.parametrize("triton", [False, True])
def test_data_ranks_train_as_torch(make_mesh, shard_state, triton):
    with pretending("H100", triton=triton):
        assert_trains_as_torch(make_mesh(), "adamw", torch.bfloat16, shard_state=shard_state)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_trains_as_torch(rule, dtype):
    assert_trains_as_torch(pc.Mesh.single(torch.device("cuda", 0)), rule, dtype)


class Halving(AdamW):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad /= 2
        super().step()


@pytest.mark.parametrize(
    ("kind", "inner", "syncs"),
    [
        (AdamW, ADAM, False),
        (partial(Adam, fused=True), ADAM, False),
        (AdamW, {**ADAM, "lr": torch.tensor(0.01, dtype=torch.float64)}, False),
        (AdamW, {**ADAM, "amsgrad": True}, True),
        (SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.5}, True),
        (Halving, ADAM, True),
    ],
)
def test_what_the_kernels_do_not_serve_is_stepped_by_torch(kind, inner, syncs):
    model, ours, twin, plain = pair(None, kind, inner)
    with comm.count_host_syncs() as seen:
        train(model, ours, None, range(3))
    train(twin, plain, None, range(3))
    assert bool(seen) == syncs
    assert_same_weights(model, twin)


def test_the_route_may_change_between_steps():
    model, ours, twin, plain = pair(None, SGD, {"lr": 0.01, "momentum": 0.9})
    for module, optimizer in ((model, ours), (twin, plain)):
        for step, dampening in enumerate([0.5, 0, 0.5, 0]):
            optimizer.param_groups[0]["dampening"] = dampening
            train(module, optimizer, None, [step])
    assert_same_weights(model, twin)


def swap(first, second):
    first["exp_avg"], second["exp_avg_sq"] = second["exp_avg_sq"], first["exp_avg"].abs_()


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["exp_avg"].mul_(3),
        lambda state: state["step"].fill_(40),
        lambda state: state.update(exp_avg=state["exp_avg"] * 3, step=torch.tensor(9.0)),
        lambda state: setattr(state["exp_avg_sq"], "data", state["exp_avg_sq"] + 1),
        lambda state: swap(state, state),
        lambda state: state.clear(),
    ],
)
def test_state_that_the_caller_edits_is_the_state_that_is_stepped(edit):
    model, ours, twin, plain = pair(None)
    for module, optimizer in ((model, ours), (twin, plain)):
        train(module, optimizer, None, range(2))
        edit(optimizer.state[module[2].weight])
        train(module, optimizer, None, range(2, 4))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_state_passes_to_torchs_optimizer_and_back(tmp_path, amsgrad):
    model, ours, twin, plain = pair(None, AdamW, {**ADAM, "amsgrad": amsgrad})
    middle, last = mlp(seed=1), mlp(seed=2)
    theirs, resumed = AdamW(middle.parameters()), DistributedOptimizer(last, AdamW, mesh=None)
    runs = [{"model": m, "optimizer": o} for m, o in ((model, ours), (middle, theirs), (last, resumed))]
    for index, run in enumerate(runs):
        if index:
            ckpt.save(tmp_path / str(index), runs[index - 1], mesh=None)
            ckpt.load(tmp_path / str(index), run, mesh=None)
        train(*run.values(), None, [2 * index, 2 * index + 1])
    train(twin, plain, None, range(6))
    assert_same_weights(last, twin)


def test_a_state_dict_passes_between_the_two_routes():
    class General(AdamW):
        pass

    (model, ours, twin, plain), other = pair(None), mlp()
    general = DistributedOptimizer(other, General, mesh=None, bucket_bytes=200)
    for step, (source, target) in enumerate(
        [((model, ours), (other, general)), ((other, general), (model, ours))]
    ):
        train(*source, None, [step])
        for giver, taker in zip(source, target, strict=True):
            taker.load_state_dict(copy.deepcopy(giver.state_dict()))
    train(model, ours, None, [2])
    train(twin, plain, None, range(3))
    assert_same_weights(model, twin)


@pytest.mark.filterwarnings("ignore:.*step was skipped")
def test_skips_are_counted_once_across_a_save_and_a_load():
    def overflow():
        (model(rows(0)).sum() * torch.inf).backward()
        ours.step()

    model, ours, _, _ = pair(None)
    assert (ours.grad_norm, ours.step_skipped, ours.skipped_steps) == (None, False, 0)
    overflow()
    state = copy.deepcopy(ours.state_dict())
    overflow()
    ours.load_state_dict(state)
    overflow()
    assert ours.skipped_steps == 2
    assert_same_weights(model, mlp())
