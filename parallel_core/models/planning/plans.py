"""What `plan` found, as a table and as a plot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, overload

from parallel_core.models.planning.forecast import PARTS
from parallel_core.models.planning.hardware import Hardware
from parallel_core.pipeline_parallel.schedules.pictures import box, document

_AXES = ("tp", "cp", "pp", "ep", "expert_tp")
# Blues compute, and warm colours wait for other ranks.
_FILLS = dict(
    zip(
        PARTS,
        "#08467c #2a77b8 #6bb0de #bcdcf0 #888 #b5400c #e8770e #f6b73c #f9e3a8 #b0508c #2f9e77".split(),  # noqa: SIM905
        strict=True,
    )
)
_LEFT, _TIME, _MEMORY, _ROW = 370, 380, 110, 22


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One way to run a job, with estimates of its memory and speed.

    Attributes:
        sizes: The job's size on each axis, as in `DryRun`.
        microbatches: How many each data rank takes in a step.
        microbatch_size: The sequences in each.
        fully_shard: Use `data_parallel.fully_shard` and a plain optimizer, and not a `DistributedOptimizer`.
        build_options: The keywords for `build` or `from_pretrained`, beside the mesh.
        rank: A global rank that needs the most memory.
        peak_bytes: What it needs, as `DryRun.peak_bytes` counts it.
        seconds: The step's time by part, as in `DryRun`.
        tokens_per_second: For the whole job.
        mfu: The model's `flops` for each second, as a share of all the GPUs' peak.
    """

    sizes: Mapping[str, int]
    microbatches: int
    microbatch_size: int
    fully_shard: bool
    build_options: Mapping[str, Any]
    rank: int
    peak_bytes: int
    seconds: Mapping[str, float]
    tokens_per_second: float
    mfu: float
    _length: int = field(repr=False)
    _hardware: Hardware = field(repr=False)

    @property
    def step_seconds(self) -> float:
        """The whole step's time."""
        return sum(self.seconds.values())

    @property
    def mesh_options(self) -> dict[str, int]:
        """The keywords for `init_mesh`."""
        return {axis: self.sizes[axis] for axis in _AXES}

    @property
    def dry_run_options(self) -> dict[str, Any]:
        """The keywords with which `dry_run` checks this plan."""
        job = {"world_size": self.sizes["world"], "length": self._length, "hardware": self._hardware}
        batch = {"microbatches": self.microbatches, "microbatch_size": self.microbatch_size}
        return {**job, **self.mesh_options, **batch, "fully_shard": self.fully_shard, **self.build_options}

    def __str__(self) -> str:
        def listed(options: Mapping[str, Any]) -> str:
            return ", ".join(f"{name}={value!r}" for name, value in options.items())

        if self.fully_shard:
            optimizer = "torch.optim.AdamW(data_parallel.fully_shard(model, mesh=mesh).parameters())"
        else:
            optimizer = "data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh)"
        return "\n".join(
            [
                f"mesh = pc.init_mesh({listed(self.mesh_options)})",
                f"model = models.build(config, mesh=mesh, {listed(self.build_options)})",
                f"optimizer = {optimizer}",
                f"# Each data rank takes {self.microbatches} microbatches of {self.microbatch_size}.",
                f"# An estimate: {self.peak_bytes / 2**30:.1f} GiB on rank {self.rank}, and {self.step_seconds:.3g} s",
                f"# ({', '.join(f'{part} {seconds:.2g}' for part, seconds in self.seconds.items())}).",
            ]
        )


class Plans(Sequence[Plan]):
    """The layouts that fit, fastest first. Print them for a table. A notebook shows them as a plot."""

    def __init__(self, plans: Iterable[Plan], hardware: Hardware, limit: float) -> None:
        self._plans, self._hardware, self._limit = tuple(plans), hardware, limit

    @overload
    def __getitem__(self, index: int) -> Plan: ...
    @overload
    def __getitem__(self, index: slice) -> Plans: ...
    def __getitem__(self, index: int | slice) -> Plan | Plans:
        if isinstance(index, slice):
            return Plans(self._plans[index], self._hardware, self._limit)
        return self._plans[index]

    def __len__(self) -> int:
        return len(self._plans)

    def __repr__(self) -> str:
        return f"{self._title()}\n{table(self)}"

    def svg(self) -> str:
        """An SVG document with two bars for each plan: its step's time by part, and its memory."""
        bottom, right = _ROW * (len(self) + 1), _LEFT + _TIME + 60
        scale = _TIME / max((each.step_seconds for each in self), default=1)
        parts = [f'<text x="4" y="14">{escape(self._title())}</text>']
        for row, each in enumerate(self, 1):
            top, left = row * _ROW, float(_LEFT)
            parts += [f'<text x="4" y="{top + 13}">{_label(each)}</text>']
            for part, seconds in each.seconds.items():
                parts += [box(left, top, seconds * scale, _ROW - 4, _FILLS[part], f"{part}: {seconds:.3g} s")]
                left += seconds * scale
            parts += [f'<text x="{left + 4:.1f}" y="{top + 13}">{each.step_seconds:.3g} s</text>']
            parts += [box(right, top, _MEMORY, _ROW - 4, "#eee")]
            parts += [
                box(right, top, _MEMORY * each.peak_bytes / self._hardware.memory_bytes, _ROW - 4, "#777")
            ]
            parts += [
                f'<text x="{right + _MEMORY + 4}" y="{top + 13}">{each.peak_bytes / 2**30:.1f} GiB</text>'
            ]
        left = 4
        for part in _present(self):
            parts += [box(left, bottom + 6, 11, 11, _FILLS[part])]
            parts += [f'<text x="{left + 15}" y="{bottom + 15}">{part}</text>']
            left += 32 + 6 * len(part)
        return document(parts, right + _MEMORY + 60, bottom + 24)

    def _repr_svg_(self) -> str:
        return self.svg()

    def _title(self) -> str:
        return f"Estimates for {self._hardware.name}, with at most {self._limit / 2**30:.1f} GiB on each"


def _present(plans: Sequence[Plan]) -> list[str]:
    return [part for part in PARTS if any(part in each.seconds for each in plans)]


def _layout(plan: Plan) -> str:
    axes = [f"{axis}={size}" for axis, size in plan.sizes.items() if size > 1 and axis != "world"]
    return " ".join([*axes, *["sharded"] * plan.fully_shard]) or "one GPU"


def _schedule(plan: Plan) -> str:
    name, chunks = plan.build_options["schedule"], plan.build_options["chunks"]
    return name if chunks == 1 or name not in ("gpipe", "interleaved", "zero_bubble") else f"{name} ×{chunks}"


def _label(plan: Plan) -> str:
    return f"{_layout(plan)}, {_schedule(plan)}, recompute {plan.build_options['recompute']}"


def table(plans: Sequence[Plan]) -> str:
    """The last columns are percentages of the step's time."""
    axes = [part for part in _present(plans) if part in ("tp", "cp", "ep", "pp", "dp")]
    rows = [["layout", "schedule", "recompute", "batch", "GiB", "step s", "tokens/s", "MFU"]]
    rows[0] += [f"{axis} %" for axis in axes]
    for each in plans:
        choices = [_layout(each), _schedule(each), each.build_options["recompute"]]
        figures = [f"{each.microbatches}×{each.microbatch_size}", f"{each.peak_bytes / 2**30:.1f}"]
        figures += [f"{each.step_seconds:#.3g}", f"{each.tokens_per_second:,.0f}", f"{each.mfu:.0%}"]
        shares = [f"{100 * each.seconds.get(axis, 0) / each.step_seconds:.0f}" for axis in axes]
        rows.append([*choices, *figures, *shares])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[at]) if at < 3 else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )
