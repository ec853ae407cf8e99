"""A repository on the hub as a folder: one commit for all ranks, and one download for each machine's cache."""

from __future__ import annotations

import json
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from parallel_core import _storage as storage
from parallel_core.comm.coordinator import announce
from parallel_core.comm.group import Group
from parallel_core.comm.values import agreeing, fail_together, gather_values
from parallel_core.errors import CheckpointError
from parallel_core.models.huggingface.folder import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    INDEX,
    SINGLE,
    Folder,
)


def open_folder(source: str | os.PathLike[str], revision: str | None, world: Group) -> Folder:
    """Collective. The local folder of that name, or else the repository."""
    advice = "Give all ranks the same hub name, or a folder that each of them sees."
    with agreeing(world, advice=advice, error=CheckpointError) as facts:
        path, name = storage.as_path(source), os.fspath(source)
        remote = (
            isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not path.exists()
        )
        if not remote and not path.is_dir():
            raise CheckpointError(f"{name} is no folder. Pass a folder with a {CONFIG}, or a hub name.")
        if not remote and revision is not None:
            raise CheckpointError(
                f"revision={revision!r} picks a version on the hub, but {name} is a folder."
            )
        facts["what to load"] = f"the hub's {name} at {revision or 'main'}" if remote else "a local folder"
        hub = _client(name) if remote else None
    return Repository(hub, name, revision, world) if remote else Folder(name, path)


def _client(name: str) -> Any:
    try:
        import huggingface_hub.constants
        import huggingface_hub.errors
    except ImportError as error:
        raise CheckpointError(
            f"{name} is no folder. To download it from the hub, install this library's 'hf' extra, "
            "or run: pip install huggingface_hub"
        ) from error
    return huggingface_hub


class Repository(Folder):
    """Constructing one is collective, and fetches the configs. Only rank 0 asks the hub what it holds."""

    def __init__(self, hub: Any, name: str, revision: str | None, world: Group) -> None:
        super().__init__(name, Path(name))
        self._hub, self._world, self._revision = hub, world, revision
        self.origin = name, revision
        self._paths: dict[str, Path] = {}
        caches = gather_values([socket.gethostname(), os.fspath(hub.constants.HF_HUB_CACHE)], world)
        self._fills_cache = caches.index(caches[world.rank]) == world.rank
        with fail_together(world):
            # The cache keeps a file under snapshots/<commit>/.
            first = Path() if world.rank else self._first_config()
        self._revision = announce(first.parent.name, world)
        self._fetch(self._present([ADAPTER] if first.name == ADAPTER else [CONFIG, GENERATION, ADAPTER]))

    def _first_config(self) -> Path:
        """The model's, or the adapter's in a repository that has only an adapter."""
        try:
            return self._require(CONFIG)
        except CheckpointError as error:
            if error.__cause__ is None or self._known_absent(CONFIG, error.__cause__.__cause__):
                with suppress(CheckpointError):
                    return self._require(ADAPTER)
            raise

    def fetch_adapter(self) -> None:
        self._fetch(self._present([ADAPTER_WEIGHTS]))

    def fetch_weights(self) -> None:
        single = self._present([SINGLE])
        self._fetch(single or self._present([INDEX]))
        with fail_together(self._world):
            names = self.weight_files()
        self._fetch([] if single else names)

    def _find(self, name: str) -> Path | None:
        return self._paths.get(name)

    def _present(self, names: Sequence[str]) -> list[str]:
        """Collective. Those of these files that the commit has."""
        with fail_together(self._world):
            found = [] if self._world.rank else [name for name in names if self._download(name)]
        return json.loads(announce(json.dumps(found), self._world))

    def _fetch(self, names: Sequence[str]) -> None:
        """Collective. Ranks meet after each file, so that a large model does not outlast the group's timeout."""
        for name in names:
            with fail_together(self._world):
                if self._fills_cache:
                    self._require(name)
        with fail_together(self._world):
            self._paths |= {name: self._require(name) for name in names}

    def _require(self, name: str) -> Path:
        if (path := self._download(name)) is None:
            raise CheckpointError(f"{self.source} is no folder here, and the hub has no {name} for it.")
        return path

    def _download(self, name: str) -> Path | None:
        """`None` means that the file does not exist. A cached file of a given commit takes no request."""
        errors = self._hub.errors
        try:
            return Path(self._hub.hf_hub_download(self.source, name, revision=self._revision))
        except Exception as error:  # Each version of the hub's client has other network errors.
            if isinstance(error, errors.LocalEntryNotFoundError):
                if name != CONFIG and self._known_absent(name, error.__cause__):
                    return None
            elif isinstance(error, errors.EntryNotFoundError):
                return None
            raise CheckpointError(
                f"{self.source} is no folder here, and its {name} could not be fetched from the hub. Try again, "
                f"or set HF_HUB_OFFLINE=1 to use only what the cache holds. ({error})"
            ) from error

    def _known_absent(self, name: str, cause: BaseException | None) -> bool:
        """The client raises one error for a hub that is down, for offline mode and for a mirror's plain 404."""
        status = getattr(getattr(cause, "response", None), "status_code", None)
        noted = self._hub.try_to_load_from_cache(self.source, name, revision=self._revision) is not None
        return status == 404 or noted or self._hub.constants.HF_HUB_OFFLINE
