"""Fills a sharded model from Hugging Face files, each rank reading its own slices."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from typing import Any, Literal

import torch
from torch import Tensor

from parallel_core._weights.dropout import seed_dropout
from parallel_core._weights.initialization import fill_box, materialize
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core._weights.randomness import Normal, derive_key
from parallel_core._weights.sharding import Box
from parallel_core._weights.state import summarize
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together
from parallel_core.errors import CheckpointError, ConfigError
from parallel_core.models.building import Model, check_mesh, skeleton
from parallel_core.models.config import Config
from parallel_core.models.huggingface.families import read_config, special_tokens
from parallel_core.models.huggingface.family import Family
from parallel_core.models.huggingface.folder import Folder

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_BY_TOKEN = ("embedding.weight", "head.weight", "logits.bias")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Model:
    """Load a model from safetensors files, in eval mode. The manual lists the architectures.

    Each rank reads only its own slices. If any rank fails, all raise. `transformers` is not needed; a hub
    name needs `huggingface_hub`.

    Args:
        name_or_folder: A hub name, or a folder with `config.json` and one safetensors file or several.
        mesh: The layout, or `None` for one process.
        dtype: The weights' type: by default torch's, and with `"auto"` that of the files.
        device: By default the mesh's, or the CPU with no mesh.
        revision: A branch, tag or commit on the hub.
        seed: Fixes the dropout masks, and the rows of added tokens.
        **options: The options of `build`, and fields of the config to change, such as `hidden_dropout=0.1`.
            A larger `vocab_size` adds tokens, whose rows start close to the mean of the stored ones.
    """
    mesh = check_mesh(mesh)
    with fail_together(mesh.world):
        folder = Folder(name_or_folder, revision)
        values, generation = folder.config(), folder.json("generation_config.json") or {}
        files = _Files(folder, *read_config(values))
        stored_config, tokens = (
            files.config,
            special_tokens(values, generation),
        )
        fields = {field.name for field in dataclasses.fields(stored_config)}
        config = dataclasses.replace(
            stored_config, **{key: options.pop(key) for key in fields & options.keys()}
        )
        if config.vocab_size < stored_config.vocab_size:
            raise ConfigError(
                f"vocab_size={config.vocab_size} would drop tokens. It must be at least {stored_config.vocab_size}."
            )
        files.check(config)
        chosen = files.dtype() if dtype == "auto" else dtype
    model = skeleton(config, mesh, chosen, options)
    with fail_together(mesh.world):
        held = held_tensors(model)
        materialize(held, device or mesh.device)
        for entry in _weights(held):
            for box in entry.sharding.boxes:
                files.load(box, box.view(entry.tensor.detach()), seed)
    seed_dropout(model, seed)
    model.special_tokens = tokens
    model._source_files = {"config.json": values, "generation_config.json": generation}
    return model.eval()


def _weights(held: list[ShardedTensorInfo]) -> list[ShardedTensorInfo]:
    """The files have no buffers. The only one, a router's bias, starts at zero."""
    return [entry for entry in held if isinstance(entry.tensor, torch.nn.Parameter)]


class _Files:
    """A folder's tensors, seen under our logical names."""

    def __init__(self, folder: Folder, config: Config, family: Family) -> None:
        self.source, self.family = folder.source, family
        self.tensors = family.respell(folder.tensors())
        self.config = config = dataclasses.replace(config, **family.found(config, self.tensors))
        self.head = family.locate("head.weight").key
        # Tied weights are stored under either name, or both.
        embedding = family.locate("embedding.weight").key
        present = self.tensors.get(embedding, self.tensors.get(self.head))
        if config.tie_embeddings and present is not None:
            self.tensors = {embedding: present, self.head: present} | self.tensors

    def dtype(self) -> torch.dtype | None:
        embedding = self.tensors.get(self.family.locate("embedding.weight").key)
        return None if embedding is None else _DTYPES.get(embedding.get_dtype())

    def check(self, config: Config) -> None:
        """Compare names, shapes and types with those of the whole model, before anything is read."""
        layers = config.layers + getattr(config, "decoder_layers", 0)
        experts = getattr(getattr(config, "moe", None), "num_experts", 0)
        for count, what in ((layers, "layers"), (experts, "experts")):
            if count > len(self.tensors):
                raise CheckpointError(
                    f"{self.source} has {len(self.tensors)} tensors, too few for {count} {what}."
                )
        whole_model = _weights(held_tensors(skeleton(config, None, None, {})))
        problems, used = [], set()
        for box in (box for entry in whole_model for box in entry.sharding.boxes):
            stored = self.family.locate(box.name)
            if stored.key in used:
                continue
            used.add(stored.key)
            rows = self.config.vocab_size if box.name in _BY_TOKEN else box.shape[0] * stored.parts
            shape = [rows, *box.shape[1:]][:: -1 if stored.transposed else 1]
            tensor = self.tensors.get(stored.key)
            if tensor is None:
                problems.append(f"{stored.key} is missing")
            elif tensor.get_shape() != shape:
                problems.append(f"{stored.key} has shape {tensor.get_shape()}, not {shape}")
            elif tensor.get_dtype() not in _DTYPES:
                problems.append(
                    f"{stored.key} is {tensor.get_dtype()}, and quantised weights are not supported"
                )
        used |= {self.head} if self.config.tie_embeddings else set()
        extra = [key for key in self.tensors if key not in used and not re.search(self.family.derived, key)]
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

    def _read(self, name: str, total_rows: int, index: tuple[slice, ...]) -> Tensor:
        stored = self.family.locate(name)
        shift = stored.part * total_rows
        index = (slice(index[0].start + shift, index[0].stop + shift), *index[1:])
        tensor = self.tensors[stored.key]
        return tensor[index[::-1]].t() if stored.transposed else tensor[index]

    def load(self, box: Box, target: Tensor, seed: int) -> None:
        known = self.config.vocab_size if box.name in _BY_TOKEN else box.shape[0]
        rows = max(0, min(box.size[0], known - box.start[0]))
        index = (slice(box.start[0], box.start[0] + rows), *box.slices[1:])
        if rows and target.numel():
            values = self._read(box.name, known, index)
            target[:rows] = values
            if box.name == "embedding.weight" and self.config.tie_embeddings:
                self._check_tie(values, index)
        if rows < box.size[0]:
            self._add_tokens(box, target[rows:], rows, seed)

    def _check_tie(self, embedding: Tensor, index: tuple[slice, ...]) -> None:
        head = self.tensors[self.head]
        if head is self.tensors[self.family.locate("embedding.weight").key]:
            return
        if head.get_shape()[0] != self.config.vocab_size or not torch.equal(head[index], embedding):
            raise CheckpointError(
                f"The config of {self.source} ties {self.head} to the embedding, but the files hold different "
                "values for them. Set tie_word_embeddings to false in its config.json."
            )

    def _add_tokens(self, box: Box, target: Tensor, skipped: int, seed: int) -> None:
        """Start near the mean row. Rows around 0 would outscore every real token, whose logits are often negative."""
        known, step = self.config.vocab_size, 4096
        chunks = (
            (slice(first, min(first + step, known)), *box.slices[1:]) for first in range(0, known, step)
        )
        mean = sum(self._read(box.name, known, index).double().sum(0) for index in chunks) / known
        spread = float(
            self._read(box.name, known, (slice(0, min(step, known)), *box.slices[1:]))
            .double()
            .std(correction=0)
        )
        noise = torch.empty(target.shape, dtype=torch.float64, device="cpu")
        added = Box(box.shape, (box.start[0] + skipped, *box.start[1:]), tuple(target.shape))
        fill_box(noise, added, Normal(0.02 * spread), derive_key(seed, box.name))
        target.copy_(noise + mean)
