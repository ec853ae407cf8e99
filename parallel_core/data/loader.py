"""Gives each data rank its microbatches, step by step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh32_intdigest

from parallel_core import _devices as devices
from parallel_core._devices import host_list
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.values import agreeing, fail_together
from parallel_core.data import workers as worker_processes
from parallel_core.data.batch import Batch, Placement
from parallel_core.data.blend import size_of
from parallel_core.data.collation import as_tensors, emptied, join
from parallel_core.data.draws import global_generators_kept
from parallel_core.data.objective import IGNORED, check_seed
from parallel_core.data.order import Order
from parallel_core.data.packing import Packer
from parallel_core.data.ragged import Ragged
from parallel_core.data.ramp import BatchRamp
from parallel_core.data.sampler import Sampler, Step
from parallel_core.data.targets import Targets, has_token_labels, masks_targets
from parallel_core.errors import (
    CheckpointError,
    ConfigError,
    InputError,
    LayoutError,
    require_bool,
    require_positive,
)
from parallel_kernels.hardware import capabilities

_MEMBER_SHIFT = 48  # The samples of a group share a position in the run, and differ in the bits above it.


class _Count(NamedTuple):
    samples: int
    steps: int


class Loader:
    """Iterates over a run's batches. The samples of each step are the same at every layout.

    Each rank builds only its own samples, or with `max_tokens` those of the whole step. One small all-reduce on the
    host counts the targets. If a rank can't build its samples, all ranks of the group raise.

    A loop goes on from where the last one stopped, or from a loaded state. Once a loop has given its last batch,
    the next is as long again, with the samples that follow: by default, the next epoch. With `shuffle=False` it
    repeats the same batches, as validation needs. Prefetched batches do not count as done.

    Args:
        dataset: An objective, a `Blend`, or any indexable collection of dicts of model arguments.
        group: The data ranks: `mesh.dp`.
        batch_size: The samples of a step over all ranks, or a `BatchRamp`.
        microbatch_size: As for `Sampler`.
        max_tokens: Take samples of any lengths, and `pack` each step into microbatches of at most so many tokens.
            The dataset's items may then be tuples of samples that stay together; each tuple counts as one sample.
        min_microbatches: As for `pack`.
        per_sample: As for `pack`.
        cost: As for `pack`.
        steps: The length of a loop. Give at most one of `steps`, `samples` and `epochs`; the default is 1 epoch.
        samples: See `steps`.
        epochs: See `steps`.
        shuffle: Take each epoch in a new order.
        seed: Fixes that order, and with a sample's id, the random numbers that your own dataset draws for it.
        uneven: Allow batch sizes that dp × `microbatch_size` does not divide. Otherwise such a size raises
            `LayoutError` when its first step is due, which is after `size_changes` has asked for a checkpoint.
        trim: As for `collate`.
        workers: The processes that build batches ahead. With 0, the loop's own process builds them. They outlive a
            SIGTERM to the whole job, so that a `pc.StopSignal` can finish its steps, and end with this process.
        pin_memory: By default, whether there is a GPU.

    Attributes:
        samples_done: The samples that have been handed out.
        steps_done: The batches that have been handed out.
        planned_samples: What `samples_done` will be at the end of this loop. `len()` is the loop's steps.
    """

    samples_done: int
    steps_done: int
    planned_samples: int
    _may_start_next_loop: (
        bool  # After a load, the loop that was saved comes first, even if nothing is left of it.
    )
    _seeks = 0

    def __init__(
        self,
        dataset: Any,
        *,
        group: GroupLike,
        batch_size: int | BatchRamp,
        microbatch_size: int | None = None,
        max_tokens: int | None = None,
        min_microbatches: int = 1,
        per_sample: Collection[str] = (),
        cost: Callable[[np.ndarray], np.ndarray] | None = None,
        steps: int | None = None,
        samples: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        uneven: bool = True,
        trim: int | None = None,
        workers: int = 0,
        pin_memory: bool | None = None,
    ) -> None:
        limits = {"steps": steps, "samples": samples, "epochs": epochs}
        given = {name: limit for name, limit in limits.items() if limit is not None}
        if len(given) > 1:
            raise ConfigError(f"Both {' and '.join(given)} set the length of the run. Give one of them.")
        require_positive(
            **given, **({} if trim is None else {"trim": trim}), **({"workers": workers} if workers else {})
        )
        if max_tokens is None and (min_microbatches != 1 or per_sample or cost):
            raise ConfigError(
                "min_microbatches, per_sample and cost are options of packing. Give max_tokens too."
            )
        if max_tokens is not None and (microbatch_size, trim, uneven) != (None, None, True):
            raise ConfigError(
                "max_tokens packs samples into rows with no padding, so microbatch_size, trim and uneven have no "
                "meaning. Leave them out."
            )
        packer = None if max_tokens is None else Packer(max_tokens, min_microbatches, per_sample, cost)
        require_bool(shuffle=shuffle, uneven=uneven, pin_memory=pin_memory or False)
        check_seed(seed)
        size_of(dataset)
        self._sampler = Sampler(batch_size, microbatch_size=microbatch_size, group=group, stop=0)
        self._ramp, self._group = self._sampler._ramp, self._sampler._group
        self._length = {name: int(limit) for name, limit in given.items()}
        self._unit = 1 if uneven else self._group.size * (microbatch_size or 1)
        self._in_worker = workers > 0
        self._fresh = Order.fresh(dataset, seed=int(seed), shuffle=bool(shuffle), in_worker=self._in_worker)
        self._steps = _Steps(self._fresh, trim, packer, self._group)
        self._batches = DataLoader(
            self._steps,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=capabilities(devices.default_device()).gpu if pin_memory is None else pin_memory,
            generator=torch.Generator(),  # Without it, each loop draws from torch's global generator.
        )
        self._seek(self._fresh, _Count(0, 0), loop_start=_Count(0, 0))

    def __len__(self) -> int:
        done = self.steps_done - self._loop_start.steps
        return done + self._ramp._steps_between(self.samples_done, self.planned_samples)

    def __iter__(self) -> Iterator[Batch]:
        if self._may_start_next_loop and self.samples_done >= self.planned_samples:
            order = self._steps.order
            start = _Count(self.samples_done, self.steps_done) if order.shuffle else _Count(0, 0)
            self._seek(order if order.shuffle else order.rewound(), start, loop_start=start)
        self._warn_of_indivisible_batches()
        self._sampler._start, self._sampler._stop = self.samples_done, self.planned_samples
        self._may_start_next_loop, self._loop_is_open, seeks = True, True, self._seeks
        try:
            yield from self._loop()
        finally:
            if seeks == self._seeks:
                self._loop_is_open = False

    def state_dict(self) -> dict[str, Any]:
        """A few plain values for each source, equal on all ranks."""
        ended = (
            self._may_start_next_loop and not self._loop_is_open and self.samples_done >= self.planned_samples
        )
        return {
            "samples": self.samples_done,
            "steps": self.steps_done,
            "loop": {**self._loop_start._asdict(), "ended": ended and self._loops_again()},
            "order": self._steps.order.state(self.samples_done),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, in a time that does not depend on it.

        The layout, the batch size, the length and a blend's weights may differ, and sources may have been added
        or dropped. Each source goes on where it was.
        """
        done = _count_in(state)
        loop = state.get("loop", {"samples": 0, "steps": 0})
        order = self._fresh
        if "order" in state:
            order = order.resumed(state["order"], done.samples, in_worker=self._in_worker)
        self._seek(order, done, loop_start=_count_in(loop))
        self._may_start_next_loop = bool(loop.get("ended")) and self._loops_again()

    def _loops_again(self) -> bool:
        """A first loop of a given length is the whole run, so a finished job that is started again trains no more."""
        return not self._length or self._loop_start.samples > 0

    def _seek(self, order: Order, done: _Count, *, loop_start: _Count) -> None:
        self._steps.order, self._loop_start = order, loop_start
        self.samples_done, self.steps_done = done
        self._may_start_next_loop = self._loop_is_open = False
        self._seeks += 1
        if "steps" in self._length:
            left = max(loop_start.steps + self._length["steps"] - done.steps, 0)
            self.planned_samples = self._ramp._samples_after(left, start=done.samples)
        else:
            samples = self._length.get("samples", len(order.dataset) * self._length.get("epochs", 1))
            self.planned_samples = loop_start.samples + samples

    def _loop(self) -> Iterator[Batch]:
        seeks, mixture, facts = self._seeks, self._steps.order.mixture, self._facts()
        if not len(self._sampler):
            self._vote(facts, [0, 0, 0], None)  # A rank whose loop is not empty would wait for ever.
            return
        ahead = worker_processes.start(self._batches)
        for step in self._sampler:
            if step.samples.start != self.samples_done or seeks != self._seeks:
                raise ConfigError(
                    "The loader was moved, by a load or another loop, during this loop. Start a new one."
                )
            built, failure = _Built([], [0, 0, 0], {}), None
            try:
                built = next(ahead)
            except Exception as error:
                failure = error
            *targets, tokens = self._vote(facts | built.facts, built.counts, failure)
            facts, size = {}, len(step.samples)
            if size % self._unit:
                raise LayoutError(self._indivisible_message(size, self.samples_done))
            self.samples_done, self.steps_done = step.samples.stop, self.steps_done + 1
            following = min(self._ramp.size_at(self.samples_done), self.planned_samples - self.samples_done)
            sources = tuple(mixture.counts(step.samples.start, step.samples.stop))
            changes = following not in (0, size)
            packed = None if built.placement is None else (built.placement, self._group)
            yield Batch(
                built.microbatches,
                Targets(*targets),
                tokens,
                size,
                self.steps_done,
                changes,
                sources,
                _packed=packed,
            )

    def _facts(self) -> dict[str, Any]:
        """What the data ranks compare at the start of a loop."""
        if self._group.size == 1:
            return {}
        order = self._steps.order
        facts: dict[str, Any] = {"seed and shuffle": [order.seed, order.shuffle]}
        for source, cursor in enumerate(order.cursors):
            facts[f"source {source}"] = cursor.identity | {"digest": None}
            if cursor.identity["digest"] is not None:
                facts[f"the content of source {source}"] = cursor.identity["digest"]
            facts[f"the cursor of source {source}"] = [cursor.given, cursor.seed, cursor.released_cutting]
        microbatch = self._sampler._microbatch_size
        return facts | {
            "the number of sources": len(order.cursors),
            "the digest of the blend's weights": order.mixture.digest(),
            "the samples at which the loop ends": self.planned_samples,
            "batch_size": repr(self._ramp),
            "the options of packing": self._steps.packer and self._steps.packer.facts(),
            "microbatch_size": microbatch and int(microbatch),
            "the multiple that uneven=False asks for": int(self._unit),
        }

    def _vote(self, facts: dict[str, Any], counts: list[int], failure: Exception | None) -> list[int]:
        """Sum the counts over the data ranks. All raise if one has failed, or has other facts."""
        facts = facts | {"the samples and steps done": [self.samples_done, self.steps_done]}
        digest = xxh32_intdigest(repr(facts).encode())
        mine = torch.tensor([*counts, failure is not None, digest], device="cpu")
        *sums, failures, digests = host_list(all_reduce(mine, self._group).wait())
        if digests != digest * self._group.size:
            advice = "Give all the same dataset, options and state: the loader does the dividing."
            with agreeing(self._group, who="The data ranks", advice=advice, error=ConfigError) as stated:
                stated |= facts
        if failures:
            with fail_together(self._group):
                if failure is not None:
                    raise failure
        return sums

    def _warn_of_indivisible_batches(self) -> None:
        for first, full, steps in self._ramp._stages(self.samples_done, self.planned_samples):
            for start in (first, first + (steps - 1) * full):  # The run's last step may be short.
                if (size := min(full, self.planned_samples - start)) % self._unit:
                    if start > self.samples_done:
                        warnings.warn(
                            f"This run will stop early. {self._indivisible_message(size, start)}",
                            stacklevel=3,
                        )
                    return

    def _indivisible_message(self, size: int, samples: int) -> str:
        return (
            f"After {samples:,} samples the batch has {size}, which dp × microbatch_size = {self._unit} does not "
            "divide. Resume there at a layout that divides it, or with uneven=True."
        )


def _count_in(state: Any) -> _Count:
    counts = [state.get(key) if isinstance(state, Mapping) else None for key in _Count._fields]
    if not all(isinstance(count, int) and count >= 0 for count in counts):
        raise CheckpointError(
            f"A loader's state has counts of samples and steps, but this is {state!r:.200}."
        )
    return _Count._make(counts)


class _Built(NamedTuple):
    """One rank's part of a step.

    Attributes:
        counts: What it adds to the fields of `Targets`, and to the tokens.
        facts: What must be equal on all data ranks.
    """

    microbatches: list[dict[str, Any]]
    counts: list[int]
    facts: dict[str, Any]
    placement: Placement | None = None


class _Steps(Dataset[_Built]):
    """What a worker does: builds one rank's microbatches of a step, and counts their targets and tokens."""

    def __init__(self, order: Order, trim: int | None, packer: Packer | None, group: Group) -> None:
        self.order = order
        self.trim = trim
        self.packer = packer
        self.ranks = group.size
        self.rank = group.rank

    def __getitem__(self, step: Step) -> _Built:
        with global_generators_kept() if self.order.draws else nullcontext():
            return self._stack(step) if self.packer is None else self._pack(step, self.packer)

    def _stack(self, step: Step) -> _Built:
        microbatches, targets, foreign, tokens = [], 0, 0, 0
        for ids in step.microbatches:
            samples = [self.order.sample(at) for at in ids or step.samples[:1]]
            batch = join(samples, self.trim)
            _refuse_own_ids(batch)
            batch = batch if ids else emptied(batch)
            microbatches.append(
                as_tensors(batch | {"sample_ids": np.arange(ids.start, ids.stop, dtype=np.int64)})
            )
            targets += int(np.count_nonzero(batch["targets"] != IGNORED)) if "targets" in batch else len(ids)
            foreign += has_token_labels(samples[0]) or masks_targets(batch)
            for prefix in ("", "decoder_"):
                rows, mask = batch.get(f"{prefix}input_ids"), batch.get(f"{prefix}attention_mask")
                if rows is not None:
                    tokens += rows.size if mask is None or mask.ndim != 2 else int(np.count_nonzero(mask))
        return _Built(microbatches, [targets, foreign, tokens], {})

    def _pack(self, step: Step, packer: Packer) -> _Built:
        """Every rank reads the whole step: the lengths decide the shares, and a worker can't ask other ranks."""
        items = [self.order.sample(at) for at in step.samples]
        ragged = Ragged(items, packer.per_sample, origin=lambda item: self.order.describe(step.samples[item]))
        packed = packer.pack(ragged, self.ranks, self.rank)
        sizes = np.diff(ragged.bounds).tolist()
        ids = [
            at + (member << _MEMBER_SHIFT)
            for at, size in zip(step.samples, sizes, strict=True)
            for member in range(size)
        ]
        for microbatch, indices in zip(packed.microbatches, packed.placement.samples[self.rank], strict=True):
            _refuse_own_ids(microbatch)
            microbatch["sample_ids"] = torch.tensor(
                [ids[i] for i in indices], dtype=torch.int64, device="cpu"
            )
        counts = [0, 0, 0] if self.rank else list(packed.counts)
        return _Built(packed.microbatches, counts, packed.facts, packed.placement)


def _refuse_own_ids(microbatch: Mapping[str, Any]) -> None:
    if "sample_ids" in microbatch:
        raise InputError(
            "The samples have sample_ids, but a loader sets those to their positions in the run, so that dropout "
            "differs between epochs. Give your own ids another key."
        )


def _unchanged(built: Any) -> Any:
    """torch's default would convert the arrays and tuples within a user's own objects."""
    return built
