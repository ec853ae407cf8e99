"""What the ranks of a large Llama job would tell each other at a hand-off, made in one process."""

from __future__ import annotations

import json

from benchmarks.checkpoint_planning import LAYER, _share
from parallel_core._geometry.regions import Region


def records(*, tp: int, pp: int, dp: int, layers: int, fsdp: bool = False) -> list[str]:
    """Each rank's record of the layers of Llama 3 70B in bf16, as `Inventory` writes it."""

    def record(stage: int, tp_rank: int, dp_rank: int) -> str:
        held, forms = range(layers * stage // pp, layers * (stage + 1) // pp), []
        for name, (shape, dim) in LAYER.items():
            box = _share(_share(Region.whole(shape), dim, tp_rank, tp), 0 if fsdp else None, dp_rank, dp)
            forms.append([[shape, "torch.bfloat16", False, *box], [f"layers.{i}.{name}" for i in held]])
        return json.dumps({"forms": forms, "aliases": {}, "configs": {}, "drifts": False})

    return [
        record(stage, tp_rank, dp_rank)
        for stage in range(pp)
        for dp_rank in range(dp)
        for tp_rank in range(tp)
    ]


NOTHING = json.dumps({"forms": [], "aliases": {}, "configs": {}, "drifts": False})
