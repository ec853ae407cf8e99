import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import data
from parallel_core.comm.values import gather_values
from tests.data.corpora import flat, numbered, rows, stored, taken

WEB, CODE, BOOKS = numbered(500), numbered(500, 1000), numbered(500, 2000)


def loader_of(sources, weights=None, **options):
    return data.Loader(data.Blend(sources, weights), group=None, **({"batch_size": 10} | options))


def from_source(source, items):
    return [item for item in items if item // 1000 == source]


@given(st.lists(st.floats(0.01, 100) | st.just(0), min_size=1, max_size=8).filter(any))
def test_every_prefix_of_a_blend_keeps_the_weights(weights):
    sources = [numbered(300, 1000 * source) for source in range(len(weights))]
    counts = np.zeros(len(weights))
    for position, sample in enumerate(islice(data.Blend(sources, weights), 300)):
        source, before = divmod(sample["input_ids"][0], 1000)
        assert before == counts[source]
        assert weights[source]
        counts[source] += 1
        assert np.abs(counts - (position + 1) * np.array(weights) / sum(weights)).max() <= 1.5


@pytest.mark.parametrize(("weights", "shares"), [([0.3, 0.7], (3, 7)), ([7, 3], (7, 3)), ([0, 1], (0, 10))])
def test_each_source_goes_on_where_it_was_under_new_weights(weights, shares):
    unbroken = flat(loader_of([WEB, CODE], [1, 1]))
    first, second = loader_of([WEB, CODE], [0.7, 0.3]), loader_of([WEB, CODE], weights)
    items = flat(islice(first, 25))
    second.load_state_dict(stored(first))
    batches = list(islice(second, 25))
    assert {batch.source_samples for batch in batches} == {shares}
    items += flat(batches)
    assert len(set(items)) == 500
    for source in (0, 1):
        assert from_source(source, items) == from_source(source, unbroken)[: len(from_source(source, items))]


def test_a_schedule_counts_the_runs_samples_also_in_an_inner_blend():
    inner = data.Blend([WEB, CODE], {0: [1, 0], 24: [0, 1]})
    loader = loader_of(
        [inner, BOOKS], {0: [1, 1], 40: [1, 3]}, batch_size=data.BatchRamp({0: 8, 16: 16}), steps=5
    )
    assert [batch.source_samples for batch in loader] == [
        (4, 0, 4),
        (4, 0, 4),
        (4, 4, 8),
        (0, 6, 10),
        (0, 4, 12),
    ]


def test_short_stages_do_not_starve_a_source_of_small_weight():
    (batch,) = loader_of([WEB, CODE], {start: [99, 1] for start in range(0, 1000, 10)}, batch_size=1000)
    assert batch.source_samples == (990, 10)


def test_a_source_that_comes_back_goes_on_where_it_was():
    loader = data.Loader(WEB, group=None, batch_size=10)
    unbroken, items = flat(loader), []
    loader.load_state_dict({"samples": 0, "steps": 0})
    for sources in ([CODE, WEB], [CODE], [CODE, BOOKS], [CODE, BOOKS, WEB], [WEB]):
        items += flat(islice(loader, 3))
        state, loader = stored(loader), loader_of(sources)
        loader.load_state_dict(state)
    items += flat(islice(loader, 3))
    assert len(set(items)) == 180
    assert from_source(0, items) == unbroken[: 30 + 15 + 10 + 30]


@pytest.mark.parametrize(
    ("sources", "message"),
    [([CODE, WEB], r"in the order \[1, 0\]"), ([WEB, CODE[::-1]], "instead"), ([WEB, BOOKS], "at weight 0")],
)
def test_swapped_or_changed_sources_are_refused(sources, message):
    with pytest.raises(pc.CheckpointError, match=message):
        loader_of(sources, [7, 3]).load_state_dict(stored(loader_of([WEB, CODE], [7, 3])))


def test_a_state_cannot_be_set_back_to_before_a_source_came():
    loader = loader_of([WEB, CODE])
    with pytest.raises(pc.CheckpointError, match="set back from 20 to 10"):
        loader.load_state_dict({"samples": 10, "steps": 1, "order": stored(loader)["order"] | {"at": 20}})


@pytest.mark.parametrize(
    "weights",
    [
        "73",
        b"73",
        {1: 0.9, 2: 0.1},
        {0: 0.9, 1: 0.1},
        {7, 3},
        {0: "73"},
        {5: [7, 3]},
        7,
        [0, 0],
        [-1, 2],
        [1, None],
    ],
    ids=repr,
)
def test_weights_that_are_no_list_of_shares_are_refused(weights):
    with pytest.raises(pc.ConfigError, match=r"(?i)weights (is|must)"):
        data.Blend([WEB, CODE], weights)


def draw_blend(rng, sources):
    """Some blend of these sources, in this order."""

    def weights(count):
        return rng.sample([1, *(rng.choice([0, 0.3, 1, 7]) for _ in range(count - 1))], count)

    if len(sources) == 1 and rng.random() < 0.5:
        return sources[0]
    if len(sources) > 2 and rng.random() < 0.5:
        sources = [draw_blend(rng, sources[:2]), *sources[2:]]
    schedule = {start: weights(len(sources)) for start in (0, *rng.sample(range(1, 150), 6))}
    return data.Blend(sources, rng.choice([None, schedule[0], schedule]))


@pytest.mark.world(1, 2, 4)
def test_through_any_changes_each_source_gives_each_sample_once_an_epoch(make_mesh):
    world = make_mesh().world
    groups = [None, make_mesh().dp, make_mesh(tp=min(world.size, 2)).dp]
    for seed in range(24) if world.size == 1 else range(100 * world.size, 100 * world.size + 4):
        rng = random.Random(seed)
        sources = [numbered(rng.randint(1, 9), 1000 * source) for source in range(4)]
        used, state, seen = {0, 1}, None, []
        for _ in range(8):
            change = set(rng.sample(range(4), rng.randint(0, 2)))
            used = (used | change if rng.random() < 0.5 else used - change) or used
            loader = data.Loader(
                draw_blend(rng, [sources[source] for source in sorted(used)]),
                group=(group := rng.choice(groups)),
                batch_size=data.BatchRamp({0: rng.randint(1, 5), rng.randint(1, 99): rng.randint(1, 9)}),
                microbatch_size=rng.choice([None, 1, 2]),
                workers=rng.choice([0] * 60 + [1, 2]) if world.size == 1 else rng.choice([0] * 9 + [1]),
                seed=seed,
                **rng.choice([{}, {}, {"epochs": 2}, {"steps": 7}, {"samples": 23}]),
            )
            if state:
                loader.load_state_dict(state)
            state = stored(loader)
            for _ in range(rng.randint(1, 3)):
                for batch in islice(loader, rng.choice([None, 1, 3, len(loader)])):
                    shares = gather_values([*zip(rows(batch), taken(batch), strict=True)], pc.Group.of(group))
                    seen += (step := [pair for share in shares for pair in share])
                    counts = Counter(item // 1000 for _, item in step)
                    assert batch.source_samples == tuple(counts[source] for source in sorted(used)), seed
                    state = stored(loader)
            state = rng.choice([state, stored(loader)])
        assert [sample_id for sample_id, _ in seen] == list(range(len(seen))), seed
        assert len(seen) > 20
        for source, samples in enumerate(sources):
            items = from_source(source, [item for _, item in seen])
            for start in range(0, len(items), len(samples)):
                assert max(Counter(items[start : start + len(samples)]).values()) == 1, seed
