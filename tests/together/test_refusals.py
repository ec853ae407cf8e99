"""Each row of the table of refused combinations raises at construction."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import parallel_core as pc
from parallel_core import models
from parallel_core import pipeline_parallel as pp
from parallel_core.data_parallel import DistributedOptimizer, Muon
from tests.harness.configs import BERT, GPT2, LLAMA, T5
from tests.harness.launch import ROOT


def building(config, **options):
    return lambda mesh: models.build(config, mesh=mesh, **options)


def optimizing(kind, wrap=lambda model: model, config=LLAMA, **options):
    return lambda mesh: DistributedOptimizer(
        wrap(models.build(config, mesh=mesh)), kind, mesh=mesh, **options
    )


def sharded_by_fsdp2(model):
    return fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def piping_ddp(mesh):
    return pp.Pipeline({0: DistributedDataParallel(nn.Linear(2, 2))}, group=mesh.pp)


ONE_HEAD, TWO_HEADS = (replace(GPT2, hidden=8, heads=heads) for heads in (1, 2))
ROWS = {
    "BERT or T5 with cp > 1": [(2, {"cp": 2}, building(config), "cp=1") for config in (BERT, T5)],
    "ep > 1 or expert_tp > 1 for a model with no experts": [
        (2, {axis: 2}, building(LLAMA), f"{axis}=1") for axis in ("ep", "expert_tp")
    ],
    "tp above the number of heads": [(2, {"tp": 2}, building(ONE_HEAD), "Use tp = 1")],
    "tp above the number of key/value heads, and no multiple of it": [
        (3, {"tp": 3}, building(replace(LLAMA, heads=4, kv_heads=2)), "Use tp = 1, 2 or 4")
    ],
    '`context_parallel="all_to_all"` with fewer than cp heads on a tp rank': [
        (4, {"tp": 2, "cp": 2}, building(TWO_HEADS, context_parallel="all_to_all"), "Use the ring")
    ],
    "Overlapped linears at tp > 1 without sequence parallelism": [
        (
            2,
            {"tp": 2},
            building(LLAMA, sequence_parallel=False, overlap_gather=True),
            "sequence_parallel=False",
        )
    ],
    "`1f1b` with several chunks, or a V schedule with other than two": [
        (2, {"pp": 2}, building(LLAMA, schedule=name, chunks=3), "use interleaved")
        for name in ("1f1b", "v_half")
    ],
    "An optimizer's `overlap_gather` with `shard_state=False`": [
        (2, {}, optimizing(torch.optim.AdamW, overlap_gather=True, shard_state=False), "no gather to overlap")
    ],
    "torch's Muon or Adafactor with sharded state, or on weights that ranks split": [
        (2, {}, optimizing(torch.optim.Adafactor), "shard_state=False"),
        (2, {"tp": 2}, optimizing(torch.optim.Adafactor, shard_state=False), "Use tp=1"),
    ],
    "`data_parallel.Muon` on weights that FSDP2 shards": [
        (2, {}, lambda mesh: Muon(sharded_by_fsdp2(nn.Linear(2, 2)).parameters()), "Leave fully_shard out"),
        (2, {}, optimizing(Muon, sharded_by_fsdp2), "already reduces"),
    ],
    "Muon's `qk_clip` with a QK norm": [
        (2, {"tp": 2}, optimizing(Muon, config=replace(LLAMA, qk_norm=True), qk_clip=100), "would cancel")
    ],
    "LBFGS or SparseAdam inside `DistributedOptimizer`": [
        (2, {}, optimizing(kind), kind.__name__) for kind in (torch.optim.LBFGS, torch.optim.SparseAdam)
    ],
    "`DistributedOptimizer` around DDP or FSDP2": [
        (2, {}, optimizing(torch.optim.AdamW, DistributedDataParallel), "already reduces")
    ],
    "DDP around a pipeline stage": [(2, {}, piping_ddp, "Use data_parallel.DistributedOptimizer")],
    "DDP over ranks that hold different shards": [
        (2, {"tp": 2}, lambda mesh: DistributedDataParallel(building(LLAMA)(mesh)), "mesh.dp_cp")
    ],
}


def test_the_table_has_these_rows():
    section = (ROOT / "docs/limits.md").read_text().split("## Refused combinations")[1].split("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", section, re.MULTILINE)[1:] == list(ROWS)


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("sizes", "construct", "advice"),
    [
        pytest.param(*case, marks=pytest.mark.world(world), id=row)
        for row, cases in ROWS.items()
        for world, *case in cases
    ],
)
def test_a_row_is_refused_with_advice(make_mesh, sizes, construct, advice):
    mesh = make_mesh(**sizes)
    with pytest.raises(pc.ParallelCoreError, match=advice):
        construct(mesh)


@pytest.mark.world(4)
@pytest.mark.parametrize("sizes", [{"ep": 2, "expert_tp": 2}, {"pp": 2, "ep": 2}])
def test_ranks_that_share_experts_and_differ_in_their_microbatch_count_all_raise(make_mesh, sizes):
    mesh, ids = make_mesh(**sizes), torch.arange(4)[None]
    experts = models.MoEConfig(num_experts=2, top_k=1, layer_ids=(0,))
    pipeline = models.build(replace(LLAMA, moe=experts), mesh=mesh).pipeline()
    microbatch = {"input_ids": ids, "targets": ids}
    pairs = "rank 0 has 1, and rank 1 has 2|rank 1 has 2, and rank 3 has 1"
    with pytest.raises(
        pc.CommError, match=f"share experts disagree on the number of microbatches: ({pairs})"
    ):
        pipeline.step([microbatch] * (2 if mesh.dp.rank == 1 else 1))
    assert pipeline.step([microbatch]).loss > 0
