"""Fills a sharded model from the tensors that a family's table describes, each rank reading its own slices."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from parallel_core._weights.boxes import Box
from parallel_core._weights.dropout import seed_dropout
from parallel_core._weights.initialization import fill, fill_box, initialize, materialize
from parallel_core._weights.logical import held_tensors
from parallel_core._weights.randomness import Normal, derive_key
from parallel_core._weights.ranges import require_range
from parallel_core._weights.state import summarize
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together
from parallel_core.errors import CheckpointError, ConfigError
from parallel_core.models.building import Model, skeleton, with_changes
from parallel_core.models.config import Config
from parallel_core.models.families import Family
from parallel_core.models.families._tensors import TensorTable
from parallel_core.models.huggingface.quantized import Quantized

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_BY_TOKEN = ("embedding.weight", "head.weight", "logits.bias")
_DECODED_VALUES = 1 << 18  # Quantised weights pass through fp32, so many at a time.


def load_model(
    open_weights: Callable[[], StoredWeights],
    mesh: Mesh,
    dtype: torch.dtype | Literal["auto"] | None,
    device: torch.device | str | None,
    seed: int,
    prepare: Callable[[Model], object] | None,
    options: dict[str, Any],
) -> Model:
    """Collective. The arguments are those of `from_pretrained`. If any rank fails, all raise."""
    with fail_together(mesh.world):
        files = open_weights()
        stored_config = files.config
        config = with_changes(stored_config, options)
        if config.vocab_size < stored_config.vocab_size:
            raise ConfigError(
                f"vocab_size={config.vocab_size} would drop tokens. It must be at least {stored_config.vocab_size}."
            )
        files.check(config)
        chosen = files.dtype() if dtype == "auto" else dtype
        if prepare is not None and not callable(prepare):
            raise ConfigError(f"prepare must be a function that takes the model, but is {prepare!r:.80}.")
    model = skeleton(config, mesh, chosen, options)
    if prepare is not None:
        prepare(model)
    with fail_together(mesh.world):
        files.fill(model, device or mesh.device, seed)
    seed_dropout(model, seed)
    model._checks.seed = seed
    return model


class StoredWeights:
    """A folder's tensors, seen under our logical names.

    Each of `stored` has a `key`, a `shape` as a list and a `dtype` as safetensors names it, and reads what is indexed.
    """

    def __init__(self, source: str, stored: Mapping[str, Any], config: Config, family: Family) -> None:
        self.source, self.family = source, family
        self.tensors = TensorTable(family, config).rename(stored)
        self.table = TensorTable(family, config, self.tensors)
        found = family.fields_from_keys(config, self.tensors) if family.fields_from_keys else {}
        self.config = config = dataclasses.replace(config, **found)
        # Tied weights are stored under either name, or both.
        self.embedding = self.table.key("embedding.weight") or ""
        self.head = self.table.key("head.weight") or self.embedding
        present = self.tensors.get(self.embedding, self.tensors.get(self.head))
        if config.tie_embeddings and present is not None:
            self.tensors = {self.embedding: present, self.head: present} | self.tensors
        self._repeats = self.table.copies(stored, self.embedding)

    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.tensors[self.embedding].dtype)

    def check(self, config: Config) -> None:
        """Set `places` for the whole model, and compare its shapes and types with the files' before any is read."""
        layers = config.layers + getattr(config, "decoder_layers", 0)
        experts = getattr(getattr(config, "moe", None), "num_experts", 0)
        stacked = max(
            (tensor.shape[0] for tensor in self.tensors.values() if len(tensor.shape) > 2), default=0
        )
        for count, what, most in ((layers, "layers", 0), (experts, "experts", stacked)):
            if count > max(most, len(self.tensors)):
                raise CheckpointError(
                    f"{self.source} has {len(self.tensors)} tensors, too few for {count} {what}."
                )
        if self.config.tie_embeddings and config.tie_embeddings and self.head in self.tensors:
            self._repeats.append(self.tensors[self.head])
        shapes, integers = {}, set()
        fresh = ("mtp.",) if getattr(self.config, "value_outputs", 0) else ("mtp.", "value_head.")
        for entry in held_tensors(skeleton(config, None, None, {})):
            stored = entry.persistent and not entry.name.startswith(fresh)
            for box in entry.sharding.boxes if stored else ():
                if isinstance(entry.tensor, torch.nn.Parameter) or self.table.key(box.name):
                    by_token = box.name in _BY_TOKEN
                    shapes[box.name] = (self.config.vocab_size, *box.shape[1:]) if by_token else box.shape
                if not entry.tensor.is_floating_point():
                    integers.add(self.table.key(box.name))
        self.places, needed = self.table.lay_out(shapes)
        problems = []
        for key, shape in needed.items():
            if (tensor := self.tensors.get(key)) is None:
                problems.append(f"{key} is missing")
            elif tensor.shape != list(shape):
                problems.append(f"{key} has shape {tensor.shape}, not {list(shape)}")
            elif tensor.dtype not in _DTYPES and key not in integers:
                problems.append(
                    f"{key} is {tensor.dtype}, with no scales that a quantization_config explains"
                )
        settled = {
            *needed,
            self.head if self.config.tie_embeddings or not getattr(config, "lm_head", True) else "",
            *self.table.ignored(self.tensors),
        }
        extra = [key for key in self.tensors if key not in settled]
        problems += [
            f"{key} has no place in the model"
            for key in extra
            if key.startswith(self.family.body or self.family.prefix)
        ]
        if problems:
            raise CheckpointError(
                f"The weights of {self.source} do not fit its config: {summarize(problems)}."
            )
        if extra:
            warnings.warn(f"{self.source} has heads that are not loaded: {summarize(extra)}.", stacklevel=3)

    def _read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        return self.places[name].read(self.tensors[self.places[name].key], index)

    def fill(self, model: Model, device: torch.device | str, seed: int) -> None:
        """Load this rank's boxes. Buffers that the family does not store start as in a new model."""
        held = held_tensors(model)
        unstored = {e.name for e in held if any(box.name not in self.places for box in e.declared.boxes)}
        if any(entry.name in unstored and entry.sharding.init is None for entry in held):
            initialize(model, seed=seed, device=device)  # Only `reset_parameters` can set such a buffer.
            held = held_tensors(model)
        materialize(held, device)
        for entry in held:
            if entry.name in unstored:
                fill(entry.local, entry.sharding, seed)
            else:
                for box in entry.sharding.boxes:
                    self._load(box, box.view(entry.local), seed)

    def _load(self, box: Box, target: Tensor, seed: int) -> None:
        if box.name not in _BY_TOKEN:
            self._copy(box.name, box.slices, target)
            return
        rows = max(0, min(box.size[0], self.config.vocab_size - box.start[0]))
        index = (slice(box.start[0], box.start[0] + rows), *box.slices[1:])
        self._copy(box.name, index, target[:rows])
        if rows < box.size[0]:
            self._add_tokens(box, target[rows:], rows, seed)

    def _copy(self, name: str, index: tuple[slice, ...], target: Tensor) -> None:
        if not target.numel():
            return
        key, pieces = self.places[name].key, [(index, target)]
        if isinstance(self.tensors[key], Quantized):
            step, first = max(1, _DECODED_VALUES // target[0].numel()), index[0].start
            pieces = [
                ((slice(first + at, first + min(at + step, len(target))), *index[1:]), target[at : at + step])
                for at in range(0, len(target), step)
            ]
        for box, piece in pieces:
            values = self._read(name, box)
            require_range(key, values, target.dtype)
            piece.copy_(values)
            if name == "embedding.weight":
                self._check_repeats(values, box)

    def _check_repeats(self, embedding: Tensor, index: tuple[slice, ...]) -> None:
        """Where tables that should be one differ, transformers keeps them apart."""
        first = self.tensors[self.embedding]
        for other in self._repeats:
            if other is not first and (
                other.shape != first.shape or not torch.equal(other[index], embedding)
            ):
                is_head = other is self.tensors.get(self.head)
                raise CheckpointError(
                    f"The config of {self.source} ties {other.key} to {first.key}, but the files hold different "
                    f"values for them. {'Pass tie_embeddings=False to load both' if is_head else 'Remove one'}."
                )

    def _add_tokens(self, box: Box, target: Tensor, skipped: int, seed: int) -> None:
        """Start near the mean row. Rows around 0 would outscore every real token, whose logits are often negative."""
        known, step = self.config.vocab_size, 4096
        chunks = (
            (slice(first, min(first + step, known)), *box.slices[1:]) for first in range(0, known, step)
        )
        mean = sum(self._read(box.name, index).double().sum(0) for index in chunks) / known
        spread = float(
            self._read(box.name, (slice(0, min(step, known)), *box.slices[1:])).double().std(correction=0)
        )
        noise = torch.empty(target.shape, dtype=torch.float64, device="cpu")
        added = Box(box.shape, (box.start[0] + skipped, *box.start[1:]), tuple(target.shape))
        fill_box(noise, added, Normal(0.02 * spread), derive_key(seed, box.name))
        target.copy_(noise + mean)
