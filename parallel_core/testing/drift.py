"""Finds copies of a tensor that are no longer the same."""

from __future__ import annotations

import hashlib

from torch import nn

from parallel_core._weights.logical import held_tensors, spread_groups
from parallel_core._weights.state import summarize
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.pending import as_bytes
from parallel_core.comm.values import gather_values


def assert_copies_equal(module: nn.Module, *, mesh: Mesh | None) -> None:
    """Collective. Check that all copies of each parameter and persistent buffer agree, bit for bit.

    Copies are the ranks' boxes that have the same name and place: on data ranks, replicated over tp, or tied
    across pipeline stages. They drift when a gradient misses a reduction. Only digests are sent.

    Raises:
        AssertionError: On every rank, naming each logical tensor that has drifted and the ranks that agree.
    """
    mesh = check_mesh(mesh)
    # Unless the module says that it is spread over stages, each has names of its own.
    stage = 0 if spread_groups(module) else mesh.pp.rank
    mine = [
        [stage, box.name, str((box.start, box.size)), hashlib.sha256(values.numpy().data).hexdigest()[:16]]
        for held in held_tensors(module)
        if held.persistent
        for box in held.sharding.boxes
        for values in [as_bytes(box.view(held.local).cpu().contiguous())]
    ]
    versions: dict[tuple[int, str, str], dict[str, list[int]]] = {}
    for rank, theirs in zip(mesh.world.ranks, gather_values(mine, mesh.world), strict=True):
        for stage, name, place, digest in theirs:
            versions.setdefault((stage, name, place), {}).setdefault(digest, []).append(rank)
    drifted = [
        f"{name} differs between ranks {' and '.join(map(str, camps.values()))}"
        for (_, name, _), camps in versions.items()
        if len(camps) > 1
    ]
    if drifted:
        raise AssertionError(f"Copies have drifted apart: {summarize(drifted)}.")
