import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import parallel_core as pc
from parallel_core import tensor_parallel as tp
from parallel_core import testing
from tests.harness.compare import assert_exact, assert_local_grads, randomize

pytestmark = pytest.mark.world(1, 2, 3, 4)


def on_shards(module, x, group):
    return tp.gather_tokens(module(tp.scatter_tokens(x, group)), group)


def check_against_twin(ours, twin, group):
    weights = randomize(ours)
    x, plain = (torch.linspace(-2, 3, 168).double().sin().view(12, 2, 7).requires_grad_() for _ in range(2))
    for _ in range(2):
        out, expected = on_shards(ours, x, group), torch.func.functional_call(twin, weights, plain)
        upstream = torch.randn_like(expected)
        out.backward(upstream)
        expected.backward(upstream)
    assert_exact(out, expected)
    assert_exact(x.grad, plain.grad)
    assert_local_grads(ours, weights)


def test_norms_equal_their_twins(mesh):
    placed = {"group": mesh.tp, "dtype": torch.float64}
    check_against_twin(tp.SequenceParallelLayerNorm(7, 0.1, **placed), nn.LayerNorm(7, 0.1), mesh.tp)
    check_against_twin(
        tp.SequenceParallelLayerNorm(7, bias=False, **placed), nn.LayerNorm(7, bias=False), mesh.tp
    )
    check_against_twin(tp.SequenceParallelRMSNorm(7, 0.1, **placed), nn.RMSNorm(7, 0.1), mesh.tp)


def test_a_plain_module_in_a_sequence_parallel_region(mesh):
    def network(norm, region):
        first, second = nn.Linear(7, 7), nn.Linear(7, 7)
        second.weight = first.weight
        repeated = nn.Linear(7, 7)
        return region(
            nn.Sequential(first, nn.Tanh(), second, norm, region(nn.PReLU()), repeated, repeated)
        ).double()

    ours = network(
        tp.SequenceParallelRMSNorm(7, group=mesh.tp), lambda m: tp.SequenceParallel(m, group=mesh.tp)
    )
    check_against_twin(ours, network(nn.RMSNorm(7, 1e-5), lambda m: m), mesh.tp)
    assert all(isinstance(parameter, nn.Parameter) for parameter in ours.parameters())


def check_region(build, mesh):
    testing.assert_matches_single_process(
        lambda layout: build(layout.tp).double(),
        torch.randn(12, 7, dtype=torch.float64),
        mesh=mesh,
        run=lambda model, x, layout: on_shards(model, x, layout.tp),
    )


def test_a_region_completes_parameters_that_are_added_later(mesh):
    def build(group):
        region = tp.SequenceParallel(nn.Sequential(nn.Linear(7, 7)), group=group)
        region.module[0] = nn.Linear(7, 5)
        region.module.append(nn.Linear(5, 7))
        return region

    check_region(build, mesh)


def test_dropout_in_a_region_draws_the_mask_of_one_process(mesh):
    def build(group):
        layers = nn.Linear(7, 7), pc.Dropout(0.3), pc.Dropout(0.3, group=group)
        return tp.SequenceParallel(nn.Sequential(*layers), group=group)

    check_region(build, mesh)


def test_a_region_takes_a_checkpointed_module(mesh):
    check_region(lambda group: tp.SequenceParallel(checkpoint_wrapper(nn.Linear(7, 7)), group=group), mesh)


@pytest.mark.world(2)
def test_a_region_compiles_to_one_graph(mesh):
    def build(group):
        region = tp.SequenceParallel(nn.Sequential(nn.Linear(7, 7), nn.Tanh()), group=group)
        return torch.compile(region, backend="aot_eager", fullgraph=True)

    check_region(build, mesh)


def test_a_module_that_mixes_tokens_is_refused(mesh):
    with pytest.raises(pc.ConfigError, match="BatchNorm1d mixes tokens"):
        tp.SequenceParallel(nn.Sequential(nn.BatchNorm1d(3)), group=mesh.tp)


def test_the_differentiable_collectives_pair_up(mesh):
    group = mesh.tp
    x = torch.randn(12, 3, dtype=torch.float64, requires_grad=True)
    factor, total = group.rank + 1, sum(range(group.size + 1))
    paths = [
        lambda: tp.sum_partials(factor * tp.sum_grads(x, group) ** 3, group),
        lambda: on_shards(
            lambda rows: tp.sum_partials(
                factor * tp.gather_tokens(rows, group, partial_grad=True) ** 3, group, scatter=True
            ),
            x,
            group,
        ),
    ]
    for path in paths:
        out = path()
        (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        assert_exact(out, total * x**3)
        assert_exact(first, 3 * total * x**2)
        assert_exact(torch.autograd.grad(first.sum(), x)[0], 6 * total * x)
