"""Sharding records, logical names, whole tensors, initialisation and dropout."""

from parallel_core._weights import ddp as ddp  # Importing it installs its check.
