"""`copy_weights` between layouts. The reference is the whole tensors that the source was loaded from."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parallel_core as pc
from parallel_core import backends, comm, lora, models
from parallel_core._weights import handoff
from parallel_core._weights.logical import held_tensors
from parallel_core.data_parallel import DistributedOptimizer, fully_shard
from tests.backends import small
from tests.data_parallel.test_torch_wrappers import shard
from tests.harness.cards import pretending
from tests.harness.configs import GPT2, LLAMA, QWEN, T5

EXPERTS = models.MoEConfig(num_experts=3, top_k=2, bias_rate=0.1, layer_ids=(1,))
# One key/value head for all ranks, a tied embedding, uneven shards, and a router's bias in fp32.
MIXED = replace(QWEN, tie_embeddings=True, moe=EXPERTS)
IDS = torch.arange(12).view(2, 6)


@pytest.fixture
def mesh_on():
    """Makes meshes on some of the ranks, and closes them."""
    made = []

    def make(*ranks, **sizes):
        made.append(pc.init_mesh(ranks=ranks, device="cpu", timeout=60, **sizes))
        return made[-1]

    yield make
    for mesh in filter(None, made):
        mesh.close()


def whole_weights(config, seed=0, dtype=None):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(tensor.shape, generator=generator).to(tensor.dtype)
        for name, tensor in pc.full_state_dict(models.build(config, dtype=dtype)).items()
    }


def loaded(config, mesh, weights, **options):
    if mesh is None:
        return None
    model = models.build(config, mesh=mesh, **options)
    pc.load_full_state_dict(model, weights)
    return model


def boxes(model):
    held = [] if model is None else [entry for entry in held_tensors(model) if entry.persistent]
    return [(box, box.view(entry.local)) for entry in held for box in entry.sharding.boxes]


def assert_holds(model, weights):
    for box, values in boxes(model):
        assert torch.equal(values, weights[box.name][box.slices].to(values.dtype)), box.name


def received(trace):
    transfers = [each for event in trace.events for each in event.transfers if not each.sending]
    return sum(int(each.payload.removeprefix("uint8[")[:-1]) for each in transfers)


def lacking(target, source):
    """The elements of this rank's target that its source does not hold."""
    total = 0
    for box, _ in boxes(target):
        needed = torch.zeros(box.shape, dtype=torch.bool)
        needed[box.slices] = True
        for other, _ in boxes(source):
            if other.name == box.name:
                needed[other.slices] = False
        total += int(needed.sum())
    return total


def check_chain(config, meshes, sharded=()):
    """Hand weights along the layouts, in many small rounds."""
    weights, other = whole_weights(config), whole_weights(config, 1)
    source = loaded(config, meshes[0], weights)
    for index, mesh in enumerate(meshes[1:], 1):
        target = loaded(config, mesh, other)
        if index in sharded and mesh:
            shard(target, mesh)
        with mock.patch.object(handoff, "_ROUND_BYTES", 4096), comm.trace() as trace:
            pc.copy_weights(source, target.pipeline() if mesh and mesh.pp.size > 1 else target)
        assert_holds(target, weights)
        assert_holds(source, weights)
        assert received(trace) == 4 * lacking(target, source)
        for event in (event for event in trace.events if event.transfers):
            assert received(comm.Trace([event])) + event.bytes_sent <= 4096 + 32 * len(event.transfers)
        source = target


@pytest.mark.world(2)
def test_every_layout_hands_over_exactly_what_each_rank_lacks(make_mesh):
    layouts = [{"tp": 2}, {"pp": 2}, {"ep": 2}, {"tp": 2, "expert_tp": 2}, {}, {"tp": 2}]
    check_chain(MIXED, [make_mesh(**sizes) for sizes in layouts], sharded=[4])
    check_chain(T5, [make_mesh(pp=2), make_mesh(tp=2)])


@pytest.mark.world(4)
def test_weights_go_between_disjoint_and_overlapping_meshes(make_mesh, mesh_on):
    meshes = [mesh_on(0, 1, tp=2), mesh_on(2, 3, pp=2), make_mesh(tp=2, ep=2), mesh_on(0, 1, 3, cp=3, ep=3)]
    check_chain(MIXED, meshes)
    check_chain(GPT2, [meshes[1], make_mesh(tp=2), meshes[0]], sharded=[1])


@pytest.mark.world(3)
def test_copies_share_the_sending_and_bf16_travels_as_bf16(mesh_on):
    trainers, rollouts = mesh_on(0, 1), mesh_on(2)
    weights = whole_weights(LLAMA)
    source = loaded(LLAMA, trainers, weights)
    target = rollouts and models.build(LLAMA, mesh=rollouts, dtype=torch.bfloat16)
    with comm.trace() as trace:
        pc.copy_weights(source, target)
    assert_holds(target, weights)
    size = 2 * sum(tensor.numel() for tensor in weights.values())
    sent = sum(event.bytes_sent for event in trace.events if event.transfers)
    assert (sent, received(trace)) == ((0, size) if rollouts else (pytest.approx(size / 2, abs=16), 0))


@pytest.mark.world(2)
def test_a_second_call_plans_nothing_and_waits_for_an_overlapped_gather(make_mesh, mesh):
    source = models.build(LLAMA, mesh=make_mesh())
    with torch.inference_mode():
        target = models.build(LLAMA, mesh=mesh, dtype=torch.bfloat16)
    optimizer = DistributedOptimizer(source, torch.optim.SGD, mesh=source.mesh, lr=1, overlap_gather=True)
    pc.copy_weights(source, target)
    source(IDS, targets=IDS).loss_sum.backward()
    optimizer.step()  # In strict mode, the weights read as NaN until they are waited for.
    with mock.patch.object(handoff, "_make_plan") as planning, comm.trace(votes=True) as trace:
        pc.copy_weights(source, target)
    assert not planning.called
    assert [event.kind for event in trace.events if event.kind != "wait"] == ["all_gather"] * 3
    assert_holds(target, pc.full_state_dict(source))


@pytest.mark.world(2)
@pytest.mark.parametrize("rule", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_target_trains_on_from_the_new_weights_and_not_from_its_masters(make_mesh, mesh, rule):
    weights = whole_weights(LLAMA)
    target = models.build(LLAMA, mesh=make_mesh(), dtype=torch.bfloat16)
    optimizer = DistributedOptimizer(target, rule, mesh=target.mesh, lr=1e-2, overlap_gather=True)
    for step in range(2):
        target(IDS, targets=IDS).loss_sum.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not step:
            pc.copy_weights(loaded(LLAMA, mesh, weights), target)
            optimizer.param_groups[0]["lr"] = 0.0
    assert_holds(target, weights)


@pytest.mark.world(2)
def test_a_fully_sharded_target_drops_the_weights_that_it_had_gathered(make_mesh):
    source, target = (models.build(LLAMA, mesh=make_mesh(), seed=seed) for seed in (0, 1))
    fully_shard(target, mesh=target.mesh, reshard_after_forward=False)
    target(IDS)
    pc.copy_weights(source, target)
    assert torch.equal(target(IDS).logits, source(IDS).logits)


def test_a_target_keeps_its_memory_and_drops_its_fp8_casts():
    with pretending("H100"), torch.no_grad():
        source, target = (models.build(small.LLAMA, backend="fp8", seed=seed) for seed in (0, 1))
        addresses = [parameter.data_ptr() for parameter in target.parameters()]
        with backends.reuse_weight_casts(target):
            target(IDS)
            with comm.count_host_syncs() as syncs:
                pc.copy_weights(source, target)
            assert torch.equal(target(IDS).logits, source(IDS).logits)
    assert [parameter.data_ptr() for parameter in target.parameters()] == addresses
    assert not syncs


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 3}, r"layers\.2\.\S+ is not in the source"),
        ({"layers": 1}, r"layers\.1\.\S+ is not in the target"),
        ({"ffn_hidden": 24}, r"has shape \[23, 14\] in the source and \[24, 14\]"),
        ({"tie_embeddings": True}, "head.weight is"),
        ({"activation": "gelu"}, "activation is 'silu' in the source and 'gelu'"),
        ({"heads": 20, "kv_heads": 10, "head_dim": 2}, "heads is 10 in the source"),
        ({"rotary": replace(LLAMA.rotary, theta=7.0)}, r"rotary\.theta is \S+ in the source and 7\.0"),
    ],
)
def test_models_that_differ_are_refused_on_all_ranks_before_any_write(mesh, changes, message):
    config = replace(LLAMA, **changes)
    weights = whole_weights(config)
    target = loaded(config, pc.Mesh.single() if mesh.world.rank else None, weights)
    with pytest.raises(pc.ConfigError, match=message):
        pc.copy_weights(models.build(LLAMA, mesh=mesh), target)
    assert_holds(target, weights)


@pytest.mark.world(2)
def test_wrong_arguments_on_one_rank_raise_on_all(mesh, make_mesh, mesh_on):
    first, model = mesh.world.rank == 0, models.build(LLAMA, mesh=mesh)
    alone, stages = models.build(LLAMA), models.build(LLAMA, mesh=make_mesh(pp=2))
    own = mesh_on(0)
    for source, target, message in [
        (None, model, "source is None on every rank"),
        (model, None, "target is None on every rank"),
        (model if first else None, alone, r"source also lies on ranks \[1\]"),
        (alone, stages if first else None, r"target also lies on ranks \[1\]"),
        (models.build(LLAMA, mesh=own), model, r"Ranks \[1\] pass a source but are outside its mesh"),
        (model, alone if first else alone.state_dict(), "target is a OrderedDict"),
        (model, alone if first else models.build(LLAMA, device="meta"), "meta device"),
        (model, alone if first else models.build(LLAMA, dtype=torch.bfloat16), "on one rank and"),
    ]:
        with pytest.raises(pc.ParallelCoreError, match=message):
            pc.copy_weights(source, target)
    with pytest.raises(pc.ConfigError, match="disagree on trainable_only"):
        pc.copy_weights(model, alone, trainable_only=first)


@pytest.mark.world(2)
def test_a_value_that_fp16_cannot_hold_is_refused_before_any_write(mesh):
    weights, before = whole_weights(LLAMA), whole_weights(LLAMA, 1, torch.float16)
    weights["head.weight"][-1, -1] = 1e5
    target = loaded(LLAMA, pc.Mesh.single(), before, dtype=torch.float16)
    with pytest.raises(pc.ConfigError, match=r"head\.weight has a value of size 1e\+05"):
        pc.copy_weights(loaded(LLAMA, mesh, weights), target)
    assert_holds(target, before)


@pytest.mark.world(2)
def test_copies_that_may_drift_all_count_as_the_first(make_mesh):
    mesh = make_mesh()
    source = pc.allow_drift(loaded(LLAMA, mesh, whole_weights(LLAMA, mesh.dp.rank)))
    pc.copy_weights(source, target := models.build(LLAMA, mesh=mesh))
    assert_holds(target, whole_weights(LLAMA, 0))


@pytest.mark.world(2)
def test_adapters_go_alone_to_a_copy_that_has_them_and_are_never_dropped(mesh, make_mesh):
    source, target, other = (models.build(MIXED, mesh=each) for each in (mesh, make_mesh(pp=2), mesh))
    lora.apply(source, rank=2)
    with pytest.raises(pc.ConfigError, match=r"lora_A is not in the target.*lora\.apply on both"):
        pc.copy_weights(source, target)
    lora.apply(other, rank=2, alpha=7)
    with pytest.raises(pc.ConfigError, match=r"alpha is 2\.0 in the source and 7\.0"):
        pc.copy_weights(source, other)
    lora.apply(target, rank=2, seed=1)
    before = pc.full_state_dict(source)
    weights = {name: torch.randn_like(x) if ".lora_" in name else x for name, x in before.items()}
    pc.load_full_state_dict(source, weights)
    with comm.trace() as trace:
        pc.copy_weights(source, target, trainable_only=True)
    assert_holds(target, weights)
    assert 0 < received(trace) < sum(values.nbytes for box, values in boxes(target) if ".lora_" in box.name)


def own_module(*, tied):
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 2))
    module[3].weight = nn.Parameter(torch.randn(3, 2).t())
    module.register_buffer("flags", torch.rand(5) > 0.5)
    module.register_buffer("empty", torch.ones(0, 2))
    module.register_buffer("scratch", torch.rand(2), persistent=False)
    if tied:
        module[2].weight = module[0].weight
    return module


@pytest.mark.world(2)
def test_any_module_hands_over_its_state_dict_and_a_tied_source_fills_an_untied_target():
    source, target, first = own_module(tied=True), own_module(tied=False).double(), dist.get_rank() == 0
    source(torch.randn(4, 3))
    scratch = target.scratch.clone()
    pc.copy_weights(*((source, None) if first else (None, target)))
    if not first:
        torch.testing.assert_close(
            target.state_dict(), source.state_dict(), rtol=0, atol=0, check_dtype=False
        )
        assert torch.equal(target.scratch, scratch)


def test_what_would_be_lost_is_refused_and_frozen_weights_can_be_left_out():
    source, target = own_module(tied=False), own_module(tied=False)
    with pytest.raises(pc.ConfigError, match=r"2\.weight is tied in the target only"):
        pc.copy_weights(source, own_module(tied=True))
    source[0].requires_grad_(False)
    pc.copy_weights(source, target, trainable_only=True)
    equal = {name for name, x in source.state_dict().items() if torch.equal(x, target.state_dict()[name])}
    assert source.state_dict().keys() - equal == {"0.weight", "0.bias"}
    with pytest.raises(pc.ConfigError, match="would copy no parameter"):
        pc.copy_weights(own_module(tied=False).requires_grad_(False), target, trainable_only=True)
    target.flags = target.flags.float()
    with pytest.raises(pc.ConfigError, match=r"flags is torch\.bool in the source and torch\.float32"):
        pc.copy_weights(source, target)

    class Quantized(nn.Module):
        def get_extra_state(self):
            return {"scale": torch.ones(1)}

    with pytest.raises(pc.ConfigError, match=r"source\.0 keeps tensors in get_extra_state"):
        pc.copy_weights(nn.Sequential(Quantized()), nn.Sequential(Quantized()))
