"""Gathers and compares small values between ranks, as JSON on the host. Nothing is pickled."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypeAlias

import torch

from parallel_core import _torch, errors
from parallel_core.comm.collectives import all_gather, all_reduce
from parallel_core.comm.group import Group, is_large
from parallel_core.comm.pending import Pending, done
from parallel_core.comm.tracing import voting

Advice: TypeAlias = str | Callable[[str, dict[int, Any]], str]
_SHORT = 512  # Bytes. Values of up to this length take one round trip, and longer ones two.
_LONG = 4096  # Bytes. Longer facts are sent only if their digests differ.


def gather_values(value: Any, group: Group) -> list[Any]:
    """Every rank's value, in rank order, after a trip through JSON."""
    text = json.dumps(value).encode()
    # A dry run has no other ranks to ask, but for its pipeline's, which are threads with a back end of their own.
    if group.size == 1 or "fake" in group._backends.values():
        return [json.loads(text) for _ in range(group.size)]
    texts = _gather_padded(text if len(text) <= _SHORT else b"#%d" % len(text), _SHORT, group)
    if lengths := [int(theirs[1:]) for theirs in texts if theirs.startswith(b"#")]:
        texts = _gather_padded(text, max(lengths), group)
    return [json.loads(theirs) for theirs in texts]


def _gather_padded(text: bytes, length: int, group: Group) -> list[bytes]:
    data = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
    with voting():
        return [row.tobytes() for row in _torch.uncounted_numpy(all_gather(data[None], group).wait())]


def vote(
    numbers: Sequence[float], group: Group, dtype: torch.dtype, op: Literal["max", "sum"] = "max"
) -> Pending[list[Any]]:
    """The largest of each number over the ranks, or its sum, in one all-reduce between the hosts."""
    if group.size == 1:
        return done(list(numbers))
    with voting():
        pending = all_reduce(torch.tensor(numbers, dtype=dtype, device="cpu"), group, op=op)
    return Pending(lambda: _torch.uncounted_tolist(pending.wait()))


@contextmanager
def agreeing(
    *groups: Group,
    who: str = "Ranks",
    advice: Advice = "Give all ranks the same.",
    error: type[Exception] = errors.CommError,
) -> Iterator[dict[str, Any]]:
    """Collective. Yield a dict to fill with facts. All ranks raise if two differ on one, or if a body raises.

    A fact is a JSON value under a phrase that names it, and is compared among the ranks that state it.

    Args:
        groups: The ranks that must agree. Several groups stand for the grid that they span.
        who: What the message calls those ranks.
        advice: The end of the message, or a function of the fact and of two differing values by global rank.
        error: The class of the error for a disagreement.
    """
    if not groups:
        yield {}
        return
    group, *others = groups
    try:
        with agreeing(*others, who=who, advice=advice, error=error) as facts:
            yield facts
        text = json.dumps(facts).encode()
    except GeneratorExit:
        raise
    except BaseException as failure:  # A rank may live on after a KeyboardInterrupt.
        _all_state(None, group)
        gather_values([type(failure).__name__, str(failure)], group)
        raise
    if message := disagreement(_gather_facts(facts, text, group), who, advice):
        raise error(message)


def disagreement(facts: Mapping[int, Mapping[str, Any]], who: str, advice: Advice) -> str | None:
    """From the facts by global rank, the message for the first on which two ranks differ. NaN equals NaN."""
    first: dict[str, tuple[int, Any]] = {}
    for rank in sorted(facts):
        for fact, value in facts[rank].items():
            other, expected = first.setdefault(fact, (rank, value))
            if value != expected and json.dumps(value) != json.dumps(expected):
                end = advice(fact, {other: expected, rank: value}) if callable(advice) else advice
                return f"{who} disagree on {fact}: rank {other} has {expected}, and rank {rank} has {value}. {end}"
    return None


def fail_together(group: Group) -> AbstractContextManager[object]:
    """If the body raises on any rank, raise on all. No rank may be left waiting in a collective of the body."""
    return agreeing(group)


def _all_state(text: bytes | None, group: Group) -> bool:
    """Whether two numbers have shown that all ranks have this text. A rank that has failed passes `None`.

    A small group does not ask, since its gather costs no more than the asking.
    """
    if not is_large(group.size) or group._simulated:
        return False
    digest = int.from_bytes(hashlib.sha256(text or b"").digest()[:7])
    bounds = [2**62] * 2 if text is None else [digest, -digest]
    return vote(bounds, group, torch.int64).wait() == bounds


def _gather_facts(facts: dict[str, Any], text: bytes, group: Group) -> dict[int, dict[str, Any]]:
    """The facts by global rank, or none if all are equal. It raises what another rank reports in their place."""
    if _all_state(text, group):
        return {}
    reports = gather_values(facts if len(text) <= _LONG else hashlib.sha256(text).hexdigest(), group)
    for rank, report in zip(group.ranks, reports, strict=True):
        if isinstance(report, list):
            kind, message = report
            if kind in errors.__all__:
                raise getattr(errors, kind)(f"On rank {rank}: {message}")
            raise errors.CommError(f"Rank {rank} raised {kind}: {message}")
    if all(report == reports[0] for report in reports):
        return {}
    if any(isinstance(report, str) for report in reports):
        reports = gather_values(facts, group)
    return dict(zip(group.ranks, reports, strict=True))
