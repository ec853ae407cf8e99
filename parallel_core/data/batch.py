"""One optimizer step's data, and the way from packed results back to the samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from parallel_core._devices import to_device
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.group import Group
from parallel_core.comm.values import agreeing
from parallel_core.data.placement import Bins
from parallel_core.data.targets import LOSS_MASKS, Targets
from parallel_core.errors import ConfigError, InputError
from parallel_kernels.rows import wide_dtype


@dataclass(frozen=True)
class Placement:
    """Which samples each microbatch of each data rank has, and every sample's length."""

    samples: Bins
    lengths: list[int]


@dataclass(frozen=True)
class Batch:
    """One optimizer step's data. All but `microbatches` is equal on every rank.

    Attributes:
        microbatches: This data rank's dicts of model arguments, with `sample_ids`. A loader's are on the CPU. Values
            that are no numbers, such as strings, come as lists.
        num_tokens: The tokens of all ranks, in an encoder and a decoder together, without padding.
        num_samples: The samples of all ranks.
        step: This step's number, from 1. It counts on through later loops. From `pack`, it is 1.
        size_changes: The next step has another size, by the ramp or as a short last one. Save a checkpoint now.
        source_samples: How many of the samples each source of a `Blend` gave, in the order of the sources.
    """

    microbatches: list[dict[str, Any]]
    _counted: Targets
    num_tokens: int
    num_samples: int
    step: int
    size_changes: bool
    source_samples: tuple[int, ...]
    _packed: tuple[Placement, Group] | None = field(default=None, repr=False, compare=False, kw_only=True)

    @property
    def num_targets(self) -> int:
        """The `targets` of all ranks that are not -100, by which to divide the loss; or 1 if there are none.

        A sample without that key counts as one target. This raises if the samples define their targets in another
        way: by `labels` for each token, or by a mask such as `loss_mask`.
        """
        if self._counted.foreign:
            raise InputError(
                f"num_targets counts the targets that are not -100, but the samples have labels in their place, or "
                f"hide some by one of {LOSS_MASKS}. In the dataset, give them targets with -100 where there is none: "
                "for a causal model, input_ids[:-1] with labels[1:]. To divide by the samples, use num_samples."
            )
        return max(self._counted.total, 1)

    def unpack_tokens(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Collective over the data ranks. For every sample of a packed batch, in order, its `[tokens, ...]`.

        Args:
            results: A `[1, tokens, ...]` tensor for each of this rank's microbatches. No gradient flows back.
        """
        return self._unpack(results, per_token=True)

    def unpack_samples(self, results: Sequence[Tensor]) -> Tensor:
        """Collective over the data ranks. `[samples, ...]` for all the samples of a packed batch, in order.

        Args:
            results: A `[samples, ...]` tensor for each of this rank's microbatches. No gradient flows back.
        """
        rows = self._unpack(results, per_token=False)
        return torch.cat(rows) if rows else torch.empty(0)

    def _unpack(self, results: Sequence[Tensor], *, per_token: bool) -> list[Tensor]:
        if self._packed is None:
            raise ConfigError(
                "This batch is not packed. Get one from data.pack, or a Loader with max_tokens."
            )
        placement, group = self._packed
        sizes = placement.lengths if per_token else [1] * len(placement.lengths)
        with agreeing(group, who="The data ranks", error=InputError) as facts:
            counts = [sum(sizes[i] for i in indices) for indices in placement.samples[group.rank]]
            parts = _checked_results(results, counts, per_token)
            mine = torch.cat(parts) if parts else torch.empty(0)
            facts["the kind of result"] = f"{mine.dtype} {list(mine.shape[1:])} on {mine.device.type}"
            facts["the number of rows"] = sum(sizes)
        if not sizes:
            return []
        held = [[index for indices in bins for index in indices] for bins in placement.samples]
        totals = [sum(sizes[i] for i in indices) for indices in held]
        padded = torch.cat([mine, mine.new_zeros(max(totals) - len(mine), *mine.shape[1:])])
        shares, found = all_gather(padded, group).wait().split(len(padded)), dict[int, Tensor]()
        for indices, total, share in zip(held, totals, shares, strict=True):
            found.update(zip(indices, share[:total].split([sizes[i] for i in indices]), strict=True))
        return [found[index] for index in range(len(sizes))]


def sum_by_sample(values: Tensor, microbatch: Mapping[str, Any]) -> Tensor:
    """Sum `[1, tokens, ...]` values, such as `log_probs`, over each sample of a packed microbatch.

    The result is `[samples, ...]`, in fp32 or wider, and differentiable. It waits for no device.
    """
    if not isinstance(microbatch, Mapping) or not isinstance(microbatch.get("cu_seqlens"), Tensor):
        raise InputError(
            "The microbatch has no cu_seqlens. Pass one of data.pack, or of a Loader with max_tokens."
        )
    bounds, shape = (
        microbatch["cu_seqlens"],
        microbatch.get("input_ids", microbatch.get("inputs_embeds", values)).shape,
    )
    if values.shape[:2] != shape[:2]:
        raise InputError(
            f"values has shape {list(values.shape)}, but the microbatch's tokens have {list(shape[:2])}."
        )
    flat = values.flatten(0, 1).to(wide_dtype(values))
    if not len(flat):
        return flat
    # Unlike index_add on a GPU, this sums in a fixed order, so the tp and cp ranks get the same bits.
    return torch.segment_reduce(flat, "sum", offsets=to_device(bounds, flat.device), unsafe=True)


def _checked_results(results: Sequence[Tensor], counts: list[int], per_token: bool) -> list[Tensor]:
    """Each microbatch's result as `[count, ...]`."""
    if not isinstance(results, list | tuple) or len(results) != len(counts):
        given = (
            f"has {len(results)}" if isinstance(results, list | tuple) else f"is a {type(results).__name__}"
        )
        raise InputError(
            f"results must be a list with a tensor for each of {len(counts)} microbatches, but {given}."
        )
    for index, (result, count) in enumerate(zip(results, counts, strict=True)):
        wanted = (count,) if not per_token else (1, count) if count else (0, 1)
        if not isinstance(result, Tensor) or result.shape[: len(wanted)] != wanted:
            given = f"has shape {list(result.shape)}" if isinstance(result, Tensor) else f"is {result!r:.40}"
            raise InputError(
                f"The result of microbatch {index} needs a shape that begins with {list(wanted)}, but {given}. "
                "unpack_tokens takes values for each token, and unpack_samples for each sample."
            )
    return [result.detach().flatten(0, 1) if per_token else result.detach() for result in results]
