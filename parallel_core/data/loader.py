"""Gives each data rank its microbatches, step by step."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh32_intdigest

from parallel_core import _devices as devices
from parallel_core._devices import host_list
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import GroupLike
from parallel_core.comm.values import fail_together
from parallel_core.data.collation import Arrays, emptied, join
from parallel_core.data.objective import IGNORED, check_seed
from parallel_core.data.order import identity_of, sample_at, size_of
from parallel_core.data.ramp import BatchRamp
from parallel_core.data.sampler import Sampler, Step
from parallel_core.errors import CheckpointError, ConfigError, LayoutError, require_positive
from parallel_kernels.hardware import capabilities


@dataclass(frozen=True)
class Batch:
    """One optimizer step's data. All but `microbatches` is equal on every rank.

    Attributes:
        microbatches: This data rank's dicts of model arguments, with `sample_ids`, on the CPU.
        num_targets: The `targets` of all ranks that are not -100, by which to divide the loss; or 1 if there
            are none. A sample without that key counts as one target.
        num_tokens: The tokens of all ranks, in an encoder and a decoder together, without padding.
        num_samples: The samples of all ranks.
        step: This step's number, from 1.
        size_changes: The next step has another size, by the ramp or as a short last one. Save a checkpoint now.
    """

    microbatches: list[dict[str, Tensor]]
    num_targets: int
    num_tokens: int
    num_samples: int
    step: int
    size_changes: bool


class Loader:
    """Iterates over a run's batches. The samples of each step are the same at every layout.

    Each rank builds only its own samples, and one small all-reduce on the host counts the targets. If a rank
    can't build its samples, all ranks of the group raise.

    A loop goes on from where the last one stopped, or from a loaded state. Once a loop has run to the end, the
    next repeats the same batches, as validation needs. So train for several epochs with `epochs=`, and not with
    several loops. Prefetched batches do not count as done.

    Args:
        dataset: An objective, a `Blend`, or any indexable collection of dicts of model arguments.
        group: The data ranks: `mesh.dp`.
        batch_size: The samples of a step over all ranks, or a `BatchRamp`.
        microbatch_size: As for `Sampler`.
        steps: The length of the run. Give at most one of `steps`, `samples` and `epochs`; the default is 1 epoch.
        samples: See `steps`.
        epochs: See `steps`.
        shuffle: Take each epoch in a new order.
        seed: Fixes that order.
        uneven: Allow batch sizes that dp × `microbatch_size` does not divide. Otherwise such a size raises
            `LayoutError` when its first step is due, which is after `size_changes` has asked for a checkpoint.
        trim: As for `collate`.
        workers: The processes that build batches ahead. With 0, the loop's own process builds them.
        pin_memory: By default, whether there is a GPU.

    Attributes:
        samples_done: The samples that have been handed out.
        steps_done: The batches that have been handed out.
        planned_samples: The samples of the whole run. `len()` is its steps.
    """

    samples_done: int
    steps_done: int
    planned_samples: int
    _finished: bool

    def __init__(
        self,
        dataset: Any,
        *,
        group: GroupLike,
        batch_size: int | BatchRamp,
        microbatch_size: int | None = None,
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
        check_seed(seed)
        epoch = size_of(dataset)
        self._sampler = Sampler(batch_size, microbatch_size=microbatch_size, group=group, stop=0)
        self._ramp, self._group = self._sampler._ramp, self._sampler._group
        self._steps, self._samples = steps and int(steps), int(samples or epoch * (epochs or 1))
        self._unit = 1 if uneven else self._group.size * (microbatch_size or 1)
        self._order = {"seed": int(seed) if shuffle else None, "dataset": identity_of(dataset)}
        self._batches = DataLoader(
            _Steps(dataset, int(seed) if shuffle else None, trim),
            batch_size=None,
            sampler=self._sampler,
            num_workers=workers,
            pin_memory=capabilities(devices.default_device()).gpu if pin_memory is None else pin_memory,
            generator=torch.Generator(),  # Without it, each loop draws from torch's global generator.
        )
        self._seek(0, 0)

    def __len__(self) -> int:
        return self.steps_done + self._ramp._steps_between(self.samples_done, self.planned_samples)

    def __iter__(self) -> Iterator[Batch]:
        if self._finished:
            self._seek(0, 0)
        self._warn_of_indivisible_batches()
        self._sampler._start, self._sampler._stop = self.samples_done, self.planned_samples
        built = iter(self._batches)
        for step in self._sampler:
            if step.samples.start != self.samples_done:
                raise ConfigError(
                    "The loader was moved, by a load or another loop, during this loop. Start a new one."
                )
            size = len(step.samples)
            if size % self._unit:
                raise LayoutError(self._indivisible_message(size, self.samples_done))
            microbatches, targets, tokens = self._receive(built, step)
            self.samples_done, self.steps_done = step.samples.stop, self.steps_done + 1
            following = min(self._ramp.size_at(self.samples_done), self.planned_samples - self.samples_done)
            yield Batch(
                microbatches, max(targets, 1), tokens, size, self.steps_done, following not in (0, size)
            )
        self._finished = True

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, equal on all ranks."""
        return {"samples": self.samples_done, "steps": self.steps_done, "order": self._order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, in constant time. The layout, the batch size and the length may differ."""
        if not all(isinstance(state.get(key), int) and state[key] >= 0 for key in ("samples", "steps")):
            raise CheckpointError(
                f"A loader's state has counts of samples and steps, but this is {state!r:.200}."
            )
        if state.get("order", self._order) != self._order:
            raise CheckpointError(
                f"The state was saved with {state['order']}, but this loader has {self._order}, so samples would "
                "be repeated or skipped. Use the same data and seed; or, to change them on purpose, load the "
                "state without its 'order'."
            )
        self._seek(state["samples"], state["steps"])

    def _seek(self, samples: int, steps: int) -> None:
        self.samples_done, self.steps_done, self._finished = samples, steps, False
        self.planned_samples = self._samples
        if self._steps is not None:
            self.planned_samples = self._ramp._samples_after(max(self._steps - steps, 0), start=samples)

    def _receive(self, built: Iterator[Any], step: Step) -> tuple[list[dict[str, Tensor]], int, int]:
        microbatches, counts, failure = [], [0, 0], None
        try:
            microbatches, counts = next(built)
        except Exception as error:
            failure = error
        digest = xxh32_intdigest(repr((self._order, step.samples)).encode())
        mine = torch.tensor([*counts, failure is not None, digest], device="cpu")
        targets, tokens, failures, digests = host_list(all_reduce(mine, self._group).wait())
        if digests != digest * self._group.size:
            raise ConfigError(
                f"The data ranks disagree. This one is at samples {step.samples} of {self._order}. Give all the "
                "same dataset, seed, batch size and state: the loader does the dividing."
            )
        if failures:
            with fail_together(self._group):
                if failure is not None:
                    raise failure
        return microbatches, targets, tokens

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


class _Steps(Dataset[Any]):
    """What a worker does: builds one rank's microbatches of a step, and counts their targets and tokens."""

    def __init__(self, dataset: Any, seed: int | None, trim: int | None) -> None:
        self.dataset, self.seed, self.trim = dataset, seed, trim

    def __getitem__(self, step: Step) -> tuple[list[Arrays], list[int]]:
        microbatches, targets, tokens = [], 0, 0
        for ids in step.microbatches:
            batch = join(
                [sample_at(self.dataset, at, self.seed) for at in ids or step.samples[:1]], self.trim
            )
            batch = batch if ids else emptied(batch)
            microbatches.append(batch | {"sample_ids": np.arange(ids.start, ids.stop, dtype=np.int64)})
            targets += int(np.count_nonzero(batch["targets"] != IGNORED)) if "targets" in batch else len(ids)
            for prefix in ("", "decoder_"):
                rows, mask = batch.get(f"{prefix}input_ids"), batch.get(f"{prefix}attention_mask")
                if rows is not None:
                    tokens += rows.size if mask is None or mask.ndim != 2 else int(np.count_nonzero(mask))
        return microbatches, [targets, tokens]
