import itertools
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_core as pc
from benchmarks.checkpoint_planning import claims
from parallel_core._geometry.regions import Region, make_disjoint, regions_of_span, tiling_fault
from parallel_core.dist_checkpointing.manifest import Index, TensorInfo
from parallel_core.dist_checkpointing.planning import Claim, Holding, plan

SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)


def counts(shape, regions):
    """How often each element is held, the slow way."""
    held = np.zeros(shape, dtype=int)
    for region in regions:
        held[region.within(Region.whole(shape))] += 1
    return held


def moved(data, shape, size):
    return Region(
        tuple(data.draw(st.integers(0, whole - n)) for whole, n in zip(shape, size, strict=True)), size
    )


@settings(max_examples=150)
@given(SHAPES, st.data())
def test_spans_tile_and_the_check_of_a_tiling_is_exact(shape, data):
    total = math.prod(shape)
    cuts = sorted([0, total, *data.draw(st.lists(st.integers(0, total), max_size=3))])
    regions = [region for span in itertools.pairwise(cuts) for region in regions_of_span(shape, *span)]
    index = np.arange(total).reshape(shape)
    assert [at for r in regions for at in index[r.within(Region.whole(shape))].flat] == list(range(total))
    assert tiling_fault(shape, regions) is None

    regions = [moved(data, shape, region.size) if data.draw(st.booleans()) else region for region in regions]
    assert (tiling_fault(shape, regions) is None) == (counts(shape, regions) == 1).all()
    parts = list(make_disjoint(regions))
    assert (counts(shape, [part for part, _ in parts]) == (counts(shape, regions) > 0)).all()
    assert all(region.overlap(part) == part for part, region in parts)


def claim(*spans, may_overlap=False):
    regions = tuple(Region((first,), (stop - first,)) for first, stop in spans)
    return Claim({"w": Holding(TensorInfo(torch.float32, (6,)), regions, may_overlap)})


@pytest.mark.parametrize(
    ("other", "message"), [((4, 6), "hold 5 elements"), ((2, 6), "hold 7"), ((2, 5), "overlap")]
)
def test_gaps_and_overlaps_are_refused(other, message):
    with pytest.raises(pc.CheckpointError, match=f"each element of w exactly once.*{message}"):
        plan([claim((0, 3)).text, claim(other).text])


def test_an_optimizers_copies_may_be_cut_anywhere():
    ranks = [claim(span, may_overlap=True) for span in ((0, 2), (2, 6), (0, 5), (5, 6))]
    _, answers = plan(rank.text for rank in ranks)
    written = [
        region for rank, answer in zip(ranks, answers, strict=True) for _, region in rank.share(answer)
    ]
    assert (counts((6,), written) == 1).all()


@pytest.mark.parametrize("style", ["copies", "zero", "fsdp"])
def test_a_large_job_writes_each_element_once_and_evenly(style):
    ranks = list(claims(style, tp=2, pp=2, dp=32, layers=4))
    index, answers = plan(rank.text for rank in ranks)
    Index.from_json(json.loads(json.dumps(index.to_json())), len(ranks))
    shares = [set(rank.share(answer)) for rank, answer in zip(ranks, answers, strict=True)]
    planned = {(rank, name, region) for name in index.tensors for rank, region in index.pieces(name)}
    assert {(rank, *piece) for rank, share in enumerate(shares) for piece in share} == planned
    loads = [sum(r.numel * index.tensors[name].dtype.itemsize for name, r in share) for share in shares]
    assert max(loads) < 1.1 * sum(loads) / len(loads)


def test_what_a_rank_sends_and_receives_does_not_grow_with_the_job():
    def most(dp):
        texts = [rank.text for rank in claims("fsdp", tp=2, pp=1, dp=dp, layers=2)]
        return max(map(len, texts)) + max(map(len, plan(texts)[1]))

    assert most(256) < 1.1 * most(16)
