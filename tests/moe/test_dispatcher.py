"""The dispatcher alone, with experts that are plain matrices."""

import math
import os

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import comm, moe
from tests.harness.compare import assert_exact

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
LIMITS = [{}, {"capacity": 2}, {"capacity_factor": 1.0}]


@st.composite
def routings(draw):
    """The number of experts, k, and for each rank its tokens' choices; `None` is a padded token."""
    experts = draw(st.integers(1, 7))
    top_k = draw(st.integers(1, 3))
    popular = st.sampled_from(draw(st.lists(st.integers(0, experts - 1), min_size=1, max_size=7)))
    choices = st.lists(popular, min_size=top_k, max_size=top_k)
    return (
        experts,
        top_k,
        [draw(st.lists(st.one_of(choices, choices, st.none()), max_size=6)) for _ in range(WORLD)],
    )


def looped(matrices, tokens, choices, weights, limits):
    """The output, and how many choices were dropped."""
    count = sum(len(some) for some in choices if some)
    room = math.ceil(count / len(matrices)) if "capacity_factor" in limits else limits.get("capacity", count)
    out, taken = tokens.new_zeros(len(tokens), matrices.shape[2]), [0] * len(matrices)
    for token, some in enumerate(choices):
        for place, expert in enumerate(some or ()):
            taken[expert] += 1
            if taken[expert] <= room:
                out[token] += weights[token, place] * (tokens[token] @ matrices[expert]).tanh()
    return out, sum(max(0, n - room) for n in taken)


def grad(x):
    return torch.zeros_like(x) if x.grad is None else x.grad


@pytest.mark.world(1, 2, 3, 4)
@settings(max_examples=25 if WORLD < 3 else 12)
@given(routing=routings(), limits=st.sampled_from(LIMITS), frozen=st.sampled_from(["", "tokens", "experts"]))
@example(routing=(4, 1, [[[0]] * 3] + [[]] * (WORLD - 1)), limits={}, frozen="")
@example(routing=(4, 1, [[]] * (WORLD - 1) + [[[0]] * 3]), limits={}, frozen="tokens")
@example(routing=(1, 1, [[]] * (WORLD - 1) + [[[0]] * 3]), limits={"capacity": 2}, frozen="experts")
@example(routing=(5, 2, [[]] * WORLD), limits={}, frozen="")
def test_any_routing_equals_a_loop(make_mesh, routing, limits, frozen):
    experts, top_k, choices = routing
    group = make_mesh(ep=WORLD).ep
    torch.manual_seed(0)

    def leaves(*shape, train=True):
        whole = torch.randn(shape, dtype=torch.float64)
        return [whole.clone().requires_grad_(train) for _ in range(2)]

    matrices = leaves(experts, 3, 2, train=frozen != "experts")
    # A rank with no tokens passes a tensor that needs no gradient, as torch.empty gives.
    tokens = [leaves(len(some), 3, train=frozen != "tokens" and bool(some)) for some in choices]
    weights = [leaves(len(some), top_k) for some in choices]
    expected = [
        looped(matrices[0], x[0], c, w[0], limits) for x, c, w in zip(tokens, choices, weights, strict=True)
    ]
    (sum(out.square().sum() for out, _ in expected) + weights[0][0].sum() * 0).backward()

    mine, x, w = choices[group.rank], tokens[group.rank], weights[group.rank]
    ids = torch.tensor([some or [-7] * top_k for some in mine], dtype=torch.int64).view(len(mine), top_k)
    dispatcher = moe.TokenDispatcher(experts, group=group, **limits)
    real = torch.tensor([some is not None for some in mine], dtype=torch.bool)
    rows, counts, route = dispatcher.dispatch(x[1], ids, padding_mask=real)
    # Idle experts are skipped, so an idle rank's result has no graph at all.
    pieces = zip(dispatcher.local_experts, rows.split(counts.tolist()), strict=True)
    results = [(piece @ matrices[1][expert]).tanh() for expert, piece in pieces if len(piece)]
    out = dispatcher.combine(torch.cat([rows.new_zeros(0, 2), *results]), w[1], route)
    out.square().sum().backward()

    assert_exact((out, route.dropped.item()), expected[group.rank])
    assert route.tokens_per_expert.sum() + route.dropped == real.sum() * top_k
    held = list(dispatcher.local_experts)
    assert_exact(
        [grad(x[1]), grad(w[1]), grad(matrices[1])[held]], [grad(x[0]), grad(w[0]), grad(matrices[0])[held]]
    )


@pytest.mark.parametrize(("capacity", "dropped"), [(4, 1), (5, 0), (50, 0)])
def test_capacity_at_the_edges(capacity, dropped):
    dispatcher = moe.TokenDispatcher(2, group=None, capacity=capacity)
    rows, counts, route = dispatcher.dispatch(torch.ones(5, 1), torch.ones(5, 1, dtype=torch.int32))
    assert (route.dropped, counts.tolist(), rows.sum()) == (dropped, [capacity] * 2, 5 - dropped)
    out = dispatcher.combine(rows + 1, torch.ones(5, 1), route)
    assert out[:, 0].tolist() == [2] * (5 - dropped) + [0] * dropped


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("stray", [-1, 4, 2**32])
def test_an_id_out_of_range_raises_on_every_rank(make_mesh, limits, stray):
    group = make_mesh(ep=WORLD).ep
    dispatcher, ids = moe.TokenDispatcher(4, group=group, **limits), torch.tensor([[0], [3]])
    with pytest.raises(pc.InputError, match=f"rank {WORLD - 1} of the group.* 1 id.*from 0 to 3"):
        dispatcher.dispatch(torch.ones(2, 3), ids.where(ids + (group.rank < WORLD - 1) > 0, stray))
    rows, _, route = dispatcher.dispatch(torch.ones(2, 3), ids)
    assert dispatcher.combine(rows, torch.ones(2, 1), route).sum() == 6


@pytest.mark.world(2)
@pytest.mark.parametrize("idle", [torch.empty(0, 3), torch.empty(0, 4).bfloat16()], ids=["dtype", "width"])
def test_an_idle_rank_with_another_kind_of_token_raises_on_every_rank(make_mesh, idle):
    group = make_mesh(ep=2).ep
    tokens = idle if group.rank else torch.ones(2, 3).bfloat16()
    with pytest.raises(pc.InputError, match=r"3 wide in torch\.bfloat16 and . wide"):
        moe.TokenDispatcher(2, group=group).dispatch(tokens, torch.ones(len(tokens), 1).long())


@pytest.mark.world(2)
def test_meanwhile_and_its_backward_run_while_rows_travel(make_mesh):
    dispatcher = moe.TokenDispatcher(2, group=make_mesh(ep=2).ep)
    x, results, last_events = torch.ones(2, 3, requires_grad=True), [], []

    def note(*_):
        last_events.append(trace.events[-1].kind)

    def meanwhile():
        note()
        results.append(x * 2)
        results[0].register_hook(note)

    with comm.trace() as trace:
        rows, _, route = dispatcher.dispatch(x, torch.tensor([[0], [1]]), meanwhile=meanwhile)
        (dispatcher.combine(rows, torch.ones(2, 1), route) + results[0]).sum().backward()
    assert last_events == ["all_to_all"] * 2
    assert x.grad.unique().tolist() == [3]


def test_bad_arguments_are_named():
    dispatcher, x, ids = moe.TokenDispatcher(2, group=None), torch.ones(2, 3), torch.tensor([[0], [1]])
    rows, _, route = dispatcher.dispatch(x, ids)
    for call, message in [
        (lambda: dispatcher.dispatch(x, ids[:1]), r"\[T, hidden\] and \[T, k\]"),
        (lambda: dispatcher.dispatch(x, ids.float()), "expert_ids has dtype"),
        (lambda: dispatcher.dispatch(x, ids, padding_mask=torch.ones(2)), "padding_mask has dtype"),
        (lambda: dispatcher.combine(rows[:1], torch.ones(2, 1), route), "dispatch gave 2 rows"),
        (lambda: dispatcher.combine(rows, torch.ones(2), route), "weights has shape"),
        (lambda: moe.TokenDispatcher(2, group=None, capacity=0), "capacity must be"),
        (lambda: moe.TokenDispatcher(2, group=None, capacity_factor=math.nan), "capacity_factor must be"),
        (lambda: moe.TokenDispatcher(2, group=None, capacity=1, capacity_factor=1.0), "Keep one"),
    ]:
        with pytest.raises(pc.ParallelCoreError, match=message):
            call()
