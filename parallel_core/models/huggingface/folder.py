"""The files of one model, in a local folder or on the hub. Tensors are read by slices, and never unpickled."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from parallel_core.errors import CheckpointError

_MAX_JSON_BYTES = 64 << 20  # The index of a model with 100,000 tensors takes about 10 MB.
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Folder:
    """A folder, or a hub repository whose files are downloaded as they are asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source, self.revision = os.fspath(source), revision
        self._unreachable = ""
        path = Path(source).expanduser()
        self._local = path if path.is_dir() else None
        hub_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
        if self._local is None and (path.exists() or not hub_name):
            raise CheckpointError(
                f"{self.source} is no folder. Pass a folder with a config.json, or a hub name."
            )
        if self._local is not None and revision is not None:
            raise CheckpointError(
                f"revision={revision!r} picks a version on the hub, but {self.source} is a folder."
            )

    def _find(self, name: str) -> Path | None:
        if self._local is not None:
            return self._local / name if (self._local / name).is_file() else None
        try:
            import huggingface_hub as hub
        except ImportError as error:
            raise CheckpointError(
                f"{self.source} is no folder. To download it from the hub, install this library's 'hf' extra, "
                "or run: pip install huggingface_hub"
            ) from error
        try:
            path = Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except Exception as error:  # Each version of the hub's client has other network errors.
            missing = isinstance(error, hub.errors.EntryNotFoundError)
            if missing and name != "config.json":
                if isinstance(error, hub.errors.LocalEntryNotFoundError):
                    self._unreachable = f"The hub could not be reached, and {name} is not in its cache. "
                return None
            raise CheckpointError(
                f"{self.source} is no folder here, and its {name} could not be fetched from the hub: {error}"
            ) from error
        return path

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
        values = self.json("config.json")
        if values is None:
            raise CheckpointError(
                f"{self.source} has no config.json. Pass the folder that save_pretrained wrote."
            )
        return values

    def tensors(self) -> dict[str, Any]:
        """A lazy safetensors slice for each key."""
        single = self._find(_SINGLE)
        tensors: dict[str, Any] = {}
        for path in [single] if single else self._shards():
            try:
                file = safe_open(path, framework="pt")
                keys = file.keys()
                if repeated := tensors.keys() & set(keys):
                    raise CheckpointError(
                        f"{path} holds {min(repeated)}, and so does another file of the model."
                    )
                tensors |= {key: file.get_slice(key) for key in keys}
            except (SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"{path} is damaged or incomplete; fetch it again. ({error})"
                ) from error
        return tensors

    def _shards(self) -> list[Path]:
        index = self.json(_INDEX)
        if index is None:
            raise CheckpointError(
                f"{self._unreachable}{self.source} has neither {_SINGLE} nor {_INDEX}. "
                "Pickled weights (.bin) are not read: "
                "save the model again with transformers, which writes safetensors."
            )
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(
                f"The {_INDEX} of {self.source} needs a weight_map from keys to file names."
            )
        paths = []
        for name in sorted(set(files.values())):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CheckpointError(
                    f"The {_INDEX} of {self.source} names {name}, which is outside the folder."
                )
            path = self._find(name)
            if path is None:
                raise CheckpointError(
                    f"{self._unreachable}{self.source} has no {name}, which its {_INDEX} lists."
                )
            paths.append(path)
        return paths
