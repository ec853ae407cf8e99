"""What a GPU and its links can do, and so how long a transfer takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from parallel_core.errors import ConfigError, require_choice, require_positive

_LINK_EFFICIENCY = 0.8
_LATENCY = 10e-6  # Seconds for a collective to start, and half as many again for each further node.
# Data sheets count in GB and TFLOP/s. No cluster has less than these, so a smaller figure has kept such a unit.
_LEAST = {
    "memory_bytes": (1e6, "bytes, as 80e9 for 80 GB"),
    "flops": (1e12, "FLOP/s, as 989e12 for 989 TFLOP/s"),
    "memory_bandwidth": (1e10, "bytes/s, as 3.35e12 for 3.35 TB/s"),
    "link_bandwidth": (1e8, "bytes/s in one direction, as 450e9 for 450 GB/s"),
    "network_bandwidth": (1e7, "bytes/s for one GPU, as 50e9 for 400 Gb/s"),
}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One GPU of a cluster, for `plan` and `dry_run`. Rates are the data sheet's, for each second and direction.

    Attributes:
        name: What reports call it.
        memory_bytes: Its memory.
        flops: Its dense 16-bit peak, of which MFU is a share.
        memory_bandwidth: Bytes from its memory.
        link_bandwidth: Bytes from it to the other GPUs of its node.
        network_bandwidth: Bytes from it to other nodes. 400 Gb/s for each GPU is `50e9`.
        node_size: How many GPUs a node has. They have consecutive ranks.
        matmul_efficiency: The share of `flops` that a large matrix product sustains.
        expert_efficiency: The same for the experts' grouped products.
        attention_efficiency: The same for attention, counting only the scores that causality leaves.
    """

    name: str = "GPU"
    memory_bytes: float
    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    node_size: int = 8
    matmul_efficiency: float = 0.58
    expert_efficiency: float = 0.4
    attention_efficiency: float = 0.5

    def __post_init__(self) -> None:
        require_positive(node_size=self.node_size)
        for name in (entry.name for entry in fields(self) if entry.type == "float"):
            value, share = getattr(self, name), name.endswith("efficiency")
            if not isinstance(value, int | float) or not 0 < value < math.inf or (share and value > 1):
                wanted = "above 0 and at most 1" if share else "a positive number"
                raise ConfigError(f"{name} must be {wanted}, but is {value!r}.")
        for name, (least, unit) in _LEAST.items():
            if (value := getattr(self, name)) < least:
                raise ConfigError(f"{name}={value:g} is too small for any GPU. Give it in {unit}.")

    @classmethod
    def named(cls, name: str, /, **changes: Any) -> Hardware:
        """`"a100"`, `"h100"`, `"h200"`, `"b200"` or `"mi300x"`, with these fields changed."""
        key = name.lower() if isinstance(name, str) else name
        require_choice("hardware", key, tuple(_KNOWN))
        if unknown := sorted(changes.keys() - set(names := [entry.name for entry in fields(cls)])):
            raise ConfigError(f"Hardware has no {unknown[0]}. Its fields are {', '.join(names)}.")
        return replace(_KNOWN[key], **changes)


def _card(name: str, gb: int, tflops: int, memory: int, link: int, network: int, **shares: Any) -> Hardware:
    """The three bandwidths are in GB/s."""
    return Hardware(
        name=name,
        memory_bytes=gb * 1e9,
        flops=tflops * 1e12,
        memory_bandwidth=memory * 1e9,
        link_bandwidth=link * 1e9,
        network_bandwidth=network * 1e9,
        **shares,
    )


_KNOWN = {
    card.name.lower(): card
    for card in (
        _card(
            "A100",
            80,
            312,
            2039,
            300,
            25,
            matmul_efficiency=0.7,
            expert_efficiency=0.5,
            attention_efficiency=0.6,
        ),
        _card("H100", 80, 989, 3350, 450, 50),
        _card("H200", 141, 989, 4800, 450, 50),
        _card(
            "B200",
            180,
            2250,
            7700,
            900,
            50,
            matmul_efficiency=0.52,
            expert_efficiency=0.36,
            attention_efficiency=0.45,
        ),
        _card(
            "MI300X",
            *(192, 1307, 5300, 448, 50),
            matmul_efficiency=0.42,
            expert_efficiency=0.29,
            attention_efficiency=0.28,
        ),
    )
}


def hardware_of(given: str | Hardware, node_size: int | None = None) -> Hardware:
    found = given if isinstance(given, Hardware) else Hardware.named(given)
    return found if node_size is None else replace(found, node_size=node_size)


def ring_seconds(hardware: Hardware, ranks: Sequence[int], sent: float) -> float:
    """A collective in which each rank sends so many bytes. Its rings use the network of all its ranks on a node."""
    if len(ranks) == 1:
        return 0.0
    node = hardware.node_size
    near = sum(rank // node == ranks[0] // node for rank in ranks[:node])
    rate = hardware.link_bandwidth
    if near < len(ranks):
        rate = min(rate, near * hardware.network_bandwidth)
    return _LATENCY * (1 + len(ranks) / near) / 2 + sent / (rate * _LINK_EFFICIENCY)


def direct_seconds(hardware: Hardware, near: float, far: float) -> float:
    """Sending so many bytes straight to ranks on this node, and to ranks on others."""
    slowest = max(near / hardware.link_bandwidth, far / hardware.network_bandwidth)
    return _LATENCY * (2 if far else 1) + slowest / _LINK_EFFICIENCY
