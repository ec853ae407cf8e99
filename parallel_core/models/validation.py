"""The loss on held-out data, over all the ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._devices import host_list, to_device
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.values import agreeing, vote
from parallel_core.data import Batch
from parallel_core.data.objective import IGNORED
from parallel_core.data.targets import LOSS_MASKS, masks_targets
from parallel_core.errors import InputError
from parallel_core.models.config import T5Config
from parallel_core.models.output import ModelOutput
from parallel_core.models.staged import unwrap

_END = object()
_SAME_SAMPLES = "Give the tp, cp and pp ranks of a data rank the same batches."


def validation_loss(model: nn.Module, batches: Iterable[Batch | Mapping[str, Any]]) -> float:
    """Collective. The mean cross entropy over all ranks' targets, with no auxiliary loss. Every rank gets it.

    It runs in eval mode with no gradients, at any layout, and leaves the model's mode as it was. Data ranks may have
    different numbers of batches, or none: one that has run out takes part in the others' collectives with no rows.

    Args:
        model: One from `build` or `from_pretrained`, its pipeline, or a wrapper of it.
        batches: This data rank's: a `data.Loader`, or any iterable of `data.Batch`es or of microbatches with
            `targets`. Keys that are no arguments of the model are left unread, but a `loss_mask` that hides a
            target is refused.
    """
    staged = unwrap(model)
    mesh, pipeline = staged.mesh, staged.pipeline(_loss_sum)
    keys = ("input_ids", "targets", *(["decoder_input_ids"] if isinstance(staged.config, T5Config) else []))
    no_rows = dict.fromkeys(keys, torch.zeros(0, 1, dtype=torch.int64, device="cpu"))
    loss, targets = torch.zeros(2, dtype=torch.float64, device=mesh.device)
    remaining = None
    while True:
        with agreeing(mesh.world, advice=_SAME_SAMPLES, error=InputError) as facts:
            remaining = remaining or iter(_checked(batches))
            microbatches = [] if (batch := next(remaining, _END)) is _END else _microbatches(batch)
            facts[f"how many microbatches data rank {mesh.dp.rank} has next"] = len(microbatches)
        most, more = vote([len(microbatches), batch is not _END], mesh.world, torch.int64).wait()
        if not more:
            break
        for share in pipeline.evaluate([*microbatches, *[no_rows] * (most - len(microbatches))]):
            loss = loss + to_device(share, mesh.device)
        for microbatch in microbatches if mesh.cp.rank == 0 else ():
            targets = targets + to_device((microbatch["targets"] != IGNORED).sum(), mesh.device)
    total, count = host_list(all_reduce(torch.stack([loss, targets]), mesh.dp_cp).wait())
    if not count:
        raise InputError(
            f"No rank's batches have a target other than {IGNORED}, so there is no mean. If batches is a generator, "
            "it may have been used up."
        )
    return total / count


def _loss_sum(output: ModelOutput, _: Mapping[str, Any]) -> Any:
    return output.loss_sum


def _checked(batches: Any) -> Any:
    if isinstance(batches, Mapping | Tensor) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise InputError(
            f"batches must be a list or a loader, but is a {type(batches).__name__}. Wrap it in a list."
        )
    return batches


def _microbatches(batch: Any) -> list[Any]:
    microbatches = batch.microbatches if isinstance(batch, Batch) else [batch]
    for each in microbatches:
        if not isinstance(each, Mapping) or not isinstance(each.get("targets"), Tensor):
            given = (
                f"has the keys {list(each)}" if isinstance(each, Mapping) else f"is a {type(each).__name__}"
            )
            raise InputError(f"A microbatch must be a dict with a tensor of targets, but one {given}.")
        if masks_targets(each):
            raise InputError(
                f"One of {LOSS_MASKS} hides some targets, but the loss counts all that are not {IGNORED}. Set "
                f"those to {IGNORED}."
            )
    return microbatches
