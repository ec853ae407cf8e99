import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import context_parallel as cp
from parallel_core.comm.collectives import all_reduce
from tests.harness.compare import assert_exact


def as_rank(rank, size):
    """Sharding sends nothing, so one process can stand for any rank."""
    group = pc.Group()
    group.rank, group.size = rank, size
    return group


@given(st.lists(st.integers(0, 40), max_size=6), st.integers(1, 9), st.integers(1, 4))
def test_every_token_is_on_exactly_one_rank(lengths, ranks, multiple):
    splits = [cp.Split(lengths, group=as_rank(rank, ranks), multiple=multiple) for rank in range(ranks)]
    rows = torch.stack([split.shard(torch.arange(sum(lengths)), fill=-1) for split in splits])
    assert rows[rows >= 0].sort().values.tolist() == list(range(sum(lengths)))
    assert rows.shape[1] % multiple == 0
    assert rows.shape[1] < sum(-(-length // ranks) for length in lengths) + multiple


def test_a_batch_is_sharded_with_its_positions_and_targets():
    ids = torch.arange(10, 20).view(2, 5)
    first, second = (
        cp.shard_batch(ids, ids + 1, group=as_rank(rank, 2), cu_seqlens=[0, 5, 9, 10]) for rank in (0, 1)
    )
    assert [part.tolist() for part in first[:3]] == [
        [10, 11, 14, 15, 18, 19],
        [0, 1, 4, 0, 3, 0],
        [11, 12, 15, 16, 19, 20],
    ]
    assert [part.tolist() for part in second[:3]] == [
        [12, 13, 0, 16, 17, 0],
        [2, 3, 0, 1, 2, 0],
        [13, 14, -100, 17, 18, -100],
    ]
    given_positions = cp.shard_batch(ids, group=as_rank(0, 2), position_ids=2 * ids)
    assert torch.equal(given_positions.positions, 2 * given_positions.input_ids)
    assert given_positions.targets is None


def test_a_split_that_was_first_used_in_inference_mode_can_train():
    split, x = cp.Split([3], group=None), torch.ones(3, requires_grad=True)
    with torch.inference_mode():
        split.shard(x)
    split.gather(split.shard(x)).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


@pytest.mark.world(3)
def test_a_loss_on_gathered_rows_counts_once(make_mesh):
    split = cp.Split([7, 2], group=make_mesh(cp=3).cp)
    x = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    whole = split.gather(split.shard(x))
    assert torch.equal(whole, x)
    whole.square().sum().backward()
    assert_exact(all_reduce(x.grad, split.group).wait(), 2 * x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.Split([3, -1], group=None), "integers from 0 up"),
        (lambda: cp.Split(8, group=None), "a list"),
        (lambda: cp.Split([4], group=None).shard(torch.zeros(2, 2)), "have 4 tokens"),
        (lambda: cp.Split([4], group=None).gather(torch.zeros(3)), "holds 4 tokens"),
        (lambda: cp.shard_batch(torch.zeros(4), group=None), "input_ids has shape"),
        (lambda: cp.shard_batch(torch.zeros(1, 4), torch.zeros(1, 3), group=None), "targets has shape"),
        (lambda: cp.shard_batch(torch.zeros(2, 4), group=None, cu_seqlens=[0, 5, 8]), "every multiple"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(pc.InputError, match=message):
        call()
