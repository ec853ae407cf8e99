import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import tensor_parallel as tp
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
