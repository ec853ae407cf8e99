"""A model's stages, as the modules that a `Pipeline` runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from parallel_core._weights.dtensors import under_fsdp
from parallel_core.comm.group import Group
from parallel_core.comm.values import gather_values
from parallel_core.errors import ConfigError, InputError, LayoutError
from parallel_core.models import description
from parallel_core.models.output import SUMS, ModelOutput
from parallel_core.models.own_loss import own_loss
from parallel_core.pipeline_parallel import Pipeline, StepResult

StageState: TypeAlias = dict[str, Tensor]
LossFn: TypeAlias = Callable[[Any, Mapping[str, Any]], Tensor | Mapping[str, Any]]
_ENCODER = "input_encoder"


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


class _Parts(MutableMapping[str, "nn.Module | None"]):
    """A stage's children, looked up in the model at each use, so that it holds what it runs after any replacement.

    The last stage also gets the modules that were added to the model, such as a head on a tied model.
    Those in `own` are the stage's alone.
    """

    def __init__(self, model: Any, stage: int, own: dict[str, nn.Module]) -> None:
        self.own = nn.ModuleDict(own)
        self.model, self.last = model, stage == len(model._cut) - 1
        self.planned = {path.replace(".", "_"): path for path in model._parts(stage)}
        self.known = {path.partition(".")[0] for unit in model._units for path in unit}

    def paths(self) -> dict[str, str]:
        children = self.model._modules.items() if self.last else ()
        added = {name: name for name, child in children if child is not None and name not in self.known}
        return {name: name for name in self.own} | self.planned | added

    def _place(self, name: str) -> tuple[nn.Module, str]:
        if name in self.own:
            return self.own, name
        parent, _, child = (self.planned.get(name) or self.paths()[name]).rpartition(".")
        return self.model.get_submodule(parent), child

    def __getitem__(self, name: str) -> nn.Module | None:
        parent, child = self._place(name)
        return parent._modules.get(child)

    def __setitem__(self, name: str, module: nn.Module | None) -> None:
        parent, child = self._place(name) if name in self.planned or name in self.own else (self.model, name)
        parent.add_module(child, module)

    def __delitem__(self, name: str) -> None:
        delattr(*self._place(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths())

    def __len__(self) -> int:
        return len(self.paths())


class StageModule(nn.Module):
    """Some of a model's units, with the modules that they use under the model's own logical names."""

    def __init__(self, model: Any, stage: int, loss_fn: LossFn | None, encoder: nn.Module | None) -> None:
        super().__init__()
        self.units, self.last = model._cut[stage], stage == len(model._cut) - 1
        self.keywords = inspect.signature(model.forward).parameters.keys() - {"self", "_stage"}
        self.takes_any_keys = loss_fn is not None or encoder is not None
        own = {_ENCODER: encoder} if encoder is not None and stage == 0 else {}
        # The model is not a child: the other stages' layers are no part of this one.
        vars(self).update(model=model, loss_fn=loss_fn, _modules=_Parts(model, stage, own))
        if self.last:
            for name in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
                vars(self)[name] = vars(model)[name]

    def logical_names(self) -> dict[str, str]:
        return vars(self)["_modules"].paths()

    def weight_roles(self) -> dict[Any, Any]:
        return vars(self)["model"].weight_roles()

    def checkpoint_config(self) -> dict[str, Any]:
        return description.checkpoint_config(self.model)

    def config_changes(self, stored: Any) -> dict[str, tuple[Any, Any]]:
        return description.config_changes(self.model, stored)

    def _handoff_changes(self, stored: Any) -> dict[str, tuple[Any, Any]]:
        return description.config_changes(self.model, stored, tunable=False)

    def forward(self, previous: StageState | None, microbatch: Mapping[str, Any]) -> Any:
        model: Any = self.model
        loss_fn: Any = self.loss_fn
        if not isinstance(microbatch, Mapping) or (
            not self.takes_any_keys and microbatch.keys() - self.keywords
        ):
            given = f"has the keys {list(microbatch)}" if isinstance(microbatch, Mapping) else "is no dict"
            public = ", ".join(sorted(name for name in self.keywords if not name.startswith("_")))
            raise InputError(
                f"A microbatch is a dict of the model's arguments ({public}), but this one {given}. Other keys need "
                "a loss_fn that reads them. In place of labels or a loss mask, give targets with -100."
            )
        arguments = {key: value for key, value in microbatch.items() if key in self.keywords}
        if (encoder := vars(self)["_modules"].own._modules.get(_ENCODER)) is not None:
            if microbatch.get("inputs_embeds") is not None:
                raise InputError(
                    "The pipeline's encoder makes the inputs_embeds. Give the microbatch input_ids."
                )
            arguments["inputs_embeds"] = encoder(model.embed(arguments.get("input_ids")), microbatch)
        if not self.units:
            return previous
        layers = range(max(self.units.start - 1, 0), self.units.stop - 1 - self.last)
        stage = Stage(layers, self.units.start == 0, self.last, previous or {})
        # This runs the model's hooks, as FSDP2's are, but not its checks, which the pipeline makes once a run.
        output = nn.Module.__call__(model, **arguments, _stage=stage)
        if not self.last:
            return output
        if loss_fn:
            return own_loss(model, loss_fn, output, microbatch)
        fields = {name: value for name, value in output._asdict().items() if value is not None}
        if not torch.is_grad_enabled():
            return fields
        if output.loss_sum is None:
            raise InputError("To train, a microbatch needs targets, or the pipeline a loss_fn.")
        metrics = {name: value for name, value in fields.items() if name in SUMS}
        return {"loss": output.loss_sum + output.aux_loss_sum, **metrics}


class ModelPipeline(Pipeline):
    """What `StagedModel.pipeline` returns. Constructing one is collective."""

    _model: Any
    _encoder: nn.Module | None
    _shared: list[str]

    def __init__(
        self, model: Any, loss_fn: LossFn | None, encoder: nn.Module | None, *, batched: bool
    ) -> None:
        if not isinstance(encoder, nn.Module | None):
            raise ConfigError(f"encoder must be an nn.Module, but is a {type(encoder).__name__}.")
        mine = model._tied()
        vars(self).update(_model=model, _own_loss=loss_fn is not None, _shared=mine, _encoder=encoder)
        super().__init__(
            {stage: StageModule(model, stage, loss_fn, encoder) for stage in model._stage_ids},
            group=model.mesh.pp,
            schedule=model._options.schedule,
            batched=batched,
            global_names=True,
            tied={name for theirs in gather_values(mine, model.mesh.pp) for name in theirs},
            device=model.mesh.device if next(model.parameters(), None) is None else None,
        )

    def step(self, microbatches: Iterable[Any], *, scale: float | Tensor = 1.0) -> StepResult:
        result = super().step(microbatches, scale=scale)
        self._model._checks.after_backward(self._model)
        return result

    def evaluate(
        self, microbatches: Iterable[Any], *, broadcast: bool = True, keep_mode: bool = False
    ) -> list[Any]:
        outputs = super().evaluate(microbatches, broadcast=broadcast, keep_mode=keep_mode)
        return outputs if self._own_loss else [ModelOutput(**fields) for fields in outputs]

    def _lockstep_groups(self) -> list[Group]:
        return [*super()._lockstep_groups(), self._model.mesh.tp, self._model.mesh.cp]

    def _check_stages(self, training: bool) -> None:
        super()._check_stages(training)
        encoder = nn.Module() if self._encoder is None else self._encoder
        unsharded = training and under_fsdp(self._model) and not under_fsdp(encoder)
        if unsharded and any(p.requires_grad for p in encoder.parameters()):
            raise ConfigError(
                "FSDP2 sums the model's gradients over the data ranks, but nothing sums the encoder's. Call "
                "fully_shard on the encoder too."
            )
        if self.group.size > 1 and training and (changed := {*self._model._tied()} ^ {*self._shared}):
            raise LayoutError(
                f"A module that several stages share was changed after the pipeline was made, in {min(changed)!r}. "
                "Call model.pipeline() again."
            )

    def _check_microbatches(self, microbatches: list[Any], training: bool) -> None:
        # `generate` compares its own arguments.
        if not any(isinstance(item, Mapping) and "_decoding" in item for item in microbatches):
            self._model._check_microbatches(microbatches, training=training)

    def _tied(self) -> Iterable[str]:
        return self._shared
