"""Which sample stands at each position of a run, and how a run goes on from a saved one."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from xxhash import xxh3_64_intdigest

from parallel_core.data.blend import Blend, Mixture, with_sources
from parallel_core.data.draws import may_draw, seed_draws
from parallel_core.data.identity import Identity, identities, may_be_same, same_sizes
from parallel_core.data.objective import sample_of
from parallel_core.data.released_cutting import with_released_cutting
from parallel_core.errors import CheckpointError

_ROUNDS = 6
_BLOCK = struct.Struct("<QQQ")
_START_ANEW = (
    "To change to other data on purpose, leave the loader out of the checkpoint's load, and pass its "
    "load_state_dict the saved state, from Checkpoint(path).values(), without its 'order'."
)


@dataclass(frozen=True)
class Cursor:
    """Where one source stands.

    Attributes:
        identity: What the source is.
        seed: That of its shuffle, if it has one. It stays with the source, wherever that moves in a blend.
        given: How many samples it has given.
        released_cutting: The run began under release 0.1, which cut documents into other samples.
    """

    identity: Identity
    seed: int | None
    given: int = 0
    released_cutting: bool = False


class Order:
    """The samples of an endless run. Each source goes on from its cursor, through epochs of its own.

    Args:
        dataset: A source or a `Blend`.
        cursors: One for each source.
        at: The position at which the cursors stand.
        seed: The loader's.
        shuffle: Whether each epoch of a source has a new order.
        dropped: The cursors of sources that have left the blend, in case they come back.
    """

    def __init__(
        self,
        dataset: Any,
        cursors: Sequence[Cursor],
        *,
        at: int = 0,
        seed: int,
        shuffle: bool,
        dropped: Sequence[Cursor] = (),
    ) -> None:
        self.dataset, self.seed, self.shuffle, self.mixture = dataset, seed, shuffle, Mixture(dataset)
        self._dropped = dropped
        # As they would have stood at position 0, under this mixture. That may be below 0.
        self.cursors = _advanced(cursors, [-count for count in self.mixture.counts(0, at)])
        self._may_draw = [may_draw(source) for source in self.mixture.sources]
        self.draws = any(self._may_draw)

    @staticmethod
    def fresh(dataset: Any, *, seed: int, shuffle: bool, in_worker: bool) -> Order:
        mixture = Mixture(dataset)
        found = zip(identities(mixture.sources, in_worker=in_worker), mixture.paths, strict=True)
        cursors = [Cursor(identity, _seed_at(path, seed) if shuffle else None) for identity, path in found]
        return Order(dataset, cursors, seed=seed, shuffle=shuffle)

    def sample(self, position: int) -> Mapping[str, Any]:
        """If `draws`, it seeds the global generators."""
        source, index, epoch = self._locate(position)
        dataset = self.mixture.sources[source]
        if self._may_draw[source]:
            seed_draws(dataset, self.seed, position)
        return sample_of(dataset, index, epoch)

    def describe(self, position: int) -> str:
        """Where a user finds the sample at this position."""
        source, index, _ = self._locate(position)
        return f"{index} of " + (f"source {source}" if len(self.cursors) > 1 else "the dataset")

    def _locate(self, position: int) -> tuple[int, int, int]:
        """The source, the index in it, and its epoch."""
        source, turn = self.mixture.locate(position)
        cursor, length = self.cursors[source], len(self.mixture.sources[source])
        epoch, index = divmod(cursor.given + turn, length)
        return source, index if cursor.seed is None else permuted(index, length, cursor.seed, epoch), epoch

    def rewound(self) -> Order:
        cursors = [replace(cursor, given=0) for cursor in self.cursors]
        return Order(self.dataset, cursors, seed=self.seed, shuffle=self.shuffle)

    def state(self, position: int) -> dict[str, Any]:
        """It has no weights: those only say whose turn comes next."""
        cursors = _advanced(self.cursors, self.mixture.counts(0, position))
        lists = {"sources": [*map(asdict, cursors)], "dropped": [*map(asdict, self._dropped)]}
        return {"seed": self.seed, "shuffle": self.shuffle, "at": position, **lists}

    def resumed(self, state: Any, position: int, *, in_worker: bool) -> Order:
        """This fresh order, with each source where `state` left it. A new source starts at its beginning."""
        try:
            if "dataset" in state:
                state = self._upgraded(state, position)
            saved, dropped = ([Cursor(**each) for each in state[key]] for key in ("sources", "dropped"))
            seed, shuffle, at = state["seed"], state["shuffle"], int(state["at"])
        except (TypeError, KeyError, ValueError) as error:
            raise CheckpointError(f"A loader's state can't have the order {state!r:.200}.") from error
        if (seed, shuffle) != (self.seed, self.shuffle):
            raise CheckpointError(
                f"The state was saved with seed={seed} and shuffle={shuffle}, but this loader has seed={self.seed} "
                f"and shuffle={self.shuffle}, so samples would be repeated or skipped. Use the same. {_START_ANEW}"
            )
        known, sources = [*saved, *dropped], self.mixture.sources
        # Each source as it is cut today and, if need be, as the release cut it.
        versions = {False: (sources, [cursor.identity for cursor in self.cursors])}
        if any(cursor.released_cutting for cursor in known):
            twins = [with_released_cutting(source) for source in sources]
            versions[True] = (twins, identities(twins, in_worker=in_worker))
        places = _match(known, len(saved), {released: found for released, (_, found) in versions.items()})
        cursors, chosen = [], []
        for source, place in enumerate(places):
            cursor = self.cursors[source] if place is None else known[place]
            datasets, found = versions[cursor.released_cutting]
            cursors.append(replace(cursor, identity=found[source]))
            chosen.append(datasets[source])
        gone = [known[place] for place in sorted(set(range(len(known))).difference(places))]
        dataset = with_sources(self.dataset, iter(chosen))
        order = Order(dataset, cursors, at=at, seed=seed, shuffle=shuffle, dropped=gone)
        if any(cursor.given < 0 for cursor in _advanced(order.cursors, order.mixture.counts(0, position))):
            raise CheckpointError(
                f"The state's samples were set back from {at:,} to {position:,}, to before its blend changed. Load "
                "an earlier state."
            )
        return order

    def _upgraded(self, state: Mapping[str, Any], position: int) -> dict[str, Any]:
        """The release saved its weights, which never changed, and no cursors or digests."""
        found: list[Identity] = []

        def stand_in(node: Mapping[str, Any]) -> Any:
            if "datasets" in node:
                return Blend([stand_in(part) for part in node["datasets"]], node["weights"])
            found.append({**node, "digest": None})
            return range(node["samples"])

        mixture, shuffle = Mixture(stand_in(state["dataset"])), state["seed"] is not None
        cursors = [
            Cursor(identity, _seed_at(path, state["seed"]) if shuffle else None, given, released_cutting=True)
            for identity, path, given in zip(found, mixture.paths, mixture.counts(0, position), strict=True)
        ]
        options = {"seed": state["seed"] if shuffle else self.seed, "shuffle": shuffle}
        return {**options, "at": position, "sources": [*map(asdict, cursors)], "dropped": []}


def permuted(index: int, count: int, seed: int, epoch: int) -> int:
    """One value of a random permutation of `range(count)`: a Feistel network, applied until it lands inside."""
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for step in range(_ROUNDS):
            left, right = right, left ^ (xxh3_64_intdigest(_BLOCK.pack(right, epoch, step), seed) & mask)
        index = (left << bits) | right
        if index < count:
            return index


def _seed_at(path: Sequence[int], seed: int) -> int:
    for index in path:
        seed = xxh3_64_intdigest(_BLOCK.pack(index, 0, _ROUNDS), seed)
    return seed


def _advanced(cursors: Sequence[Cursor], counts: Sequence[int]) -> list[Cursor]:
    return [
        replace(cursor, given=cursor.given + count) for cursor, count in zip(cursors, counts, strict=True)
    ]


def _match(known: list[Cursor], active: int, found: Mapping[bool, list[Identity]]) -> list[int | None]:
    """For each source, the place of its cursor among the `known`, or `None` if it is new.

    Args:
        known: The saved cursors.
        active: How many of them, from the first on, were in the blend. The rest had been dropped.
        found: The sources' identities, by `released_cutting`.
    """
    free, places, unproven = list(range(len(known))), list[int | None](), []
    for source in range(len(found[False])):
        places.append(None)
        for at in free:
            saved, present = known[at].identity, found[known[at].released_cutting][source]
            if may_be_same(saved, present):
                places[source] = at
                free.remove(at)
                if None in (saved["digest"], present["digest"]):
                    unproven.append(saved)
                break
    new = [each[source] for source, at in enumerate(places) if at is None for each in found.values()]
    gone = [known[at].identity for at in free if at < active]
    if new and gone:
        same_text = gone[0]["digest"] is not None and gone[0]["digest"] == new[0]["digest"]
        remedy = "objective, with the same options" if same_text else "documents, in the same order"
        raise CheckpointError(
            f"The state was saved with the source {gone[0]}, but this loader has {new[0]} instead, so samples would "
            f"be repeated or skipped. Use the same {remedy}. To replace one source of a Blend, keep the old one "
            f"at weight 0. {_START_ANEW}"
        )
    kept = [at for at in places if at is not None and at < active]
    if kept != sorted(kept):
        raise CheckpointError(
            f"The Blend has the saved sources in the order {kept!r:.80}, so each might get another's weight. Put "
            "them back in the order of the state, and change the weights instead."
        )
    if unclear := [saved for saved in unproven for other in (*new, *gone) if same_sizes(saved, other)]:
        raise CheckpointError(
            f"Several sources have the sizes {unclear[0]}, and nothing else tells which of them came or went, so "
            "samples could be repeated or skipped. Resume with the sources of the state; one that must go can have "
            "the weight 0."
        )
    return places
