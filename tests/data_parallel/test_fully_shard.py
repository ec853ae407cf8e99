"""`fully_shard` beside one process, on raw gradients in float64."""

import copy
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import comm, lora, models, testing
from parallel_core import dist_checkpointing as ckpt
from parallel_core import pipeline_parallel as pp
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core._weights.dtensors import is_dtensor, local_part
from parallel_core.data_parallel import DistributedOptimizer, clip_grad_norm_, fully_shard
from tests.data_parallel.training import ADAM, decoder, grads_of, mlp, reference_backward, rows, tokens
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact, randomize
from tests.harness.configs import BERT, GPT2, LLAMA, QWEN, T5

MOE = replace(
    LLAMA,
    tie_embeddings=True,
    init_std=0.2,
    moe=models.MoEConfig(num_experts=3, top_k=2, ffn_hidden=12, shared_ffn_hidden=9, balance_loss=0.1),
)
ONE_EXPERT = replace(MOE, mtp_layers=1, moe=replace(MOE.moe, num_experts=1, top_k=1))


def batch_of(config, ids):
    extra = {"decoder_input_ids": ids[:, :-1]} if config is T5 else {}
    return {"input_ids": ids[:, :-1], "targets": ids[:, 1:], **extra}


def microbatches(config, step, mesh, count=2):
    mine = tokens(step).tensor_split(mesh.dp.size)[mesh.dp.rank]
    return [batch_of(config, ids) for ids in mine.tensor_split(count)]


def backward(model, step):
    output = model(**batch_of(model.config, tokens(step)))
    ((output.loss_sum + output.aux_loss_sum) / 30).backward()


def sharded(config, mesh, options=None, *, dtype=torch.float64, **build):
    model = models.build(config, mesh=mesh, dtype=dtype, device="meta", **build)
    fully_shard(model, mesh=mesh, **(options or {}))
    pc.initialize(model, seed=0, device="cpu")
    return model


def case(world, name, config, sizes, build=None, options=None):
    return pytest.param(config, sizes, build or {}, options, id=name, marks=pytest.mark.world(world))


FREE = {"reshard_after_forward": True}


@pytest.mark.parametrize(
    ("config", "sizes", "build", "options"),
    [
        case(2, "cp-offload", MOE, {"cp": 2}, {"recompute": "selective"}, {"cpu_offload": True}),
        case(
            2,
            "idle-rank",
            ONE_EXPERT,
            {"ep": 2},
            {"schedule": "zero_bubble"},
            {"reshard_after_forward": False},
        ),
        case(2, "t5", T5, {}, {"recompute": "full"}),
        case(2, "bert", BERT, {}),
        case(4, "pp-ep", MOE, {"pp": 2, "ep": 2}, {"schedule": "zero_bubble", "recompute": "full"}),
        case(4, "pp-v", MOE, {"pp": 2}, {"schedule": "zero_bubble_v"}),
        case(4, "pp-1f1b", GPT2, {"pp": 2}, {"schedule": "1f1b"}, {"cpu_offload": True}),
        case(4, "pp-gpipe", GPT2, {"pp": 2}, {"schedule": "gpipe"}),
        case(4, "pp-v-half", GPT2, {"pp": 2}, {"schedule": "v_half"}, FREE),
        case(4, "hybrid-dense", GPT2, {}, {}, {"replicas": 2}),
        case(4, "pp-free", GPT2, {"pp": 2}, {"schedule": "interleaved", "chunks": 2}, FREE),
        case(4, "expert-tp", ONE_EXPERT, {"expert_tp": 2}, {"recompute": "full"}),
        case(4, "hybrid", MOE, {"tp": 2}, {}, {"replicas": 2}),
    ],
)
def test_two_steps_equal_one_process(make_mesh, config, sizes, build, options):
    mesh = make_mesh(**sizes)
    model, single = sharded(config, mesh, options, **build), models.build(config, dtype=torch.float64)
    pipeline, optimizers = (
        model.pipeline(),
        [torch.optim.AdamW(m.parameters(), **ADAM) for m in (model, single)],
    )
    for step in range(2):
        pipeline.step(microbatches(config, step, mesh), scale=1 / 30)
        backward(single, step)
        if step:
            assert_exact(pc.full_grads(model, mesh=mesh), pc.full_grads(single))
        norm = nn.utils.clip_grad_norm_(single.parameters(), 0.5)
        assert_exact(clip_grad_norm_(model, 0.5, mesh=mesh), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    testing.assert_copies_equal(model, mesh=mesh)


@pytest.mark.world(4)
def test_tp_and_dp_equal_plain_torch_and_save_heads_that_are_cut_unevenly(make_mesh, shared_path):
    mesh = make_mesh(tp=2)
    model, weights = decoder(QWEN, mesh)
    fully_shard(model, mesh=mesh)
    for microbatch in microbatches(QWEN, 0, mesh):
        (model(**microbatch).loss_sum / 30).backward()
    reference_backward(weights, QWEN, 0)
    assert_exact(pc.full_grads(model), grads_of(weights))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    optimizer.step()
    torch.optim.AdamW(weights.values(), **ADAM).step()
    ckpt.save(shared_path / "run", {"model": model, "optimizer": optimizer}, mesh=mesh)
    assert_exact(pc.full_state_dict(models.from_checkpoint(shared_path / "run")), weights)


@pytest.mark.world(4)
@pytest.mark.parametrize(
    ("schedule", "free"), [("1f1b", False), ("zero_bubble", False), ("zero_bubble", True)]
)
def test_a_pipeline_gathers_and_reduces_once_a_step_unless_it_frees(make_mesh, monkeypatch, schedule, free):
    mesh, deferred, run = make_mesh(pp=2), [], WeightGradQueue.run
    model = sharded(LLAMA, mesh, FREE if free else {}, schedule=schedule, stage_layers=[1, 1])
    monkeypatch.setattr(WeightGradQueue, "run", lambda queue: (deferred.extend(queue.tasks), run(queue)))
    with comm.trace() as trace:
        model.pipeline().step(microbatches(LLAMA, 0, mesh, 3))
    counts = Counter(event.kind for event in trace.events if event.axis == "dp_cp")
    # One block, and the embedding or the head.
    assert (counts["all_gather"], counts["reduce_scatter"]) == ((1 + 2 * 3, 1 + 3) if free else (2, 2))
    assert all(map(is_dtensor, model.parameters()))
    assert len(deferred) == (3 * 4 if schedule == "zero_bubble" and not free else 0)


@pytest.mark.world(2)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_checkpoint_moves_to_the_distributed_optimizer_and_back(make_mesh, shared_path, dtype):
    def start(shard):
        mesh = make_mesh() if shard else make_mesh(ep=2)
        model = models.build(MOE, mesh=mesh, dtype=dtype, device="meta" if shard else None)
        if shard:
            optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh).parameters(), **ADAM)
        else:
            optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, **ADAM)
        return {"model": model, "optimizer": optimizer}, mesh

    def step(state, mesh, number):
        state["model"].pipeline().step(microbatches(MOE, number, mesh), scale=1 / 30)
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    whole_run = start(False)
    step(*whole_run, 0)
    state, mesh = whole_run
    for number, shard in ((1, True), (2, False)):
        ckpt.save(shared_path / str(number), state, mesh=mesh)
        state, mesh = start(shard)
        ckpt.load(shared_path / str(number), state, mesh=mesh)
        step(state, mesh, number)
        step(*whole_run, number)
    ours, expected = (pc.full_state_dict(each["model"]) for each in (state, whole_run[0]))
    assert models.from_checkpoint(shared_path / "2").embedding.weight.dtype == dtype
    if dtype == torch.float64:
        assert_exact(ours, expected)
    else:  # Lost master weights would change a third of these, and lost moments all.
        changed = sum(int((ours[name] != expected[name]).sum()) for name in ours)
        assert changed < 0.1 * sum(x.numel() for x in ours.values())


@pytest.mark.world(2, 4)
def test_bytes_held_fall_with_the_data_ranks(make_mesh):
    config = replace(
        MOE, vocab_size=64, hidden=16, heads=4, kv_heads=4, moe=replace(MOE.moe, shared_ffn_hidden=8)
    )
    mesh, elements = make_mesh(), sum(p.numel() for p in models.build(config, device="meta").parameters())
    model = sharded(config, mesh, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    with pretending("H100"):
        model.pipeline().step(microbatches(config, 0, mesh, 1))
    optimizer.step()
    held = [x for p, own in optimizer.state.items() for x in (p, p.grad, own["exp_avg"], own["exp_avg_sq"])]
    storages = {local_part(x).untyped_storage() for x in held}
    assert sum(storage.nbytes() for storage in storages) == 16 * elements / mesh.dp.size


@pytest.mark.world(2)
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_16_bit_weights_compute_as_unsharded_ones_and_sum_in_fp32(make_mesh, schedule):
    mesh, plain = make_mesh(), models.build(MOE, dtype=torch.bfloat16)
    options = {"param_dtype": torch.bfloat16, "reshard_after_forward": False}
    model, expected = sharded(MOE, mesh, options, dtype=torch.float32, schedule=schedule), Counter()
    pieces = [batch_of(MOE, ids) for ids in tokens(0).split(1)]
    model.pipeline().step(pieces[mesh.dp.rank :: 2])
    for piece in pieces:
        plain.zero_grad()
        plain.pipeline().step([piece])
        expected.update({name: grad.double() for name, grad in pc.full_grads(plain).items()})
    grads = {name: grad.double() for name, grad in pc.full_grads(model).items()}
    torch.testing.assert_close(grads, dict(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.world(2)
def test_a_pretrained_model_is_read_as_shards_generates_and_exports(make_mesh, shared_path):
    mesh, config = make_mesh(), replace(LLAMA, hidden=40, init_std=0.2)
    source = models.build(config, mesh=mesh, dtype=torch.bfloat16)
    models.save_pretrained(source, shared_path / "source")

    def prepare(model):
        assert all(parameter.is_meta for parameter in model.parameters())
        model.embedding.requires_grad_(False)
        fully_shard(model, mesh=mesh, cpu_offload=True)

    model = models.from_pretrained(shared_path / "source", mesh=mesh, dtype="auto", prepare=prepare)
    prompts = tokens(mesh.dp.rank)
    assert torch.equal(*(models.generate(each, prompts, max_new_tokens=3) for each in (model, source)))
    assert all(map(is_dtensor, model.parameters()))
    models.save_pretrained(model, shared_path / "again")
    assert len({(shared_path / name / "model.safetensors").read_bytes() for name in ("source", "again")}) == 1
    model.embedding.requires_grad_(True)
    with pytest.raises(pc.ConfigError, match=r"embedding\.weight was unfrozen"):
        model(prompts)


@pytest.mark.world(2, 4)
def test_adapters_train_beside_a_frozen_base(make_mesh):
    mesh, targets = (
        make_mesh(tp=torch.distributed.get_world_size() // 2),
        {"rank": 3, "targets": ["q", "down"]},
    )
    single = lora.apply(models.build(MOE, dtype=torch.float64), **targets)
    model = fully_shard(lora.apply(models.build(MOE, mesh=mesh, dtype=torch.float64), **targets), mesh=mesh)
    pc.load_full_state_dict(model, randomize(single))
    model.pipeline().step(microbatches(MOE, 0, mesh, 1), scale=1 / 30)
    backward(single, 0)
    assert_exact(pc.full_grads(model), pc.full_grads(single))
    with torch.no_grad(), lora.disabled(model), lora.disabled(single):
        assert_exact(model(tokens(1)).logits, single(tokens(1)).logits)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ParameterList(torch.randn(5, 2, dtype=torch.float64) for _ in range(3))

    def forward(self, x, branch):
        return (x @ self.branches[branch]).square().sum()


@pytest.mark.world(2)
def test_ranks_may_use_different_weights_and_one_that_none_used_gets_no_gradient(make_mesh):
    mesh, single = make_mesh(), Branches()
    model = fully_shard(Branches(), mesh=mesh)
    model(rows(0, mesh), mesh.dp.rank).backward()
    sum(map(single, rows(0).chunk(2), range(2))).backward()
    assert_exact(pc.full_grads(model), pc.full_grads(single))
    assert model.branches[2].grad is None


class Tied(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.table = first, nn.Parameter(torch.linspace(-1, 1, 25).view(5, 5).double())

    def forward(self, previous, x):
        return (x @ self.table).tanh() if self.first else (previous @ self.table).square().sum()


@pytest.mark.world(2)
def test_a_pipeline_of_ones_own_modules_with_a_weight_in_two_stages(make_mesh):
    mesh, first, last = make_mesh(), Tied(True), Tied(False)
    last.table = first.table
    stages = dict(enumerate(copy.deepcopy([first, last])))
    pipeline = pp.Pipeline(stages, group=mesh.pp, schedule="zero_bubble_v", global_names=True, tied=["table"])
    fully_shard(pipeline, mesh=mesh).step(rows(0, mesh).split(2))
    last(first(None, rows(0)), None).backward()
    assert_exact(pc.full_grads(pipeline), {"table": first.table.grad})


@pytest.mark.world(2)
def test_nothing_stale_outlives_inference_a_forward_without_backward_or_a_pass_that_raised(make_mesh):
    mesh = make_mesh()
    model, single = (
        sharded(GPT2, mesh, {"reshard_after_forward": False}),
        models.build(GPT2, dtype=torch.float64),
    )
    shards, (mine,) = list(model.parameters()), microbatches(GPT2, 0, mesh, 1)

    with torch.inference_mode():
        model(**mine)

    def fail(*_):
        raise MemoryError

    def fail_in_backward(_, args, output):
        output.register_hook(fail)

    for hook in (fail, fail_in_backward):
        for run in (lambda: model.pipeline().step([mine, mine]), lambda: model(**mine).loss_sum.backward()):
            with model.layers["0"].mlp.register_forward_hook(hook), pytest.raises(MemoryError):
                run()
    model(**mine)
    with torch.no_grad():
        for parameter in (*shards, *single.parameters()):
            parameter.mul_(2).grad = None
    logits = model(mine["input_ids"]).logits
    logits /= 2  # On a view, this would drop FSDP2's hook.
    logits.square().sum().backward()
    (single(tokens(0)[:, :-1]).logits / 2).square().sum().backward()
    assert_exact(pc.full_grads(model), pc.full_grads(single))


@pytest.mark.world(2)
def test_ranks_that_were_seeded_apart_start_from_the_first(make_mesh):
    mesh, twin = make_mesh(), mlp()
    model = fully_shard(mlp(seed=mesh.dp.rank), mesh=mesh, replicas=2)
    model(rows(0, mesh)).square().sum().backward()
    twin(rows(0)).square().sum().backward()
    assert_exact(pc.full_grads(model), pc.full_grads(twin))
    model.append(nn.Linear(3, 3))
    with pytest.raises(pc.ConfigError, match=r"3\.weight was added"):
        model(rows(0, mesh))


@pytest.mark.world(2)
def test_bad_input_is_refused_on_all_ranks_and_changes_nothing(make_mesh):
    mesh, model = make_mesh(), mlp()
    shard = partial(fully_shard, mesh=mesh)
    for options, message in [
        ({"replicas": 3}, "Use one of 1, 2"),
        ({"replicas": 1 + mesh.dp.rank}, "disagree on replicas"),
        ({"param_dtype": "bf16"}, "param_dtype"),
        ({"reshard_after_forward": 2}, "True, False or None"),
        ({"units": [nn.Linear(1, 1)]}, "the model's submodules"),
    ]:
        with pytest.raises(pc.ParallelCoreError, match=message):
            shard(model, **options)
    with pytest.raises(pc.ConfigError, match="one type"):
        shard(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).bfloat16()), units=[])
    with pytest.raises(pc.ConfigError, match="no forward"):
        shard(nn.ModuleList([model]))
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh)
    with pytest.raises(pc.ConfigError, match="Close it"):
        shard(model)
    optimizer.close()
    with pytest.raises(pc.ConfigError, match="already reduces"):
        shard(shard(model))
    with pytest.raises(pc.ConfigError, match="meta device"):
        shard(mlp().to("meta"))(rows(0))


def test_one_process_has_nothing_to_shard():
    model = mlp()
    assert fully_shard(model, mesh=None) is model
    with pytest.raises(pc.ConfigError, match="master weights"):
        fully_shard(mlp(torch.bfloat16), mesh=None)


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["pp", "ep"])
def test_a_16_bit_model_is_saved_by_ranks_that_hold_different_tensors(make_mesh, shared_path, axis):
    mesh = make_mesh(**{axis: 2})
    model = fully_shard(models.build(MOE, mesh=mesh, dtype=torch.bfloat16), mesh=mesh)
    ckpt.save(shared_path, {"model": model}, mesh=mesh)
    loaded = models.build(MOE, dtype=torch.bfloat16, seed=1)
    ckpt.load(shared_path, {"model": loaded}, mesh=None)
    assert_exact(pc.full_state_dict(loaded), pc.full_state_dict(models.build(MOE, dtype=torch.bfloat16)))
