"""A second channel among the ranks of a group, for traffic that must not queue behind the group's own."""

from __future__ import annotations

from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from parallel_core import gloo_threads
from parallel_core.group import Group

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
        # `new_group` needs every rank of the job or, with local synchronisation, members that have all made
        # equally many groups. A name that follows from the parent's needs neither.
        with gloo_threads.patient("gloo"):
            made[purpose], _ = c10d._new_process_group_helper(
                group.size,
                group.rank,
                list(group.ranks),
                "gloo",
                parent.get_group_store(),
                f"{group._key}:{purpose}",  # type: ignore[arg-type]
                timeout=_timeout(parent),
            )
        c10d._world.pg_group_ranks[made[purpose]] = {rank: index for index, rank in enumerate(group.ranks)}
    return Group(made[purpose], name=f"{group.name}.{purpose}")


def destroy(process_group: dist.ProcessGroup) -> None:
    """Destroy a group, and its side channels with it."""
    for side in _made.pop(process_group, {}).values():
        destroy(side)
    dist.destroy_process_group(process_group)


def _timeout(parent: dist.ProcessGroup) -> timedelta:
    device: torch.device = parent._device_types[0]
    options = getattr(parent._get_backend(device), "options", None)
    return dist.default_pg_timeout if options is None else options._timeout
