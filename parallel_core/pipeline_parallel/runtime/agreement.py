"""The meeting before a run, at which ranks that would hang each other raise instead."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from parallel_core._weights.logical import held_tensors
from parallel_core.comm.group import Group
from parallel_core.comm.side_groups import side_group
from parallel_core.comm.values import gather_values
from parallel_core.errors import CommError
from parallel_core.pipeline_parallel.runtime.boundary import Layout
from parallel_core.pipeline_parallel.runtime.mailbox import Place

COUNT = "the number of microbatches"


def claim_facts(claims: Mapping[Place, Layout]) -> dict[str, str]:
    """A checksum for each boundary. Its ends work the shapes out apart, and NCCL does not compare sizes."""
    sums: dict[int, int] = {}
    for (stage, _), layout in sorted(claims.items()):
        sums[stage] = zlib.crc32(repr(layout).encode(), sums.get(stage, 0))
    return {f"what shapes= declares for stage {stage}": f"checksum {crc:08x}" for stage, crc in sums.items()}


def expert_groups(module: nn.Module) -> list[Group]:
    """Host channels to the ranks that the module's experts are spread over, which may be other data ranks."""
    records = [entry.declared for entry in held_tensors(module) if entry.sharding.expert]
    groups = dict.fromkeys(group for record in records for group in record.split_over if group.size > 1)
    return [side_group(group, "counts") for group in groups]


def require_same_count(count: int, groups: Sequence[Group]) -> None:
    """Collective. Each microbatch exchanges tokens with these ranks, so they must all run as many."""
    known = {str(groups[0].ranks[groups[0].rank]): count} if groups else {}
    for group in groups:
        known = {rank: n for theirs in gather_values(known, group) for rank, n in theirs.items()}
    if len(set(known.values())) > 1:
        most, fewest = (pick(known, key=known.__getitem__) for pick in (max, min))
        raise CommError(
            f"Ranks that share experts disagree on {COUNT}: rank {most} has {known[most]}, and rank {fewest} has "
            f"{known[fewest]}. Fill up with microbatches of no rows, as data.Loader does."
        )


@contextmanager
def agreeing(group: Group, placement: Sequence[int] = ()) -> Iterator[dict[str, Any]]:
    """Yield a dict to fill with facts. All ranks raise if two state one differently, or if a body raises."""
    facts: dict[str, Any] = {}
    try:
        yield facts
    except Exception as error:
        gather_values(f"{type(error).__name__}: {error}", group)
        raise
    everyone = gather_values(facts, group)
    for rank, theirs in zip(group.ranks, everyone, strict=True):
        if isinstance(theirs, str):
            raise CommError(f"Rank {rank} raised {theirs}")
    first: dict[str, int] = {}
    for index, theirs in enumerate(everyone):
        for fact, value in theirs.items():
            other = first.setdefault(fact, index)
            if value == (expected := everyone[other][fact]):
                continue
            message = (
                f"The pipeline's ranks disagree on {fact}: rank {group.ranks[other]} has {expected}, and rank "
                f"{group.ranks[index]} has {value}."
            )
            if fact == COUNT:
                fewest, short = min((value, index), (expected, other))
                message += f" Stage {placement.index(short)}, on rank {group.ranks[short]}, would never run"
                message += f" microbatch {fewest}."
            raise CommError(f"{message} Give all ranks the same.")
