import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import tensor_parallel as tp


def network(group, device=None):
    with torch.device(device or "cpu"):
        model = nn.ModuleDict(
            {
                "embedding": tp.VocabParallelEmbedding(11, 6, group=group),
                "fused": tp.ColumnParallelLinear(6, {"a": 5, "b": 7}, group=group),
                "row": tp.RowParallelLinear(7, 6, group=group),
                "plain": nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)),
                "attention": nn.MultiheadAttention(6, 2),
                "head": tp.ColumnParallelLinear(6, 11, bias=False, group=group),
            }
        )
    model["head"].weight = model["embedding"].weight
    return model


@pytest.mark.world(1, 2, 3)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_weights_depend_only_on_seed_and_name(mesh, device):
    torch.manual_seed(mesh.tp.rank)
    model, alone = network(mesh.tp, device), network(None)
    state = torch.get_rng_state()
    pc.initialize(model, seed=5, device="cpu")
    assert torch.equal(torch.get_rng_state(), state)
    pc.initialize(alone, seed=5)
    weights = pc.full_state_dict(model)
    torch.testing.assert_close(weights, pc.full_state_dict(alone), rtol=0, atol=0)
    assert model["head"].weight is model["embedding"].weight
    assert not torch.equal(weights["plain.0.weight"], weights["plain.1.weight"])


@pytest.mark.world(1, 2)
def test_constructors_give_the_spread_of_their_twins_and_equal_copies(mesh):
    torch.manual_seed(mesh.tp.rank)
    row = tp.RowParallelLinear(400, 3000, group=mesh.tp)
    pairs = [
        (tp.ColumnParallelLinear(400, 3000, group=mesh.tp), nn.Linear(400, 3000)),
        (row, nn.Linear(400, 3000)),
        (tp.VocabParallelEmbedding(300, 400, group=mesh.tp), nn.Embedding(300, 400)),
    ]
    levels = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95])
    for ours, twin in pairs:
        for name, whole in pc.full_state_dict(ours).items():
            wanted = getattr(twin, name).detach()
            assert (whole.quantile(levels) - wanted.quantile(levels)).abs().max() < 0.15 * wanted.std()
    assert torch.equal(row.bias, pc.full_state_dict(row)["bias"])
    assert torch.equal(*tp.gather_tokens(row.bias.detach()[None], mesh.tp)[[0, -1]])


def test_neighbouring_weights_and_layers_are_uncorrelated():
    model = nn.Sequential(*(tp.VocabParallelEmbedding(500, 400, group=None) for _ in range(2)))
    pc.initialize(model, seed=0)
    a, b = model[0].weight.detach(), model[1].weight.detach()
    for x, y in ((a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1])):
        assert (x * y).mean().abs() < 0.01


class Bare(nn.Module):
    def __init__(self, values, record=None):
        super().__init__()
        self.weight, self.record = nn.Parameter(values), record

    def shardings(self):
        return {} if self.record is None else {"weight": self.record}


def test_a_weight_with_no_rule_is_refused_unless_it_is_constant():
    constant = Bare(torch.ones(3))
    pc.initialize(constant, seed=0)
    assert constant.weight.tolist() == [1, 1, 1]
    for values in (torch.randn(3), torch.ones(3, device="meta")):
        with pytest.raises(pc.ConfigError, match="Nothing says how to initialise weight"):
            pc.initialize(Bare(values), seed=0, device="cpu")


def test_a_meta_weight_that_reset_parameters_misses_is_refused():
    linear = nn.Linear(2, 2, device="meta")
    linear.extra = nn.Parameter(torch.empty(2, device="meta"))
    with pytest.raises(pc.ConfigError, match="initialise extra"):
        pc.initialize(linear, seed=0, device="cpu")


@pytest.mark.world(2)
def test_a_split_weight_needs_an_init(mesh):
    with pytest.raises(pc.ConfigError, match="Give its Sharding an init"):
        pc.initialize(Bare(torch.ones(2), pc.Sharding.split((4,), 0, mesh.tp)), seed=0)


def test_a_record_that_does_not_fit_its_tensor_is_refused():
    with pytest.raises(pc.LayoutError, match=r"local shape of \(4,\)"):
        pc.full_state_dict(Bare(torch.ones(2), pc.Sharding.split((4,), 0, None)))
    with pytest.raises(pc.LayoutError, match=r"hold 2 elements, and its shape \[4\] has 4"):
        pc.full_state_dict(Bare(torch.ones(2), pc.Sharding((pc.Box((4,), (1,), (2,)),))))
