"""A model's pipeline under what users bring: their own losses, validation, replaced parts and wrappers."""

import copy
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parallel_core as pc
from parallel_core import data_parallel, metrics, moe
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp
from parallel_core.comm import side_groups
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.values import gather_values
from tests.conftest import WORLD
from tests.harness.compare import assert_exact, randomize
from tests.harness.configs import GPT2, LLAMA
from tests.models.test_moe import MIXED, SPARSE
from tests.models.test_pipeline import build, microbatches, reference_loss


def total(value, group):
    return all_reduce(value.detach().clone(), group).wait()


@pytest.mark.world(2)
@pytest.mark.parametrize("source", ["log_probs", "logits", "a second call"])
def test_a_loss_fn_under_context_parallelism_adds_up_to_that_of_one_process(make_mesh, source):
    def loss_of(model, temperature):
        def loss_fn(output, item):
            if source == "logits":
                loss = F.cross_entropy(output.logits.mT / temperature, item["labels"], reduction="sum")
            else:
                loss = (output.log_probs.sum(1) / temperature).square().sum() + output.loss_sum.square()
            if source == "a second call":
                loss = loss + model(item["input_ids"].flip(1), targets=item["targets"]).loss_sum
            loss = loss + output.aux_loss_sum.square()
            return {"loss": loss, "rows": len(item["input_ids"]), "loads": output.tokens_per_expert}

        return loss_fn

    mesh, batch = make_mesh(cp=2), [item | {"log_probs": True} for item in microbatches(2)]
    if source == "logits":
        batch = [{"input_ids": item["input_ids"], "labels": item["targets"]} for item in batch]
    alone, model = build(SPARSE), build(SPARSE, mesh)
    whole, shared = (torch.tensor(2.0, dtype=torch.float64, requires_grad=True) for _ in range(2))
    expected = [
        loss_of(alone, whole)(alone(**{k: v for k, v in item.items() if k != "labels"}), item)
        for item in batch
    ]
    sums = {name: sum(each[name] for each in expected) for name in expected[0]}
    sums["loss"].backward()

    pipeline = model.pipeline(loss_of(model, shared))
    result = pipeline.step(batch)
    figures = metrics.RunMetrics(mesh=mesh).report(sums={"loss": result.loss, "rows": result.metrics["rows"]})
    assert (figures["loss"], figures["rows"]) == (pytest.approx(sums["loss"].item(), rel=1e-12), 3)
    assert_exact(total(result.metrics["loads"], mesh.cp), sums["loads"])
    assert_exact(pc.full_grads(model, mesh=mesh), pc.full_grads(alone))
    assert_exact(total(shared.grad, mesh.cp), whole.grad)
    (output,) = pipeline.evaluate(batch[:1])
    assert_exact(
        [total(output["loss"], mesh.cp), output["loads"]], [expected[0]["loss"], expected[0]["loads"]]
    )


@pytest.mark.world(1, 2)
def test_validation_reaches_every_rank_and_leaves_training_as_it_was(make_mesh):
    mesh, batch = make_mesh(pp=WORLD), microbatches(2)
    model, unvalidated = build(MIXED, mesh), build(MIXED, mesh)
    expected = sum(build(MIXED).eval()(**item).loss_sum for item in batch)
    assert_exact(sum(output.loss_sum for output in model.pipeline().evaluate(batch)), expected)
    assert_exact(model.pipeline().step(batch).loss, unvalidated.pipeline().step(batch).loss)
    moe.update_biases(model, mesh=mesh)
    before = copy.deepcopy(pc.full_state_dict(model))
    dropped = model.pipeline().evaluate(batch, keep_mode=True)
    assert not torch.isclose(sum(output.loss_sum for output in dropped), expected)
    moe.update_biases(model, mesh=mesh)
    assert_exact(pc.full_state_dict(model), before)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["untied", "tied"])
def test_parts_replaced_after_the_pipeline_was_made_are_trained_and_saved(make_mesh, shared_path, config):
    def rebuilt(model):
        torch.manual_seed(0)
        head = tp.ColumnParallelLinear(config.hidden, 37, bias=False, group=None, dtype=torch.float64)
        if model.norm is not None:
            model.head = head
        if "0" in model.layers:
            model.layers["0"] = build(config, seed=5).layers["0"]
        return model

    mesh, batch = make_mesh(pp=WORLD), microbatches(2)
    model, alone = build(config, mesh), rebuilt(build(config))
    pipeline = model.pipeline()
    rebuilt(model)
    optimizer = data_parallel.DistributedOptimizer(pipeline, torch.optim.SGD, mesh=mesh, lr=0.1)
    pipeline.step(batch)
    optimizer.step()
    sum(alone(**item).loss_sum for item in batch).backward()
    torch.optim.SGD(alone.parameters(), lr=0.1).step()
    ckpt.save(shared_path / "step", {"model": pipeline}, mesh=mesh)
    loaded = rebuilt(build(config, mesh))
    ckpt.load(shared_path / "step", {"model": loaded}, mesh=mesh)
    assert_exact(pc.full_state_dict(loaded), pc.full_state_dict(alone))


def test_a_pipeline_and_its_copy_each_follow_their_own_model():
    model = build(LLAMA)
    pipeline = model.pipeline()
    twin = copy.deepcopy(pipeline)
    pipeline.stages["0"].norm = norm = nn.LayerNorm(LLAMA.hidden, dtype=torch.float64)
    model.temperature = nn.Parameter(torch.ones(()))
    assert model.norm is norm
    assert set(pipeline.parameters()) == set(model.parameters())
    assert len(pipeline.state_dict()) == len(twin.state_dict()) + 2
    twin.step(microbatches(1))
    assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.world(2)
@pytest.mark.parametrize("change", ["replaced", "extended"])
def test_a_changed_tied_module_needs_a_new_pipeline(make_mesh, change):
    model = build(GPT2, make_mesh(pp=2))
    pipeline = model.pipeline()
    if change == "replaced":
        model.embedding = copy.deepcopy(model.embedding)
    else:
        model.embedding.adapter = nn.Linear(1, 1)
    with pytest.raises(pc.LayoutError, match="after the pipeline was made"):
        pipeline.step(microbatches(1))


@pytest.mark.parametrize(
    ("config", "pp", "schedule"),
    [
        pytest.param(GPT2, 1, "1f1b", marks=pytest.mark.world(2)),
        pytest.param(LLAMA, 1, "zero_bubble_v", marks=pytest.mark.world(2)),
        pytest.param(LLAMA, 2, "1f1b", marks=pytest.mark.world(4)),
        pytest.param(LLAMA, 2, "zero_bubble_v", marks=pytest.mark.world(4)),
    ],
)
def test_a_model_under_fsdp2_steps_as_plain_torch(make_mesh, config, pp, schedule):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh, config, batch = make_mesh(pp=pp), replace(config, layers=3), microbatches(6)
    model = build(config, mesh, schedule=schedule)
    weights, data_ranks = randomize(model), DeviceMesh.from_group(mesh.dp_cp.process_group, "cpu")
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=data_ranks)
    pipeline, mine = model.pipeline(), batch[mesh.dp.rank :: 2]
    with pytest.raises(pc.InputError, match="same number of microbatches"):
        pipeline.step(mine[mesh.dp.rank :])
    for _ in range(2):  # FSDP2 takes the mean of the two ranks, so it takes two steps to get their sum.
        pipeline.step(mine)
        outputs = pipeline.evaluate(mine)
    reference_loss(weights, config, batch).backward()
    assert_exact(sum(output.loss_sum for output in outputs), reference_loss(weights, config, mine))
    assert_exact(pc.full_grads(pipeline), {name: weight.grad for name, weight in weights.items()})


@pytest.mark.world(2)
@pytest.mark.lenient
@pytest.mark.parametrize("axis", ["tp", "cp", "ep"])
def test_a_failure_frees_the_ranks_of_other_axes_and_a_shared_one_is_survived(make_mesh, monkeypatch, axis):
    def interrupt(*_):
        raise KeyboardInterrupt

    mesh, batch = pc.init_mesh(**{axis: 2}, device="cpu"), microbatches(1)  # Its own, since it is ruined.
    model = build(SPARSE, mesh)
    pipeline, culprit = model.pipeline(), mesh.world.rank == 0
    with model.layers["1"].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pipeline.step(batch)
    ids = batch[0]["input_ids"]
    assert_exact(pipeline.evaluate([{"input_ids": ids}])[0].logits, build(SPARSE)(ids).logits)

    monkeypatch.setattr("parallel_core.pipeline_parallel.runtime.lockstep._PATIENCE", 0.1)
    monkeypatch.setattr("parallel_core._weights.drift.IN_STEP", 0.5)
    if culprit:
        model.layers["1"].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt if culprit else pc.CommError):
        pipeline.step(batch)
    with pytest.raises(pc.CommError, match="Restart the job" if culprit else None):
        pipeline.step(batch)
    gather_values(None, make_mesh().world)
    side_groups.destroy(getattr(mesh, axis).process_group)


@pytest.mark.world(2)
@pytest.mark.parametrize("key", ["input_ids", "targets", "length"])
def test_stages_that_get_different_microbatches_are_refused(make_mesh, key):
    mesh, batch = make_mesh(pp=2), microbatches(2)
    if mesh.pp.rank and key == "length":
        batch[1] = {name: value[:, :2] for name, value in batch[1].items()}
    elif mesh.pp.rank:
        batch[1][key] = batch[1][key].flip(1)
    pipeline = build(LLAMA, mesh).pipeline()
    with pytest.raises(pc.CommError, match=f"{'input_ids' if key == 'length' else key} of microbatch 1"):
        pipeline.step(batch)
    assert pipeline.step(microbatches(2)).loss > 0


@pytest.mark.world(2)
def test_a_model_taken_out_of_ddp_evaluates_and_refuses_to_step(make_mesh):
    wrapped, batch = nn.parallel.DistributedDataParallel(build(LLAMA, make_mesh())), microbatches(1)
    assert_exact(wrapped.module.pipeline().evaluate(batch)[0].loss_sum, build(LLAMA)(**batch[0]).loss_sum)
    with pytest.raises(pc.ConfigError, match="would reduce no gradient"):
        wrapped.module.pipeline().step(batch)


@pytest.mark.world(4)
@pytest.mark.lenient
def test_a_failure_on_one_rank_of_a_grid_reaches_all(make_mesh, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    mesh = pc.init_mesh(tp=2, pp=2, device="cpu")
    model, culprit = build(LLAMA, mesh), mesh.world.rank == 3
    pipeline = model.pipeline(interrupt if culprit else lambda output, _: output.loss_sum)
    monkeypatch.setattr("parallel_core.pipeline_parallel.runtime.lockstep._PATIENCE", 0.1)
    monkeypatch.setattr("parallel_core.pipeline_parallel.runtime.executor._GRACE", 0.5)
    with pytest.raises(KeyboardInterrupt if culprit else pc.CommError):
        pipeline.step(microbatches(3))
    for thread in threading.enumerate():
        if "wind_down" in thread.name:
            thread.join()
    gather_values(None, make_mesh().world)
    mesh.close()
