"""Experts under masked prompts, inside a user's modules, and with one choice a token."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import models, transformer
from parallel_core.comm.collectives import all_reduce
from tests.harness.compare import assert_exact, assert_relative
from tests.models.test_moe import EXPERTS, SPARSE, build, layouts, make_batch, save_small


def test_the_task_loss_reaches_a_router_with_one_choice():
    model = build(replace(SPARSE, moe=replace(models.MoEConfig(num_experts=3, top_k=2), top_k=1)))
    model(**make_batch()).loss_sum.backward()
    assert all(layer.mlp.router.weight.grad.abs().min() > 0 for layer in model.layers.values())


def test_a_pretrained_mixtral_with_one_choice_keeps_its_rule(tmp_path):
    theirs = save_small(tmp_path, "mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1}, pc.Group())
    ids = make_batch()["input_ids"]
    assert_relative(models.from_pretrained(tmp_path)(ids).logits, theirs(ids).logits, 1e-5)


@pytest.mark.parametrize(
    ("layout", "options", "experts"),
    layouts(
        (1, {}, {}, EXPERTS),
        (2, {"tp": 2}, {"sequence_parallel": False}, EXPERTS),
        (2, {"tp": 2}, {"recompute": "full"}, EXPERTS),
        (2, {"cp": 2}, {}, EXPERTS),
        (2, {"cp": 2, "ep": 2}, {}, replace(EXPERTS, balance_loss=0.0)),
        (2, {"pp": 2}, {}, EXPERTS),
    ),
)
def test_auxiliary_losses_are_weighted_by_each_documents_targets(make_mesh, layout, options, experts):
    mesh, config = make_mesh(**layout), replace(SPARSE, moe=experts)
    alone, model, ids = build(config), build(config, mesh, **options), torch.arange(1, 12)[None]
    targets = ids.where(torch.isin(ids, torch.tensor([4, 5, 11])), -100)
    # With no targets, a document's losses are their mean over its tokens, times its length.
    documents = zip(ids.split([5, 2, 4], 1), (2, 0, 1), strict=True)
    expected = sum(alone(some).aux_loss_sum / some.numel() * count for some, count in documents)
    expected.backward()
    batch = {"input_ids": ids, "targets": targets, "cu_seqlens": [0, 5, 7, 11]}
    alone(**batch).loss_sum.backward()
    result = model.pipeline().step([batch])
    assert_exact(all_reduce(result.metrics["aux_loss_sum"], mesh.cp).wait(), expected.detach())
    assert_exact(pc.full_grads(model, mesh=mesh), pc.full_grads(alone))


class Twice(nn.Module):
    """Two layers of experts, each under a checkpoint, and a forward that takes the tokens alone."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        first = checkpoint(self.first, x, use_reentrant=False)
        second = checkpoint(self.second, first.output[None], use_reentrant=False)
        return type(first)(second.output[0], *(a + b for a, b in zip(first[1:4], second[1:4], strict=True)))


@pytest.mark.parametrize("kind", ["after a dense MLP", "twice"])
def test_experts_inside_any_module_skip_the_padding(kind):
    def wrapped():
        torch.manual_seed(0)
        model, other = (build(replace(SPARSE, layers=1), seed=seed) for seed in (0, 1))
        layer, dense = model.layers["0"], transformer.MLP(SPARSE.hidden, 4, group=None, dtype=torch.float64)
        layer.mlp = (
            Twice(other.layers["0"].mlp, layer.mlp) if kind == "twice" else nn.Sequential(dense, layer.mlp)
        )
        return model

    padded, plain, ids, counts = wrapped(), wrapped(), torch.arange(8)[None], (3, 6)
    outputs = [padded(ids, ids < count, targets=ids.where(ids < count, -100)) for count in counts]
    expected = [plain(ids[:, :count], targets=ids[:, :count]) for count in counts]
    for output in (*outputs, *expected):
        (output.loss_sum + output.aux_loss_sum).backward()
    assert outputs[0].tokens_per_expert.sum() == (12 if kind == "twice" else 6)
    assert_exact(pc.full_grads(padded), pc.full_grads(plain))


def test_a_module_that_rearranges_the_tokens_must_describe_them():
    model = build(SPARSE)
    model.layers["0"].mlp = nn.Sequential(nn.Unflatten(0, (2, 10)), model.layers["0"].mlp)
    with pytest.raises(pc.InputError, match="can't tell which are padding"):
        model(**make_batch())
