import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import pipeline_parallel as pp
from parallel_core import testing
from parallel_core.comm.values import gather_values
from tests.conftest import WORLD
from tests.harness.compare import assert_exact
from tests.pipeline_parallel.toys import WIDTH, microbatches


class Sharing(nn.Module):
    """A layer of its own under a global name, and one that all stages share."""

    def __init__(self, index, last, width=WIDTH):
        super().__init__()
        self.index, self.last = index, last
        self.own = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        self.shared = nn.Linear(WIDTH, width, dtype=torch.float64)

    def logical_names(self):
        return {"own": f"layers.{self.index}"}

    def forward(self, previous, microbatch):
        out = self.shared(self.own(microbatch if previous is None else previous).tanh())
        return out.square().sum() if self.last else out


def build(mesh, count, schedule="interleaved", **options):
    mine = pp.stage_ids(schedule, ranks=mesh.pp.size, rank=mesh.pp.rank, chunks=count // mesh.pp.size)
    stages = {index: pp.defer_weight_grads(Sharing(index, index == count - 1)) for index in mine}
    options = {"global_names": True, "tied": ["shared.weight", "shared.bias"]} | options
    return pp.Pipeline(stages, group=mesh.pp, schedule=schedule, **options)


@pytest.mark.world(1, 2, 3)
def test_a_weight_on_every_stage_trains_as_one_though_ranks_were_seeded_differently(make_mesh):
    mesh, count = make_mesh(pp=WORLD), 2 * WORLD
    torch.manual_seed(mesh.pp.rank)
    pipeline = build(mesh, count, "zero_bubble")
    weights = {name: tensor.requires_grad_() for name, tensor in pc.full_state_dict(pipeline).items()}
    assert len(weights) == 2 * count + 2
    for seed in range(2):
        pipeline.step(microbatches(3, seed))
        for x in microbatches(3, seed):
            for index in range(count):
                x = (x @ weights[f"layers.{index}.weight"].T + weights[f"layers.{index}.bias"]).tanh()
                x = x @ weights["shared.weight"].T + weights["shared.bias"]
            x.square().sum().backward()
    assert_exact(pc.full_grads(pipeline), {name: tensor.grad for name, tensor in weights.items()})
    shared = next(iter(pipeline.stages.values())).shared.weight
    copies = gather_values([shared.tolist(), shared.grad.tolist()], mesh.pp)
    assert all(copy == copies[0] for copy in copies)


@pytest.mark.world(2)
def test_names_must_be_unique_or_declared(make_mesh):
    mesh = make_mesh(pp=2)
    with pytest.raises(pc.LayoutError, match=r"Stages 0 and 1 both have a tensor named 'shared\.bias'"):
        build(mesh, 2, tied=["shared.weight"])
    with pytest.raises(pc.LayoutError, match="tied names 'sharde', which no stage has"):
        build(mesh, 2, tied=["sharde"])
    with pytest.raises(pc.ConfigError, match="needs global_names=True"):
        build(mesh, 2, global_names=False)
    stages = {mesh.pp.rank: Sharing(mesh.pp.rank, False, width=3 + mesh.pp.rank)}
    with pytest.raises(pc.LayoutError, match="Build both alike"):
        pp.Pipeline(stages, group=mesh.pp, global_names=True, tied=["shared.weight", "shared.bias"])


@pytest.mark.world(2, 4)
def test_the_checker_takes_pipelines_and_finds_a_cut_graph(make_mesh):
    mesh = make_mesh(pp=2)
    testing.assert_matches_single_process(lambda mesh: build(mesh, 4), microbatches(5), mesh=mesh)

    def detaching(mesh):
        pipeline = build(mesh, 4)
        if mesh.pp.rank:
            pipeline.stages["1"].register_forward_pre_hook(lambda _, args: (args[0].detach(), args[1]))
        return pipeline

    with pytest.raises(AssertionError, match=r"the gradient of layers\.0\.weight"):
        testing.assert_matches_single_process(detaching, microbatches(5), mesh=mesh)
