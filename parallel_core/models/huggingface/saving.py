"""A sharded model's weights under Hugging Face's keys, as a folder or one whole tensor at a time."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import secrets
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from parallel_core import _storage as storage
from parallel_core._devices import host_list
from parallel_core._torch import tree_leaves
from parallel_core._weights.drift import require_equal_copies
from parallel_core._weights.full_sharding import model_dtype
from parallel_core._weights.gathering import Gatherer, parts_of, require_values
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core._weights.ranges import require_range
from parallel_core._weights.state import summarize
from parallel_core.comm.coordinator import announce
from parallel_core.comm.group import Group
from parallel_core.comm.values import fail_together, gather_values
from parallel_core.dist_checkpointing.manifest import TensorInfo
from parallel_core.dist_checkpointing.progress import Progress, Report
from parallel_core.dist_checkpointing.shard_writer import TensorFile, byte_chunks
from parallel_core.errors import CheckpointError, ConfigError, require_choice, require_positive
from parallel_core.lora.applying import adapters
from parallel_core.models.config import BertConfig, T5Config
from parallel_core.models.families._classifiers import without_stale_labels
from parallel_core.models.families._configs import carried_over, exported_config, read_config, write_config
from parallel_core.models.families._tensors import TensorTable
from parallel_core.models.families._tokens import TOKENS, check_tokens, generation_settings, special_tokens
from parallel_core.models.huggingface.folder import ADAPTER, CONFIG, GENERATION, INDEX
from parallel_core.models.huggingface.matching import require_match
from parallel_core.models.staged import unwrap
from parallel_kernels.checks import FLOATS

Head: TypeAlias = Literal["lm", "value"] | None
_ADAPTER_FILES = (ADAPTER, "adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json|\.[0-9a-f]{16}\.partial)?")


class _Export:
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
    return name and getattr(torch, name.removeprefix("torch."))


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
    for name, part in model.named_modules():
        has_extra = type(part).get_extra_state is not nn.Module.get_extra_state
        if has_extra and any(isinstance(x, Tensor) for x in tree_leaves(part.get_extra_state())):
            raise ConfigError(
                f"{name} keeps tensors in get_extra_state(), which an export would leave out. Make them buffers "
                "that its family maps, or save the model with dist_checkpointing."
            )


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
    export = _Export(model, dtype, model_type, head)
    if rank is not None and rank not in export.world.ranks:
        raise ConfigError(f"rank={rank!r} is none of the model's {export.world.size} ranks.")
    to = None if rank is None else export.world.ranks.index(rank)
    return ((key, whole) for key in export.tensors if (whole := export.tensor(key, to)) is not None)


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
    export = _Export(model, dtype, model_type, head)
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


def _write(export: _Export, path: Path, keys: list[str], owner: int, advance: Progress) -> None:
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


def _configs(export: _Export, folder: Path, eos_token_id: int | Sequence[int] | None) -> dict[str, Any]:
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
