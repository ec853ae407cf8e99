"""Our state in the hands of `torch.distributed.checkpoint`, which is imported only when this is used."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parallel_core._geometry.regions import Region
from parallel_core._storage import Location, refuse_url
from parallel_core._weights.ancestry import Ancestry
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing.entries import describe, require_one_model
from parallel_core.dist_checkpointing.loading import Loaded, Rename, renamer, restore
from parallel_core.dist_checkpointing.manifest import TensorInfo
from parallel_core.dist_checkpointing.modules import LoadOptions
from parallel_core.dist_checkpointing.saving import divide_work
from parallel_core.dist_checkpointing.shard_reader import Request
from parallel_core.errors import CheckpointError


class _Boxes(Tensor):
    """Boxes of one logical tensor, behind the three methods by which torch's checkpoints read a `DTensor`."""

    views: dict[Region, Tensor]

    def __new__(cls, shape: Sequence[int], views: dict[Region, Tensor]) -> _Boxes:
        like = next(iter(views.values()))
        boxes = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        boxes.views = views
        return boxes

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CheckpointError(
            f"What to_torch() gives is only for torch.distributed.checkpoint.save, not {func}."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{len(self.views)} boxes of a tensor of shape {list(self.shape)}"

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(start), torch.Size(size)) for start, size in self.views]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(view for region, view in self.views.items() if region.start == tuple(index.offset))


def to_torch(
    state: Mapping[str, Any], *, mesh: Mesh | None, trainable_only: bool = False
) -> dict[str, Tensor]:
    """Collective. This rank's share of a state, as a dict for `torch.distributed.checkpoint.save`.

    It holds views, under the names that `save` uses, so make it anew for each save. Entries of your own can be
    added to it. torch then stores whole logical tensors, which its own tools read. The arguments are `save`'s.
    """
    world = check_mesh(mesh).world
    with fail_together(world):
        contents = describe(state, world, trainable_only=trainable_only)
    share, index, _ = divide_work(contents, world)
    require_one_model(state, check_mesh(mesh), trainable_only=trainable_only)
    views: dict[str, dict[Region, Tensor]] = defaultdict(dict)
    for name, region in share:
        views[name][region] = contents.view(name, region)
    empty = {n: torch.empty(s, dtype=d, device="cpu") for n, (d, s) in index.tensors.items() if 0 in s}
    return empty | {name: _Boxes(contents.info(name).shape, held) for name, held in views.items()}


class _TorchSource:
    def __init__(self, source: Any) -> None:
        import torch.distributed.checkpoint as dcp

        named = isinstance(source, str | os.PathLike)
        if named:
            refuse_url(source)
        self._reader = dcp.FileSystemReader(source) if named else source
        self.path: Location = Path(source if named else getattr(source, "path", ""))
        self.identity = ""
        self.ancestry: Ancestry = {}
        try:
            stored = self._reader.read_metadata().state_dict_metadata
        except OSError as error:
            raise CheckpointError(f"{self.path} is no checkpoint of torch's: {error}") from error
        self.tensors: Mapping[str, TensorInfo] = {
            name: TensorInfo(entry.properties.dtype, tuple(entry.size))
            for name, entry in sorted(stored.items())
            if isinstance(entry, dcp.TensorStorageMetadata)
        }

    def check(self, requests: Iterable[tuple[str, Region]]) -> None:
        """torch's format says nothing of its files that could be checked beforehand."""

    def read(self, requests: Sequence[Request], advance: Callable[[int], None]) -> None:
        import torch.distributed.checkpoint as dcp

        # torch finds a box by its name and start, so a tensor that is wanted twice takes a second round.
        rounds: list[dict[str, dict[Region, Tensor]]] = []
        for name, region, target in requests:
            free = next((r for r in rounds if all(b.start != region.start for b in r.get(name, ()))), None)
            if free is None:
                rounds.append(free := {})
            free.setdefault(name, {})[region] = target()
        for views in rounds:
            wanted = {name: _Boxes(self.tensors[name].shape, held) for name, held in views.items()}
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "torch.distributed is disabled")
                    dcp.load(wanted, storage_reader=self._reader, no_dist=True)
            except dcp.CheckpointException as error:
                # It is no Exception, so the other ranks would not hear of it.
                raise CheckpointError(f"torch could not read {self.path}: {error}") from error


def from_torch(
    source: Any,
    state: Mapping[str, Any],
    *,
    mesh: Mesh | None,
    strict: bool = True,
    modules_only: bool = False,
    convert_dtype: bool = False,
    keep_hyperparameters: bool = False,
    rename: Rename = None,
    allow_changes: Collection[str] = (),
) -> Loaded:
    """Collective. As `load`, from what `torch.distributed.checkpoint` made of `to_torch`'s dict.

    `source` is that checkpoint's folder, or a `StorageReader` for it. torch unpickles its own metadata, so
    the checkpoint must be one that you trust.
    """
    mesh = check_mesh(mesh)
    with fail_together(mesh.world):
        stored = _TorchSource(source)
        options = LoadOptions(
            renamer(rename), mesh.device, modules_only, convert_dtype, keep_hyperparameters, allow_changes
        )
    return restore(stored, state, mesh, options, strict=strict, progress=None)
