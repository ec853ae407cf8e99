"""A layer with a router or a dispatcher of the user's own, and with padding that holds no numbers."""

import math
import os

import pytest
import torch

import parallel_core as pc
from parallel_core import moe
from tests.harness.compare import assert_exact, randomize
from tests.harness.experts import mixture, mlp
from tests.moe.test_layer import HIDDEN, OPTIONS, build, tokens

WORLD = int(os.environ.get("WORLD_SIZE", "1"))


class Merging(moe.Router):
    """Serves each odd expert's tokens by the one before, so a token may choose an expert twice."""

    def forward(self, tokens, *, padding_mask=None, sequence_ids=None, num_sequences=None):
        routing = super().forward(tokens, padding_mask=padding_mask)
        return routing._replace(expert_ids=routing.expert_ids // 2 * 2)


@pytest.mark.world(1, 2, 3)
def test_a_router_of_ones_own_may_choose_an_expert_twice(make_mesh):
    mesh = make_mesh(ep=WORLD, node_size=2)
    layer, x = build(mesh, 4, 3, chunks=2), tokens(7, seed=mesh.ep.rank)
    layer.router = Merging(HIDDEN, 4, 3, dtype=torch.float64)
    weights, out, routing = randomize(layer), layer(x).output, layer.router(x)
    expected = sum(
        (routing.weights * (routing.expert_ids == e)).sum(1, keepdim=True) * mlp(weights, f"experts.{e}", x)
        for e in range(4)
    )
    assert_exact(*([each, *torch.autograd.grad(each.square().sum(), x)] for each in (out, expected)))


def test_a_router_of_ones_own_may_not_choose_an_expert_that_is_not_there():
    layer = build(pc.Mesh.single(), 4, 3)
    layer.router = Merging(HIDDEN, 6, 6, dtype=torch.float64)
    layer(tokens(7), padding_mask=torch.zeros(7, dtype=torch.bool))
    with pytest.raises(pc.InputError, match="router's expert_ids"):
        layer(tokens(7))


class Halving(moe.TokenDispatcher):
    def dispatch(self, tokens, expert_ids, **options):
        return super().dispatch(tokens / 2, expert_ids, **options)


class Doubling(moe.TokenDispatcher):
    def combine(self, expert_rows, weights, route):
        return 2 * super().combine(expert_rows, weights, route)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(("kind", "before", "after"), [(Halving, 0.5, 1), (Doubling, 1, 2)])
def test_a_dispatcher_of_ones_own_is_called(make_mesh, kind, before, after):
    mesh = make_mesh(ep=WORLD)
    layer, x = build(mesh), tokens(7, seed=mesh.ep.rank)
    layer.dispatcher, weights = kind(5, group=mesh.ep), randomize(layer)
    weights["router.weight"] = weights["router.weight"] / before
    assert_exact(layer(x).output, after * mixture(weights, before * x, 2)[0])


def test_experts_with_a_patched_forward_get_rows_and_counts():
    layer, x = build(pc.Mesh.single()), tokens(7)
    layer.experts.forward = lambda rows, counts: 3 * rows
    assert_exact(layer(x).output, 3 * x)


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[2], OPTIONS[4]], ids=str)
def test_what_the_padding_holds_reaches_no_gradient(options):
    layer, x, found = build(pc.Mesh.single(), **options), tokens(6).detach(), []
    for filler in (0, math.nan, math.inf):
        x[:2] = filler
        result = layer(x, padding_mask=torch.arange(6) > 1)
        found.append(
            torch.autograd.grad(result.output.square().sum() + result.aux_loss_sum, [*layer.parameters()])
        )
    assert_exact(found[1:], [found[0]] * 2)
