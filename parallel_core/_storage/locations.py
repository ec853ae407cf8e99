"""What a user may give as a path: a local one or, for checkpoints, a URL. No message repeats a URL that is refused."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from parallel_core.errors import ConfigError

# `Path` drops a URL's second slash, and making it absolute puts folders in front. A shell leaves quotes and spaces.
_LIKE_URL = re.compile(r"(?:^|/|::|\b(?=\w+://))[\s'\"]*([A-Za-z][A-Za-z0-9+_]+):/")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+_]+)://([^/]*)(.*)", re.DOTALL)
_AZURE = ("abfs", "abfss", "az")  # Their URLs read container@account.


@dataclass(frozen=True, order=True)
class Url:
    """A place in a store, with as much of `Path` as checkpoints use. `origin` is such as `s3://bucket`."""

    origin: str
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join((self.origin, *self.parts))

    def __truediv__(self, name: str) -> Url:
        return Url(self.origin, (*self.parts, name))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> Url:
        return Url(self.origin, self.parts[:-1])


Location: TypeAlias = Path | Url


def for_user(location: Location) -> Path | str:
    return str(location) if isinstance(location, Url) else location


def _text(path: object) -> str:
    """cloudpathlib's objects print as their URL, but give the system a path in a temporary cache."""
    if isinstance(path, os.PathLike) and _URL.fullmatch(str(path)):
        return str(path)
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""


def refuse_url(path: object) -> None:
    """Raise `ConfigError` for a URL, which the system would take for a local folder such as `s3:`."""
    if found := _LIKE_URL.search(_text(path)):
        raise ConfigError(
            f"The path is a URL ({found[1]}://...), and this takes only local paths. Use a mounted file system "
            "that all ranks see, and copy the files from or to the store."
        )


def as_path(path: object) -> Path:
    """A local folder."""
    refuse_url(path)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"The path must be a string or a Path that names a folder, but is {path!r:.80}.")
    return Path(os.path.abspath(Path(path).expanduser()))


def as_location(path: object) -> Location:
    """A local folder, or one at a URL that is safe to print."""
    text = _text(path)
    if not (like := _LIKE_URL.search(text)):
        return as_path(path)
    if re.search(r"::\w+:/", text):
        raise ConfigError(
            "The path is a chain of URLs. A cache or an archive would hide what other ranks write, so give the "
            "store's own URL."
        )
    if not (found := _URL.fullmatch(text)):
        raise ConfigError(
            f"The path is a URL that does not begin with {like[1]}://. Pass it as a string, as Path drops a "
            "slash, and with nothing in front: no folder, space or quote."
        )
    scheme, host, rest = found[1].lower(), found[2], found[3]
    if scheme in ("file", "local"):
        return as_path(rest if host == "localhost" else host + rest)
    # A secret key may have a slash in it, which puts its @ beyond the host.
    if "?" in text or ("@" in host and scheme not in _AZURE) or (":" in host and "@" in text):
        raise ConfigError(
            f"The {scheme}:// URL has a user, a password or a query, which would be printed with it. Give "
            "credentials and options in the environment, or in fsspec's configuration."
        )
    # fsspec cuts a name off at ::, so every file would be written over the one object that the rest names.
    if special := re.search(r"::|[*\[]", text):
        raise ConfigError(
            f"{text} has {special[0]} in it, which fsspec reads as a chain or a pattern. Name the folder without it."
        )
    parts = tuple(part for part in rest.split("/") if part)
    if {".", ".."} & set(parts) or not (host or parts):
        raise ConfigError(f"{text} must name a folder in full, with no . or .., as in {scheme}://bucket/run.")
    return Url(f"{scheme}://{host}", parts)
