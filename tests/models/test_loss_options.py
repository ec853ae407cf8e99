"""Temperature, entropy, z-loss, label smoothing and a teacher, on whole models."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import lora, models
from parallel_core.comm.collectives import all_reduce
from parallel_core.data_parallel import DistributedOptimizer, fully_shard
from tests.harness import reference
from tests.harness.compare import assert_exact, randomize
from tests.harness.configs import BERT, GPT2, LLAMA, T5
from tests.kernels.cases import reference_policy, transformed

OPTIONS = {"temperature": 0.7, "z_loss": 0.05, "label_smoothing": 0.1}
CAPPED = replace(LLAMA, logit_scale=0.8, logit_softcap=3.0)


def layouts(*sizes):
    cases = [pytest.param(size, marks=pytest.mark.world(2 ** len(size)), id=str(size)) for size in sizes]
    return pytest.mark.parametrize("layout", cases)


def build(config, mesh=None, **options):
    return models.build(config, mesh=mesh, dtype=torch.float64, **options)


def with_weights(config, mesh):
    """A model, and its whole weights."""
    model = build(config, mesh)
    return model, randomize(model)


def plain_logits(weights, config, ids):
    raw = reference.decoder(weights, config, ids)
    return transformed(raw, config.logit_scale, config.logit_softcap)


def make_batch():
    ids, targets = torch.randint(37, (2, 3, 7))
    return {"input_ids": ids, "targets": targets.masked_fill(ids % 3 == 0, -100)}


def over_cp(value, mesh):
    return all_reduce(torch.as_tensor(value, dtype=torch.float64).detach().clone(), mesh.cp).wait()


def assert_grads(model, mesh, weights):
    assert_exact(pc.full_grads(model, mesh=mesh), {name: weight.grad for name, weight in weights.items()})


@layouts({}, {"tp": 2}, {"cp": 2}, {"pp": 2})
def test_a_loss_over_sequences_with_entropy_equals_plain_torch(make_mesh, layout):
    mesh, batch = make_mesh(**layout), make_batch()
    model, weights = with_weights(CAPPED, mesh)
    logits = plain_logits(weights, CAPPED, batch["input_ids"])
    loss, log_probs, entropy = reference_policy(logits, batch["targets"], reduction="sum", **OPTIONS)
    (loss + (log_probs.sum(1) * entropy.sum(1)).sum()).backward()

    def loss_fn(out, _):
        return out.loss_sum + (out.log_probs.sum(1) * out.entropy.sum(1)).sum()

    call = batch | OPTIONS | {"log_probs": True, "entropy": True}
    model.pipeline(loss_fn).step([call])
    assert_grads(model, mesh, weights)
    (scored,), (whole,) = (
        model.pipeline().evaluate([each])
        for each in (call, {"input_ids": call["input_ids"], "temperature": 0.7})
    )
    z_loss = 0.05 * (logits / 0.7).logsumexp(-1)[batch["targets"] >= 0].square().sum()
    assert_exact([scored.log_probs, scored.entropy, whole.logits], [log_probs, entropy, logits / 0.7])
    assert_exact([over_cp(scored.loss_sum, mesh), over_cp(scored.z_loss_sum, mesh)], [loss, z_loss])


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("kind", ["bert", "t5", "replaced head"])
def test_every_model_gives_the_losses_of_its_own_logits(mesh, kind):
    model, batch = build({"bert": BERT, "t5": T5}.get(kind, CAPPED), mesh), make_batch()
    if kind == "replaced head":
        model.head.register_forward_hook(lambda _module, _args, out: out * 2)
    randomize(model)
    targets = batch.pop("targets")
    batch |= {"decoder_input_ids": batch["input_ids"].flip(1)} if kind == "t5" else {}
    expected = reference_policy(model(**batch).logits, targets, reduction="sum", **OPTIONS)
    out = model(**batch, targets=targets, log_probs=True, entropy=True, **OPTIONS)
    plain = model(**batch, targets=targets, **OPTIONS).loss_sum
    actual, expected = [out.loss_sum, out.log_probs, out.entropy, plain], [*expected, expected[0]]
    assert_exact(actual, expected)
    upstream, grads = [torch.randn_like(x) for x in expected], []
    for results in (actual, expected):
        model.zero_grad()
        torch.autograd.backward(results, upstream)
        grads.append([each.grad for each in model.parameters() if each.grad is not None])
    assert_exact(*grads)


@layouts({}, {"tp": 2}, {"cp": 2}, {"pp": 2})
@pytest.mark.parametrize("kind", ["tied student", "whole tied teacher", "hooked head"])
def test_distillation_equals_plain_torch(make_mesh, layout, kind):
    mesh, batch = make_mesh(**layout), make_batch()
    ids, counted = batch["input_ids"], batch["targets"] >= 0
    ours, theirs = (CAPPED, GPT2) if kind == "whole tied teacher" else (GPT2, CAPPED)
    theirs = replace(theirs, hidden=2 * theirs.hidden)
    student, weights = with_weights(ours, mesh)
    teacher, teacher_weights = with_weights(theirs, None if kind == "whole tied teacher" else mesh)
    if kind == "hooked head" and teacher.head is not None:
        teacher.head.register_forward_hook(lambda *_: None)
    alpha, extra = (1.0, {}) if kind == "tied student" else (0.75, {"z_loss": 0.05})

    logits = plain_logits(weights, ours, ids)
    logs = (plain_logits(teacher_weights, theirs, ids).detach() / 2).log_softmax(-1)
    kl = (logs.exp() * (logs - (logits / 2).log_softmax(-1)))[counted].sum()
    loss = alpha * 4 * kl + (1 - alpha) * nn.functional.cross_entropy(
        logits.mT, batch["targets"], reduction="sum"
    )
    loss = loss + extra.get("z_loss", 0) * logits.logsumexp(-1)[counted].square().sum()
    loss.backward()

    (taught,) = teacher.pipeline().evaluate([{"input_ids": ids, "hidden_states": True}])
    lesson = models.Teacher(teacher, taught.hidden_states, temperature=2, alpha=alpha)
    result = student.pipeline().step([batch | extra | {"teacher": lesson}])
    assert_exact([over_cp(result.loss, mesh), over_cp(result.metrics["kl_sum"], mesh)], [loss, kl])
    assert_grads(student, mesh, weights)
    assert all(each.grad is None for each in teacher.parameters())


@pytest.mark.world(2)
def test_both_losses_and_a_tied_embedding_add_to_the_optimizers_bucket(make_mesh):
    mesh, batch, alone = make_mesh(), make_batch(), build(GPT2)
    student, teacher = build(GPT2, mesh), build(CAPPED, mesh).requires_grad_(False)
    lesson = models.Teacher(teacher, teacher(batch["input_ids"], hidden_states=True).hidden_states, alpha=0.5)
    optimizer = DistributedOptimizer(student, torch.optim.SGD, mesh=mesh, lr=1.0)
    student(**batch, teacher=lesson).loss_sum.backward()
    with optimizer.last_backward():
        student(**batch, teacher=lesson).loss_sum.backward()
    optimizer.step()
    (4 * alone(**batch, teacher=lesson).loss_sum).backward()
    grads = pc.full_grads(alone)
    assert_exact(
        pc.full_state_dict(student), {name: x - grads[name] for name, x in pc.full_state_dict(alone).items()}
    )


@pytest.mark.world(2)
@pytest.mark.parametrize("config", [GPT2, CAPPED], ids=["tied", "untied"])
def test_fully_sharded_models_give_the_same_loss(make_mesh, config):
    mesh, batch = make_mesh(), make_batch()
    student, teacher, losses = build(config, mesh), build(config, mesh, seed=3), []
    for sharded in (False, True):
        for model in (student, teacher) if sharded else ():
            fully_shard(model, mesh=mesh, reshard_after_forward=True)
        with torch.no_grad():
            hidden = teacher(batch["input_ids"], hidden_states=True).hidden_states
        losses.append(student(**batch, teacher=models.Teacher(teacher, hidden)).loss_sum)
    losses[1].backward()
    assert_exact(*losses)


def test_further_tokens_get_the_same_terms():
    model, batch = build(replace(LLAMA, mtp_layers=1)), make_batch()
    weights, seen = randomize(model), []
    model.mtp["0"].register_forward_hook(lambda _module, _args, out: seen.append(out))
    out = model(**batch, **OPTIONS)
    logits, targets = seen[0].view(3, 7, -1)[:, :-1] @ weights["head.weight"].T, batch["targets"]
    assert_exact(
        out.mtp_loss_sums[0], reference_policy(logits, targets[:, 1:], reduction="sum", **OPTIONS)[0]
    )


def test_options_that_would_do_nothing_or_do_not_fit_are_refused():
    model, batch = build(LLAMA), make_batch()
    hidden = model(batch["input_ids"], hidden_states=True).hidden_states
    teacher = models.Teacher(model, hidden)
    for name, value in {"entropy": True, "z_loss": 0.1, "label_smoothing": 0.1, "teacher": teacher}.items():
        with pytest.raises(pc.InputError, match=f"{name} applies .* Pass targets"):
            model(batch["input_ids"], **{name: value})
    for options, message in [
        ({"temperature": 0}, "temperature must be a positive"),
        ({"z_loss": -1}, "z_loss is -1"),
        ({"teacher": model}, "Pass models.Teacher"),
        ({"teacher": teacher, "temperature": 2}, "temperature of its own"),
        ({"teacher": models.Teacher(model, hidden[:2])}, "same batch"),
        (
            {"teacher": models.Teacher(build(replace(LLAMA, vocab_size=40)), hidden)},
            "37 classes and the teacher 40",
        ),
    ]:
        with pytest.raises(pc.ParallelCoreError, match=message):
            model(**batch, **options)
    with pytest.raises(pc.InputError, match="hidden_states is"):
        models.Teacher(model, hidden[..., 1:])
    with pytest.raises(pc.ConfigError, match="one Decoder"):
        models.Teacher(build(BERT), hidden)
    with pytest.raises(pc.ConfigError, match="its own teacher"):
        lora.apply(model, rank=1, targets="head")(**batch, teacher=teacher)
