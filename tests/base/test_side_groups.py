from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import parallel_core as pc
from parallel_core.comm.point_to_point import recv, send
from parallel_core.comm.side_groups import side_group
from parallel_core.comm.values import gather_values


def _timeout(process_group):
    return process_group._get_backend(torch.device("cpu")).options._timeout


def test_one_process_needs_no_side_group():
    alone = pc.Group()
    assert side_group(alone, "test") is alone


@pytest.mark.world(3)
def test_only_the_members_of_a_raw_group_take_part():
    raw = dist.new_group([0, 2], timeout=timedelta(seconds=33))
    dist.new_group([0, 1])  # Now the two members belong to different numbers of groups.
    if dist.get_rank() == 1:
        return
    group = pc.Group.of(raw)
    side = side_group(group, "test")
    assert side == side_group(pc.Group.of(raw), "test") != group
    assert _timeout(side.process_group) == timedelta(seconds=33)
    assert gather_values(dist.get_rank(), side) == [0, 2]
    # On one channel, two sends that cross would deadlock.
    mine, theirs = (group, side) if group.rank else (side, group)
    sent = send(torch.tensor([group.rank]), 1 - group.rank, mine)
    assert recv(torch.tensor([-1]), 1 - group.rank, theirs).wait() == 1 - group.rank
    sent.wait()
