import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import data_parallel, models, transformer
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm.collectives import all_reduce
from parallel_core.testing import assert_matches_single_process
from tests.harness import reference
from tests.harness.compare import assert_exact, assert_relative, randomize, saved_bytes
from tests.harness.configs import BERT, CONFIGS, GPT2, LLAMA, T5

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
DROPPING = replace(GPT2, init_std=0.3, embedding_dropout=0.2, hidden_dropout=0.3, attention_dropout=0.25)
SPARSE = replace(
    LLAMA, init_std=0.3, moe=models.MoEConfig(num_experts=3, top_k=2, balance_loss=0.5, z_loss=0.1)
)
both_forms = pytest.mark.parametrize("form", ["ring", "all_to_all"])


def layouts(*sizes):
    """Each layout, at the world size that it fills."""
    cases = [pytest.param(size, marks=pytest.mark.world(world), id=str(size)) for world, size in sizes]
    return pytest.mark.parametrize("layout", cases)


def build(config, mesh=None, form="ring", **options):
    return models.build(config, mesh=mesh, dtype=torch.float64, context_parallel=form, **options)


def make_batch(rows=2, length=11, step=0):
    ids, targets = torch.randint(37, (2, rows, length), generator=torch.Generator().manual_seed(step))
    real = torch.ones(rows, length, dtype=torch.bool)
    real[0, length // 2 + 1 :] = False
    samples = torch.arange(rows) + 100 * step
    return {
        "input_ids": ids,
        "attention_mask": real,
        "targets": targets.where(real, -100),
        "sample_ids": samples,
    }


def assert_grads(model, mesh, weights):
    assert_exact(pc.full_grads(model, mesh=mesh), {name: weight.grad for name, weight in weights.items()})


@both_forms
@layouts((2, {"cp": 2}), (3, {"cp": 3}), (4, {"cp": 4}), (4, {"cp": 2, "tp": 2}))
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_losses_and_gradients_equal_plain_torch(make_mesh, layout, form, name):
    mesh = make_mesh(**layout)
    model = build(CONFIGS[name], mesh, form, sequence_parallel=name != "qwen")
    weights, (ids, targets) = randomize(model), torch.randint(37, (2, 3, 13))
    targets[:, ::3] = -100
    logits = reference.decoder(weights, model.config, ids)
    losses = F.cross_entropy(logits.mT, targets, reduction="none")
    on_logits, on_tokens = torch.randn_like(logits), torch.randn_like(losses)
    (losses.sum() + (logits * on_logits).sum() - (losses * on_tokens).sum()).backward()

    whole, scored = model(ids), model(ids, targets=targets, log_probs=True)
    assert_exact(whole.logits, logits)
    assert_exact(scored.log_probs, -losses)
    assert_exact(all_reduce(scored.loss_sum.detach().clone(), mesh.cp).wait(), losses.sum())
    (whole.logits * on_logits).sum().backward()
    (scored.loss_sum + (scored.log_probs * on_tokens).sum()).backward()
    assert_grads(model, mesh, weights)


@both_forms
@layouts((3, {"cp": 3}), (4, {"cp": 2, "tp": 2}))
@pytest.mark.parametrize("config", [GPT2, LLAMA], ids=["learned", "rotary"])
def test_packed_documents_prefixes_and_padding(make_mesh, layout, form, config):
    mesh = make_mesh(**layout)
    model = build(config, mesh, form)
    weights, ids = randomize(model), torch.randint(37, (2, 9))
    document = torch.tensor([[0] * 8 + [1], [2] * 2 + [3] * 7])
    positions = torch.tensor([[*range(8), 0], [0, 1, *range(7)]])
    prefixes, real = torch.tensor([5, 0, 2, 1]), torch.tensor([[1] * 9, [1, 1, 0, 0, 1, 1, 1, 1, 0]])
    sees = (positions[:, None] <= positions[..., None]) | (positions < prefixes[document])[:, None]
    allowed = sees & (document[:, None] == document[..., None]) & real.bool()[:, None]
    expected = reference.decoder(weights, config, ids, positions=positions, allowed=allowed[:, None])
    logits = model(ids, real, cu_seqlens=[0, 8, 9, 11, 18], prefix_lengths=prefixes).logits
    assert_exact(logits, expected)
    upstream = torch.randn_like(logits)
    torch.autograd.backward([logits, expected], [upstream, upstream])
    assert_grads(model, mesh, weights)


@both_forms
@layouts((2, {"cp": 2}), (4, {"cp": 2, "tp": 2}))
def test_dropout_masks_are_those_of_one_process_in_every_recompute_mode(make_mesh, layout, form):
    mesh, batch = make_mesh(**layout), make_batch()
    counted = {"input_ids": batch["input_ids"]}
    for mode, inputs in [("none", batch), ("selective", batch), ("full", counted)]:
        assert_matches_single_process(
            lambda on, mode=mode: build(DROPPING, on, form, recompute=mode if on is mesh else "none"),
            inputs,
            mesh=mesh,
        )


@pytest.mark.world(2)
def test_given_positions_qwens_long_rules_and_dense_masks(make_mesh):
    mesh, batch = make_mesh(cp=2), make_batch()
    config = replace(
        LLAMA, init_std=0.3, rotary=transformer.Rotary(original_length=4, dynamic_ntk=True, log_n=True)
    )
    inputs = batch | {"position_ids": torch.randint(16, (2, 11))}
    assert_matches_single_process(lambda on: build(config, on).eval(), inputs, mesh=mesh)
    dense = {"input_ids": batch["input_ids"], "attention_mask": torch.randn(2, 10, 11, 11).double()}
    assert_matches_single_process(lambda on: build(config, on, "all_to_all"), dense, mesh=mesh)


@pytest.mark.world(3)
@both_forms
def test_ranks_with_no_real_token(make_mesh, form):
    batch = make_batch(1, 2)
    assert_matches_single_process(
        lambda on: build(SPARSE, on, form), [batch], mesh=make_mesh(cp=3), run=losses
    )


def losses(model, batches, _mesh):
    output = model(**batches[0])
    return output.loss_sum, output.aux_loss_sum


@layouts((2, {"cp": 2}), (2, {"cp": 2, "ep": 2}), (4, {"cp": 2, "tp": 2, "ep": 2}))
def test_the_balance_loss_and_its_gradients_equal_one_process(make_mesh, layout):
    mesh, batch = make_mesh(**layout), make_batch() | {"cu_seqlens": [0, 3, 11, 22]}
    for inputs in (batch, {"input_ids": batch["input_ids"]}):
        alone, model = build(SPARSE), build(SPARSE, mesh, recompute="full")
        expected, output = alone(**inputs), model(**inputs)
        for name in ("aux_loss_sum", "tokens_per_expert"):
            total = all_reduce(getattr(output, name).detach().clone(), mesh.cp).wait()
            assert_exact(total, getattr(expected, name))
        torch.autograd.backward([expected.aux_loss_sum, output.aux_loss_sum])
        assert_exact(pc.full_grads(model, mesh=mesh), pc.full_grads(alone))


@pytest.mark.world(4)
@pytest.mark.parametrize(
    ("form", "schedule"), [("ring", "1f1b"), ("ring", "zero_bubble_v"), ("all_to_all", "interleaved")]
)
def test_pipelines_equal_one_process(make_mesh, form, schedule):
    config = replace(DROPPING, layers=4)
    assert_matches_single_process(
        lambda on: build(config, on, form, schedule=schedule, recompute="full", recompute_layers=2),
        [make_batch(1 + step % 2, 5 + 3 * step, step) for step in range(3)],
        mesh=make_mesh(cp=2, pp=2),
    )


@layouts((2, {"cp": 2}), (4, {"cp": 2}))
def test_training_and_resuming_at_another_layout_equal_one_process(make_mesh, layout, shared_path):
    def start(mesh, seed):
        model = build(DROPPING, mesh, seed=seed)
        optimizer = data_parallel.DistributedOptimizer(
            model, torch.optim.SGD, mesh=mesh, max_grad_norm=1.0, **settings
        )
        return {"model": model, "optimizer": optimizer}

    settings, alone = {"lr": 0.1, "momentum": 0.9}, build(DROPPING)
    plain = torch.optim.SGD(alone.parameters(), **settings)
    for step, mesh in enumerate([make_mesh(**layout), make_mesh(tp=2), make_mesh(**layout)]):
        state, batch = start(mesh, seed=step), make_batch(step=step)
        if step:
            ckpt.load(shared_path / f"step-{step}", state, mesh=mesh)
        alone(**batch).loss_sum.backward()
        norm = torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        with state["optimizer"].last_backward():
            mine = {name: value.tensor_split(mesh.dp.size)[mesh.dp.rank] for name, value in batch.items()}
            state["model"](**mine).loss_sum.backward()
        for optimizer in (plain, state["optimizer"]):
            optimizer.step()
            optimizer.zero_grad()
        assert float(state["optimizer"].grad_norm) == pytest.approx(norm.item(), rel=1e-10)
        assert_exact(pc.full_state_dict(state["model"]), pc.full_state_dict(alone))
        ckpt.save(shared_path / f"step-{step + 1}", state, mesh=mesh)


@pytest.mark.world(2, 3, 4)
@both_forms
def test_a_layers_bytes_kept_fall_as_one_over_cp(make_mesh, form):
    config, ids = replace(LLAMA, hidden=48, heads=12, kv_heads=12, ffn_hidden=128), torch.randint(37, (2, 48))

    def per_layer(mesh):
        kept = []
        for layers in (1, 2):
            model = build(replace(config, layers=layers), mesh, form)
            with saved_bytes(model) as saved:
                output = model(ids, targets=ids)
            kept.append(sum(saved.values()))
            del output
        return kept[1] - kept[0]

    # After an all-to-all, attention and the next linear keep the output in different layouts.
    again = ids.numel() * config.hidden * 8 if form == "all_to_all" else 0
    assert per_layer(make_mesh(cp=WORLD)) * WORLD == per_layer(None) + again


@pytest.mark.world(2)
@both_forms
def test_autocast_stays_close_to_one_process(make_mesh, form):
    mesh, batch, grads = make_mesh(cp=2), make_batch(), []
    for on in (mesh, None):
        model = models.build(LLAMA, mesh=on, context_parallel=form)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss_sum
        loss.backward()
        grads.append(torch.cat([grad.flatten() for grad in pc.full_grads(model, mesh=on).values()]))
    assert_relative(*grads, 2e-2)


@pytest.mark.world(2)
@both_forms
def test_a_block_of_ones_own_that_is_not_causal(make_mesh, form):
    def make(_mesh):
        options = {"group": None, "dtype": torch.float64}
        attention = transformer.Attention(8, 2, causal=False, rotary=transformer.Rotary(), **options)
        return transformer.Block(attention, transformer.MLP(8, 12, **options))

    def run(block, x, mesh):
        sequences = transformer.Sequences("thd", cu_seqlens=[0, 7, 12])
        if mesh.cp.size == 1:
            return block(x, sequences)
        mine = transformer.SplitSequences(sequences, group=mesh.cp, method=form)
        return mine.split.gather(block(mine.split.shard(x), mine))

    assert_matches_single_process(make, torch.randn(12, 8).double(), mesh=make_mesh(cp=2), run=run)


@both_forms
def test_a_compiled_layer_gives_the_same_gradients(form):
    attention = transformer.Attention(8, 2, group=None, rotary=transformer.Rotary(), dtype=torch.float64)
    x, grads = torch.randn(12, 8, dtype=torch.float64, requires_grad=True), []
    for call in (attention, torch.compile(attention, backend="aot_eager")):
        whole = transformer.Sequences("thd", shape=(2, 6))
        out = call(x, transformer.SplitSequences(whole, group=None, method=form))
        grads.append(torch.autograd.grad(out.square().sum(), [x, *attention.parameters()]))
    assert_exact(*grads)


@pytest.mark.world(2)
def test_what_can_not_be_split_is_refused_on_every_rank(make_mesh):
    mesh, ids = make_mesh(cp=2), torch.tensor([[1, 2, 3, 4]])
    model, last = build(GPT2, mesh), torch.tensor([[0, 0, 0, 99]])
    attention = transformer.Attention(8, 2, group=None)
    split = transformer.SplitSequences(transformer.Sequences("thd", shape=(1, 4)), group=mesh.cp)
    for call, message in [
        (lambda: model(ids + last), "input_ids"),
        (lambda: model(ids, targets=ids + last), "targets"),
        (lambda: model(ids, position_ids=last), "position_ids"),
        (lambda: model(ids, torch.ones(1, 4, 4).bool()), "ring takes no dense mask"),
        (lambda: models.generate(model, ids, max_new_tokens=1), "cp=1"),
        (lambda: build(BERT, mesh), "cp=2"),
        (lambda: build(T5, mesh), "cp=2"),
        (lambda: build(GPT2, mesh, "star"), "context_parallel='star'"),
        (lambda: build(replace(GPT2, heads=1), mesh, "all_to_all"), "Use the ring"),
        (lambda: attention(torch.zeros(4, 8), split), "each rank holds 2"),
        (lambda: transformer.SplitSequences(transformer.Sequences(), group=mesh.cp), "state their lengths"),
    ]:
        with pytest.raises(pc.ParallelCoreError, match=message):
            call()
