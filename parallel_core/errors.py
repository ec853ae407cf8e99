"""The error family. Each message says what was given, what is needed and what to do."""

from parallel_kernels.errors import ConfigError, InputError, ParallelCoreError
from parallel_kernels.errors import require_choice as require_choice

__all__ = ["CheckpointError", "CommError", "ConfigError", "InputError", "LayoutError", "ParallelCoreError"]


class LayoutError(ParallelCoreError, ValueError):
    """Something can't be divided among the ranks in the way that was asked."""


class CheckpointError(ParallelCoreError):
    """Stored weights or state are missing, damaged, or do not fit what they are loaded into."""


class CommError(ParallelCoreError, RuntimeError):
    """Ranks disagree about what to exchange, or one of them failed or never arrived."""


def require_positive(**sizes: int) -> None:
    """Raise `ConfigError` unless every value is an integer of at least 1."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ConfigError(f"{name} must be a positive integer, but is {size!r}.")


def require_bool(**flags: object) -> None:
    """Raise `ConfigError` unless every value is true or false. A string such as `"no"` would count as true."""
    for name, flag in flags.items():
        if flag not in (False, True):
            raise ConfigError(f"{name} must be True or False, but is {flag!r:.80}.")
