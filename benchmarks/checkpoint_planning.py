"""What the ranks of a large Llama job would tell rank 0 at a save, made in one process."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from parallel_core._geometry.regions import Region, regions_of_span
from parallel_core.dist_checkpointing.manifest import TensorInfo
from parallel_core.dist_checkpointing.planning import Claim, Holding

HIDDEN, KEYS, FFN = 8192, 1024, 28672  # Llama 3 70B.
# Each weight's shape, and the dimension that tensor parallelism cuts.
LAYER = {
    **{"attention.q": ((HIDDEN, HIDDEN), 0), "attention.out": ((HIDDEN, HIDDEN), 1)},
    **{"attention.k": ((KEYS, HIDDEN), 0), "attention.v": ((KEYS, HIDDEN), 0)},
    **{"mlp.gate": ((FFN, HIDDEN), 0), "mlp.up": ((FFN, HIDDEN), 0), "mlp.down": ((HIDDEN, FFN), 1)},
    **{"attention_norm": ((HIDDEN,), None), "mlp_norm": ((HIDDEN,), None)},
}
STYLES = {
    "copies": "weights and AdamW copied over dp",
    "zero": "state in flat buckets, one a layer",
    "fsdp": "every tensor cut over dp",
}


def _share(region: Region, dim: int | None, rank: int, ranks: int) -> Region:
    if dim is None:
        return region
    low, high = (region.size[dim] * index // ranks for index in (rank, rank + 1))
    return region.cut(dim, region.start[dim] + low, high - low)


def _layer(style: str, tp_rank: int, tp: int, dp_rank: int, dp: int) -> Iterator[tuple[str, str, Holding]]:
    boxes = {name: _share(Region.whole(shape), dim, tp_rank, tp) for name, (shape, dim) in LAYER.items()}
    span = math.ceil(sum(box.numel for box in boxes.values()) / dp)
    first = dp_rank * span
    for name, box in boxes.items():
        weight = state = (box,)
        if style == "fsdp":
            weight = state = tuple(part for part in [_share(box, 0, dp_rank, dp)] if part.numel)
        if style == "zero":
            parts = regions_of_span(box.size, max(first, 0), min(first + span, box.numel))
            state = tuple(
                Region(tuple(map(sum, zip(at, box.start, strict=True))), size) for at, size in parts
            )
            first -= box.numel
        shape = LAYER[name][0]
        yield "model/", f"{name}.weight", Holding(TensorInfo(torch.bfloat16, shape), weight)
        yield (
            "optimizer/model/",
            f"{name}.weight/step",
            Holding(TensorInfo(torch.float32, ()), (Region((), ()),)),
        )
        for field in ("master", "exp_avg", "exp_avg_sq") if state else ():
            holding = Holding(TensorInfo(torch.float32, shape), state, style == "zero")
            yield "optimizer/model/", f"{name}.weight/{field}", holding


def claims(style: str, *, tp: int, pp: int, dp: int, layers: int) -> Iterator[Claim]:
    """Each rank's claim, in the order of the ranks."""
    for stage in range(pp):
        held = range(layers * stage // pp, layers * (stage + 1) // pp)
        for dp_rank in range(dp):
            for tp_rank in range(tp):
                layer = list(_layer(style, tp_rank, tp, dp_rank, dp))
                yield Claim(
                    {f"{key}layers.{i}.{name}": holding for i in held for key, name, holding in layer}
                )
