"""The files of one model, in a folder. Tensors are read by slices, and never unpickled."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from parallel_core.errors import CheckpointError

_MAX_JSON_BYTES = 64 << 20  # The index of a model with 100,000 tensors takes about 10 MB.
_MAPPED_VALUES = 1 << 20
CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


class Folder:
    """`source` is what messages call it, and `origin` the name and the revision that would open it again."""

    def __init__(self, source: str, path: Path) -> None:
        self.source, self._path = source, path
        self.origin: tuple[str, str | None] = os.fspath(path), None

    def fetch_weights(self) -> None:
        """Collective. A local folder has them already."""

    def fetch_adapter(self) -> None:
        """Collective. The same for an adapter's."""

    def _find(self, name: str) -> Path | None:
        path = self._path / name
        if path.is_symlink() and not path.exists():
            raise CheckpointError(f"{path} is a link to a file that is gone. Copy or fetch the folder again.")
        return path if path.is_file() else None

    def json(self, name: str) -> dict[str, Any] | None:
        """A JSON file's object, or `None` if there is no such file."""
        path = self._find(name)
        if path is None:
            return None
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise CheckpointError(
                f"{path} has {path.stat().st_size:,} bytes; the limit is {_MAX_JSON_BYTES:,}."
            )
        try:
            values = json.loads(path.read_bytes())  # From bytes, json detects a BOM and UTF-16.
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} can't be read as JSON: {error}") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object, but holds a {type(values).__name__}.")
        return values

    def config(self) -> dict[str, Any]:
        values = self.json(CONFIG)
        if values is None:
            raise CheckpointError(
                f"{self.source} has no {CONFIG}. Pass the folder that save_pretrained wrote."
            )
        return values

    def tensors(self) -> dict[str, Any]:
        """A lazy tensor for each key."""
        tensors: dict[str, Any] = {}
        mapping = _Mapping()
        for name in self.weight_files():
            if (path := self._find(name)) is None:
                raise CheckpointError(f"{self.source} has no {name}, which its {INDEX} lists.")
            keys = mapping.open(path).keys()
            if repeated := tensors.keys() & set(keys):
                raise CheckpointError(f"{path} holds {min(repeated)}, and so does another file of the model.")
            tensors |= {key: _StoredTensor(mapping, path, key) for key in keys}
        return tensors

    def adapter_tensors(self) -> dict[str, Any]:
        """A lazy tensor for each key of the adapter."""
        if (path := self._find(ADAPTER_WEIGHTS)) is None:
            raise CheckpointError(
                f"{self.source} has an {ADAPTER} but no {ADAPTER_WEIGHTS}. Pickled weights (.bin) are not read: "
                "save the adapter again with PEFT, which writes safetensors."
            )
        mapping = _Mapping()
        keys = mapping.open(path).keys()
        return {key: _StoredTensor(mapping, path, key) for key in keys}

    def weight_files(self) -> list[str]:
        if self._find(SINGLE):
            return [SINGLE]
        index = self.json(INDEX)
        if index is None:
            raise CheckpointError(
                f"{self.source} has neither {SINGLE} nor {INDEX}. Pickled weights (.bin) are not read: "
                "save the model again with transformers, which writes safetensors."
            )
        files = index.get("weight_map")
        if (
            not files
            or not isinstance(files, dict)
            or not all(isinstance(name, str) for name in files.values())
        ):
            raise CheckpointError(f"The {INDEX} of {self.source} needs a weight_map from keys to file names.")
        names = sorted(set(files.values()))
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CheckpointError(
                    f"The {INDEX} of {self.source} names {name}, which is outside the folder."
                )
        return names


class _Mapping:
    """The one file that is open. Its pages count as this process's memory until it closes, so it closes often."""

    def __init__(self) -> None:
        self._file: Any = None
        self._path: Path | None = None
        self._touched = 0
        self._versions: dict[Path, tuple[int, int]] = {}

    def open(self, path: Path, values: int = 0) -> Any:
        """The file, to read a tensor of so many values."""
        if path != self._path or (values and self._touched + values > _MAPPED_VALUES):
            try:
                self._file, self._path, self._touched = safe_open(path, framework="pt"), path, 0
                status = path.stat()
            except (SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"{path} is damaged or incomplete; fetch it again. ({error})"
                ) from error
            version = (status.st_size, status.st_mtime_ns)
            if self._versions.setdefault(path, version) != version:
                raise CheckpointError(f"{path} was replaced while it was being read. Load the model again.")
        self._touched += values
        return self._file


class _StoredTensor:
    """Like a safetensors slice, but it keeps no file open."""

    def __init__(self, mapping: _Mapping, path: Path, key: str) -> None:
        self._mapping, self._path, self.key = mapping, path, key
        header = mapping.open(path).get_slice(key)
        self.shape: list[int] = header.get_shape()
        self.dtype: str = header.get_dtype()

    def __getitem__(self, index: Any) -> Tensor:
        return self._mapping.open(self._path, math.prod(self.shape)).get_slice(self.key)[index]
