"""A model's stages, as the modules that a `Pipeline` runs."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from parallel_core._weights.logical import held_tensors
from parallel_core.comm.values import gather_values
from parallel_core.errors import InputError
from parallel_core.models.output import ModelOutput
from parallel_core.pipeline_parallel import Pipeline

StageState: TypeAlias = dict[str, Tensor]
LossFn: TypeAlias = Callable[[Any, Mapping[str, Any]], Tensor | Mapping[str, Any]]
_PER_SAMPLE = ("logits", "log_probs", "hidden_states", "pooled", "pair_logits")


class Stage(NamedTuple):
    """The slice of a model that one call of its `forward` runs.

    Attributes:
        layers: The indices of its layers.
        first: It begins with the embedding.
        last: It ends with the head.
        inputs: What the stage before it returned: the hidden states, and whatever later stages need beside them.
    """

    layers: range
    first: bool
    last: bool
    inputs: StageState


def pipeline_of(model: Any, loss_fn: LossFn | None, *, batched: bool) -> Pipeline:
    """Collective. What `StagedModel.pipeline` returns."""
    stages = {stage: StageModule(model, stage, loss_fn) for stage in model._stage_ids}
    users = Counter(part for stage in range(len(model._cut)) for part in model._parts(stage))
    mine = [
        f"{path}.{box.name}"
        for path, module in model._modules_at(part for part in model._held if users[part] > 1).items()
        for entry in held_tensors(module)
        for box in entry.sharding.boxes
    ]
    tied = {name for theirs in gather_values(mine, model.mesh.pp) for name in theirs}
    kind = Pipeline if loss_fn else _ModelPipeline
    options: dict[str, Any] = {"schedule": model._options.schedule, "batched": batched, "tied": tied}
    if next(model.parameters(), None) is None:
        options["device"] = model.mesh.device
    return kind(stages, group=model.mesh.pp, global_names=True, **options)


class StageModule(nn.Module):
    """Some of a model's units, with the modules that they use under the model's own logical names."""

    def __init__(self, model: Any, stage: int, loss_fn: LossFn | None) -> None:
        super().__init__()
        self.__dict__["model"] = model  # Not a child: the other stages' layers are no part of this one.
        self.__dict__["loss_fn"] = loss_fn
        self.units, self.last = model._cut[stage], stage == len(model._cut) - 1
        self.keywords = inspect.signature(model.forward).parameters.keys() - {"self", "_stage"}
        self.paths = {path.replace(".", "_"): path for path in model._parts(stage)}
        for name, path in self.paths.items():
            self.add_module(name, model.get_submodule(path))

    def logical_names(self) -> dict[str, str]:
        return self.paths

    def forward(self, previous: StageState | None, microbatch: Mapping[str, Any]) -> Any:
        model: Any = self.model
        loss_fn: Any = self.loss_fn
        if not isinstance(microbatch, Mapping) or (not loss_fn and microbatch.keys() - self.keywords):
            given = f"has the keys {list(microbatch)}" if isinstance(microbatch, Mapping) else "is no dict"
            raise InputError(
                f"A microbatch is a dict of the model's arguments ({', '.join(sorted(self.keywords))}), but this "
                f"one {given}. Other keys need a loss_fn that reads them."
            )
        arguments = {key: value for key, value in microbatch.items() if key in self.keywords}
        if not self.units:
            return previous
        layers = range(max(self.units.start - 1, 0), self.units.stop - 1 - self.last)
        output = model.forward(
            **arguments, _stage=Stage(layers, self.units.start == 0, self.last, previous or {})
        )
        if not self.last:
            return output
        if loss_fn:
            return loss_fn(output, microbatch)
        fields = {name: value for name, value in output._asdict().items() if value is not None}
        if not torch.is_grad_enabled():
            return fields
        if output.loss_sum is None:
            raise InputError("To train, a microbatch needs targets, or the pipeline a loss_fn.")
        metrics = {name: value for name, value in fields.items() if name not in _PER_SAMPLE}
        return {"loss": output.loss_sum + output.aux_loss_sum, **metrics}


class _ModelPipeline(Pipeline):
    def evaluate(self, microbatches: Iterable[Any], *, broadcast: bool = False) -> list[Any]:
        return [ModelOutput(**fields) for fields in super().evaluate(microbatches, broadcast=broadcast)]
