"""Habits from one GPU that let ranks drift apart are refused on every rank, and sound programs are not."""

import copy
import dataclasses
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parallel_core as pc
from parallel_core import comm, models
from parallel_core import tensor_parallel as tp
from parallel_core._weights import drift, step_counter
from parallel_core._weights.fingerprints import differ, fingerprint
from parallel_core.comm.checks import Checks, is_due
from parallel_core.comm.collectives import all_reduce
from parallel_core.data_parallel import DistributedOptimizer, clip_grad_norm_
from tests.harness.compare import assert_exact
from tests.harness.configs import BERT, GPT2, LLAMA, QWEN, T5

TINY = models.DecoderConfig(vocab_size=128, hidden=16, layers=2, heads=2, ffn_hidden=24)


def batch(step, mesh=None, rows=4):
    ids = torch.randint(37, (rows, 9), generator=torch.Generator().manual_seed(step))
    ids = ids if mesh is None else ids.tensor_split(mesh.dp.size)[mesh.dp.rank]
    return {"input_ids": ids[:, :-1], "targets": ids[:, 1:]}


def sum_over_data_ranks(model, mesh):
    for parameter in model.parameters():
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = all_reduce(grad, mesh.dp_cp).wait()


def train(model, mesh, *, steps=3, call=None, between=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        ((model if call is None else call)(**batch(step, mesh)).loss_sum / 32).backward()
        if between:
            between()
        optimizer.step()
        optimizer.zero_grad()


class WritesData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(0.1 * parameter.grad)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(drift, "_ON_THEIR_OWN", 0.05)


def test_checks_grow_rare():
    assert [count for count in range(5000) if is_due(count)] == [1, 2, 3, 16, 64, 256, 1024, 4096]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16,), (300, 128), (2100, 2048)])
def test_a_fingerprint_tells_a_step_from_rounding(dtype, shape):
    x = (0.02 * torch.randn(shape)).to(dtype)
    rounded, edited, broken = x.clone(), x.clone(), x.clone()
    last = rounded.view(-1)[:: 1 if dtype != torch.bfloat16 else 1000]
    last.copy_(torch.nextafter(last, torch.randn_like(last)))
    edited.view(-1)[-1] += 1
    broken.view(-1)[0] = torch.nan
    stepped = x + 1e-3 * torch.randn(shape).sign().to(dtype)
    assert not differ(fingerprint(x), fingerprint(rounded))
    assert not differ(fingerprint(broken), fingerprint(broken))
    assert all(differ(fingerprint(x), fingerprint(other)) for other in (edited, broken, stepped))


def test_a_subclass_of_a_config_builds():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(models.DecoderConfig):
        note: str = "mine"

    model = models.build(Mine(**vars(TINY)))
    assert model.config.note == "mine"
    assert_exact(model(**batch(0)).loss_sum, models.build(TINY)(**batch(0)).loss_sum)


@pytest.mark.world(2, 4)
@pytest.mark.parametrize("axis", ["dp", "cp"])
def test_a_plain_optimizer_with_no_sum_over_the_data_ranks_is_refused(make_mesh, axis):
    mesh = make_mesh(tp=dist.get_world_size() // 2, cp=2 if axis == "cp" else 1)
    with pytest.raises(
        pc.CommError,
        match=r"drifted apart after step 1.*layers.0.attention_norm.weight.*DistributedOptimizer",
    ):
        train(models.build(TINY, mesh=mesh), mesh)


@pytest.mark.world(2)
@pytest.mark.parametrize("way", ["data", "fused", "compiled", "compiled in place", "bf16", "small rate"])
def test_steps_are_seen_however_they_are_taken(make_mesh, way):
    mesh = make_mesh()
    model = models.build(TINY, mesh=mesh, dtype=torch.bfloat16 if way == "bf16" else None)
    call = torch.compile(model, backend="eager", fullgraph=True) if way == "compiled" else model
    if way == "compiled in place":
        model.compile(backend="eager", fullgraph=True)
    options = {"fused": way == "fused", "lr": 1e-6 if way == "small rate" else 1e-3}
    optimizer = (
        WritesData(model.parameters()) if way == "data" else torch.optim.AdamW(model.parameters(), **options)
    )
    with pytest.raises(pc.CommError, match="drifted apart after step 1"):
        train(model, mesh, call=call, optimizer=optimizer)


@pytest.mark.world(2)
@pytest.mark.parametrize("config", [BERT, T5], ids=["bert", "t5"])
def test_encoders_are_checked_too(make_mesh, config):
    mesh = make_mesh()
    model = models.build(config, mesh=mesh)
    with pytest.raises(pc.CommError, match="drifted apart"):
        train(model, mesh, call=lambda **given: model(**given, **more(given, config)))


def more(given, config):
    return {"decoder_input_ids": given["input_ids"]} if config is T5 else {}


@pytest.mark.world(2)
def test_torchs_clipping_is_refused_where_ranks_split_the_weights(mesh):
    model = models.build(TINY, mesh=mesh)
    with pytest.raises(pc.CommError, match=r"mesh.tp have drifted.*norm.weight.*clip_grad_norm_"):
        train(model, mesh, between=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


@pytest.mark.world(2)
def test_drift_that_begins_late_is_found_at_the_next_check(make_mesh):
    mesh = make_mesh()
    model = models.build(TINY, mesh=mesh)
    train(model, mesh, steps=5, between=lambda: sum_over_data_ranks(model, mesh))
    model.norm.weight.data[3] += 0.01 * mesh.dp.rank
    with pytest.raises(pc.CommError, match=r"after step 16. Their copies differ in .*norm.weight"):
        train(model, mesh, steps=12, between=lambda: sum_over_data_ranks(model, mesh))


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_ranks_of_one_model_must_build_it_alike(make_mesh, axis):
    mesh = make_mesh(**{axis: 2})
    rank = mesh.world.rank
    with pytest.raises(pc.CommError, match="the seed: rank 0 has 0, and rank 1 has 1"):
        models.build(TINY, mesh=mesh, seed=rank)
    with pytest.raises(pc.CommError, match=r"config\.norm_eps: rank 0 has 0\.1, and rank 1 has 0\.2"):
        models.build(dataclasses.replace(TINY, norm_eps=0.1 * (1 + rank)), mesh=mesh)
    model = models.build(TINY, mesh=mesh, device="meta")
    pc.initialize(model, seed=rank, device="cpu")
    with pytest.raises(pc.CommError, match="the seed"):
        model.pipeline().step([batch(0)]) if axis == "pp" else model(**batch(0))


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "cp"])
def test_ranks_of_one_model_must_call_it_alike(make_mesh, axis):
    mesh = make_mesh(**{axis: 2})
    rank, ids = mesh.world.rank, batch(0)["input_ids"]
    for match, call in {
        r"input_ids.*divide the data over mesh.dp": lambda model: model(ids + rank),
        r"rank 0 has int64\[4, 8\].*rank 1 has int64\[4, 7\]": lambda model: model(ids[:, rank:]),
        "the arguments": lambda model: model(ids, targets=ids if rank else None),
        "model.training": lambda model: model.train(bool(rank))(ids),
    }.items():
        with pytest.raises(pc.CommError, match=match):
            call(models.build(TINY, mesh=mesh))


@pytest.mark.world(4)
def test_data_ranks_hear_of_a_fault_among_the_ranks_of_another(make_mesh):
    mesh = make_mesh(tp=2)
    model = models.build(TINY, mesh=mesh)
    train(model, mesh, steps=1, between=lambda: sum_over_data_ranks(model, mesh))
    with pytest.raises(pc.CommError, match="input_ids: rank 2 has"):
        model(batch(0)["input_ids"] + (mesh.world.rank == 3))


@pytest.mark.world(2, 4)
def test_data_ranks_may_not_train_on_the_same_sample_ids(make_mesh):
    mesh = make_mesh(tp=dist.get_world_size() // 2)
    with pytest.raises(pc.CommError, match="same samples"):
        models.build(TINY, mesh=mesh)(**batch(0), sample_ids=torch.arange(4))


@pytest.mark.world(2)
def test_fsdp_over_ranks_that_split_the_weights_is_refused(mesh):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = models.build(TINY, mesh=mesh)
    fully_shard(model, mesh=DeviceMesh.from_group(mesh.world.process_group, "cpu"))
    with pytest.raises(pc.LayoutError, match="FSDP2 takes ranks 0 and 1 for copies"):
        model(**batch(0))


@pytest.mark.world(2, 4)
@pytest.mark.parametrize(
    ("config", "axis", "name"), [(QWEN, "tp", ".k."), (GPT2, "pp", "embedding"), (LLAMA, "dp", "")]
)
def test_copies_are_found_wherever_they_lie(make_mesh, config, axis, name):
    """Key heads that ranks share, tied stages, and data ranks."""
    mesh = make_mesh(**{} if axis == "dp" else {axis: 2})
    model = models.build(config, mesh=mesh)
    drift.require_equal_copies(model, mesh)
    if getattr(mesh, axis).rank == 1:
        held = pc._weights.logical.held_tensors(model)
        entry, box = next((each, box) for each in held for box in each.sharding.boxes if name in box.name)
        box.view(entry.local)[0] += 0.01
    with pytest.raises(pc.CommError, match=f"Their copies differ in [^ ]*{name}"):
        drift.require_equal_copies(model, mesh)
    drift.require_equal_copies(pc.allow_drift(model), mesh)


@pytest.mark.world(2)
def test_copies_may_differ_on_purpose(make_mesh):
    mesh = make_mesh()
    model, alone = pc.allow_drift(models.build(TINY, mesh=mesh)), models.build(TINY)
    train(model, mesh)
    train(alone, mesh)
    assert_exact(model.state_dict(), alone.state_dict())


@pytest.mark.world(2)
@pytest.mark.parametrize(
    "habit",
    ["evaluates", "evaluates with gradients", "averages", "no batch", "no first batch", "more calls"],
)
def test_a_data_rank_may_go_its_own_way(make_mesh, impatient, habit):
    mesh = make_mesh()
    first = mesh.dp.rank == 0
    model, reference = (models.build(TINY, mesh=each, dtype=torch.float64) for each in (mesh, None))
    optimizer, average = torch.optim.SGD(model.parameters(), lr=0.1), copy.deepcopy(model)
    for step in range(4):
        ids = batch(step)
        cuts = {
            "no batch": [4 if step % 2 else 2],
            "no first batch": [2 if step else 4],
            "more calls": [1, 2, 3],
        }.get(habit, [2])
        parts = [
            dict(zip(ids, part, strict=True))
            for part in zip(*(x.tensor_split(cuts) for x in ids.values()), strict=True)
        ]
        for part in parts[:-1] if first else parts[-1:]:
            if len(part["targets"]):
                (model(**part).loss_sum / 32).backward()
        sum_over_data_ranks(model, mesh)
        optimizer.step()
        optimizer.zero_grad()
        if first and habit == "evaluates":
            with torch.no_grad():
                model(**batch(9))
            models.generate(model, ids["input_ids"], max_new_tokens=2)
        elif first and habit == "evaluates with gradients":
            model(**batch(9))
        elif first and habit == "averages":
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)
            average(**batch(9))
        dist.barrier()
    train(reference, None, steps=4)
    assert_exact(model.state_dict(), reference.state_dict())


@pytest.mark.world(2)
def test_a_rank_that_comes_late_still_compares(make_mesh, impatient):
    mesh = make_mesh()
    model = models.build(TINY, mesh=mesh)
    train(model, mesh, steps=1)
    if mesh.dp.rank == 0:
        model(**batch(1))
    dist.barrier()
    if mesh.dp.rank == 1:
        with pytest.raises(pc.CommError, match="drifted apart"):
            model(**batch(1))


@pytest.mark.world(2)
def test_our_clipping_raises_no_alarm(mesh):
    model, reference = (models.build(QWEN, mesh=each, dtype=torch.float64) for each in (mesh, None))
    train(model, mesh, steps=4, between=lambda: clip_grad_norm_(model, 0.1, mesh=mesh))
    train(reference, None, steps=4, between=lambda: nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(reference))


@pytest.mark.world(2, 4)
def test_only_checked_steps_send_anything_and_no_more_in_a_larger_job(make_mesh, monkeypatch):
    mesh = make_mesh()
    model, sent, compare = models.build(TINY, mesh=mesh), [], Checks.compare

    def counting(self, name, reports, **options):
        sent.append(
            (name.rpartition("/")[2], {topic.split("/")[0]: len(r.values) for topic, r in reports.items()})
        )
        compare(self, name, reports, **options)

    monkeypatch.setattr(Checks, "compare", counting)
    with comm.trace() as trace, comm.count_host_syncs() as syncs:
        train(model, mesh, steps=6, between=lambda: sum_over_data_ranks(model, mesh))
    with comm.count_host_syncs() as own:
        train(models.build(TINY), mesh, steps=6)
    report = {"setup": len(model._checks.setup), "dp_cp": len(pc.full_state_dict(model))}
    assert sent == [(step, report) for step in "123"]
    assert trace.count("all_reduce") == len(trace.events) / 2 == 6 * len(list(model.parameters()))
    assert len(syncs) <= len(own)


@pytest.mark.world(2)
def test_torchs_clipping_is_refused_across_stages_that_share_no_weight(make_mesh):
    mesh = make_mesh(pp=2)
    model = models.build(TINY, mesh=mesh)
    pipeline, optimizer = model.pipeline(), torch.optim.SGD(model.parameters(), lr=0.1)

    def step(clip):
        pipeline.step([batch(0)])
        clip()
        optimizer.step()
        optimizer.zero_grad()

    step(lambda: clip_grad_norm_(model, 0.1, mesh=mesh))
    step(lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    with pytest.raises(pc.CommError, match="has scaled its gradients by"):
        pipeline.step([batch(0)])


@pytest.mark.world(2)
def test_the_hosts_votes_are_traced_only_on_request(make_mesh):
    mesh = make_mesh()
    model = models.build(TINY, mesh=mesh)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.1)
    traces = []
    for _ in range(4):
        with comm.trace() as plain, comm.trace(votes=True) as whole:
            train(model, mesh, steps=1, optimizer=optimizer)
        traces.append([event.kind for event in plain.events])
    assert traces == [traces[0]] * 4
    assert [event.kind for event in whole.events if event.vote] == ["all_reduce", "wait"]


@pytest.mark.world(2)
@pytest.mark.parametrize("rest", ["in no optimizer", "in ours"])
def test_a_plain_optimizer_with_only_some_weights_is_followed(make_mesh, rest):
    mesh = make_mesh()
    model = models.build(TINY, mesh=mesh)
    ours = DistributedOptimizer(model.head, torch.optim.SGD, mesh=mesh) if rest == "in ours" else None
    with pytest.raises(pc.CommError, match=r"after step 1. Their copies differ in layers\.0"):
        train(
            model,
            mesh,
            optimizer=torch.optim.SGD(model.layers.parameters(), lr=0.1),
            between=ours and ours.step,
        )


@pytest.mark.world(2)
def test_equal_shards_in_a_users_model_are_found_by_the_optimizer(make_mesh):
    mesh = make_mesh(tp=2)
    layer = tp.ColumnParallelLinear(8, 6, group=mesh.tp)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=mesh)
    with pytest.raises(pc.CommError, match="with the same values"):
        optimizer.step()


@pytest.mark.world(2)
def test_a_data_rank_may_miss_a_batch_under_an_optimizer_that_writes_to_data(make_mesh, impatient):
    mesh = make_mesh()
    model = models.build(TINY, mesh=mesh)
    optimizer = WritesData(model.parameters())
    for step in range(4):
        if step != 1 or mesh.dp.rank == 0:
            model(**batch(step, mesh)).loss_sum.backward()
        sum_over_data_ranks(model, mesh)
        optimizer.step()
        optimizer.zero_grad()
    drift.require_equal_copies(model, mesh)


@pytest.mark.world(2)
@pytest.mark.parametrize(("tp_size", "match"), [(1, "same samples"), (2, "disagree on input_ids")])
def test_training_is_checked_at_once_after_a_first_validation(make_mesh, tp_size, match):
    mesh = make_mesh(tp=tp_size)
    model = models.build(TINY, mesh=mesh)
    with torch.no_grad():
        for step in range(4):
            model(**batch(step))
    with pytest.raises(pc.CommError, match=match):
        model(**batch(mesh.tp.rank), sample_ids=torch.arange(4))


@pytest.mark.world(2)
def test_an_error_that_was_caught_and_mended_does_not_come_back(make_mesh):
    mesh = make_mesh()
    model = models.build(TINY, mesh=mesh)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh)
    model.norm.weight.data.fill_(mesh.dp.rank)
    with pytest.raises(pc.CommError, match="drifted apart"):
        drift.require_equal_copies(model, mesh)
    model.norm.weight.data.fill_(1)
    time.sleep(1.4 * mesh.dp.rank)  # A rank that has waited for a second looks for alarms.
    train(model, mesh, steps=1, optimizer=optimizer)
    assert not optimizer.step_skipped


@pytest.mark.world(2)
def test_a_frozen_model_is_searched_for_trained_weights_only_in_checked_calls(make_mesh, monkeypatch):
    model, searches = models.build(TINY, mesh=make_mesh()).requires_grad_(False), []
    held_tensors = step_counter.held_tensors
    monkeypatch.setattr(
        step_counter, "held_tensors", lambda module: searches.append(1) or held_tensors(module)
    )
    for step in range(6):
        model(**batch(step))
    assert len(searches) == 3


MIXTURE = dataclasses.replace(TINY, moe=models.MoEConfig(num_experts=4, top_k=2))


@pytest.mark.world(2)
@pytest.mark.parametrize(("axis", "config"), [("tp", TINY), ("ep", MIXTURE)])
def test_gradients_of_shards_may_not_be_averaged_over_all_ranks(make_mesh, axis, config):
    mesh = make_mesh(**{axis: 2})
    model = models.build(config, mesh=mesh)

    def average():
        for parameter in model.parameters():
            parameter.grad = all_reduce(parameter.grad / 2, mesh.world).wait()

    with pytest.raises(pc.CommError, match=f"mesh.{axis} hold different parts.*took the same step"):
        train(model, mesh, between=average, optimizer=torch.optim.AdamW(model.parameters()))


@pytest.mark.world(2)
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("upcycled", [False, True])
def test_one_ranks_experts_may_not_be_broadcast_unless_all_are_equal(make_mesh, ours, upcycled):
    mesh = make_mesh(ep=2)
    model = models.build(MIXTURE, mesh=mesh)
    for name, parameter in model.named_parameters():
        dist.broadcast(parameter.data, 0)
        if upcycled and ".experts." in name:
            parameter.data[1] = parameter.data[0]

    def sum_dense():
        for name, parameter in model.named_parameters():
            if ".experts." not in name:
                parameter.grad = all_reduce(parameter.grad, mesh.dp_cp).wait()

    options = (
        {"optimizer": DistributedOptimizer(model, torch.optim.SGD, mesh=mesh)}
        if ours
        else {"between": sum_dense}
    )
    with nullcontext() if upcycled else pytest.raises(pc.CommError, match=r"mesh.ep hold.*the same values"):
        train(model, mesh, **options)
