"""A model from a Hugging Face folder, or from a name on the hub."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import torch

from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import agreeing
from parallel_core.errors import CheckpointError, ConfigError
from parallel_core.models.building import Model, check_mesh
from parallel_core.models.families import Settings
from parallel_core.models.families._configs import read_config
from parallel_core.models.families._quantization import read_quantization
from parallel_core.models.families._registry import text_config
from parallel_core.models.families._tokens import source_files, special_tokens
from parallel_core.models.huggingface.adapter_base import remember_base
from parallel_core.models.huggingface.adapter_loading import (
    fill_adapters,
    head_options,
    open_base,
    read_adapter_config,
)
from parallel_core.models.huggingface.folder import CONFIG, GENERATION, Folder
from parallel_core.models.huggingface.hub import open_folder
from parallel_core.models.huggingface.quantized import dequantized
from parallel_core.models.huggingface.weights import StoredWeights, load_model


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    seed: int = 0,
    prepare: Callable[[Model], object] | None = None,
    **options: Any,
) -> Model:
    """Load a model from safetensors files, in eval mode. The manual lists the architectures.

    Each rank reads only its own slices. If any rank fails, all raise. `transformers` is not needed; a hub
    name needs `huggingface_hub`.

    Args:
        name_or_folder: A hub name, or a folder with `config.json` and one safetensors file or several.
            An adapter in it is loaded as by `load_adapter`; if it is alone there, onto the base that it names.
        mesh: The layout, or `None` for one process.
        dtype: The weights' type: by default torch's, and with `"auto"` that of the stored embedding.
            Block-scaled FP8 and MXFP4 weights are turned into this type.
        device: By default the mesh's, or the CPU with no mesh.
        revision: A branch, tag or commit on the hub.
        seed: Fixes the dropout masks, and the rows of added tokens.
        prepare: Called with the model while it is on the meta device. With `data_parallel.fully_shard` in it,
            each rank reads and holds only its shards.
        **options: The options of `build`, and fields of the config to change, such as `hidden_dropout=0.1`.
            A larger `vocab_size` adds tokens, whose rows start close to the mean of the stored ones.
            `mtp_layers=1` adds multi-token prediction, with fresh weights, and `value_outputs=1` a value head.
    """
    mesh = check_mesh(mesh)
    folder = given = open_folder(name_or_folder, revision, mesh.world)
    if (adapter := read_adapter_config(given, mesh.world)) is not None:
        folder = open_base(given, adapter, mesh.world)
        options = head_options(given, adapter, mesh.world) | options
    with agreeing(mesh.world, advice="Give all ranks copies of one folder.", error=CheckpointError) as facts:
        values, stored_generation = folder.config(), folder.json(GENERATION)
        with _naming(folder, CONFIG):
            described = read_config(values)
        with _naming(folder, CONFIG if stored_generation is None else GENERATION):
            tokens = special_tokens(values, stored_generation)
        files = source_files(values, stored_generation)
        facts["the settings of generation"] = files[GENERATION]
    folder.fetch_weights()

    @cache
    def open_weights() -> StoredWeights:
        quantization = read_quantization(Settings(text_config(values)))
        return StoredWeights(folder.source, dequantized(folder.tensors(), quantization), *described)

    model = load_model(open_weights, mesh, dtype, device, seed, prepare, options)
    model.special_tokens, model._source_files = tokens, files
    model._checks.after_build()
    remember_base(model, folder.origin, open_weights().config)
    if adapter is not None:
        fill_adapters(model, given, adapter, seed)
    return model.eval()


@contextmanager
def _naming(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"In {os.path.join(folder.source, name)}: {error}") from error
