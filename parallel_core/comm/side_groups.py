"""A second channel among the ranks of a group, for traffic that must not queue behind the group's own."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np
import torch.distributed as dist

from parallel_core import _torch
from parallel_core.comm import gloo_threads
from parallel_core.comm.group import Group
from parallel_core.comm.values import gather_values
from parallel_core.errors import LayoutError

_made: WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()


def side_group(group: Group, purpose: str) -> Group:
    """A gloo group for CPU tensors, with the ranks and the timeout of `group`.

    The first call for a group and purpose is collective over that group alone; later ones return the same
    channel. Its operations are ordered among themselves only, so another thread may use it.
    """
    parent = group.process_group
    if parent is None or group.size == 1 or group._simulated:
        return group
    made = _made.setdefault(parent, {})
    if purpose not in made:
        with gloo_threads.no_preemption("gloo"):
            made[purpose] = _torch.new_gloo_group(parent, f"{group._key}:{purpose}")
    return Group(made[purpose], name=f"{group.name}.{purpose}")


def grid_groups(group: Group, rows: int, world: Group) -> tuple[Group, Group]:
    """Collective over `world`. This rank's column and row, when each group of an axis is cut into `rows` runs."""
    parent, names = group.process_group, [f"replicas of {rows}", f"shards of {rows}"]
    assert parent is not None
    if world.size != dist.get_world_size():
        raise LayoutError(
            f"Hybrid sharding makes groups, which takes all {dist.get_world_size()} ranks of the job, but the mesh has "
            f"{world.size}. Use replicas=1."
        )
    made = _made.setdefault(parent, {})
    if names[0] not in made:
        firsts = gather_values(group.ranks if group.rank == 0 else None, world)
        grid = np.array([ranks for ranks in firsts if ranks]).reshape(-1, rows, group.size // rows)
        backend = "gloo" if set(group._backends.values()) == {"gloo"} else dist.get_backend_config(parent)
        for name, lines in zip(names, (grid.swapaxes(1, 2), grid), strict=True):
            with gloo_threads.no_preemption(backend):
                made[name], _ = dist.new_subgroups_by_enumeration(
                    lines.reshape(-1, lines.shape[-1]).tolist(), backend=backend
                )
    return Group(made[names[0]], name=f"{group.name}.replicas"), Group(made[names[1]], name=group.name)


def destroy(process_group: dist.ProcessGroup) -> None:
    """Destroy a group, and its side channels with it."""
    for side in _made.pop(process_group, {}).values():
        destroy(side)
    dist.destroy_process_group(process_group)
