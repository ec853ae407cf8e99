"""Writes a model as a Hugging Face folder."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import secrets
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallel_core import _storage as storage
from parallel_core._weights.state import summarize
from parallel_core.comm.coordinator import announce
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing.progress import Progress, Report
from parallel_core.dist_checkpointing.shard_writer import TensorFile, byte_chunks
from parallel_core.errors import CheckpointError, ConfigError, require_positive
from parallel_core.models.config import BertConfig, T5Config
from parallel_core.models.families._classifiers import without_stale_labels
from parallel_core.models.families._configs import carried_over, read_config
from parallel_core.models.families._tokens import TOKENS, check_tokens, generation_settings, special_tokens
from parallel_core.models.huggingface.export import Export, Head
from parallel_core.models.huggingface.folder import ADAPTER, CONFIG, GENERATION, INDEX

_ADAPTER_FILES = (ADAPTER, "adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json|\.[0-9a-f]{16}\.partial)?")


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    model_type: str | None = None,
    head: Head = None,
    eos_token_id: int | Sequence[int] | None = None,
    max_file_bytes: int = 4 << 30,
    progress: Report | None = None,
) -> None:
    """Collective. Write a folder that `transformers` and `from_pretrained` load, from any layout.

    Ranks take the files in turn, and hold one whole tensor at a time. Options that would change the logits and
    that the family can't express are refused, as is a model whose modules no longer match its config or whose
    weights are not finite. Options that act only in training are left out with a warning. A loaded model keeps its
    token ids, labels and `generation_config.json`. The tokenizer is not written. A model that is in the folder is
    replaced once the new one is on the disk, and its adapter moves to a subfolder. If one rank fails, all raise.

    Args:
        model: One from `build` or `from_pretrained`, also compiled, wrapped or as its `Pipeline`.
        folder: A folder that every rank sees.
        dtype: The type to store; by default the model's. Buffers, such as a router's bias, keep fp32.
        model_type: The family, such as `"qwen2"`. By default the one that was loaded, or the first that fits.
        head: For a decoder with an output layer and a value head, the one to export: `"lm"` or `"value"`.
        eos_token_id: The token or tokens that end a text; by default those of `model.special_tokens`.
        max_file_bytes: Start a new file before one grows past this.
        progress: Called with the bytes done and the bytes in all. By default rank 0 writes a line to stderr
            every 10 seconds.
    """
    require_positive(max_file_bytes=max_file_bytes)
    export = Export(model, dtype, model_type, head)
    world, suffix = export.world, f".{announce(secrets.token_hex(8), export.world)}.partial"
    if export.left_out and world.rank == 0:
        lost = summarize(export.left_out)
        warnings.warn(f"The export leaves out what acts only in training: {lost}.", stacklevel=2)
    sizes = {key: math.prod(shape) * kind.itemsize for key, (kind, shape) in export.tensors.items()}
    files = _pack(sizes, max_file_bytes)
    with fail_together(world):
        path = storage.as_path(folder)
        texts = _configs(export, path, eos_token_id)
        if len(files) > 1:
            weight_map = {key: name for name, keys in files.items() for key in keys}
            texts[INDEX] = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        with storage.writing(path):
            for parent in storage.make_folder(path):
                storage.sync_folder(parent)
    advance = Progress(f"Saving {path}", sum(sizes.values()), progress, world.rank)
    try:
        for number, (name, keys) in enumerate(files.items()):
            _write(export, path / (name + suffix), keys, number % world.size, advance)
        with fail_together(world), storage.writing(path):
            if world.rank == 0:
                _finish(path, files, suffix, texts)
    except BaseException:
        with suppress(OSError):
            storage.remove(path, lambda name: name.endswith(suffix))
        raise


def _pack(sizes: dict[str, int], limit: int) -> dict[str, list[str]]:
    groups, room = list[list[str]](), -1
    for key, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(key)
        room -= size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": keys for number, keys in enumerate(groups, 1)
    }


def _write(export: Export, path: Path, keys: list[str], owner: int, advance: Progress) -> None:
    """An owner that has failed goes on gathering to the end of its file, so that the ranks stay in step."""
    infos, file, failure = {key: export.tensors[key] for key in keys}, None, None
    with fail_together(export.world):
        if export.world.rank == owner:
            file = TensorFile(path, infos, {"format": "pt"})
    try:
        for key in TensorFile.order(infos):
            whole = export.tensor(key, owner)
            try:
                if file is not None and whole is not None and failure is None:
                    for chunk in byte_chunks(whole):
                        file.append(chunk)
                advance(math.prod(infos[key].shape) * infos[key].dtype.itemsize)
            except Exception as error:
                failure = error
        with fail_together(export.world):
            if failure is not None:
                raise failure
            if file is not None:
                file.finish()
    finally:
        if file is not None:
            file.close()


def _configs(export: Export, folder: Path, eos_token_id: int | Sequence[int] | None) -> dict[str, Any]:
    """Each file keeps its own token ids: a pad id in `config.json` changes training."""
    model = export.model
    source, stored_generation = model._source_files.get(CONFIG, {}), model._source_files.get(GENERATION)
    tokens = check_tokens(
        model.special_tokens | ({} if eos_token_id is None else {"eos_token_id": eos_token_id})
    )
    loaded = special_tokens(source, stored_generation)
    changed = {
        key: tokens.get(key) for key in TOKENS if key != "pad_token_id" and tokens.get(key) != loaded.get(key)
    }
    # Left unsaid, token ids would take the family's defaults, which may lie outside this vocabulary.
    unsaid: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
    if isinstance(model.config, T5Config):
        unsaid["decoder_start_token_id"] = tokens.setdefault("decoder_start_token_id", 0)
    dtype = str(next(iter(export.tensors.values())).dtype).removeprefix("torch.")
    carried = without_stale_labels(carried_over(source), export.config)
    config = unsaid | carried | changed | export.config | {"dtype": dtype, "torch_dtype": dtype}
    if read_config(config)[0] != read_config(export.config)[0]:
        raise ConfigError(
            f"The keys that carry over from the loaded config would change the model: {config}."
        )
    if source.get("model_type") == config["model_type"] and _has_code(folder, source.get("auto_map")):
        config["auto_map"] = source["auto_map"]
    if isinstance(model.config, BertConfig) or "num_labels" in export.config:
        return {CONFIG: config}
    settings = generation_settings(source, stored_generation).items()
    return {CONFIG: config, GENERATION: {key: value for key, value in settings if key not in TOKENS} | tokens}


def _has_code(folder: Path, auto_map: object) -> bool:
    """Whether the folder has the file of each class that `auto_map` names as `module.Class`."""
    return isinstance(auto_map, dict) and all(
        isinstance(name, str) and (folder / f"{name.rpartition('.')[0]}.py").is_file()
        for name in auto_map.values()
    )


def _move_adapter(folder: Path) -> None:
    """transformers would apply it to the new weights. It may be someone's only copy, so it is not deleted."""
    if found := [name for name in _ADAPTER_FILES if (folder / name).exists()]:
        places = (folder / f"replaced-adapter-{number}" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir()
        for name in found:
            os.replace(folder / name, place / name)


def _finish(folder: Path, files: dict[str, list[str]], suffix: str, texts: dict[str, Any]) -> None:
    """On rank 0, once the weights are written: add the JSON files, and publish all with the config as the marker."""
    for name in files:
        if not storage.appears(folder / (name + suffix)):
            raise CheckpointError(
                f"Rank 0 does not see the {name} that another rank wrote to {folder}. Give every rank the same "
                "path, on a file system that they share."
            )
    for name, values in texts.items():
        storage.write(
            folder / (name + suffix), (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()
        )
    drafts = {name: name + suffix for name in sorted([*files, *texts], key=CONFIG.__eq__)}
    _move_adapter(folder)
    storage.publish(
        folder,
        drafts,
        lambda name: name == GENERATION or (_WEIGHT_FILES.fullmatch(name) and not name.endswith(suffix)),
    )
