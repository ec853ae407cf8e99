"""The router's precision, and balancing by a bias."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import moe
from tests.harness.compare import assert_exact, randomize, saved_bytes


def test_padding_is_not_counted():
    routing = moe.Router(4, 3, 2)(torch.randn(8, 4), padding_mask=torch.arange(8) < 5)
    assert routing.tokens_per_expert.sum() == 10
    torch.testing.assert_close(routing.weights.sum(-1), (torch.arange(8) < 5).float())


def test_a_16_bit_router_computes_in_fp32_and_saves_no_wider_copy():
    router, x = moe.Router(512, 4, 2, z_loss=1.0).bfloat16(), torch.randn(16, 512).bfloat16()
    with saved_bytes(router) as saved:
        routing = router(x)
    assert max(saved.values()) == x.nbytes
    assert_exact(routing, router.float()(x.float()))


def test_scores_that_underflow_still_give_weights():
    router = moe.Router(1, 3, 2, scoring="sigmoid")
    router.weight.detach().copy_(torch.tensor([[-500.0], [-400.0], [-400.0]]))
    routing = router(torch.ones(1, 1))
    assert routing.weights.tolist() == [[0.5, 0.5]]
    assert routing.balance_loss_sum.isfinite()


def test_the_bias_is_saved_and_keeps_its_precision():
    router = moe.Router(4, 3, 1, bias_rate=0.001, dtype=torch.bfloat16)
    router.bias.fill_(1.001)
    router.half().bfloat16()
    assert_exact(pc.full_state_dict(router)["bias"], torch.full((3,), 1.001))
    assert router.double().bias.dtype == torch.float64


def test_a_choice_bias_with_no_rate_steers_the_choice_and_is_left_as_it_is():
    router = moe.Router(4, 3, 1, scoring="sigmoid", choice_bias=True)
    router.bias[2] = 1
    assert router(torch.randn(9, 4)).tokens_per_expert.tolist() == [0, 0, 9]
    moe.update_biases(router, mesh=None)
    assert pc.full_state_dict(router)["bias"].tolist() == [0, 0, 1]


@pytest.mark.parametrize("bias", [0.0, -2.0])  # The second puts every allowed score below 0.
def test_groups_are_ranked_by_their_two_best_experts(bias):
    router = moe.Router(1, 9, 2, scoring="sigmoid", expert_groups=3, choice_bias=bool(bias), route_scale=3.0)
    # The first group has the best expert, and the last the largest sum.
    router.weight.detach().copy_(
        torch.tensor([0.9, 0.1, 0.1, 0.1, 0.5, 0.7, 0.55, 0.55, 0.55]).logit()[:, None]
    )
    if bias:
        router.bias.fill_(bias)
    routing = router(torch.ones(1, 1))
    assert routing.expert_ids.tolist() == [[5, 4]]
    torch.testing.assert_close(routing.weights, torch.tensor([[1.75, 1.25]]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_and_evaluation_are_not_counted(reentrant):
    router = moe.Router(2, 2, 1, scoring="sigmoid", bias_rate=0.25)
    router.weight.detach().copy_(torch.eye(2))
    first, second = (row.expand(count, 2) for row, count in zip(torch.eye(2), (2, 3), strict=True))
    weights = checkpoint(lambda x: router(x).weights, first.clone().requires_grad_(), use_reentrant=reentrant)
    weights.sum().backward()
    assert router._load.tolist() == [2, 0]
    router(second)
    with torch.no_grad():
        router(first)
    router.eval()(first)
    for _ in range(2):  # The second call has no tokens to go by.
        moe.update_biases(router, mesh=None)
        assert router.bias.tolist() == [0.25, -0.25]


@pytest.mark.world(2)
@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"cp": 2}], ids=str)
def test_biases_even_out_the_load_alike_at_every_layout(make_mesh, layout):
    def train(mesh, microbatches):
        options = {"tp_group": mesh.tp, "cp_group": mesh.cp, "dtype": torch.float64}
        router = moe.Router(3, 4, 1, scoring="sigmoid", bias_rate=0.02, **options)
        randomize(router)
        for _ in range(40):
            for some in x.chunk(mesh.world.size)[mesh.world.rank].chunk(microbatches):
                router(some)
            moe.update_biases(router, mesh=mesh)
        return router

    x = torch.randn(64, 3, dtype=torch.float64) + 1
    alone = train(pc.Mesh.single(), 1)
    assert torch.equal(train(make_mesh(**layout), 2).bias, alone.bias)
    assert alone(x).tokens_per_expert.max() <= 24
    randomize(alone)
    assert alone(x).tokens_per_expert.max() > 32


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_lone_choice_is_weighted_by_its_score(scoring):
    router, x = moe.Router(4, 3, 1, scoring=scoring, dtype=torch.float64), torch.randn(5, 4).double()
    weight = randomize(router)["weight"]
    expected = ((x @ weight.T).softmax(-1) if scoring == "softmax" else (x @ weight.T).sigmoid()).amax(-1)
    (router(x).weights.sum() + expected.sum()).backward()
    assert_exact(router.weight.grad, weight.grad)
    assert moe.Router(4, 3, 1, renormalize=True)(x.float()).weights.eq(1).all()


def test_the_balance_loss_has_no_gradient_at_all_if_every_expert_is_chosen():
    router = moe.Router(8, 3, top_k=3, balance_loss=0.1, dtype=torch.float64)
    x = torch.randn(50, 8, dtype=torch.float64, requires_grad=True)
    loss = router(x).balance_loss_sum
    loss.backward()
    assert loss.item() == pytest.approx(0.1 * 50)
    assert not x.grad.any()
