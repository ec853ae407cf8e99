"""Places for a run's figures. None touches a file before its first report, so every rank may make one."""

from __future__ import annotations

import importlib.util
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parallel_core._storage import refuse_url
from parallel_core.errors import ConfigError


class LoggingSink:
    """Logs each report as one line, at the level INFO.

    Args:
        logger: By default the logger `parallel_core.metrics`.
        keys: The figures to show; by default, all that are known.
    """

    def __init__(self, logger: logging.Logger | None = None, *, keys: Sequence[str] | None = None) -> None:
        if not isinstance(logger, logging.Logger | logging.LoggerAdapter | None) or isinstance(keys, str):
            raise ConfigError(
                f"LoggingSink takes a logging.Logger and a list of keys, but got {logger!r} and {keys!r}."
            )
        self._logger, self._keys = logger or logging.getLogger("parallel_core.metrics"), keys

    def __call__(self, figures: Mapping[str, Any]) -> None:
        known = [key for key in self._keys or figures if figures.get(key) is not None]
        self._logger.info("%s", "  ".join(f"{key} {_shown(figures[key])}" for key in known))


class JsonLinesSink:
    """Appends each report to a file as a line of JSON. NaN and infinity, which JSON lacks, become strings.

    Args:
        path: The file. Its folder is made if need be.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        refuse_url(path)
        self._path = Path(path).expanduser()

    def __call__(self, figures: Mapping[str, Any]) -> None:
        line = json.dumps(json.loads(json.dumps(dict(figures), default=str), parse_constant=str))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")  # A job that was killed may have left half a line.
            file.write(b"\n" * torn + line.encode() + b"\n")


class TensorBoardSink:
    """Writes each numeric figure as a scalar, against `steps`. It needs the `tensorboard` package.

    After a resume, TensorBoard hides what the earlier job wrote from the first new report's step on.

    Args:
        folder: The log folder.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ConfigError("TensorBoardSink needs tensorboard. Run: pip install tensorboard.")
        if "://" not in os.fspath(
            folder
        ):  # TensorBoard opens URLs itself, but not one that `Path` has mangled.
            refuse_url(folder)
        self._folder = os.path.expanduser(folder)
        self._writer: Any = None

    def __call__(self, figures: Mapping[str, Any]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(self._folder, purge_step=figures["steps"])
        for key, value in figures.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(key, value, figures["steps"])
        self._writer.flush()

    def close(self) -> None:
        """Close the file. Every report has already been flushed."""
        if self._writer is not None:
            self._writer.close()


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)
