"""The planner beside dry runs, exhaustive search, arithmetic and real steps."""

import os
import random
import re
from dataclasses import replace
from itertools import product
from xml.etree import ElementTree

import pytest
import torch

import parallel_core as pc
from parallel_core import models
from parallel_core.data_parallel import DistributedOptimizer, fully_shard

DENSE = models.DecoderConfig(
    vocab_size=32_000, hidden=2048, layers=8, heads=16, kv_heads=4, ffn_hidden=7168, max_positions=4096
)
MOE = replace(DENSE, moe=models.MoEConfig(num_experts=16, top_k=4, ffn_hidden=1024))
MIXED = replace(MOE, mtp_layers=1, moe=replace(MOE.moe, shared_ffn_hidden=1024, layer_ids=range(2, 8)))
BERT = models.BertConfig(
    vocab_size=32_000, hidden=2048, layers=8, heads=16, ffn_hidden=8192, max_positions=4096
)
SHORT = replace(DENSE, layers=4)
ROOMY = models.Hardware.named("h100", memory_bytes=1e15)
PLAIN = {"tp": 1, "cp": 1, "pp": 1, "microbatch_size": 1, "recompute": "none", "fully_shard": False}
SCHEDULES = ["1f1b", "interleaved", "zero_bubble", "zero_bubble_v", "v_half", "dual_pipe_v"]


def drawn(seed):
    draw = random.Random(seed).choice
    config = [DENSE, MOE, replace(DENSE, tie_embeddings=True), MIXED, MOE, DENSE, BERT][seed % 7]
    pp, size = draw([1, 2, 4]), draw([1, 2])
    layout = {"tp": draw([1, 2, 4]), "cp": 1 if config is BERT else draw([1, 2]), "pp": pp}
    if getattr(config, "moe", None):
        layout |= {"ep": draw([1, 4, 16]), "expert_tp": draw([1, 1, 2])}
    samples = size * draw([pp, 2 * pp + 1]) * 128 // (layout["tp"] * layout["cp"] * pp)
    return config, layout | {
        "world_size": 128,
        "length": draw([1024, 4096]),
        "batch_size": samples,
        "microbatch_size": size,
        "schedule": draw(SCHEDULES) if pp > 1 else "1f1b",
        "recompute": draw(["none", "selective", "full"]),
        "fully_shard": pp == 1 and draw([False, True, True]),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLAN_SEEDS", 4))))
def test_memory_and_time_are_within_5_percent_of_the_dry_runs(seed):
    """`PLAN_SEEDS=56` gives the manual's figures. Of those, seed 37 misses in time, at 5.7%."""
    config, job = drawn(seed)
    (plan,) = models.plan(config, hardware=ROOMY, **job)
    report = models.dry_run(config, **plan.dry_run_options)
    memory, time = plan.peak_bytes / report.peak_bytes - 1, plan.step_seconds / report.step_seconds - 1
    print(f"memory {memory:+.1%}, time {time:+.1%}", seed, plan.build_options["chunks"], *job.values())
    assert plan.sizes == report.sizes
    assert abs(memory) <= 0.05
    assert abs(time) <= 0.05


def test_the_search_finds_what_trying_every_candidate_does():
    job = {"world_size": 4, "length": 4096, "batch_size": 8, "cp": 1, "tp": 2, "fully_shard": False}
    axes = {
        "pp": [1, 2],
        "microbatch_size": [1, 2],
        "recompute": ["none", "full"],
        "schedule": ["1f1b", "zero_bubble"],
    }
    everything = [
        models.plan(SHORT, hardware=ROOMY, chunks=1, **job, **dict(zip(axes, values, strict=True)))[0]
        for values in product(*axes.values())
    ]
    fastest = min(everything, key=lambda plan: plan.step_seconds)
    for limit in (1e15, fastest.peak_bytes - 1):
        card = replace(ROOMY, memory_bytes=limit)
        found = models.plan(SHORT, hardware=card, memory_fraction=1, chunks=1, **job, **axes)
        fitting = [plan for plan in everything if plan.peak_bytes <= limit]
        best = [
            min(p.step_seconds for p in fitting if p.sizes == sizes) for sizes in (p.sizes for p in found)
        ]
        assert len(found) == len({plan.sizes["pp"] for plan in fitting})
        assert [plan.step_seconds for plan in found] == sorted(best)


def test_a_long_step_is_extrapolated_to_what_the_dry_run_simulates():
    config = replace(DENSE, layers=2)
    job = PLAIN | {"world_size": 2, "length": 4096, "batch_size": 24, "pp": 2, "schedule": "1f1b"}
    (plan,) = models.plan(config, **job)
    report = models.dry_run(config, **plan.dry_run_options)
    assert plan.seconds == pytest.approx(report.seconds, rel=0.05, abs=1e-3 * report.step_seconds)
    assert plan.peak_bytes == pytest.approx(report.peak_bytes, rel=0.05)


def test_the_parts_of_the_time_follow_from_the_hardwares_figures():
    card = models.Hardware(
        memory_bytes=1e12, flops=1e13, memory_bandwidth=1e15, link_bandwidth=4e9, network_bandwidth=1e8
    )
    job = PLAIN | {"world_size": 2, "length": 4096, "batch_size": 1, "tp": 2}
    near, far = (models.plan(SHORT, hardware=replace(card, node_size=size), **job)[0] for size in (2, 1))
    weights = 4 * 2048 * (2 * 2048 + 2 * 512 + 3 * 7168) + 2048 * 32_000
    scores = 4 * 4096**2 * 2048
    assert near.seconds["matmul"] == pytest.approx(
        6 * 4096 * weights / 2 / 1e13 / card.matmul_efficiency, rel=0.01
    )
    assert near.seconds["attention"] == pytest.approx(
        7 * scores / 2 / 1e13 / card.attention_efficiency, rel=0.01
    )
    assert near.mfu == pytest.approx((6 * 4096 * weights + 12 * scores) / (2e13 * near.step_seconds))
    assert near.tokens_per_second == pytest.approx(4096 / near.step_seconds)
    # A layer has ten collectives, each of half the hidden states. Only backward's can hide behind products.
    each = 4096 * 2048 / 0.8
    assert 4 * 4 * each / 4e9 < near.seconds["tp"] < 4 * 8 * each / 4e9
    assert far.seconds["tp"] == pytest.approx((4 * 10 + 4) * each / 1e8, rel=0.05)


def test_experts_pay_for_the_network_only_when_they_leave_the_node():
    def waits(node_size):
        card = replace(ROOMY, node_size=node_size, network_bandwidth=1e9)
        job = PLAIN | {"world_size": 8, "ep": 8, "length": 4096, "batch_size": 8}
        return models.plan(replace(MOE, layers=1), hardware=card, **job)[0].seconds["ep"]

    # A token goes to the other node once, unless all 4 of its experts are among the 8 here. It makes four trips.
    crossing = 1 - (8 * 7 * 6 * 5) / (16 * 15 * 14 * 13)
    assert waits(4) == pytest.approx(4 * crossing * 4096 * 2048 * 2 / 0.8e9, rel=0.05)
    assert waits(8) < waits(4) / 20


@pytest.mark.world(2)
def test_a_job_runs_with_each_plans_arguments(make_mesh):
    sizes = {"vocab_size": 64, "hidden": 32, "layers": 2, "heads": 4, "ffn_hidden": 48}
    config = models.DecoderConfig(**sizes, moe=models.MoEConfig(num_experts=2, top_k=1, balance_loss=0))
    job = {"world_size": 2, "length": 8, "batch_size": 4, "dtype": torch.float64, "microbatch_size": [1, 2]}
    plans = [
        *models.plan(config, fully_shard=False, recompute="selective", top=None, **job),
        *models.plan(config, fully_shard=True, recompute="full", top=1, **job),
    ]
    assert all(any(plan.sizes[axis] == 2 for plan in plans) for axis in ("tp", "pp", "dp", "ep"))
    ids = torch.randint(64, (4, 8), generator=torch.Generator().manual_seed(0))
    whole = models.build(config, dtype=torch.float64)
    whole(ids, targets=ids).loss_sum.backward()
    torch.optim.SGD(whole.parameters(), lr=0.01).step()
    for plan in plans:
        mesh = make_mesh(**plan.mesh_options)
        model = models.build(config, mesh=mesh, **plan.build_options)
        if plan.fully_shard:
            optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), lr=0.01)
        else:
            optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.01)
        mine = ids.view(mesh.dp.size, plan.microbatches, plan.microbatch_size, 8)[mesh.dp.rank]
        pipeline, microbatches = model.pipeline(), [{"input_ids": rows, "targets": rows} for rows in mine]
        pipeline.step(microbatches)
        optimizer.step()
        after = sum(output.loss_sum for output in pipeline.evaluate(microbatches))
        with torch.no_grad():
            torch.testing.assert_close(after, whole(mine.flatten(0, 1), targets=mine.flatten(0, 1)).loss_sum)


def test_plans_print_and_draw():
    card = models.Hardware.named("MI300X", name="<ours>")
    plans = models.plan(
        SHORT, world_size=2, length=4096, batch_size=2, hardware=card, **PLAIN | {"tp": [1, 2]}
    )
    title, _, *rows = str(plans).splitlines()
    assert title.startswith("Estimates for <ours>")
    assert [row.split()[0] for row in rows] == ["dp=2", "tp=2"]
    assert f"{plans[1].tokens_per_second:,.0f}" in str(plans[1:])
    assert "pc.init_mesh(tp=2, cp=1" in str(plans[1])
    assert "optimizer = data_parallel.DistributedOptimizer(model" in str(plans[1])
    assert "data_parallel.fully_shard(model" in str(replace(plans[0], fully_shard=True))
    bars = [each for each in ElementTree.fromstring(plans.svg()) if len(each)]
    times = [seconds for plan in plans for seconds in plan.seconds.values()]
    scale = sum(float(bar.get("width")) for bar in bars) / sum(times)
    assert [float(bar.get("width")) for bar in bars] == pytest.approx([t * scale for t in times], abs=0.2)


def test_a_part_of_a_node_may_be_one_tensor_group():
    job = PLAIN | {"world_size": 3, "length": 64, "batch_size": 1, "tp": None}
    config = replace(SHORT, layers=1, hidden=96, heads=6, kv_heads=3)
    assert [each.sizes["tp"] for each in models.plan(config, **job)] == [3]


def test_if_nothing_fits_it_says_what_comes_closest():
    job = PLAIN | {
        "world_size": 2,
        "length": 4096,
        "batch_size": 2,
        "tp": [1, 2],
        "recompute": ["none", "full"],
    }
    leanest = models.plan(SHORT, **job | {"tp": 2, "recompute": "full"})[0].peak_bytes
    with pytest.raises(pc.LayoutError, match=r"closest needs 2\.00 times") as caught:
        models.plan(SHORT, hardware=replace(ROOMY, memory_bytes=leanest / 2), memory_fraction=1, **job)
    assert re.match(rf"tp=2 +1f1b +full +2×1 +{leanest / 2**30:.1f}", str(caught.value).splitlines()[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hardware": "v100"}, "Use one of 'a100'"),
        ({"batch_size": 0}, "batch_size must be a positive"),
        ({"batch_size": 2**22, "length": 8192}, "counts sequences"),
        ({"batch_size": 3, "tp": 1, "pp": 1}, "No layout gives each data rank"),
        ({"tp": 3}, "No batch size gives a layout of 2 GPUs with {'tp': 3}"),
        ({"pp": 2, "fully_shard": True}, "fully_shard needs pp = 1"),
        ({"memory_fraction": 90}, "at most 1"),
        ({"tp": [2, 0]}, "tp must be a positive"),
        ({"pp": []}, "pp is empty"),
        ({"schedule": "zigzag"}, "Use one of 'gpipe'"),
        ({"offload": True}, "try it with dry_run"),
        ({"backend": "fp8"}, "can't tell what they keep"),
        ({"recomputed": "full"}, "Unknown option recomputed"),
        ({"ep": 2, "tp": 1}, "can't be divided over that axis"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(pc.ParallelCoreError, match=message):
        models.plan(replace(DENSE, layers=1), **{"world_size": 2, "length": 8, "batch_size": 2} | change)


@pytest.mark.parametrize("change", [{"flops": 0}, {"matmul_efficiency": 60}, {"node_size": 0}, {"speed": 1}])
def test_bad_hardware_is_refused(change):
    with pytest.raises(pc.ConfigError, match=next(iter(change))):
        models.Hardware.named("h100", **change)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory_bytes", 81_559),
        ("flops", 989),
        ("flops", 989e9),
        ("memory_bandwidth", 3.35e9),
        ("link_bandwidth", 450),
        ("network_bandwidth", 400),
    ],
)
def test_a_figure_in_a_data_sheets_unit_is_refused(name, value):
    with pytest.raises(pc.ConfigError, match=f"{name}=.* is too small for any GPU. Give it in"):
        models.Hardware.named("h100", **{name: value})


def test_a_folder_in_the_place_of_a_config_says_what_to_pass(tmp_path):
    with pytest.raises(pc.ConfigError, match=r"Pass what json\.load reads"):
        models.plan(tmp_path, world_size=2, length=8, batch_size=2)


@pytest.mark.parametrize(
    ("options", "worst"),
    [
        ({"stage_layers": [1, 3, 0]}, 2),
        ({"stage_layers": [1, 1, 0, 0, 1, 1], "schedule": "zero_bubble_v", "fully_shard": True}, None),
    ],
)
def test_a_dry_run_reports_the_worst_rank_by_default(options, worst):
    config = replace(SHORT, vocab_size=512)
    job = {"world_size": 6, "pp": 3, "length": 512, "microbatches": 2, **options}
    reports = [models.dry_run(config, rank=rank, **job) for rank in (0, 2, 4)]
    found = models.dry_run(config, **job)
    assert found == max(reports, key=lambda report: report.peak_bytes)
    assert worst in (None, found.rank)
    assert {report.step_seconds for report in reports} == {found.step_seconds}
    assert "estimated time" in str(found)
