"""Where checkpoints and exported models are kept, and how they become durable and visible all at once."""

from __future__ import annotations

from typing import Any

from parallel_core._storage.disk import DISK, appears, make_folder, publish, remove, sync_folder, write
from parallel_core._storage.interface import (
    LOCK_FILE,
    Entry,
    Reader,
    Storage,
    StoreError,
    raise_if_store_failed,
    reading,
    writing,
)
from parallel_core._storage.locations import Location, Url, as_location, as_path, for_user, refuse_url

__all__ = [
    "LOCK_FILE",
    "Entry",
    "Location",
    "Reader",
    "Storage",
    "StoreError",
    "Url",
    "appears",
    "as_location",
    "as_path",
    "for_user",
    "make_folder",
    "publish",
    "raise_if_store_failed",
    "reading",
    "refuse_url",
    "remove",
    "storage_of",
    "sync_folder",
    "write",
    "writing",
]


def storage_of(path: Location) -> Storage[Any]:
    """The store that has this path."""
    if not isinstance(path, Url):
        return DISK
    from parallel_core._storage.objects import object_store  # Only a URL loads fsspec.

    return object_store(path.origin)
