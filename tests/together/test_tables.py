"""The gradients of embeddings and output layers: exact on every way, and with no table for a microbatch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parallel_core as pc
from parallel_core import comm, models
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import DistributedOptimizer
from parallel_kernels.projection import Projection
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact
from tests.harness.operations import Operations

VOCAB, WIDTH = 37, 8
CONFIG = models.DecoderConfig(vocab_size=VOCAB, hidden=WIDTH, layers=4, heads=1, ffn_hidden=8)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("optimizer", [False, True])
@pytest.mark.parametrize(
    ("tokens", "chunk_size", "reduction"),
    [(6, None, "none"), (20, 8, "sum"), (20, 8, "none")],
    ids=["kept", "early", "late"],
)
def test_only_backward_changes_a_tied_tables_gradient(mesh, optimizer, tokens, chunk_size, reduction):
    table = tp.VocabParallelEmbedding(VOCAB, WIDTH, group=mesh.tp, dtype=torch.float64)
    plain = pc.full_state_dict(table)["weight"].clone().requires_grad_()
    mine = slice(table.local_range.start, table.local_range.stop)
    owner = DistributedOptimizer(table, torch.optim.SGD, mesh=mesh, lr=0.0) if optimizer else table
    options = {"vocab_size": VOCAB, "group": mesh.tp, "chunk_size": chunk_size, "reduction": reduction}

    def losses():
        ids, targets = torch.randint(VOCAB, (2, tokens))
        ours = tp.linear_cross_entropy(table(ids), table.weight, targets, **options)
        return ours, F.cross_entropy(plain[ids] @ plain.T, targets, reduction=reduction)

    def backward(pair):
        upstream = torch.randn_like(pair[0])
        for loss in pair:
            loss.backward(upstream, retain_graph=True)
        assert_exact(table.weight.grad, plain.grad[mine])

    for _ in range(2):  # The second step finds the first one's gradient in the bucket.
        flying = [losses() for _ in range(4)]
        ours, theirs = (
            torch.autograd.grad(loss.sum(), weight, retain_graph=True)[0]
            for loss, weight in zip(flying[1], (table.weight, plain), strict=True)
        )
        assert_exact(ours, theirs[mine])
        assert table.weight.grad is None
        for index in (0, 2, 0, 1):  # The last call gets no backward.
            backward(flying[index])
        del flying
        backward(losses())
        owner.zero_grad()
        plain.grad = None


@pytest.mark.parametrize("how", ["optimizer", "grad", "pipeline"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_later_microbatch_makes_no_table_and_passes_over_none(how, tied):
    sizes = {"vocab_size": 192, "max_positions": 160, "hidden": 16, "layers": 1, "heads": 1, "ffn_hidden": 16}
    config = models.DecoderConfig(**sizes, rotary=None, tie_embeddings=tied)
    model, ids = models.build(config, dtype=torch.bfloat16), torch.randint(192, (1, 5))
    batch, pipeline = {"input_ids": ids, "targets": ids}, model.pipeline()
    optimizer = (
        DistributedOptimizer(model, torch.optim.SGD, mesh=None, lr=1.0) if how == "optimizer" else model
    )
    for _ in range(2):
        with pretending("H100"), comm.count_host_syncs() as syncs, Operations() as operations:
            pipeline.step([batch]) if how == "pipeline" else model(**batch).loss_sum.backward()
    optimizer.zero_grad()
    on_tables = [
        name
        for name, _, out in operations.seen
        if isinstance(out, torch.Tensor) and out.shape in ((192, 16), (160, 16))
    ]
    views = {"alias", "detach", "slice", "view"}
    assert [name.rstrip("_") for name in on_tables if name not in views] == [
        "addmm",
        "index_put",
        "index_put",
    ]
    assert not syncs


@pytest.mark.world(2)
@pytest.mark.parametrize("length", [8, 40], ids=["kept", "early"])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"])
def test_a_pipeline_computes_logits_once_while_there_is_room(make_mesh, monkeypatch, schedule, length):
    pipeline = models.build(CONFIG, mesh=make_mesh(pp=2), schedule=schedule).pipeline()
    calls, logits, ids = [], Projection.logits, torch.randint(VOCAB, (1, length))
    monkeypatch.setattr(Projection, "logits", lambda *args: calls.append(1) or logits(*args))
    pipeline.step([{"input_ids": ids, "targets": ids}] * 4)
    # Under gpipe all four await their backward. There is room for two calls' logits, or for one gradient.
    again = {8: 2, 40: 3}[length] if schedule == "gpipe" else 0
    assert len(calls) == (4 + again if any(stage.last for stage in pipeline.stages.values()) else 0)


@pytest.mark.world(2)
def test_ddp_averages_a_tables_gradient_that_was_added_in_place(make_mesh):
    mesh, config = make_mesh(), replace(CONFIG, layers=1, tie_embeddings=True)
    model, plain = (models.build(config, dtype=torch.float64, seed=0) for _ in range(2))
    wrapped, ids = nn.parallel.DistributedDataParallel(model), torch.randint(VOCAB, (2, 2, 1, 6))
    first, second = ids[mesh.world.rank]
    with wrapped.no_sync():
        wrapped(first, targets=first).loss_sum.backward()
    wrapped(second, targets=second).loss_sum.backward()
    whole = ids.view(4, 6)
    (expected,) = torch.autograd.grad(plain(whole, targets=whole).loss_sum / 2, plain.embedding.weight)
    assert_exact(model.embedding.weight.grad, expected)


def test_an_embedding_has_second_derivatives_and_takes_ids_from_inference_mode():
    table = tp.VocabParallelEmbedding(VOCAB, WIDTH, group=None, padding_idx=2, dtype=torch.float64)
    plain = table.weight.detach().clone().requires_grad_()
    with torch.inference_mode():
        ids = torch.tensor([2, 5, 5, 0])
    for rows, weight in ((table(ids), table.weight), (F.embedding(ids.clone(), plain, 2), plain)):
        (slope,) = torch.autograd.grad(rows.pow(3).sum(), weight, create_graph=True)
        slope.square().sum().backward()
    assert_exact(table.weight.grad, plain.grad)
