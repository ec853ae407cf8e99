import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import parallel_core as pc
from parallel_core import tensor_parallel as tp
from tests.harness.compare import assert_exact


@pytest.mark.world(1, 2, 4)
def test_fused_weights_are_logical_tensors_of_their_own(mesh):
    layer = tp.ColumnParallelLinear(2, {"q": 6, "k": 3}, group=mesh.tp)
    whole = {"q.weight": torch.randn(6, 2), "k.weight": torch.randn(3, 2), "q.bias": torch.randn(6)}
    whole["k.bias"] = torch.randn(3)
    pc.load_full_state_dict(layer, whole)
    mine = [whole[f"{name}.weight"].tensor_split(mesh.tp.size)[mesh.tp.rank] for name in "qk"]
    assert torch.equal(layer.weight, torch.cat(mine))
    assert_exact(pc.full_state_dict(layer), whole)


@pytest.mark.world(2)
def test_wrappers_add_nothing_to_names(mesh):
    inner = nn.Sequential(
        checkpoint_wrapper(nn.Linear(2, 2)), tp.SequenceParallel(nn.LayerNorm(2), group=mesh.tp)
    )
    inner.append(torch.compile(tp.RowParallelLinear(4, 2, group=mesh.tp)))
    wrapped = nn.parallel.DistributedDataParallel(inner, process_group=mesh.dp.process_group)
    weights = pc.full_state_dict(wrapped)
    assert list(weights) == [f"{index}.{name}" for index in range(3) for name in ("weight", "bias")]
    assert weights["2.weight"].shape == (2, 4)


@pytest.mark.world(2)
def test_a_mesh_adds_the_sum_over_data_ranks(make_mesh):
    mesh, layer = make_mesh(), nn.Linear(1, 1)
    layer.bias.requires_grad_(False)
    layer(torch.tensor([3.0 + mesh.dp.rank])).backward()
    assert pc.full_grads(layer, mesh=mesh) == {"weight": 7}
    assert pc.full_grads(layer) == {"weight": 3 + mesh.dp.rank}


class Stage(nn.ModuleDict):
    def __init__(self, mesh):
        super().__init__({str(mesh.pp.rank): tp.ColumnParallelLinear(2, 3, bias=False, group=mesh.tp)})
        self.pp = mesh.pp

    def spread_over(self):
        return (self.pp,)


@pytest.mark.world(4)
def test_layers_on_different_ranks_are_gathered(make_mesh):
    stage = Stage(make_mesh(tp=2, pp=2))
    whole = {"0.weight": torch.randn(3, 2), "1.weight": torch.randn(3, 2)}
    pc.load_full_state_dict(stage, whole)
    assert_exact(pc.full_state_dict(stage), whole)


def test_a_state_that_does_not_fit_changes_nothing():
    layer = tp.RowParallelLinear(2, 3, group=None)
    before = pc.full_state_dict(layer)
    for tensors, message in [
        ({"weight": torch.ones(3, 2)}, "bias is missing"),
        ({"weight": torch.ones(3, 2), "bias": torch.ones(1)}, r"bias has shape \[1\], not \[3\]"),
        ({"weight": torch.ones(3, 2), "bias": torch.ones(3), "scale": torch.ones(1)}, "scale is not in"),
    ]:
        with pytest.raises(pc.CheckpointError, match=message):
            pc.load_full_state_dict(layer, tensors)
    assert_exact(pc.full_state_dict(layer), before)


def test_the_whole_state_is_a_copy():
    layer = nn.Linear(2, 2)
    pc.full_state_dict(layer)["weight"].zero_()
    assert layer.weight.all()


def test_a_meta_module_has_no_state():
    with pytest.raises(pc.CheckpointError, match=r"pc\.initialize"):
        pc.full_state_dict(nn.Linear(2, 2, device="meta"))


class Declared(nn.Module):
    def __init__(self, record):
        super().__init__()
        self.weight, self.record = nn.Parameter(torch.ones(record.local_shape)), record

    def shardings(self):
        return {"weight": self.record}


@pytest.mark.world(2)
def test_boxes_that_do_not_make_one_whole_tensor_raise_on_all_ranks(mesh):
    rank = mesh.tp.rank
    for box, message in [
        (pc.Box((4,), (rank,), (2,)), "exactly once: some of its boxes overlap"),
        (pc.Box((4 + rank,), (2 * rank,), (2,)), r"\(4,\).* on one rank and .*\(5,\)"),
    ]:
        with pytest.raises(pc.LayoutError, match=message):
            pc.full_state_dict(Declared(pc.Sharding((box,), split_over=(mesh.tp,))))
