"""Copies the weights of a model into another layout of it, on the same ranks or on others."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from parallel_core import _devices as devices
from parallel_core import _torch
from parallel_core._geometry.regions import Region
from parallel_core._geometry.resharding import Link, Pattern, Piece, route
from parallel_core._weights.inventory import Inventory, match, refuse_differences
from parallel_core._weights.ranges import require_range
from parallel_core.comm.coordinator import announce, to_root
from parallel_core.comm.group import Group, GroupLike, job_group
from parallel_core.comm.pending import dtype_named
from parallel_core.comm.point_to_point import exchange, warm_up
from parallel_core.comm.values import agreeing, fail_together, gather_values
from parallel_core.errors import ConfigError, LayoutError

# A copy between devices may need temporaries of twice a round's size.
_ROUND_BYTES = 64 << 20
_KEPT_PLANS = 8
# The ranks of a group make the same calls on it, so all of them find a plan here or none does.
_plans: WeakKeyDictionary[Any, dict[str, _Plan]] = WeakKeyDictionary()


def copy_weights(
    source: nn.Module | None,
    target: nn.Module | None,
    *,
    trainable_only: bool = False,
    among: GroupLike = None,
) -> None:
    """Collective over the job. Give `target` the parameters and persistent buffers of `source`, at any two layouts.

    Each part goes straight to the ranks that need it and lack it, in rounds of 64 MiB. The values are exact, or
    rounded as by `Tensor.to` where the floating-point types differ. If the models differ, every rank raises and
    nothing is written.

    Args:
        source: This rank's part of the model to read, also in a wrapper or as its `Pipeline`; `None` if it has none.
        target: Its part of the model to write, in place, or `None`. Ranks may pass parts of several such models.
        trainable_only: Leave out the parameters that are frozen in the source, such as the base of an adapter. The
            target must have their values already.
        among: The ranks that make this call, such as `mesh.world`, if they are not the whole job.
    """
    group = job_group() if among is None else Group.of(among)
    with agreeing(group, error=ConfigError) as facts:
        facts["trainable_only"] = bool(trainable_only)
        reading, writing = Inventory("source", source), Inventory("target", target)
        text = f"{json.dumps(reading.record)}\n{json.dumps(writing.record)}"
    on_device = any(tensor.device != devices.HOST for tensor in (*reading.tensors, *writing.tensors))
    digest = _digest(text, reading.partners, reading.mesh_ranks, writing.partners)
    mine = {"source": source is not None, "target": target is not None, "on_device": on_device}
    everyones = gather_values({**mine, "digest": digest}, group)

    plans = {} if group.process_group is None else _plans.setdefault(group.process_group, {})
    if (key := _digest(everyones, bool(trainable_only), _ROUND_BYTES)) not in plans:
        with fail_together(group):
            _check_callers(reading, writing, everyones, group)
        over_nccl = "nccl" in group._backends.values() and any(theirs["on_device"] for theirs in everyones)
        device = devices.default_device() if over_nccl else devices.HOST
        plans[key] = _make_plan(text, writing, group, device, trainable_only=trainable_only)
    plans[key] = plan = plans.pop(key)
    for oldest in list(plans)[:-_KEPT_PLANS]:
        del plans[oldest]

    with fail_together(group):
        plan.require_range(reading)
        staging = torch.empty(plan.staging_bytes, dtype=torch.uint8, device=plan.device)
    plan.run(reading, writing, staging, group)
    # Caches of casts and of checksums go by the version, which a write to a DTensor's local part leaves alone.
    torch.autograd.graph.increment_version(writing.tensors)


def _digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode())


def _check_callers(reading: Inventory, writing: Inventory, everyones: list[Any], group: Group) -> None:
    for role, model in (("source", reading), ("target", writing)):
        passing = {rank for rank, theirs in zip(group.ranks, everyones, strict=True) if theirs[role]}
        if not passing:
            raise ConfigError(f"{role} is None on every rank. Pass it on the ranks that have a part of it.")
        if absent := sorted(model.partners - passing):
            raise LayoutError(
                f"The {role} also lies on ranks {absent[:8]}, which do not pass it. Call copy_weights with it there."
            )
        if model is reading and model.mesh_ranks and (others := sorted(passing - model.mesh_ranks)):
            raise LayoutError(
                f"Ranks {others[:8]} pass a source but are outside its mesh, so two models would be mixed. Pass "
                "None there. For a separate copy within each mesh, pass among=mesh.world."
            )


def _make_plan(
    text: str, writing: Inventory, group: Group, device: torch.device, *, trainable_only: bool
) -> _Plan:
    reports, matched = to_root(text, group), ""
    with fail_together(group):
        if group.rank == 0:
            pairs = (report.partition("\n")[::2] for report in reports)
            matched = json.dumps(match(pairs, trainable_only=trainable_only))
    table = json.loads(announce(matched, group))
    with fail_together(group):
        refuse_differences(list(writing.config_changes(table["configs"])))
        plan = _Plan(table, group, device)
    warm_up(group, device)
    return plan


class _Plan:
    """This rank's routes. It holds no tensor, so it serves any two models with these layouts."""

    def __init__(self, table: dict[str, Any], group: Group, device: torch.device) -> None:
        self.device = device
        self._names: list[tuple[str, str]] = []
        self._dtypes: list[torch.dtype] = []
        self._converted: dict[str, torch.dtype] = {}
        patterns = []
        for names, (had, wanted), *sides in table["patterns"]:
            # A tensor travels in the narrower type, and is converted at one end.
            dtype = min(dtype_named(wanted), dtype_named(had), key=lambda dtype: dtype.itemsize)
            sources, targets = ([(Region(tuple(a), tuple(n)), at) for a, n, at in rows] for rows in sides)
            numbers = range(len(self._names), len(self._names) + len(names))
            patterns.append(Pattern(numbers, dtype.itemsize, sources, targets))
            self._names += names
            self._dtypes += [dtype] * len(names)
            self._converted |= {origin: dtype for origin, _ in names if dtype != dtype_named(had)}
        self._routes = routes = route(patterns, table["sets"], group.rank, group.size, limit=_ROUND_BYTES)
        self.staging_bytes = sum(link.message_bytes(routes.rounds) for link in routes.sends + routes.receives)

    def require_range(self, reading: Inventory) -> None:
        for (name, _), (box, local) in reading.boxes.items():
            if name in self._converted:
                require_range(name, box.view(local), self._converted[name])

    def run(self, reading: Inventory, writing: Inventory, staging: Tensor, group: Group) -> None:
        def read(piece: Piece) -> Tensor:
            box, local = reading.boxes[self._names[piece.tensor][0], piece.source]
            return box.view(local)[piece.part.within(piece.source)]

        def written(piece: Piece) -> Tensor:
            box, local = writing.boxes[self._names[piece.tensor][1], piece.target]
            return box.view(local)[piece.part.within(piece.target)]

        routes = self._routes
        for link in routes.local:
            for pieces in link.messages(_ROUND_BYTES // 4):  # The other end may be four times as wide.
                _copy((written(piece), read(piece)) for piece in pieces)

        links = routes.sends + routes.receives
        slots = staging.split([link.message_bytes(routes.rounds) for link in links]) if links else ()
        channels = [_Channel(link, slot, self._dtypes) for link, slot in zip(links, slots, strict=True)]
        outgoing, incoming = channels[: len(routes.sends)], channels[len(routes.sends) :]
        for _ in range(routes.rounds):
            outgoing, incoming = ([each for each in side if each.advance()] for side in (outgoing, incoming))
            _copy((staged, read(piece)) for each in outgoing for piece, staged in each.pieces)
            sends, receives = ([(each.message, each.peer) for each in side] for side in (outgoing, incoming))
            exchange(sends, receives, group).wait()
            _copy((written(piece), staged) for each in incoming for piece, staged in each.pieces)


class _Channel:
    """The messages of one link, which take turns in one slot of the staging buffer.

    Attributes:
        message: The present one's bytes.
        pieces: Its pieces, each with its view of those bytes.
    """

    def __init__(self, link: Link, slot: Tensor, dtypes: list[torch.dtype]) -> None:
        self.peer, self._slot, self._dtypes = link.peer, slot, dtypes
        self._messages = link.messages(len(slot))

    def advance(self) -> bool:
        """Go on to the next message, if there is one."""
        self.pieces: list[tuple[Piece, Tensor]] = []
        at = 0
        for piece in next(self._messages, ()):
            dtype = self._dtypes[piece.tensor]
            start, at = at, at + piece.part.numel * dtype.itemsize
            self.pieces.append((piece, self._slot[start:at].view(dtype).view(piece.part.size)))
        self.message = self._slot[:at]
        return at > 0


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    with torch.inference_mode():  # The target may have been built in that mode.
        _torch.copy_pairs(pairs)
