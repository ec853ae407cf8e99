"""A benchmark's results: tables on the screen and in Markdown, and every sample in JSON."""

from __future__ import annotations

import json
import os
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import parallel_core as pc

Row = dict[str, Any]
RESULTS = Path(__file__).parent / "results"
_PACKAGES = ("triton", "transformers", "megatron-core", "liger-kernel", "torchtitan")


class Report:
    """Rewrites its files after every case, so that a run cut short keeps what it measured."""

    def __init__(self, stem: Path, device: torch.device, ranks: int, writes: bool) -> None:
        self._stem, self._writes = stem, writes
        self._data: dict[str, Any] = {"environment": environment(device, ranks), "cases": [], "targets": []}
        self._text: list[str] = []
        facts = "; ".join(f"{key}: {value}" for key, value in self._data["environment"].items())
        self._emit(f"# {stem.name}\n\n{facts}")

    def add(self, title: str, rows: list[Row], **raw: Any) -> None:
        self._data["cases"].append({"title": title, "rows": rows, **raw})
        self._emit(f"## {title}\n\n{table(rows)}")

    def add_target(self, row: Row) -> None:
        self._data["targets"].append(row)

    def close(self) -> None:
        if self._data["targets"]:
            self._emit(f"## Targets\n\n{table(self._data['targets'])}")
        if self._writes:
            print(f"Results are in {self._stem}.md and .json", flush=True)

    def _emit(self, text: str) -> None:
        if self._writes:
            print(text, end="\n\n", flush=True)
            self._text.append(text)
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            Path(f"{self._stem}.md").write_text("\n\n".join(self._text) + "\n", encoding="utf-8")
            Path(f"{self._stem}.json").write_text(json.dumps(self._data, indent=1), encoding="utf-8")


def environment(device: torch.device, ranks: int) -> Row:
    """The hardware and the versions that a figure belongs to."""
    facts: Row = {
        "date": datetime.now(UTC).isoformat(timespec="minutes"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "cpu": f"{_cpu_name()}, {os.cpu_count()} cores",
        "ranks": ranks,
        "threads per rank": torch.get_num_threads(),
        "python": platform.python_version(),
        "parallel-core": pc.__version__,
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    return facts


def table(rows: list[Row]) -> str:
    """Markdown, with notes last and no empty column."""
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if value not in (None, ""))
    header = sorted(keys, key=lambda key: key == "note")
    lines = [header, *([_cell(row.get(key)) for key in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    if header[-1:] == ["note"]:
        widths[-1] = len("note")
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return " to ".join(map(_cell, value))
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value).replace("|", "/")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
