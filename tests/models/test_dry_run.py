"""A dry run beside real ones, whose memory is read from torch's allocator."""

import math
import re
import sys
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

import parallel_core as pc
from parallel_core import _devices, comm, models
from parallel_core._autograd import host_memory, offload
from parallel_core._weights.dtensors import local_part
from parallel_core.comm import collectives
from parallel_core.data_parallel import DistributedOptimizer, fully_shard
from parallel_core.pipeline_parallel import build_schedule
from parallel_kernels.dispatch import Kernel

SIZES = {"vocab_size": 128, "hidden": 64, "layers": 4, "heads": 4, "ffn_hidden": 192}
DENSE = models.DecoderConfig(**SIZES)
GROUPED = replace(DENSE, kv_heads=2, tie_embeddings=True)
MOE = replace(DENSE, ffn_hidden=96, moe=models.MoEConfig(num_experts=4, top_k=2))
CAPPED = replace(MOE, moe=replace(MOE.moe, capacity=48, shared_ffn_hidden=64))
BERT = models.BertConfig(**SIZES)
T5 = models.T5Config(**SIZES | {"layers": 2}, decoder_layers=2, head_dim=16)
BATCH = {"length": 64, "microbatch_size": 2, "microbatches": 2}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

RUNS = {
    2: {
        "tp": (DENSE, {"tp": 2}, {}),
        "cp": (DENSE, {"cp": 2}, {}),
        "dp-bf16": (GROUPED, {}, {"dtype": torch.bfloat16}),
        "pp-tied-v": (replace(DENSE, tie_embeddings=True), {"pp": 2}, {"schedule": "zero_bubble_v"}),
        "pp-recompute-split": (
            replace(DENSE, layers=6),
            {"pp": 2},
            {"recompute": "full", "schedule": "zero_bubble"},
        ),
        "pp-recompute": (DENSE, {"pp": 2}, {"recompute": "full"}),
        "ep": (MOE, {"ep": 2}, {}),
        "bert": (BERT, {"pp": 2}, {}),
        "t5": (
            T5,
            {"pp": 2},
            {"attention_scores": "explicit"},
        ),  # The CPU has no fused kernel that trains a bias.
    },
    4: {
        "tp-pp": (GROUPED, {"tp": 2, "pp": 2}, {"dtype": torch.bfloat16, "recompute": "selective"}),
        "cp-dp": (DENSE, {"cp": 2}, {"context_parallel": "all_to_all"}),
        "ep-pp": (replace(MOE, moe=replace(MOE.moe, top_k=3)), {"ep": 2, "pp": 2}, {}),
        "ep-tp-capacity": (CAPPED, {"ep": 2, "tp": 2}, {}),
    },
}
CASES = [
    pytest.param(world, *run, id=name, marks=pytest.mark.world(world))
    for world, runs in RUNS.items()
    for name, run in runs.items()
]


def peaks(run):
    """The most that `run` allocates, and the most between kernels: the CPU's take scratch space that Triton's don't."""
    fill = record_function("twin::fill")(Kernel.fill)
    with (
        mock.patch.object(Kernel, "fill", fill),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording,
    ):
        run()
    held = whole = between = busy_until = 0
    for event in sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.start_ns() > busy_until:
            between = max(between, held)
        if event.name() == "[memory]":
            held += event.nbytes()
            whole = max(whole, held)
        elif event.name().startswith(("twin::", "aten::")):
            busy_until = max(busy_until, event.end_ns())
    return whole, between


def written():
    """The bytes that this process has handed to the kernel, which include all that gloo sends."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def through_numpy(out, x, *sizes, swap=dist.all_to_all_single, **options):
    """gloo may drop the last reference to a buffer on its own thread, where the profiler misses the release."""
    arrived, leaving = (torch.from_numpy(buffer.numpy().copy()) for buffer in (out, x))
    work = swap(arrived, leaving, *sizes, **options)
    work.wait()
    out.numpy()[:] = arrived.numpy()
    return work


def in_place_as_nccl(out, x, **_):
    """gloo's all-gather and reduce-scatter allocate. This repeats or cuts the rank's own part, unseen by torch."""
    out.numpy()[:] = np.resize(x.numpy(), len(out))
    return SimpleNamespace(wait=lambda: None)


def round_robin(scores, k):
    """A ranking that takes every set of experts in turn."""
    sets = torch.combinations(torch.arange(scores.shape[1]), k).view(-1, k)
    return sets[torch.arange(len(scores)) % len(sets)]


def real_figures(config, mesh, options, earlier_steps=0):
    model = models.build(config, mesh=mesh, **options)
    pipeline = model.pipeline()
    optimizer = DistributedOptimizer(pipeline, torch.optim.AdamW, mesh=mesh)
    ids = torch.randint(config.vocab_size, (BATCH["microbatch_size"], BATCH["length"]))
    microbatch = {"input_ids": ids, "targets": ids} | ({"decoder_input_ids": ids} if config is T5 else {})

    def passes():
        with optimizer.last_backward():
            pipeline.step([microbatch] * BATCH["microbatches"])

    pipeline.step([])
    for _ in range(earlier_steps):
        pipeline.step([microbatch])
        optimizer.step()
        optimizer.zero_grad()
    before = written()
    with comm.trace() as trace:
        whole, activations = peaks(passes)
        optimizer.step()
    on_sockets = written() - before
    sent = Counter()
    for event in trace.events:
        sent[event.axis.partition(".")[0]] += event.bytes_sent
    state = optimizer.state_dict()
    kept = [x for own in state["state"].values() for name, x in own.items() if name != "step"]
    memory = {
        "parameter_bytes": sum(p.nbytes for p in model.parameters()),
        "gradient_bytes": sum(4 * p.numel() for p in model.parameters()),
        "optimizer_bytes": sum(x.nbytes for x in (*kept, *state["masters"].values())),
        "activation_bytes": activations,
    }
    return SimpleNamespace(memory=memory, with_scratch=whole, sent=+sent, on_sockets=on_sockets)


@on_linux
@pytest.mark.lenient  # Strict mode keeps copies of what is in flight.
@pytest.mark.parametrize(("world", "config", "sizes", "options"), CASES)
def test_it_is_within_5_percent_of_a_real_run(world, config, sizes, options, make_mesh, monkeypatch):
    mesh, lengths = make_mesh(**sizes), {"decoder_length": BATCH["length"]} if config is T5 else {}
    report = models.dry_run(
        config, world_size=world, rank=mesh.world.rank, **sizes, **BATCH, **lengths, **options
    )
    monkeypatch.setattr("parallel_kernels._twins.routing._best", round_robin)
    monkeypatch.setattr(dist, "all_to_all_single", through_numpy)
    # The first three steps also send the checks between ranks.
    real = real_figures(config, mesh, options, earlier_steps=3)
    errors = {name: getattr(report, name) / count - 1 for name, count in real.memory.items()}
    errors |= {axis: report.bytes_sent.get(axis, 0) / count - 1 for axis, count in real.sent.items()}
    errors["on sockets"] = sum(report.bytes_sent.values()) / real.on_sockets - 1
    shown = errors | {"with scratch": report.activation_bytes / real.with_scratch - 1}
    print(f"rank {mesh.world.rank}:", {name: f"{error:+.1%}" for name, error in shown.items()})
    assert report.bytes_sent.keys() == real.sent.keys()
    assert max(map(abs, errors.values())) <= 0.05, errors


@on_linux
@pytest.mark.lenient
@pytest.mark.parametrize(
    ("sizes", "options", "share"),
    [
        pytest.param({}, {}, 0.6, marks=pytest.mark.world(1)),
        pytest.param({"pp": 2}, {"schedule": "zero_bubble"}, 0.8, marks=pytest.mark.world(2)),
    ],
)
def test_offload_is_within_5_percent_on_both_sides(sizes, options, share, make_mesh, monkeypatch):
    def pinned_bytes(size, device):
        """torch's allocator, which stands for the device's, does not see numpy's memory."""
        pages.append(size)
        return torch.from_numpy(np.empty(size, np.uint8))

    def counted(stream, pairs, copy=_devices.CopyStream.copy):
        copied.extend(target.nbytes for target, _ in pairs)
        return copy(stream, pairs)

    mesh, config, pages, copied = make_mesh(**sizes), replace(DENSE, layers=6), [], []
    monkeypatch.setattr(host_memory, "PAGE_BYTES", 2**16)
    monkeypatch.setattr(offload, "MIN_BYTES", 2**12)
    monkeypatch.setattr(offload, "_offloaders", offload._Offloaders())
    job = {"world_size": mesh.world.size, "rank": mesh.world.rank, **sizes, **BATCH, **options}
    report = models.dry_run(config, **job, offload=True)
    monkeypatch.setattr(_devices, "pinned_bytes", pinned_bytes)
    monkeypatch.setattr(_devices.CopyStream, "copy", counted)
    real = real_figures(config, mesh, options | {"offload": True}).memory["activation_bytes"]
    plain = models.dry_run(config, **job).activation_bytes
    print(
        f"rank {mesh.world.rank}: {report.activation_bytes / real - 1:+.1%}, {real / plain:.0%} of no offload's"
    )
    assert report.activation_bytes == pytest.approx(real, rel=0.05)
    assert (report.host_bytes, 2 * report.offloaded_bytes) == (sum(pages), sum(copied))
    assert "pinned on the host" in str(report)
    assert mesh.world.rank or real < share * plain


SHARDED_RUNS = [
    (2, "free", GROUPED, {}, {"recompute": "full"}, {}),
    (2, "kept-bf16", MOE, {}, {"dtype": torch.bfloat16}, {"reshard_after_forward": False}),
    (2, "ep", MOE, {"ep": 2}, {}, {"param_dtype": torch.bfloat16}),
    (4, "pp", GROUPED, {"pp": 2}, {"schedule": "zero_bubble"}, {}),
]


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("config", "sizes", "options", "sharding"),
    [pytest.param(*run, id=name, marks=pytest.mark.world(world)) for world, name, *run in SHARDED_RUNS],
)
def test_full_sharding_is_within_5_percent_of_fsdp2(config, sizes, options, sharding, make_mesh, monkeypatch):
    """The sequences are short, so that gathered weights are much of the peak."""
    mesh, batch = make_mesh(**sizes), BATCH | {"length": 16}
    report = models.dry_run(
        config,
        world_size=mesh.world.size,
        rank=mesh.world.rank,
        fully_shard=sharding,
        **sizes,
        **batch,
        **options,
    )
    monkeypatch.setattr("parallel_kernels._twins.routing._best", round_robin)
    monkeypatch.setattr(dist, "all_to_all_single", through_numpy)
    model = fully_shard(models.build(config, mesh=mesh, **options), mesh=mesh, **sharding)
    pipeline, optimizer = model.pipeline(), torch.optim.AdamW(model.parameters())
    pipeline.step([])
    # gloo's route takes one more buffer than NCCL's. What ranks tell each other must still arrive.
    monkeypatch.setattr(collectives, "_on_gloo", lambda x, _: not x.is_floating_point())
    for name in ("_all_gather", "_reduce_scatter"):
        monkeypatch.setattr(collectives, name, in_place_as_nccl)
    ids = torch.randint(config.vocab_size, (batch["microbatch_size"], batch["length"]))
    with comm.trace() as trace:
        _, rise = peaks(lambda: pipeline.step([{"input_ids": ids, "targets": ids}] * batch["microbatches"]))
    optimizer.step()
    shards = sum(local_part(p).nbytes for p in model.parameters())
    moments = sum(local_part(x).nbytes for own in optimizer.state.values() for x in own.values() if x.ndim)
    real = {"parameter_bytes": shards, "gradient_bytes": shards, "optimizer_bytes": moments}
    errors = {name: getattr(report, name) / count - 1 for name, count in real.items()}
    errors["rise"] = (report.gradient_bytes + report.activation_bytes) / rise - 1
    for axis, count in report.bytes_sent.items():
        sent = sum(event.bytes_sent for event in trace.events if event.axis.partition(".")[0] == axis)
        errors[axis] = count / sent - 1
    print(f"rank {mesh.world.rank}:", {name: f"{error:+.1%}" for name, error in errors.items()})
    assert "dp_cp" in errors
    assert max(map(abs, errors.values())) <= 0.05, errors


@on_linux
def test_scratch_space_matters_little_beside_many_layers():
    config = replace(DENSE, layers=8)
    real = real_figures(config, pc.Mesh.single(), {})
    report = models.dry_run(config, world_size=1, **BATCH)
    assert report.activation_bytes == pytest.approx(real.with_scratch, rel=0.05)


def test_one_rank_of_1024_at_llama_70b_width():
    hidden, ffn, vocab, length, layers = 8192, 28672, 128_256, 8192, 4
    config = models.DecoderConfig(
        vocab_size=vocab, hidden=hidden, layers=layers, heads=64, kv_heads=8, ffn_hidden=ffn
    )
    report = models.dry_run(
        config,
        world_size=1024,
        tp=8,
        pp=4,
        rank=300,
        length=length,
        microbatches=4,
        dtype=torch.bfloat16,
        stage_layers=[1] * 4,
    )
    weights = hidden * (2 * hidden + 2 * 1024 + 3 * ffn) // 8 + 2 * hidden
    tokens = 2 * length * hidden  # The bytes of a microbatch's hidden states.
    assert (report.parameter_bytes, report.gradient_bytes) == (2 * weights, 4 * weights)
    assert report.optimizer_bytes == 12 * weights // 32
    expected = {
        "tp": 4 * 10 * tokens * 7 / 8,  # Four collectives forward and six backward.
        "pp": 4 * 2 * tokens / 8,
        "dp_cp": (4 + 2) * weights * 31 / 32,
    }
    assert {axis: report.bytes_sent[axis] for axis in expected} == pytest.approx(expected, rel=1e-3)
    # The second of four stages has three microbatches in flight. Scores alone would take 1 GiB each.
    kept = 4 * tokens // 8 + 2 * length * (2 * hidden + 2 * 1024 + 3 * ffn) // 8
    assert 3 * kept < report.activation_bytes < 5 * kept
    assert "rank 300 of 1,024 (tp=8, dp=32, pp=4)" in str(report)


def test_the_optimizer_may_be_chosen():
    def state(**chosen):
        report = models.dry_run(replace(DENSE, layers=1), world_size=4, length=8, **chosen)
        return report.optimizer_bytes / report.parameter_bytes

    assert state(optimizer_options={"fused": True}) == 2 / 4
    assert state(dtype=torch.float16) == 6 / 4
    assert (
        state(optimizer_class=torch.optim.SGD, optimizer_options={"momentum": 0.9, "shard_state": False}) == 1
    )


def test_experts_get_equal_loads_up_to_their_limit():
    def sent(node_size=16, **limit):
        config = replace(MOE, layers=1, moe=models.MoEConfig(num_experts=64, top_k=4, **limit))
        sizes = {"world_size": 1024, "ep": 16, "node_size": node_size}
        return models.dry_run(config, **sizes, rank=1023, length=4096).bytes_sent["ep"]

    def reach(held, choices=4):
        return 1 - math.comb(64 - held, choices) / math.comb(64, choices)

    trip = 4096 * (
        4 * (4 * 64) + 2 * 64
    )  # There and back, forward and backward; the weights and ids go two ways.
    assert sent() == pytest.approx(trip * 15 * reach(4), rel=5e-3)
    assert sent(capacity_factor=0.5) == pytest.approx(trip * 15 * reach(4, 2), rel=0.03)
    assert sent(node_size=4) == pytest.approx(trip * (3 * reach(16) + 12 * reach(4)), rel=5e-3)


def test_the_bubble_follows_the_schedule_and_the_cut():
    def bubble(cut, **options):
        config = replace(DENSE, vocab_size=1)  # So that only the layers cost anything.
        return models.dry_run(
            config, world_size=2, pp=2, length=8, microbatches=3, stage_layers=cut, **options
        ).bubble

    assert bubble([2, 2]) == pytest.approx(1 / (3 + 1), rel=0.01)
    interleaved = build_schedule("interleaved", ranks=2, microbatches=3)
    assert bubble([1] * 4, schedule=interleaved) == pytest.approx(1 / (2 * 3 + 1), rel=0.01)
    assert bubble([1, 3]) == pytest.approx(1 / (3 * 3 + 1), rel=0.01)


def process_state():
    return {
        "random": torch.get_rng_state().tolist(),
        "threads": threading.active_count(),
        "groups": dist.get_pg_count(),
        "started": dist.is_initialized(),
        "hook": sys.excepthook,
        "mode": torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
    }


@pytest.mark.world(1, 2)
def test_the_callers_process_neither_changes_nor_matters():
    config = replace(GROUPED, layers=2, hidden_dropout=0.1, attention_dropout=0.1)
    call = {"world_size": 12, "tp": 2, "pp": 3, "length": 8, "recompute": "full"}
    before = process_state()
    with torch.no_grad(), torch.autocast("cpu"), comm.trace() as trace:
        report = models.dry_run(config, **call)
    assert not trace.events
    assert process_state() == before
    assert report == models.dry_run(config, **call)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tp": 3}, "does not divide the world size, 4"),
        ({"rank": 4}, "from 0 to 3"),
        ({"length": 0}, "length must be a positive"),
        ({"decoder_length": 8}, "other models take none"),
        ({"ep": 2}, "can't be divided over that axis"),
        ({"backend": "fp8"}, "can't tell what they keep"),
        ({"optimizer_options": 3}, "must be a dict"),
        ({"device": "cpu"}, "makes its own device"),
        ({"recomputed": "full"}, "Unknown option recomputed"),
        ({"length": 17, "rank": 3}, "has 16 positions"),  # Only the first stage sees this.
        ({"schedule": build_schedule("1f1b", ranks=2, microbatches=2)}, "got 1 microbatches"),
    ],
)
def test_what_a_job_would_refuse_is_refused(change, message):
    config, before = replace(DENSE, layers=1, rotary=None, max_positions=16), process_state()
    with pytest.raises(pc.ParallelCoreError, match=message):
        models.dry_run(config, **{"world_size": 4, "pp": 2, "length": 8} | change)
    assert process_state() == before
