import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import models, testing
from tests.harness import reference
from tests.harness.compare import assert_exact, assert_local_grads, randomize
from tests.harness.configs import CONFIGS, GPT2, LLAMA, QWEN

DROPPING = replace(GPT2, embedding_dropout=0.2, hidden_dropout=0.3, attention_dropout=0.25)


def batch(rows=3, length=7):
    ids, targets = torch.randint(37, (2, rows, length))
    return ids, targets.masked_fill(torch.rand(rows, length) < 0.3, -100)


def build(config, mesh=None, **options):
    return models.build(config, mesh=mesh, dtype=torch.float64, **options)


@pytest.mark.world(1, 2, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_losses_and_gradients_equal_plain_torch(mesh, name, sequence_parallel):
    model = build(CONFIGS[name], mesh, sequence_parallel=sequence_parallel)
    weights = randomize(model)
    ids, targets = batch(5, 7)
    logits = reference.decoder(weights, model.config, ids)
    losses = F.cross_entropy(logits.mT, targets, reduction="none")
    on_logits, on_tokens = torch.randn_like(logits), torch.randn_like(losses)
    (losses.sum() + (logits * on_logits).sum() - (losses * on_tokens).sum()).backward()

    whole, summed, per_token = (
        model(ids),
        model(ids, targets=targets),
        model(ids, targets=targets, log_probs=True),
    )
    assert_exact(whole.logits, logits)
    assert_exact(summed.loss_sum, losses.sum())
    assert_exact(per_token.log_probs, -losses)
    assert summed.logits is None
    assert summed.aux_loss_sum == 0
    # Three backward passes, so that any reduction of the accumulated gradient would show.
    (whole.logits * on_logits).sum().backward()
    summed.loss_sum.backward()
    (per_token.log_probs * on_tokens).sum().backward()
    assert_local_grads(model, weights)


@pytest.mark.world(1, 2, 3)
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_packed_documents_prefixes_and_padding(mesh, name):
    model = build(CONFIGS[name], mesh)
    weights = randomize(model)
    ids, _ = batch(2, 7)
    document = torch.tensor([[0, 0, 0, 1, 1, 1, 2], [3, 3, 4, 4, 4, 4, 4]])
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 0], [0, 1, 0, 1, 2, 3, 4]])
    prefixes, real = torch.tensor([2, 0, 1, 2, 3]), torch.tensor([[1] * 7, [1] * 6 + [0]])
    sees = (positions[:, None] <= positions[..., None]) | (positions < prefixes[document])[:, None]
    allowed = sees & (document[:, None] == document[..., None]) & real.bool()[:, None]
    expected = reference.decoder(weights, model.config, ids, positions=positions, allowed=allowed[:, None])
    logits = model(ids, real, cu_seqlens=[0, 3, 6, 7, 9, 14], prefix_lengths=prefixes).logits
    assert_exact(logits, expected)
    upstream = torch.randn_like(logits)
    logits.backward(upstream)
    expected.backward(upstream)
    assert_local_grads(model, weights)


@pytest.mark.world(2, 3)
def test_one_seed_gives_the_same_weights_at_any_layout(mesh):
    for config in CONFIGS.values():
        weights = pc.full_state_dict(build(config, mesh, seed=3))
        torch.testing.assert_close(weights, pc.full_state_dict(build(config, seed=3)), rtol=0, atol=0)
    assert not torch.equal(weights["layers.0.mlp.up.weight"], weights["layers.1.mlp.up.weight"])
    assert not torch.equal(weights["layers.0.mlp.up.weight"], weights["layers.0.mlp.gate.weight"])
    assert not torch.equal(weights["head.weight"], pc.full_state_dict(build(QWEN, seed=4))["head.weight"])


@pytest.mark.world(2, 4)
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_matches_one_process(make_mesh, recompute, sequence_parallel):
    mesh = make_mesh(tp=2)
    ids, targets = batch()

    def make(layout):
        mode = recompute if layout is mesh else "none"
        return build(DROPPING, layout, recompute=mode, sequence_parallel=sequence_parallel)

    inputs = {"input_ids": ids, "targets": targets, "sample_ids": torch.tensor([7, 2**40, 9])}
    testing.assert_matches_single_process(make, inputs, mesh=mesh)
    if mesh.dp.size == 1:
        testing.assert_matches_single_process(make, {"input_ids": ids}, mesh=mesh)


@pytest.mark.world(1, 2)
def test_one_batch_of_four_and_two_of_two_get_the_same_masks(mesh):
    model = build(DROPPING, mesh)
    ids, samples = batch(4, 5)[0], torch.arange(10, 14)
    together = model(ids, sample_ids=samples).logits
    assert_exact(
        torch.cat([model(ids[i : i + 2], sample_ids=samples[i : i + 2]).logits for i in (0, 2)]), together
    )
    assert not torch.allclose(model(ids, sample_ids=samples + 4).logits, together)
    assert not torch.allclose(model.eval()(ids, sample_ids=samples).logits, together)


@pytest.mark.world(2)
def test_copies_stay_identical_over_three_steps(mesh):
    model = build(replace(QWEN, out_bias=True, norm="layer"), mesh)
    weights = randomize(model)
    optimizers = [
        torch.optim.SGD(parameters, lr=0.01) for parameters in (model.parameters(), weights.values())
    ]
    for _ in range(3):
        ids, targets = batch()
        model(ids, targets=targets).loss_sum.backward()
        F.cross_entropy(reference.decoder(weights, model.config, ids).mT, targets, reduction="sum").backward()
        assert_local_grads(model, weights)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    whole = pc.full_state_dict(model)
    for entry in pc._weights.logical.held_tensors(model):
        for box in entry.sharding.boxes:
            assert torch.equal(box.view(entry.tensor), whole[box.name][box.slices]), box.name


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (1, 1)])
def test_empty_and_tiny_batches_take_the_normal_path(mesh, shape):
    for config in (DROPPING, LLAMA):
        model, ids = build(config, mesh), torch.zeros(shape, dtype=torch.int64)
        assert model(ids).logits.shape == (*shape, 37)
        loss = model(ids, targets=ids - 100).loss_sum
        loss.backward()
        assert loss == 0
        assert all(not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.world(2)
def test_a_deep_copy_is_an_independent_working_model(mesh):
    model = build(QWEN, mesh)
    twin, (ids, targets) = copy.deepcopy(model), batch()
    twin(ids, targets=targets).loss_sum.backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    model(ids, targets=targets).loss_sum.backward()
    assert_exact(pc.full_grads(twin), pc.full_grads(model))


@pytest.mark.world(1, 2)
def test_a_hook_on_the_output_layer_also_changes_the_loss(mesh):
    model, (ids, targets) = build(LLAMA, mesh), batch()
    plain = model(ids).logits
    model.head.register_forward_hook(lambda module, args, out: 3 * out)
    assert_exact(
        model(ids, targets=targets).loss_sum, F.cross_entropy(3 * plain.mT, targets, reduction="sum")
    )


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("config", [DROPPING, QWEN])
def test_autocast_stays_close_to_float64(mesh, config, recompute):
    ids, targets = batch()
    inputs = {"targets": targets, "sample_ids": torch.arange(3)}
    exact, model = build(config), models.build(config, mesh=mesh, recompute=recompute)
    exact(ids, **inputs).loss_sum.backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, **inputs).loss_sum
    loss.backward()
    assert loss.dtype == torch.float32
    got, wanted = (torch.cat([g.flatten() for g in pc.full_grads(m).values()]) for m in (model, exact))
    assert 0 < (got - wanted).norm() < 0.02 * wanted.norm()


def test_a_model_built_on_the_meta_device_has_its_seeds_dropout():
    built, filled = build(DROPPING, seed=3), build(DROPPING, seed=3, device="meta").to_empty(device="cpu")
    pc.load_full_state_dict(filled, pc.full_state_dict(built))
    ids, samples = batch()[0], torch.arange(3)
    assert_exact(filled(ids, sample_ids=samples).logits, built(ids, sample_ids=samples).logits)


def test_recompute_can_be_limited_to_the_first_layers():
    model = build(replace(LLAMA, layers=3), recompute="full", recompute_layers=2)
    assert [layer.recompute for layer in model.layers.values()] == ["full", "full", "none"]


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.tensor([[1, 37]])}, "holds 37"),
        ({"input_ids": torch.tensor([[-1, 3]])}, "holds -1"),
        ({"input_ids": torch.tensor([1, 2])}, r"\[batch, seq\]"),
        ({"input_ids": torch.ones(1, 2)}, "int64"),
        ({"input_ids": torch.ones(1, 17, dtype=torch.int64)}, "17 tokens.*16 positions"),
        ({"targets": torch.tensor([[1, 40]])}, "holds 40"),
        ({"targets": torch.tensor([[1]])}, "line up"),
        ({"position_ids": torch.tensor([[0, 16]])}, "position_ids holds 16"),
        ({"attention_mask": torch.ones(1, 3)}, "has shape"),
        ({"attention_mask": torch.tensor([[0, -1e9]])}, "1 at real tokens"),
        ({"cu_seqlens": [0, 1]}, "end at 2"),
        ({"log_probs": True}, "Pass targets"),
    ],
)
def test_bad_inputs_raise_on_every_rank(mesh, arguments, message):
    with pytest.raises(pc.InputError, match=message):
        build(GPT2, mesh)(**{"input_ids": torch.tensor([[1, 2]]), **arguments})


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["ep", "expert_tp"])
def test_an_axis_that_the_model_can_not_use_is_refused(make_mesh, axis):
    with pytest.raises(pc.LayoutError, match=f"{axis}=2"):
        build(GPT2, make_mesh(**{axis: 2}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replace(LLAMA, norm="batch"), "norm='batch'"),
        (lambda: replace(LLAMA, layers=0), "layers must be"),
        (lambda: replace(LLAMA, hidden_dropout=1.5), "hidden_dropout"),
        (lambda: build(replace(LLAMA, kv_heads=3)), "equal groups"),
        (lambda: build(LLAMA, recompute="some"), "recompute='some'"),
        (lambda: build(LLAMA, recompute_layers=1), "needs a recompute mode"),
        (lambda: build(LLAMA, sequence_paralel=True), "Unknown option sequence_paralel"),
        (lambda: models.build(LLAMA, dtype=torch.int8), "int8"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(pc.ConfigError, match=message):
        make()


def test_an_adapter_around_a_tied_embedding_leaves_the_output_layer_its_table():
    model, (ids, targets) = build(GPT2), batch()
    expected = model(ids, targets=targets).loss_sum
    model.embedding = torch.nn.Sequential(model.embedding)
    assert_exact(model(ids, targets=targets).loss_sum, expected)


def test_a_mask_of_ones_is_dropped_and_one_of_document_ids_is_refused():
    model, (ids, _) = build(LLAMA), batch(1, 5)
    assert model._prepare(input_ids=ids, attention_mask=torch.ones_like(ids)).sequences.padding_mask is None
    with pytest.raises(pc.InputError, match="pass cu_seqlens"):
        model(ids, torch.tensor([[1, 1, 2, 2, 2]]))


@pytest.mark.parametrize("documents", [[0] * 7, [0, 0, 0, 1, 1, 2, 2]])
def test_a_causal_mask_in_which_true_hides_is_refused(documents):
    model, (ids, _), documents = build(LLAMA), batch(), torch.tensor(documents)
    seen = (documents[:, None] == documents).tril()[None, None]
    with pytest.raises(pc.InputError, match="True attends"):
        model(ids, attention_mask=~seen)
    assert_exact(model(ids, attention_mask=seen).logits[:, :3], model(ids).logits[:, :3])
    assert model(ids, attention_mask=~torch.eye(7, dtype=torch.bool)[None]).logits.isfinite().all()
