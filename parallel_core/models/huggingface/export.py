"""A sharded model's weights under Hugging Face's keys, one whole tensor at a time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from parallel_core._devices import host_list
from parallel_core._weights.drift import require_equal_copies
from parallel_core._weights.full_sharding import model_dtype
from parallel_core._weights.gathering import Gatherer, parts_of, require_values
from parallel_core._weights.hooks import refuse_extra_tensors
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core._weights.ranges import require_range
from parallel_core._weights.state import summarize
from parallel_core.comm.group import Group
from parallel_core.comm.pending import dtype_named
from parallel_core.comm.values import fail_together, gather_values
from parallel_core.dist_checkpointing.manifest import TensorInfo
from parallel_core.errors import ConfigError, require_choice
from parallel_core.lora.applying import adapters
from parallel_core.models.families._configs import exported_config, write_config
from parallel_core.models.families._tensors import TensorTable
from parallel_core.models.huggingface.matching import require_match
from parallel_core.models.staged import unwrap
from parallel_kernels.checks import FLOATS

Head: TypeAlias = Literal["lm", "value"] | None


class Export:
    """Constructing one is collective. Nothing is gathered until `tensor` is called."""

    def __init__(
        self, model: nn.Module, dtype: torch.dtype | None, model_type: str | None, head: Head
    ) -> None:
        core: Any = unwrap(model, whole=True)
        require_choice("dtype", dtype, (None, *FLOATS))
        self.model, self.world, self._device = core, core.mesh.world, core._weights_device()
        with fail_together(self.world):
            held = [entry for entry in held_tensors(core) if entry.persistent]
            require_values(held)
            _refuse_extra_tensors(core)
            if adapters(core):
                raise ConfigError(
                    "The model has adapters, for which these weights have no place. Write them with "
                    "models.save_adapter, or first fold them in with lora.merge."
                )
        dtype = dtype or _dtype_before_sharding(held, self.world)
        parts = [part for entry in held for part in parts_of(entry, entry.local)]
        self._gatherer = Gatherer(parts, [self.world], self._device)
        shapes = dict(sorted(self._gatherer.shapes.items(), key=lambda item: _natural_order(item[0])))
        config, others = _with_one_head(exported_config(core.config), head)
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith(("mtp.", *others))}
        self.config, family, self.left_out = write_config(config, shapes, model_type)
        built = type(core)(exported_config(core.config), core._options)
        with fail_together(self.world):
            self.left_out += require_match(core, built)
            _require_finite(held, shapes, self._device)
            for entry in held:
                for box in entry.sharding.boxes:
                    require_range(box.name, box.view(entry.local), dtype)
        require_equal_copies(core, core.mesh)
        self._places, stored_shapes = TensorTable(family, config).lay_out(shapes)
        self._names: dict[str, list[str]] = defaultdict(list)
        # A router's bias chooses between experts whose scores differ by less than 16 bits can hold.
        mine = [box.name for e in held if not isinstance(e.tensor, nn.Parameter) for box in e.declared.boxes]
        buffers = {name for names in gather_values(mine, core.mesh.pp) for name in names}
        self.tensors = {}
        for name, place in self._places.items():
            own = self._gatherer.dtypes[name]
            self._names[place.key].append(name)
            kind = dtype if dtype and own.is_floating_point else own
            if name in buffers and own.itemsize >= 4 > kind.itemsize:
                kind = torch.float32
            self.tensors[place.key] = TensorInfo(kind, stored_shapes[place.key])
        for alias, key in family.aliases.items():
            # transformers ties the two names of an output bias only in a model whose embeddings are tied.
            if alias.endswith(".bias") and key in self._names and not core.config.tie_embeddings:
                self._names[alias], self.tensors[alias] = self._names[key], self.tensors[key]

    def tensor(self, key: str, to: int | None) -> Tensor | None:
        """Collective. The whole tensor of a key, on the rank `to`, or with `None` on all."""
        dtype, shape = self.tensors[key]
        whole = (
            torch.empty(shape, dtype=dtype, device=self._device) if to in (None, self.world.rank) else None
        )
        for name in self._names[key]:
            place, shape = self._places[name], self._gatherer.shapes[name]
            with nullcontext() if whole is None else place.writing(whole, shape) as values:
                self._gatherer.gather(name, values, to=to)
        return whole


def _dtype_before_sharding(held: list[ShardedTensorInfo], world: Group) -> torch.dtype | None:
    """Collective. The type of a 16-bit model whose shards `fully_shard` has made fp32."""
    mine = next((str(model_dtype(each)) for each in held if model_dtype(each) != each.tensor.dtype), None)
    name = next(filter(None, gather_values(mine, world)), None)
    return name and dtype_named(name)


def _with_one_head(config: Any, head: Head) -> tuple[Any, tuple[str, ...]]:
    """The config that is exported, and what the names of the other head's tensors begin with."""
    require_choice("head", head, (None, "lm", "value"))
    both = getattr(config, "lm_head", False) and config.value_outputs
    if both and head is None:
        raise ConfigError(
            "The model has an output layer and a value head, and transformers' classes have one or the other. "
            "Pass head='lm' or head='value', or save all of it with dist_checkpointing."
        )
    if head is None:
        return config, ()
    if not both:
        raise ConfigError(f"head={head!r} is for a decoder that has both heads. Leave it out.")
    if head == "lm":
        return replace(config, value_outputs=0), ("value_head.",)
    return replace(config, lm_head=False, mtp_layers=0), ("head.",)


def _refuse_extra_tensors(model: nn.Module) -> None:
    advice = "Make them buffers that its family maps, or save the model with dist_checkpointing."
    for name, part in model.named_modules():
        refuse_extra_tensors(name, part, by="an export", advice=advice)


def _require_finite(held: list[ShardedTensorInfo], exported: Collection[str], device: torch.device) -> None:
    """As in a checkpoint, a buffer may hold infinity, as masks do. It waits for the device once."""
    flags = {}
    for entry in held:
        for box in entry.sharding.boxes:
            if (
                box.name in exported
                and (values := box.view(entry.local)).is_floating_point()
                and values.numel()
            ):
                ends = torch.stack(values.aminmax())
                flags[box.name] = (
                    ends.isfinite() if isinstance(entry.tensor, nn.Parameter) else ~ends.isnan()
                ).all()
    # FSDP2 may offload the parameters and not the buffers.
    sound = host_list(torch.stack([flag.to(device) for flag in flags.values()])) if flags else []
    if spoiled := [name for name, good in zip(flags, sound, strict=True) if not good]:
        raise ConfigError(
            f"There is a NaN or an infinity in {summarize(spoiled)}, so nothing is exported. Load an earlier "
            "checkpoint. To keep these weights for study, save them with dist_checkpointing."
        )


def _natural_order(name: str) -> list[Any]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def pretrained_weights(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    rank: int | None = None,
    model_type: str | None = None,
    head: Head = None,
) -> Iterator[tuple[str, Tensor]]:
    """Collective. Yield what `save_pretrained` would write, as keys with whole tensors on the model's device.

    Each tensor is gathered when it is asked for, into new memory, so every rank must run the iterator to its
    end, with no step of the optimizer in between.

    Args:
        model: As for `save_pretrained`.
        dtype: As for `save_pretrained`.
        rank: The one global rank that gets the tensors; the others' iterators yield nothing. By default all do.
        model_type: As for `save_pretrained`.
        head: As for `save_pretrained`.
    """
    export = Export(model, dtype, model_type, head)
    if rank is not None and rank not in export.world.ranks:
        raise ConfigError(f"rank={rank!r} is none of the model's {export.world.size} ranks.")
    to = None if rank is None else export.world.ranks.index(rank)
    return ((key, whole) for key in export.tensors if (whole := export.tensor(key, to)) is not None)
