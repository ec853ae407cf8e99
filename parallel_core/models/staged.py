"""What the models share: each is an embedding, layers and a head, of which a pipeline stage runs a slice."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import fields
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.linear import native_settings
from parallel_core._devices import to_device
from parallel_core._weights.drift import ModelChecks
from parallel_core._weights.dtensors import compute_device, is_dtensor
from parallel_core._weights.logical import held_tensors
from parallel_core._weights.sharding import Role
from parallel_core._weights.undeclared import Region
from parallel_core._weights.wrappers import refuse_rank_zero_save
from parallel_core.comm.differentiable import gather_tokens, scatter_tokens
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together
from parallel_core.errors import ConfigError
from parallel_core.models import description
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.cutting import cut
from parallel_core.models.output import ModelOutput
from parallel_core.models.output_layer import OutputLayer
from parallel_core.models.replaced import embedded
from parallel_core.models.stages import LossFn, ModelPipeline, Stage, StageModule
from parallel_core.models.tokens import Tokens
from parallel_core.models.whole_outputs import enter_model, leave_model
from parallel_core.pipeline_parallel import Pipeline
from parallel_core.pipeline_parallel.schedules.named import placement_of
from parallel_core.transformer import Block


class StagedModel(nn.Module):
    """The base of the models: it holds this rank's stages.

    Attributes:
        mesh: The layout.
        special_tokens: A pretrained model's `eos_token_id`, `pad_token_id` and `decoder_start_token_id`, where
            it names them. They are `generate`'s defaults.
        stage_layers: How many layers each stage of the pipeline has.
    """

    if TYPE_CHECKING:  # Children are added by name.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, config: Any, options: BuildOptions, units: Sequence[tuple[str, ...]]) -> None:
        """`units` has the paths of the modules that the embedding, each layer and the head use.

        A module that several stages use is tied between them.
        """
        super().__init__()
        self.config, self.mesh, self._options, self._units = config, options.mesh, options, tuple(units)
        self.special_tokens: dict[str, Any] = {}
        self._source_files: dict[str, Mapping[str, Any]] = {}  # The JSON that it came from, to save again.
        self._equalized: set[str] = set()  # The tied tensors whose copies `generate` has made equal.
        placement = placement_of(options.schedule, self.mesh.pp.size, options.chunks)
        costs = self._costs(self._plain_layers()) if len(placement) > 1 else [1.0] * len(units)
        self._cut = cut(costs, placement, options.stage_layers)
        self._stage_ids = [stage for stage, rank in enumerate(placement) if rank == self.mesh.pp.rank]
        self._held = {part for stage in self._stage_ids for part in self._parts(stage)}
        self.stage_layers = [len(set(span) - {0, len(units) - 1}) for span in self._cut]
        self._region = Region(self.mesh.tp, options.shards > 1)
        self._checks = ModelChecks(self.mesh, _setup_facts(config, options, self._cut))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config" and value is not None:
            raise ConfigError(
                "Neither generate nor an export reads model.generation_config. Pass its settings to generate, or "
                "write them to the folder's generation_config.json."
            )
        super().__setattr__(name, value)

    @partial(_torch.run_eagerly, callees=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not in `forward`: the checks must run under `torch.compile(model)` too, and before FSDP2 gathers weights.
        if not torch.compiler.is_compiling():
            self._check_call(args, kwargs)
        output = super().__call__(*args, **kwargs)
        split = self.mesh.cp.size > 1 and isinstance(output, ModelOutput)
        return leave_model(self, output) if split else output

    def embed(self, input_ids: Tensor) -> Tensor:
        """Collective over tp. The `inputs_embeds` of these ids: `[batch, seq, hidden]`, whole on every rank."""
        if self.embedding is None:
            raise ConfigError(
                "This rank's stages hold no embedding. Give model.pipeline() an encoder, which gets the embeddings."
            )
        if any(map(is_dtensor, self.embedding.parameters())) and not hasattr(self.embedding, "unshard"):
            raise ConfigError(
                "FSDP2 gathers the embedding only while the model runs. Give model.pipeline() an encoder, which "
                "gets the embeddings."
            )
        tokens = Tokens(input_ids, shards=self._options.shards, device=self._weights_device())

        def look_up() -> Tensor:
            return tokens.unflatten(gather_tokens(self._look_up(tokens.ids), self._options.token_group))

        plain = self._region.has_undeclared(self.embedding)
        return self._region.run(self.embedding, look_up, gives_whole=True) if plain else look_up()

    def spread_over(self) -> tuple[Group, ...]:
        """Pipeline ranks hold different layers."""
        return (self.mesh.pp,)

    def weight_roles(self) -> dict[nn.Module | None, Role]:
        """Whatever module stands in the place of a head has that role."""
        return {self._modules.get(name): "head" for name in ("head", "pair_head", "value_head")}

    def checkpoint_config(self) -> dict[str, Any]:
        """What a checkpoint records beside the weights, and `from_checkpoint` builds the model from."""
        return description.checkpoint_config(self)

    def config_changes(self, stored: Any) -> dict[str, tuple[Any, Any]]:
        """The fields in which this model can't take the weights of one whose `checkpoint_config()` was `stored`."""
        return description.config_changes(self, stored)

    def flops(self, batch_size: int, length: float, *, decoder_length: float | None = None) -> int:
        """The FLOPs of the whole model's forward and backward pass, for MFU. They are the same at every layout.

        Only matrix products count. Attention counts as a full square, as in the PaLM paper, and recompute is
        left out.

        Args:
            batch_size: The number of sequences.
            length: The tokens in each; a mean will do.
            decoder_length: For an encoder-decoder, the tokens in each target.
        """
        if hasattr(self.config, "decoder_layers") != (decoder_length is not None):
            raise ConfigError(
                f"decoder_length is {decoder_length!r}. An encoder-decoder needs it, and other models take none."
            )
        if "_counted" not in vars(self):
            self._counted = self._plain_layers()
        return round(3 * batch_size * self._forward_flops(self._counted, length, decoder_length or length))

    def pipeline(
        self, loss_fn: LossFn | None = None, *, encoder: nn.Module | None = None, batched: bool = False
    ) -> Pipeline:
        """Collective. A `Pipeline` over this model's own parameters, at any pp.

        A microbatch is a dict of the model's keyword arguments. By default the loss is `loss_sum` plus
        `aux_loss_sum`, those two are the metrics, and `evaluate` gives what calling the model would.

        Args:
            loss_fn: Called as `loss_fn(output, microbatch)` on the last stage, for `evaluate` too. It returns
                what a last stage does. Microbatches may then have more keys, for it alone.
            encoder: Called as `encoder(model.embed(input_ids), microbatch)` on the first stage, and returns the
                `inputs_embeds`. All ranks pass it, and that stage holds it as `input_encoder`: give the pipeline to the
                optimizer and to checkpoints. Microbatches may then have more keys too.
            batched: As for `Pipeline`.
        """
        return ModelPipeline(self, loss_fn, encoder, batched=batched)

    @partial(_torch.run_eagerly, callees=True)
    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def inputs() -> dict[str, Any]:
            names = inspect.signature(type(self).forward).parameters
            return dict(zip(list(names)[1:], args, strict=False)) | kwargs

        # `generate` compares its own arguments, and a pipeline's ranks can't call the model.
        if self._checks.enabled and self.mesh.pp.size == 1 and kwargs.get("_decoding") is None:
            self._checks.before_call(self, inputs, training=torch.is_grad_enabled())

    def _check_microbatches(self, microbatches: Sequence[Any], *, training: bool) -> None:
        """Collective over tp, cp and pp. For each run of a pipeline."""

        def inputs() -> dict[str, Any]:
            names = inspect.signature(type(self).forward).parameters
            return {"the number of microbatches": len(microbatches)} | {
                f"{key} of microbatch {index}": value
                for index, microbatch in enumerate(microbatches)
                for key, value in (microbatch.items() if isinstance(microbatch, Mapping) else ())
                if key in names and not key.startswith("_")
            }

        if self._checks.enabled:
            self._checks.before_call(self, inputs, training=training)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        refuse_rank_zero_save(self, self.spread_over())
        super()._save_to_state_dict(*args, **kwargs)

    def _tied(self) -> list[str]:
        """The logical names of this rank's tensors that other stages hold too."""
        users = Counter(part for stage in range(len(self._cut)) for part in self._parts(stage))
        return [
            f"{path}.{box.name}"
            for path, module in self._modules_at(part for part in self._held if users[part] > 1).items()
            for entry in held_tensors(module)
            for box in entry.sharding.boxes
        ]

    def _look_up(self, ids: Tensor) -> Tensor:
        return embedded(self.embedding, ids, self._options)

    def _input_embeddings(self, tokens: Tokens) -> Tensor:
        """Those of this rank's tokens, looked up or as the call gave them."""
        if (embeds := tokens.embeds) is None:
            return self._look_up(tokens.ids)
        embeds = enter_model(embeds) if self.mesh.cp.size > 1 else embeds
        dtype = next(p.dtype for p in self.embedding.parameters() if p.is_floating_point())
        mine = tokens.flatten(to_device(embeds, tokens.ids.device), 0)
        return scatter_tokens(mine.to(dtype), self._options.token_group)

    def _output_layer(self, width: int, bias: Tensor | None = None) -> OutputLayer:
        """The head or, if there is none, the embedding's table. `bias` is split by the vocabulary."""
        config, settings = self.config, native_settings(**self._options.split)
        transform = getattr(config, "logit_scale", 1.0), getattr(config, "logit_softcap", None)
        return OutputLayer(self.head, self.embedding, width, config.vocab_size, settings, bias, *transform)

    def _make_layer(self, options: BuildOptions, index: int) -> Block:
        raise NotImplementedError

    def _forward_flops(self, layers: Sequence[Block], length: float, decoder_length: float) -> float:
        """Those of one sequence, given all the layers."""
        raise NotImplementedError

    def _costs(self, layers: Sequence[Block]) -> list[float]:
        """The time of the embedding, of each layer and of the head, as FLOPs for each token."""
        raise NotImplementedError

    def _plain_layers(self) -> list[Block]:
        """All the layers as one process would hold them, on the meta device. This rank may have only some."""
        options = BuildOptions(Mesh.single())
        with torch.random.fork_rng([]):
            return [self._make_layer(options, index) for index in range(len(self._units) - 2)]

    def _build_held(self, **makers: Callable[..., nn.Module]) -> None:
        """Make the modules that this rank's units use; the others are `None`. `layers.3` goes in a `ModuleDict`.

        List them in the order of use, which is the order that gradient buckets are filled by.
        """
        # Ranks build different modules. Their draws must not leave the caller's generators out of step.
        with torch.random.fork_rng([]):
            for path, make in makers.items():
                name, _, index = path.partition(".")
                if not index:
                    setattr(self, name, make() if path in self._held else None)
                    continue
                if name not in self._modules:
                    self.add_module(name, nn.ModuleDict())
                if path in self._held:
                    self.get_submodule(name).add_module(index, make())
        for layer in self._options.layers_not_recomputed(self.stage_layers):
            for part in self._modules_at(self._held.intersection(self._units[1 + layer])).values():
                if isinstance(part, Block):
                    part.recompute = "none"

    def _whole(self) -> Stage:
        if self.mesh.pp.size > 1:
            raise ConfigError(
                f"With pp={self.mesh.pp.size} this rank holds only some of the layers, so the model can't be "
                "called. Use model.pipeline(), and its step() or evaluate()."
            )
        return Stage(range(len(self._units) - 2), True, True, {})

    def _weights_device(self) -> torch.device:
        parameter = next(self.parameters(), None)
        return self.mesh.device if parameter is None else compute_device(parameter)

    def _parts(self, stage: int) -> list[str]:
        return list(dict.fromkeys(part for index in self._cut[stage] for part in self._units[index]))

    def _modules_at(self, paths: Iterable[str]) -> dict[str, nn.Module]:
        return {path: self.get_submodule(path) for path in paths}


def _setup_facts(config: Any, options: BuildOptions, stages: Sequence[range]) -> dict[str, str]:
    """What the ranks of a model must agree on. Recompute may differ between stages."""
    shared = ("dtype", "sequence_parallel", "context_parallel", "overlap_gather", "overlap_scatter")
    facts = {"the model": type(config).__name__, "the stages": list(stages)}
    facts |= {f"config.{field.name}": getattr(config, field.name) for field in fields(config)}
    facts |= {name: getattr(options, name) for name in (*shared, "expert_chunks")}
    # A set's order and a function's address differ between processes, and a path may differ between machines.
    return {
        name: re.sub(r" at 0x[0-9a-f]+", "", repr(value))
        for name, value in facts.items()
        if not isinstance(value, Set | PathLike)
    }


def unwrap(module: nn.Module, *, whole: bool = False) -> StagedModel:
    """The one model in DDP, `torch.compile`, a `Pipeline` or another wrapper.

    With `whole`, which is collective, it has all the wrapper's weights.
    """
    name = type(module).__name__
    parts = module.modules() if isinstance(module, nn.Module) else ()
    found = {
        part.__dict__["model"] if isinstance(part, StageModule) else part
        for part in parts
        if isinstance(part, StagedModel | StageModule)
    }
    if len(found) != 1:
        raise ConfigError(
            f"{name} holds {len(found)} models from models.build or models.from_pretrained. Pass exactly one."
        )
    (model,) = found
    if not whole:
        return model
    own = set(model.parameters())
    with fail_together(model.mesh.world):  # Only one stage of a pipeline may hold more.
        if extra := [key for key, p in module.named_parameters() if p not in own]:
            raise ConfigError(
                f"{name} has {extra[0]}, which is no part of its {type(model).__name__} and would be left out. Pass "
                "that model alone, or save all of it with dist_checkpointing."
            )
    return model
