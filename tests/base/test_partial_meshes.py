"""Meshes on some of a job's ranks. Each must work as a job of its own would, whatever the other ranks do."""

from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import parallel_core as pc
from parallel_core import comm, data, metrics, models, testing
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm import mesh as meshes
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer, fully_shard
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact
from tests.harness.configs import GPT2

CONFIG = replace(GPT2, hidden_dropout=0.2, attention_dropout=0.2)
ROWS = torch.randint(37, (8, 9), generator=torch.Generator().manual_seed(0))


def job(mesh, folder, config):
    """A little of everything. It returns the trained weights, and tokens from an exported copy."""
    model = models.build(config, mesh=mesh, dtype=torch.float64)
    pipeline, run = model.pipeline(), metrics.RunMetrics(mesh=mesh)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.1, max_grad_norm=1.0)
    samples = [{"input_ids": row[:-1], "targets": row[1:]} for row in ROWS]
    for batch in data.Loader(samples, group=mesh.dp, batch_size=4, steps=2):
        with run.train_step(samples=4, tokens=32):
            result = pipeline.step(batch.microbatches, scale=1 / batch.num_targets)
            optimizer.step()
            optimizer.zero_grad()
        run.report(sums={"loss": result.loss})
    state, weights = {"model": model, "optimizer": optimizer}, pc.full_state_dict(model)
    ckpt.save(folder / "step", state, mesh=mesh)
    with ckpt.AsyncSaver(mesh=mesh) as saver:
        saver.save(folder / "later", state)
    restored = models.from_checkpoint(folder / "later", mesh=mesh)
    assert_exact(pc.full_state_dict(restored), weights)
    ckpt.load(folder / "step", state, mesh=mesh)
    testing.assert_copies_equal(model, mesh=mesh)
    models.save_pretrained(model, folder / "export")
    exported = models.from_pretrained(folder / "export", mesh=mesh, dtype=torch.float64)
    pc.copy_weights(model, restored, among=mesh.world)
    return weights, models.generate(exported, ROWS[:2, :3], max_new_tokens=2)


@pytest.mark.world(3)
@pytest.mark.lenient  # Each mesh enters strict mode by itself.
def test_overlapping_and_disjoint_meshes_each_give_what_one_process_does(shared_path):
    rank = dist.get_rank()
    layouts = [{"ranks": [0]}, {"ranks": [1, 2], "pp": 2}, {"ranks": [0, 2], "tp": 2}, {"ranks": range(1, 3)}]
    made = [pc.init_mesh(device="cpu", timeout=60, **layout) for layout in layouts]
    assert [mesh is not None for mesh in made] == [rank in layout["ranks"] for layout in layouts]
    expected = job(pc.Mesh.single(), shared_path / f"alone-{rank}", GPT2)
    for index, mesh in enumerate(made):
        if mesh is not None:
            assert mesh.world.ranks == tuple(layouts[index]["ranks"])
            with comm.strict(among=mesh.world):
                assert_exact(job(mesh, shared_path / str(index), GPT2), expected)
            mesh.close()


@pytest.mark.world(3)
@pytest.mark.parametrize("replicas", [1, 2])
def test_full_sharding_needs_no_rank_outside_the_mesh(replicas):
    mesh, alone = pc.init_mesh(ranks=[1, 2], device="cpu"), models.build(GPT2, dtype=torch.float64)
    alone(ROWS, targets=ROWS).loss_sum.backward()
    model = mesh and fully_shard(
        models.build(GPT2, mesh=mesh, dtype=torch.float64), mesh=mesh, replicas=replicas
    )
    if mesh:
        mine = ROWS.tensor_split(2)[mesh.dp.rank]
        model(mine, targets=mine).loss_sum.backward()
        assert_exact(pc.full_grads(model), pc.full_grads(alone))
    copy = models.build(GPT2, dtype=torch.float64, seed=1)
    pc.copy_weights(model, copy)
    assert_exact(copy.state_dict(), alone.state_dict())
    if mesh:
        mesh.close()


@pytest.mark.world(3)
def test_dropout_with_no_sample_ids_does_not_depend_on_where_a_mesh_lies():
    low, high = (pc.init_mesh(cp=2, ranks=ranks, device="cpu") for ranks in ([0, 1], [0, 2]))
    last, losses = pc.init_mesh(ranks=[2], device="cpu"), []
    for mesh in filter(None, (low, high, last)):
        model = models.build(replace(CONFIG, attention_dropout=0.0), mesh=mesh, dtype=torch.float64)
        losses.append(model(ROWS[:, :-1], targets=ROWS[:, 1:], log_probs=True).log_probs.sum().item())
        mesh.close()
    losses = [loss for theirs in gather_values(losses, pc.Group(dist.group.WORLD)) for loss in theirs]
    assert losses == pytest.approx(losses[:1] * 5, abs=1e-9)


@pytest.mark.world(2)
def test_fused_attention_dropout_is_the_same_on_either_rank(mesh):
    first, second = (pc.init_mesh(ranks=[rank], device="cpu") for rank in range(2))
    model = models.build(replace(CONFIG, hidden=40), mesh=first or second, dtype=torch.bfloat16)
    with pretending("H100"):
        ours, theirs = gather_values(model(ROWS, targets=ROWS).loss_sum.item(), mesh.world)
        assert ours == theirs != model(ROWS, targets=ROWS).loss_sum.item()
    (first or second).close()


@pytest.mark.world(2)
def test_only_members_count_as_sharing_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=0))
    backend = meshes._agree_on_backend([1], torch.device("cuda", 0), timedelta(seconds=30), [1])[0]
    assert backend == meshes._GPU_BACKEND


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("ranks", [[], [1, 0], [0, 0], [-1], [2], [0.0], [False], "0", 0])
def test_ranks_that_name_no_mesh_are_refused(ranks):
    with pytest.raises(pc.LayoutError, match="different global ranks"):
        pc.init_mesh(ranks=ranks, device="cpu")


@pytest.mark.world(2)
def test_all_raise_if_the_ranks_are_too_few_or_disagree():
    with pytest.raises(pc.LayoutError, match="does not divide the 1 ranks"):
        pc.init_mesh(tp=2, ranks=[1], device="cpu")
    with pytest.raises(pc.LayoutError, match=r"disagree on ranks=: rank 0 has \[0\]"):
        pc.init_mesh(ranks=[dist.get_rank()], device="cpu")
