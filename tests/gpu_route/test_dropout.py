"""Fused attention dropout follows our seed, and not the state of torch's generators."""

import pytest
import torch

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core import tensor_parallel as tp
from parallel_core.attention import Sequences, attention
from parallel_core.transformer import SplitSequences
from tests.harness.cards import on_device, pretending

LENGTH, P = 48, 0.5
CONFIG = models.DecoderConfig(vocab_size=50, hidden=32, layers=2, heads=2, ffn_hidden=48, attention_dropout=P)
# Flash attention, the efficient kernel, and the reference kernel as their fallback.
kernels = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)


def masks(site, dtype, *, split=None, sample_ids=None, **options):
    """`[rows × heads, queries × keys]`: with equal scores and one-hot values, the output is the mask."""
    sequences = Sequences("thd", shape=(2, LENGTH), sample_ids=sample_ids)
    v = torch.eye(LENGTH, dtype=dtype).repeat(2, 1)[:, None].expand(-1, 2, -1)
    if split:
        sequences = SplitSequences(sequences, **split)
        v = sequences.split.shard(v)
    v = v.clone().requires_grad_()
    out = attention(0 * v.detach(), 0 * v.detach(), v, sequences, causal=False, dropout=site, **options)
    out.backward(torch.ones_like(out))
    out, grad = (sequences.split.gather(x) if split else x for x in (out.detach(), v.grad))
    kept = (out > 0).view(2, LENGTH, 2, LENGTH)
    # Each value's gradient counts the queries that kept it, so backward has drawn the same mask.
    counts = grad.view(2, LENGTH, 2, LENGTH)[..., 0].double() * LENGTH * (1 - P)
    assert torch.equal(counts.round().long(), kept.sum(1).mT)
    return kept.transpose(1, 2).reshape(4, -1)


def assert_independent(rows):
    """Each keeps half, and any two agree in half of their places, to 5 standard deviations."""
    signs, limit = 2 * rows.double() - 1, 5 / rows.shape[1] ** 0.5
    assert signs.mean(1).abs().max() < limit
    assert (signs @ signs.T / rows.shape[1]).fill_diagonal_(0).abs().max() < limit


@kernels
@pytest.mark.world(1, 2)
@pytest.mark.parametrize("ids", ["none", "host", "device"])
def test_masks_are_independent_across_heads_rows_steps_and_ranks(mesh, dtype, ids):
    rank, found = mesh.world.rank, []
    data_parallel, tensor_parallel = pc.Dropout(P), pc.Dropout(P, group=mesh.tp)

    def samples(first):
        values = torch.tensor([first, first + 1])
        return {"none": None, "host": values, "device": on_device(values)}[ids]

    with pretending("H100") as card:
        for step in range(2):
            card.generator.manual_seed(0)
            found.append(masks(data_parallel, dtype, sample_ids=samples(10 * step + 2 * rank)))
            found.append(masks(tensor_parallel, dtype, sample_ids=samples(10 * step), first_head=2 * rank))
            assert torch.equal(card.generator.get_state(), torch.Generator().manual_seed(0).get_state())
    assert_independent(tp.gather_tokens(torch.cat(found), mesh.tp))
    assert bool(card.calls) == (dtype != torch.float64)


@kernels
@pytest.mark.world(2)
@pytest.mark.parametrize("method", ["ring", "all_to_all"])
def test_masks_are_independent_across_the_blocks_of_context_parallelism(make_mesh, dtype, method):
    split = {"group": make_mesh(cp=2).cp, "method": method}
    with pretending("H100"):
        found = masks(pc.Dropout(P), dtype, split=split, sample_ids=torch.tensor([0, 1]))
    chunk = LENGTH // 4
    assert_independent(found.view(4, 4, chunk, 4, chunk).transpose(2, 3).reshape(-1, chunk * chunk))


def gradients(model, **batch):
    ids = torch.arange(40).view(2, 20)
    model.zero_grad()
    model(ids, targets=ids, **batch).loss_sum.backward()
    return torch.cat([grad.flatten() for grad in pc.full_grads(model).values()])


@kernels
@pytest.mark.parametrize("batch", [{}, {"sample_ids": torch.tensor([4, 5])}], ids=["counted", "sample ids"])
def test_masks_are_the_same_under_recompute_and_after_a_resume(tmp_path, dtype, batch):
    model, recomputed = (models.build(CONFIG, dtype=dtype, recompute=mode) for mode in ("none", "full"))
    resumed = models.build(CONFIG, dtype=dtype, seed=1)
    with pretending("H100") as card:
        first = gradients(model, **batch)
        card.generator.manual_seed(1)
        assert torch.equal(gradients(recomputed, **batch), first)
        ckpt.save(tmp_path / "step", {"model": model}, mesh=None)
        second = gradients(model, **batch)
        ckpt.load(tmp_path / "step", {"model": resumed}, mesh=None)
        assert torch.equal(gradients(resumed, **batch), second)
    assert torch.equal(first, second) == bool(batch)


def test_explicit_scores_on_a_gpu_have_the_mask_of_the_cpu():
    model, ids = models.build(CONFIG, attention_scores="explicit"), torch.tensor([4, 5])
    with pretending("H100"):
        on_the_card = gradients(model, sample_ids=ids)
    torch.testing.assert_close(on_the_card, gradients(models.build(CONFIG), sample_ids=ids))


def test_a_choice_of_kernels_that_covers_only_forward_changes_no_mask():
    q, k, v = (torch.randn(1, 30, 2, 8).bfloat16().requires_grad_() for _ in range(3))
    with pretending("H100"):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            out = attention(q, k, v, dropout=pc.Dropout(P))
        out.backward(out.detach())
    assert (v.double() * v.grad).sum().item() == pytest.approx(out.double().square().sum().item(), rel=0.01)
