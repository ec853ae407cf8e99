"""A second channel among the ranks of a group, for traffic that must not queue behind the group's own."""

from __future__ import annotations

from functools import partial
from weakref import WeakKeyDictionary

import torch.distributed as dist

from parallel_core import _torch
from parallel_core.comm.connections import connect
from parallel_core.comm.group import Group

_made: WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()


def side_group(group: Group, purpose: str) -> Group:
    """A gloo group for CPU tensors, with the ranks and the timeout of `group`.

    The first call for a group and purpose is collective over that group alone; later ones return the same
    channel. Its operations are ordered among themselves only, so another thread may use it.
    """
    if group.size == 1 or (parent := group.process_group) is None or group._simulated:
        return group
    made = _made.setdefault(parent, {})
    if purpose not in made:
        make = partial(_torch.new_subgroup, parent, f"{group._key}:{purpose}", list(group.ranks), "gloo")
        made[purpose] = connect(make, group.size, "gloo")
    return Group(made[purpose], name=f"{group.name}.{purpose}")


def grid_groups(group: Group, rows: int) -> tuple[Group, Group]:
    """Collective over `group`. This rank's column and row, when that is cut into `rows` runs."""
    parent, names = group.process_group, [f"replicas of {rows}", f"shards of {rows}"]
    assert parent is not None
    made = _made.setdefault(parent, {})
    if names[0] not in made:
        width = group.size // rows
        row, column = divmod(group.rank, width)
        lines = group.ranks[column::width], group.ranks[row * width : (row + 1) * width]
        backend = "gloo" if set(group._backends.values()) == {"gloo"} else dist.get_backend_config(parent)
        for name, line in zip(names, lines, strict=True):
            make = partial(_torch.new_subgroup, parent, f"{group._key}:{name}:{line[0]}", list(line), backend)
            made[name] = connect(make, len(line), backend)
    return Group(made[names[0]], name=f"{group.name}.replicas"), Group(made[names[1]], name=group.name)


def destroy(process_group: dist.ProcessGroup) -> None:
    """Destroy a group, and its side channels with it."""
    for side in _made.pop(process_group, {}).values():
        destroy(side)
    dist.destroy_process_group(process_group)
