import dataclasses
import itertools
import shutil

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core import tensor_parallel as tp
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer, DynamicLossScale
from tests.dist_checkpointing.runs import DENSE, SPARSE, assert_same, start
from tests.harness.compare import assert_exact

LAYOUTS = {
    2: [{}, {"tp": 2}, {"ep": 2}, {"tp": 2, "expert_tp": 2}, {"pp": 2}],
    3: [{}, {"ep": 3}, {"pp": 3}],
    4: [{}, {"tp": 4}, {"tp": 2, "ep": 2}, {"ep": 4}, {"pp": 4}, {"pp": 2, "ep": 2}, {"tp": 2, "pp": 2}],
}


def side(mesh):
    """A layout of this job's ranks or `None` for one process, whether the optimizer is sharded, its group order."""
    return st.tuples(st.sampled_from([*LAYOUTS[mesh.world.size], None]), st.booleans(), st.booleans())


def resume(make_mesh, path, before, after):
    def run(layout, sharded, swap_groups, seed):
        mesh = pc.Mesh.single() if layout is None else make_mesh(**layout)
        return start(mesh, sharded=sharded, seed=seed, swap_groups=swap_groups, config=SPARSE)

    unbroken, resumed = run(*before, seed=0), run(*after, seed=1)
    unbroken.step(0), unbroken.step(1)
    world = make_mesh().world
    if before[0] is not None or world.rank == 0:
        ckpt.save(path, unbroken.state | {"step": 2}, mesh=unbroken.mesh)
    gather_values(None, world)
    assert ckpt.load(path, resumed.state, mesh=resumed.mesh) == {"step": 2}
    assert_same(resumed.snapshot(), unbroken.snapshot())
    unbroken.step(2), resumed.step(2)
    (assert_same if before == after else assert_exact)(resumed.snapshot(), unbroken.snapshot())
    gather_values(None, world)


@pytest.mark.world(2, 3, 4)
@pytest.mark.lenient
def test_a_run_resumes_at_any_other_layout(mesh, make_mesh, shared_path):
    @settings(max_examples=3)
    @example(({}, True, False), ({}, True, False))
    @example((LAYOUTS[mesh.world.size][-1], True, False), ({}, False, True))
    @given(side(mesh), side(mesh))
    def check(before, after):
        resume(make_mesh, shared_path / "step", before, after)

    check()


@pytest.mark.world(3)
def test_a_run_of_two_ranks_resumes_on_three(make_mesh, shared_path):
    stages = make_mesh(pp=3)
    pair = torch.distributed.new_group([0, 1])
    unbroken = start(pc.Mesh.single(), sharded=False, seed=0)
    unbroken.step(0)
    if stages.world.rank < 2:
        axes = dict.fromkeys(("dp", "dp_cp", "expert_dp", "world"), pc.Group(pair))
        saved = start(dataclasses.replace(pc.Mesh.single(), **axes), sharded=True, seed=0)
        saved.step(0)
        ckpt.save(shared_path, saved.state, mesh=saved.mesh)
    gather_values(None, stages.world)
    unbroken.step(1)
    for mesh in (stages, make_mesh()):
        resumed = start(mesh, sharded=True, seed=1)
        ckpt.load(shared_path, resumed.state, mesh=mesh)
        resumed.step(1)
        assert_exact(resumed.snapshot(), unbroken.snapshot())


@pytest.mark.world(4)
def test_a_resume_obeys_the_rules_of_nccl(make_mesh, shared_path):
    resume(make_mesh, shared_path / "step", ({"ep": 4}, True, False), ({"tp": 2, "pp": 2}, True, True))


@pytest.mark.world(2, 4)
def test_fused_weights_are_not_scrambled(mesh, shared_path):
    config = dataclasses.replace(DENSE, tie_embeddings=False)
    ckpt.save(shared_path, {"model": models.build(config, mesh=mesh, seed=3, dtype=torch.float64)}, mesh=mesh)
    reference = models.build(config, seed=3, dtype=torch.float64).eval()
    stored = ckpt.Checkpoint(shared_path)
    for name, weight in pc.full_state_dict(reference).items():
        assert_same(stored.read(f"model/{name}"), weight)
    model = models.build(config, dtype=torch.float64, device="meta").eval()
    ckpt.load(shared_path, {"model": model}, mesh=None)
    ids = torch.arange(12).view(2, 6)
    assert_same(model(ids).logits, reference(ids).logits)


@pytest.mark.world(2)
def test_a_meta_model_loads_beside_an_optimizer_that_was_built_on_it(mesh, shared_path):
    saved, resumed = start(mesh, sharded=False, seed=0), start(mesh, sharded=False, seed=1, device="meta")
    saved.step(0)
    ckpt.save(shared_path, saved.state, mesh=mesh)
    ckpt.load(shared_path, resumed.state, mesh=mesh)
    saved.step(1), resumed.step(1)
    assert_same(resumed.snapshot(), saved.snapshot())


@pytest.mark.world(2)
def test_master_weights_come_back_and_a_plain_optimizer_does_without(mesh, make_mesh, shared_path):
    def run(mesh, sharded, seed):
        return start(mesh, sharded=sharded, seed=seed, dtype=torch.bfloat16)

    saved, resumed, plain = run(make_mesh(), True, 0), run(mesh, True, 1), run(mesh, False, 1)
    saved.step(0)
    ckpt.save(shared_path / "sharded", saved.state, mesh=saved.mesh)
    expected = saved.snapshot()
    assert not torch.equal(expected["norm.weight/master"], expected["norm.weight"].double())
    ckpt.load(shared_path / "sharded", resumed.state, mesh=mesh)
    assert_same(resumed.snapshot(), expected)

    ckpt.load(shared_path / "sharded", plain.state, mesh=mesh)
    rounded = expected["norm.weight/exp_avg"].bfloat16().double()
    assert_same(plain.snapshot()["norm.weight/exp_avg"], rounded)
    ckpt.save(shared_path / "plain", plain.state, mesh=mesh)
    ckpt.load(shared_path / "plain", resumed.state, mesh=mesh)
    assert_same(resumed.snapshot()["norm.weight/master"], expected["norm.weight"].double())


@pytest.mark.world(2)
def test_the_loss_scale_comes_back(make_mesh, shared_path):
    def run():
        model = nn.Linear(3, 3)
        scale = DynamicLossScale(hysteresis=1)
        optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=make_mesh(), loss_scale=scale)
        return {"model": model, "optimizer": optimizer}

    saved, resumed = run(), run()
    (saved["model"].weight.sum() * torch.inf * saved["optimizer"].loss_scale).backward()
    saved["optimizer"].step()
    assert saved["optimizer"].loss_scale != resumed["optimizer"].loss_scale
    ckpt.save(shared_path, saved, mesh=make_mesh())
    ckpt.load(shared_path, resumed, mesh=make_mesh())
    assert resumed["optimizer"].loss_scale == saved["optimizer"].loss_scale
    assert resumed["optimizer"].skipped_steps == 1


@pytest.mark.world(4)
def test_copies_whose_state_is_cut_at_different_places_are_stored_once(make_mesh, shared_path):
    def run(mesh):
        # The tp ranks' shares of the linear differ in size, which moves the norm within their buckets.
        model = nn.Sequential(
            tp.ColumnParallelLinear(7, 3, group=mesh.tp, gather_output=True), nn.Linear(3, 40)
        )
        pc.initialize(model.double(), seed=0)
        return {"model": model, "optimizer": DistributedOptimizer(model, torch.optim.Adam, mesh=mesh)}

    mesh = make_mesh(tp=2)
    saved, alone = run(mesh), run(pc.Mesh.single())
    for state, scale in ((saved, 0.5), (alone, 1)):
        (scale * state["model"](torch.ones(2, 7, dtype=torch.float64)).square().sum()).backward()
        state["optimizer"].step()
    ckpt.save(shared_path, saved, mesh=mesh)
    expected = alone["optimizer"]._parameter_states()[alone["model"][1].weight].moments["exp_avg"]
    assert_exact(ckpt.Checkpoint(shared_path).read("optimizer/model/1.weight/exp_avg").flatten(), expected)


@pytest.mark.world(2)
def test_dropout_without_sample_ids_goes_on_with_the_same_masks(mesh, shared_path):
    saved, resumed = (
        models.build(DENSE, mesh=m, seed=s, dtype=torch.float64) for m, s in ((mesh, 0), (mesh, 1))
    )
    ids = torch.arange(12).view(2, 6)
    first = saved(ids).logits
    ckpt.save(shared_path, {"model": saved}, mesh=mesh)
    ckpt.load(shared_path, {"model": resumed}, mesh=mesh)
    second = saved(ids).logits
    assert not torch.equal(first, second)
    assert_same(resumed(ids).logits, second)


@pytest.mark.world(2, 4)
@pytest.mark.lenient
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_our_layers_under_fsdp2_exchange_state_with_one_process(mesh, shared_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    grid = init_device_mesh("cpu", (2, mesh.world.size // 2), mesh_dim_names=("dp", "tp"))
    mesh = pc.Mesh.from_device_mesh(grid)

    def run(group, seed, device=None):
        options = {"group": group, "dtype": torch.float64, "device": device}
        model = nn.Sequential(tp.ColumnParallelLinear(5, 7, **options), tp.RowParallelLinear(7, 3, **options))
        if device is None:
            pc.initialize(model, seed=seed)
        if group is not None:
            fully_shard(model, mesh=grid["dp"])
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step(state):
        state["model"](torch.arange(10.0, dtype=torch.float64).view(2, 5)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return pc.full_state_dict(state["model"])

    sharded, alone, again = run(mesh.tp, 0), run(None, 1), run(mesh.tp, 2, "meta")
    weights = step(sharded)
    ckpt.save(shared_path, sharded, mesh=mesh)
    ckpt.load(shared_path, alone, mesh=None)
    ckpt.load(shared_path, again, mesh=mesh)
    assert_same(pc.full_state_dict(alone["model"]), weights)
    weights = step(sharded)
    assert_exact(step(alone), weights)
    assert_same(step(again), weights)


@pytest.mark.world(3)
@pytest.mark.lenient
def test_dtensors_reshard_alone_and_inside_objects(mesh, shared_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    grid, whole = init_device_mesh("cpu", (3,)), torch.arange(20.0).view(4, 5)

    class Average:
        def __init__(self, values):
            self.values = values

        def state_dict(self):
            return {"values": [self.values]}

        def load_state_dict(self, state):
            (self.values,) = state["values"]

    for old, new in itertools.permutations([Shard(0), Shard(1), Replicate()], 2):
        saved = distribute_tensor(whole, grid, [old])
        ckpt.save(shared_path, {"alone": saved, "whole": saved, "average": Average(saved)}, mesh=mesh)
        alone, inside = (distribute_tensor(torch.zeros(4, 5), grid, [new]) for _ in range(2))
        average = Average(inside)
        values = ckpt.load(shared_path, {"alone": alone, "average": average}, mesh=mesh)
        assert average.values.placements == (new,)
        assert_same([alone.full_tensor(), average.values.full_tensor(), values["whole"]], [whole] * 3)


@pytest.mark.world(2)
@pytest.mark.lenient
def test_torchs_checkpoints_carry_our_state_to_another_layout(mesh, make_mesh, shared_path):
    import torch.distributed.checkpoint as dcp

    saved, resumed = start(make_mesh(), sharded=True, seed=0), start(mesh, sharded=False, seed=1)
    saved.step(0)
    theirs = {"theirs": torch.ones(2)}
    dcp.save(ckpt.to_torch(saved.state | {"step": (1,)}, mesh=saved.mesh) | theirs, checkpoint_id=shared_path)
    assert ckpt.from_torch(shared_path, resumed.state, mesh=mesh) == {"step": (1,)}
    expected = saved.snapshot()
    assert_same(resumed.snapshot(), expected)

    name = "layers.1.attention.k.weight"
    plain = {f"model/{name}": torch.zeros_like(expected[name]), "theirs": torch.zeros(2)}
    dcp.load(plain, checkpoint_id=shared_path)
    assert_same(plain, {f"model/{name}": expected[name]} | theirs)
    if mesh.world.rank == 0:
        shutil.move(shared_path / "__1_0.distcp", shared_path / "gone")
    with pytest.raises(pc.CheckpointError, match=r"__1_0\.distcp"):
        ckpt.from_torch(shared_path, resumed.state, mesh=mesh)


@pytest.mark.world(2)
@pytest.mark.lenient
def test_wrappers_add_nothing_to_the_names(make_mesh, shared_path):
    staged = models.build(DENSE, mesh=make_mesh(pp=2), schedule="zero_bubble_v")
    ckpt.save(shared_path, {"model": staged.pipeline()}, mesh=staged.mesh)
    model = models.build(DENSE, mesh=make_mesh(), seed=1)
    ckpt.load(shared_path, {"model": nn.parallel.DistributedDataParallel(model)}, mesh=model.mesh)
    assert_same(pc.full_state_dict(model), pc.full_state_dict(staged))


@pytest.mark.world(2)
def test_a_save_waits_for_weights_that_are_still_being_gathered(make_mesh, shared_path):
    model, mesh = nn.Linear(9, 9), make_mesh()
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=1.0, overlap_gather=True)
    expected = model.weight.detach() - 2
    model.weight.sum().backward()
    optimizer.step()
    ckpt.save(shared_path, {"model": model}, mesh=mesh)
    assert_same(ckpt.Checkpoint(shared_path).read("model/weight"), expected)
