"""The routes of a hand-off, played for all ranks in one process."""

import itertools
import json
import math
import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch

from benchmarks.checkpoint_planning import LAYER
from benchmarks.handoff_planning import NOTHING, records
from parallel_core._geometry.regions import Region
from parallel_core._geometry.resharding import Pattern, route
from parallel_core._weights import handoff
from parallel_core._weights.inventory import match


def draw_patterns(rng, ranks):
    sets = [sorted(rng.sample(range(ranks), rng.randint(1, ranks))) for _ in range(4)]

    def tiles(shape):
        cuts = [itertools.pairwise(sorted({0, size, *rng.choices(range(size), k=2)})) for size in shape]
        spans = itertools.product(*cuts)
        return [(Region(tuple(a for a, _ in s), tuple(b - a for a, b in s)), rng.randrange(4)) for s in spans]

    shapes = [tuple(rng.randint(1, 9) for _ in range(rng.randint(0, 3))) for _ in range(3)]
    patterns = [
        Pattern([2 * at, 2 * at + 1], rng.choice([1, 2, 4, 8]), tiles(shape), tiles(shape))
        for at, shape in enumerate(shapes)
    ]
    return shapes, patterns, sets


@pytest.mark.parametrize("seed", range(12))
def test_each_rank_gets_each_element_it_needs_once_from_a_rank_that_has_it(seed):
    rng = random.Random(seed)
    ranks, limit = rng.randint(1, 6), rng.choice([64, 512, 1 << 20])
    shapes, patterns, sets = draw_patterns(rng, ranks)
    plans = [route(patterns, sets, rank, ranks, limit=limit) for rank in range(ranks)]
    (rounds,) = {plan.rounds for plan in plans}

    def mask(tensor, regions):
        counts = torch.zeros(shapes[tensor // 2], dtype=torch.int64)
        for region in regions:
            counts[region.within(Region.whole(counts.shape))] += 1
        return counts

    def held(tensor, side, rank):
        return mask(
            tensor, [region for region, at in getattr(patterns[tensor // 2], side) if rank in sets[at]]
        )

    def messages(links, peer):
        return [list(link.messages(link.message_bytes(rounds))) for link in links if link.peer == peer]

    for rank, plan in enumerate(plans):
        links, arrived = plan.sends + plan.receives, defaultdict(list)
        assert sum(link.message_bytes(rounds) for link in links) <= limit + 32 * len(links)
        for peer in range(ranks):
            incoming = messages(plan.receives, peer)
            assert incoming == messages(plans[peer].sends, rank)
            assert all(len(each) <= rounds for each in incoming)
            if peer == rank:
                assert not incoming
                incoming = [link.messages(64) for link in plan.local]
            for piece in (piece for link in incoming for message in link for piece in message):
                assert (piece.source, True) in [
                    (region, peer in sets[at]) for region, at in patterns[piece.tensor // 2].sources
                ]
                arrived[piece.tensor, peer == rank].append(piece.part)
        for tensor in range(6):
            has, needs = held(tensor, "sources", rank), held(tensor, "targets", rank)
            assert torch.equal(mask(tensor, arrived[tensor, True]), needs * has)
            assert torch.equal(mask(tensor, arrived[tensor, False]), needs * (1 - has))


@pytest.mark.parametrize(
    "trainer", [{"tp": 4, "pp": 8, "dp": 24}, {"tp": 1, "pp": 1, "dp": 768, "fsdp": True}]
)
def test_70b_parameters_on_1024_ranks_take_a_small_plan_small_buffers_and_even_shares(trainer):
    sources, targets = records(layers=80, **trainer), records(tp=8, pp=1, dp=32, layers=80)
    reports = [(text, NOTHING) for text in sources] + [(NOTHING, text) for text in targets]
    table = match(reports, trainable_only=False)
    assert len(json.dumps(table)) < 300_000
    plans = {
        rank: handoff._Plan(table, SimpleNamespace(rank=rank, size=1024), torch.device("meta"))
        for rank in (0, 767, 1023)
    }
    moved = Counter()
    for rank, plan in plans.items():
        assert plan.staging_bytes < 65 << 20
        moved[rank] = sum(link.stop - link.first for link in plan._routes.sends + plan._routes.receives)
    holds = 80 * 2 * sum(math.prod(shape) // (1 if dim is None else 8) for shape, dim in LAYER.values())
    assert moved[1023] == holds
    # With FSDP2, 768 ranks divide the rows unevenly.
    assert [moved[0], moved[767]] == pytest.approx([holds / 3] * 2, rel=0.1 if "fsdp" in trainer else 1e-6)
