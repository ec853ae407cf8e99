from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import comm, data_parallel, models, testing
from parallel_core import pipeline_parallel as pp
from parallel_core.comm.values import gather_values
from parallel_core.models.cutting import cut
from tests.conftest import WORLD
from tests.harness import reference
from tests.harness.compare import assert_exact, assert_local_grads, randomize
from tests.harness.configs import GPT2, LLAMA

TIED, UNTIED = replace(GPT2, layers=5), replace(LLAMA, layers=5)
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v", "v_half"]


def build(config, mesh=None, **options):
    return models.build(config, mesh=mesh, dtype=torch.float64, **options)


def microbatches(count, seed=0):
    generator, made = torch.Generator().manual_seed(seed), []
    for index in range(count):
        ids, targets = torch.randint(37, (2, 1 + index % 2, 3 + (index + seed) % 5), generator=generator)
        made.append({"input_ids": ids, "targets": targets.masked_fill(targets < 9, -100)})
    return made


def reference_loss(weights, config, batch):
    return sum(
        F.cross_entropy(
            reference.decoder(weights, config, item["input_ids"]).mT, item["targets"], reduction="sum"
        )
        for item in batch
    )


def assert_trains_as_plain_torch(model, mesh, count=4):
    weights, batch = randomize(model), microbatches(count)
    mine = batch[mesh.dp.rank :: mesh.dp.size]
    result = model.pipeline().step(mine, scale=0.5)
    (0.5 * reference_loss(weights, model.config, mine)).backward()
    assert_exact(result.metrics["loss_sum"], reference_loss(weights, model.config, mine).detach())
    assert_exact(result.loss, 0.5 * result.metrics["loss_sum"])
    assert_local_grads(model, weights)


@pytest.mark.world(1, 2, 3)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_equals_plain_torch(make_mesh, schedule):
    mesh, config = make_mesh(pp=WORLD), (TIED, UNTIED)[(SCHEDULES.index(schedule) + WORLD) % 2]
    assert_trains_as_plain_torch(build(config, mesh, schedule=schedule), mesh)


@pytest.mark.world(4)
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_with_tensor_or_data_parallelism(make_mesh, schedule, tp):
    mesh, index = make_mesh(pp=2, tp=tp), SCHEDULES.index(schedule)
    options = {"recompute": ("selective", "none", "full")[(index + 2) % 3], "sequence_parallel": index != 2}
    assert_trains_as_plain_torch(build(replace(GPT2, layers=3), mesh, schedule=schedule, **options), mesh, 3)


@pytest.mark.world(4)
def test_sequence_parallel_activations_travel_as_shards(make_mesh):
    mesh, ids = make_mesh(pp=2, tp=2), torch.zeros(2, 4, dtype=torch.int64)
    pipeline = build(LLAMA, mesh).pipeline()
    with comm.trace() as trace:
        pipeline.step([{"input_ids": ids, "targets": ids}])
    sends = [event for event in trace.events if event.kind == "send" and event.axis == "pp"]
    assert [event.transfers[0].payload for event in sends] == [f"float64[4, {LLAMA.hidden}]"]


@pytest.mark.world(2)
@pytest.mark.parametrize("options", [{}, {"schedule": "interleaved"}, {"stage_layers": [0, 5]}])
def test_each_layer_is_built_once_with_the_weights_of_one_process(make_mesh, options):
    mesh = make_mesh(pp=2)
    model = build(TIED, mesh, seed=3, **options)
    held = gather_values(list(model.layers), mesh.pp)
    assert sorted(held[0] + held[1]) == list("01234")
    assert [len(layers) for layers in held] == [sum(model.stage_layers[rank::2]) for rank in range(2)]
    expected = pc.full_state_dict(build(TIED, seed=3))
    assert_exact(pc.full_state_dict(model), expected)
    assert_exact(pc.full_state_dict(model.pipeline()), expected)
    assert set(model.pipeline().parameters()) == set(model.parameters())


@pytest.mark.world(2, 3)
def test_two_calls_give_the_gradients_of_one_and_tied_copies_stay_identical(make_mesh):
    mesh = make_mesh(pp=WORLD)
    model = build(TIED, mesh, schedule="zero_bubble")
    weights, pipeline = randomize(model), model.pipeline()
    optimizers = [torch.optim.SGD(p, lr=0.01) for p in (model.parameters(), weights.values())]
    for step in range(2):
        batch = microbatches(4, step)
        pipeline.step(batch[:2])
        pipeline.step(batch[2:])
        reference_loss(weights, TIED, batch).backward()
        assert_local_grads(model, weights)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    copies = gather_values(model.embedding.weight.tolist() if model.embedding is not None else None, mesh.pp)
    assert copies[0] == copies[-1]
    assert copies[1:-1] == [None] * (WORLD - 2)


@pytest.mark.world(4)
@pytest.mark.parametrize(
    ("tp", "schedule", "overlap"),
    [(1, "1f1b", False), (1, "zero_bubble", True), (1, "v_half", True), (2, "interleaved", True)],
)
def test_the_distributed_optimizer_takes_the_steps_of_plain_adamw(make_mesh, tp, schedule, overlap):
    """The two copies of the embedding lie at different offsets in their buckets."""
    mesh, config = make_mesh(pp=2, tp=tp), replace(GPT2, layers=3)
    model = build(config, mesh, schedule=schedule)
    weights, pipeline, settings = randomize(model), model.pipeline(), {"lr": 0.01, "eps": 1e-3}
    plain = torch.optim.AdamW(weights.values(), **settings)
    optimizer = data_parallel.DistributedOptimizer(
        pipeline if overlap else model,
        torch.optim.AdamW,
        mesh=mesh,
        max_grad_norm=1.0,
        overlap_gather=overlap,
        bucket_bytes=8000,
        **settings,
    )
    for step in range(3):
        batch = microbatches(5, step)
        first, *rest = batch[mesh.dp.rank :: mesh.dp.size]
        pipeline.step([first])
        with optimizer.last_backward() if overlap else nullcontext(), comm.trace() as trace:
            pipeline.step(rest)
        assert (trace.count("reduce_scatter", axis="dp_cp") > 0) == (overlap and tp == 1)
        reference_loss(weights, config, batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
        assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-10)
    assert_exact(pc.full_state_dict(model), {name: tensor.detach() for name, tensor in weights.items()})
    if model.embedding is not None and schedule != "v_half":
        first, last = gather_values(model.embedding.weight.tolist(), mesh.pp)
        assert first == last


@pytest.mark.world(4)
def test_the_gradient_norm_counts_a_tied_embedding_once(make_mesh):
    mesh = make_mesh(pp=2, tp=2)
    model = build(GPT2, mesh)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    elements = sum(parameter.numel() for parameter in build(GPT2).parameters())
    assert float(data_parallel.grad_norm(model, mesh=mesh)) == pytest.approx(elements**0.5, rel=1e-12)


@pytest.mark.world(4)
def test_the_checker_runs_a_model_as_a_pipeline(make_mesh):
    mesh = make_mesh(pp=2)
    testing.assert_matches_single_process(partial(build, GPT2, schedule="v_half"), microbatches(3), mesh=mesh)


@pytest.mark.world(2)
def test_pretrained_weights_load_into_stages(make_mesh, shared_path):
    import transformers

    mesh, ids = make_mesh(pp=2), torch.randint(37, (2, 6))
    config = transformers.GPT2Config(vocab_size=37, n_embd=8, n_layer=3, n_head=2, n_positions=8)
    theirs = transformers.GPT2LMHeadModel(config).double().eval()
    theirs.save_pretrained(shared_path / str(mesh.pp.rank))
    gather_values(None, mesh.pp)
    model = models.from_pretrained(shared_path / "0", mesh=mesh, dtype=torch.float64, schedule="interleaved")
    (output,) = model.pipeline().evaluate([{"input_ids": ids}], broadcast=True)
    assert_exact(output.logits, theirs(ids).logits)


@pytest.mark.world(1, 2)
def test_evaluate_gives_what_a_call_would_and_a_loss_fn_sees_its_own_keys(make_mesh):
    mesh = make_mesh(pp=WORLD)
    model = build(UNTIED, mesh, schedule="v_half")
    weights, batch = randomize(model), microbatches(3)
    logits = [reference.decoder(weights, UNTIED, item["input_ids"]) for item in batch]
    outputs = model.pipeline().evaluate([{"input_ids": item["input_ids"]} for item in batch], broadcast=True)
    assert_exact([output.logits for output in outputs], logits)

    batch = [item | {"log_probs": True, "reward": index - 0.5} for index, item in enumerate(batch)]
    model.pipeline(lambda output, item: -output.log_probs.sum() * item["reward"]).step(batch)
    sum(item["reward"] * reference_loss(weights, UNTIED, [item]) for item in batch).backward()
    assert_local_grads(model, weights)


@pytest.mark.world(2)
def test_dropout_and_masks_are_those_of_one_process(make_mesh):
    config = replace(TIED, embedding_dropout=0.2, hidden_dropout=0.3, attention_dropout=0.2)
    ids = torch.randint(37, (4, 6))
    whole = {"input_ids": ids, "targets": ids, "attention_mask": ids > 5, "sample_ids": torch.arange(4)}
    alone, model = build(config), build(config, make_mesh(pp=2), schedule="zero_bubble", recompute="full")
    alone(**whole).loss_sum.backward()
    model.pipeline().step([{key: value[row : row + 1] for key, value in whole.items()} for row in range(4)])
    assert_exact(pc.full_grads(model), pc.full_grads(alone))


@pytest.mark.world(2)
def test_a_searched_schedule_and_a_model_on_the_meta_device(make_mesh):
    mesh, schedule = make_mesh(pp=2), pp.search_schedule(ranks=2, microbatches=4, max_activations=3)
    model = build(TIED, mesh, schedule=schedule, device="meta")
    pipeline = model.pipeline()
    with pytest.raises(pc.ConfigError, match="meta device"):
        pipeline.step(microbatches(4))
    pc.initialize(pipeline, seed=0, device="cpu")
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(build(TIED)))
    assert_trains_as_plain_torch(model, mesh)


@pytest.mark.world(2)
def test_only_the_first_generate_sends_the_tied_embedding(make_mesh):
    model, ids = build(TIED, make_mesh(pp=2)), torch.arange(4)[None]
    expected = models.generate(build(TIED), ids, max_new_tokens=2)
    for exchanges in (1, 0):
        with comm.trace() as trace:
            assert torch.equal(models.generate(model, ids, max_new_tokens=2), expected)
        assert trace.count("exchange", axis="pp") == exchanges


@pytest.mark.world(2)
def test_wrong_calls_say_what_to_do(make_mesh):
    mesh, (item,) = make_mesh(pp=2), microbatches(1)
    model = build(TIED, mesh)
    with pytest.raises(pc.ConfigError, match=r"model\.pipeline\(\)"):
        model(**item)
    with pytest.raises(pc.ParallelCoreError, match=r"has the keys .*labels"):
        model.pipeline().step([item | {"labels": item["targets"]}])
    with pytest.raises(pc.ParallelCoreError, match="needs targets"):
        model.pipeline().step([{"input_ids": item["input_ids"]}])
    with pytest.raises(pc.LayoutError, match="each of 2 stages, which add up to 5"):
        build(TIED, mesh, stage_layers=[2, 2])
    if mesh.pp.rank:
        model.embedding.requires_grad_(False)
    with pytest.raises(pc.CommError, match=r"whether embedding\.weight needs a gradient"):
        model.pipeline().step([item])


@pytest.mark.parametrize(
    ("costs", "placement", "layers"),
    [
        ([0, *[1] * 8, 0], (0, 1, 2, 3), [2, 2, 2, 2]),
        ([0, *[1] * 10, 2], (0, 1, 2, 3), [3, 3, 3, 1]),
        ([1, *[1] * 6, 9], (0, 1, 2), None),
        ([0, 4, 1, 1, 1, 1, 0], (0, 1), [1, 4]),
    ],
)
def test_cuts_balance_the_costs(costs, placement, layers):
    units = cut(costs, placement, None)
    assert [index for span in units for index in span] == list(range(len(costs)))
    if layers:
        assert units == cut(costs, placement, layers)
    else:
        assert units[-1] == range(7, 8)


def test_ranks_are_balanced_as_well_as_stages():
    placement, costs = (0, 1, 1, 0), [0, *[1] * 6, 6]
    loads = [sum(costs[index] for index in span) for span in cut(costs, placement, None)]
    assert loads[0] + loads[3] == loads[1] + loads[2] == 6
