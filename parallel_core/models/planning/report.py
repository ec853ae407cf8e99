"""What a dry run found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """What one rank holds and sends in a training step. Print it for a table.

    Attributes:
        rank: The global rank: the one asked for, or else one that needs the most memory.
        sizes: The job's size on each axis: `tp`, `cp`, `dp`, `pp`, `ep`, `expert_tp` and `world`.
        stage_layers: How many layers each stage of the pipeline has.
        parameter_bytes: The weights and buffers.
        gradient_bytes: Their gradients.
        optimizer_bytes: The master weights and moments.
        activation_bytes: The most that forward and backward hold beyond those three: saved tensors,
            temporaries and messages, and under full sharding the gathered weights and their gradients.
        host_bytes: The pinned host memory that offloaded activations take.
        offloaded_bytes: What offload copies to the host in the step, and back again.
        bytes_sent: For each axis of the mesh that carries anything, as `comm.Trace.bytes_sent` counts it.
        bubble: The share of the step in which the pipeline's busiest rank waits, if time goes by FLOPs.
        seconds: An estimate of the whole job's step on its busiest rank, by part. `matmul`, `experts`, `attention`
            and `elementwise` are computing, and `launch` is waiting for the host. `tp`, `cp`, `ep` and `dp` are
            communication that nothing hides, `pp` is the bubble, and `optimizer` is AdamW's update.
    """

    rank: int
    sizes: Mapping[str, int]
    stage_layers: tuple[int, ...]
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    bytes_sent: Mapping[str, int]
    bubble: float
    seconds: Mapping[str, float]
    host_bytes: int = 0
    offloaded_bytes: int = 0

    @property
    def peak_bytes(self) -> int:
        """The four kinds of memory together."""
        return self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes

    @property
    def step_seconds(self) -> float:
        """An estimate of the step's time: all of `seconds`."""
        return sum(self.seconds.values())

    def __str__(self) -> str:
        axes = ", ".join(
            f"{axis}={size}" for axis, size in self.sizes.items() if size > 1 and axis != "world"
        )
        host = {"pinned on the host": self.host_bytes, "offloaded": self.offloaded_bytes}
        rows = {
            "parameters": _in_units(self.parameter_bytes),
            "gradients": _in_units(self.gradient_bytes),
            "optimizer": _in_units(self.optimizer_bytes),
            "activations": _in_units(self.activation_bytes),
            "peak memory": _in_units(self.peak_bytes),
            **{name: _in_units(count) for name, count in host.items() if count},
            **{f"sent over {axis}": _in_units(count) for axis, count in self.bytes_sent.items()},
            "bubble": f"{100 * self.bubble:.1f} %  ",
            "estimated time": f"{self.step_seconds:.3g} s  ",
        }
        title = f"One step of rank {self.rank} of {self.sizes['world']:,}" + (f" ({axes})" if axes else "")
        return "\n".join([title, *(f"  {name:<20}{value:>12}".rstrip() for name, value in rows.items())])


def _in_units(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.2f} {'KMGT'[power - 1]}iB" if power else f"{count} B  "
