import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import parallel_core as pc
from parallel_core import comm
from parallel_core import tensor_parallel as tp
from tests.harness.compare import assert_exact, assert_local_grads, randomize
from tests.kernels.cases import reference_kl, reference_policy

pytestmark = pytest.mark.world(1, 2, 3, 4)
DOUBLE = {"dtype": torch.float64, "requires_grad": True}


def share(x, group, dim=0):
    return x.tensor_split(group.size, dim)[group.rank]


def leaf(x):
    return x.detach().clone().requires_grad_()


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("vocab", [3, 11])
def test_embedding_equals_plain_torch(mesh, vocab, sequence_parallel):
    layer = tp.VocabParallelEmbedding(
        vocab, 5, group=mesh.tp, sequence_parallel=sequence_parallel, dtype=torch.float64
    )
    weights, ids = randomize(layer), torch.randint(vocab, (12, 2))
    expected = F.embedding(ids, weights["weight"])
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    group = mesh.tp if sequence_parallel else pc.Group()
    out = layer(ids)
    out.backward(share(upstream, group))
    assert_exact(out, share(expected, group))
    assert_local_grads(layer, weights)
    with pytest.raises(pc.InputError, match=f"holds {vocab}"):
        layer(torch.full((12,), vocab))


@pytest.mark.parametrize("vocab", [3, 11])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_both_losses_equal_plain_torch(mesh, vocab, reduction):
    for smoothing, ignored, sequence_parallel in itertools.product((0, 0.2), (-100, 1), (False, True)):
        hidden, weight, bias = (
            torch.randn(12, 2, 5, **DOUBLE),
            torch.randn(vocab, 5, **DOUBLE),
            torch.randn(vocab, **DOUBLE),
        )
        target = torch.randint(vocab, (12, 2)).masked_fill(torch.rand(12, 2) < 0.5, ignored)
        options = {"ignore_index": ignored, "label_smoothing": smoothing, "reduction": reduction}
        logits = F.linear(hidden, weight, bias)
        logits.retain_grad()
        expected = F.cross_entropy(logits.mT, target, **options)
        upstream = torch.randn_like(expected)
        expected.backward(upstream)
        options |= {"vocab_size": vocab, "group": mesh.tp}

        local = leaf(share(logits, mesh.tp, -1))
        loss = tp.cross_entropy(local, target, **options)
        loss.backward(upstream)
        assert_exact(loss, expected)
        assert_exact(local.grad, share(logits.grad, mesh.tp, -1))

        groups = (mesh.tp if sequence_parallel else pc.Group(), mesh.tp, mesh.tp)
        h, w, b = (leaf(share(x, group)) for x, group in zip((hidden, weight, bias), groups, strict=True))
        loss = tp.linear_cross_entropy(
            h, w, target, bias=b, sequence_parallel=sequence_parallel, chunk_size=7, **options
        )
        loss.backward(upstream)
        assert_exact(loss, expected)
        for mine, whole, group in zip((h, w, b), (hidden, weight, bias), groups, strict=True):
            assert_exact(mine.grad, share(whole.grad, group))


def test_z_loss_adds_the_squared_log_denominator(mesh):
    logits, target = torch.randn(6, 11, **DOUBLE), torch.tensor([0, 10, -100, 4, 5, 6])
    expected = F.cross_entropy(logits, target) + 0.1 * logits.logsumexp(-1)[target >= 0].square().mean()
    expected.backward()
    local = leaf(share(logits, mesh.tp, -1))
    loss = tp.cross_entropy(local, target, vocab_size=11, group=mesh.tp, z_loss=0.1)
    loss.backward()
    assert_exact(loss, expected)
    assert_exact(local.grad, share(logits.grad, mesh.tp, -1))


@pytest.mark.parametrize(("vocab", "sequence_parallel"), [(1, False), (11, False), (11, True)])
def test_entropy_and_divergence_equal_plain_torch_and_send_a_few_numbers(mesh, vocab, sequence_parallel):
    whole = [torch.randn(shape, **DOUBLE) for shape in ((12, 2, 5), (vocab, 5), (vocab,))]
    teacher = [torch.randn(shape, **DOUBLE) for shape in ((12, 2, 7), (vocab, 7), (vocab,))]
    target = torch.randint(vocab, (12, 2)).masked_fill(torch.rand(12, 2) < 0.3, -100)
    groups = (mesh.tp if sequence_parallel else pc.Group(), mesh.tp, mesh.tp)
    mine, theirs = ([leaf(share(*pair)) for pair in zip(xs, groups, strict=True)] for xs in (whole, teacher))
    head = {"logit_scale": 0.7, "softcap": 2.0, "temperature": 1.3}
    policy, kl = {"label_smoothing": 0.1, "z_loss": 0.1}, {"mask": target >= 0, "teacher_softcap": 3.0}
    expected = [
        *reference_policy(F.linear(*whole), target, **head, **policy),
        reference_kl(*whole[:2], *teacher[:2], bias=whole[2], teacher_bias=teacher[2], **head, **kl),
    ]
    head |= {"vocab_size": vocab, "group": mesh.tp, "sequence_parallel": sequence_parallel, "bias": mine[2]}
    with comm.trace() as trace:
        actual = [
            *tp.linear_cross_entropy(*mine[:2], target, log_probs=True, entropy=True, **head, **policy)[:3],
            tp.linear_kl_divergence(
                *mine[:2], *theirs[:2], teacher_bias=theirs[2], chunk_size=7, **head, **kl
            ),
        ]
    if not sequence_parallel:
        assert sum(event.bytes_sent for event in trace.events) == 24 * (4 + 3) * 8 * (mesh.tp.size - 1)
    upstream = [torch.randn_like(x) for x in expected]
    torch.autograd.backward([*actual, *expected], upstream * 2)
    assert_exact(actual, expected)
    assert_exact(
        [x.grad for x in mine], [share(x.grad, group) for x, group in zip(whole, groups, strict=True)]
    )


def test_the_mean_of_no_targets_is_zero_and_costs_one_collective(mesh):
    local = leaf(share(torch.randn(6, 11), mesh.tp, -1))
    with comm.trace() as trace, comm.count_host_syncs() as syncs:
        loss = tp.cross_entropy(local, torch.full((6,), -100), vocab_size=11, group=mesh.tp)
        loss.backward()
    assert loss == 0
    assert not local.grad.any()
    assert syncs == []
    assert len(trace.events) - trace.count("wait") == (mesh.tp.size > 1)


def test_the_fused_loss_never_holds_a_ranks_whole_logits(mesh):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor):
                self.size = max(self.size, out.untyped_storage().nbytes())
            return out

    hidden, weight = torch.randn(4096, 16, requires_grad=True), leaf(share(torch.randn(12_000, 16), mesh.tp))
    with Largest() as largest:
        tp.linear_cross_entropy(
            hidden, weight, torch.randint(12_000, (4096,)), vocab_size=12_000, group=mesh.tp
        ).backward()
    assert largest.size <= 4096 * len(weight) * 4 / 4


def test_padded_logits_are_refused(mesh):
    with pytest.raises(pc.InputError, match="no padding"):
        tp.cross_entropy(torch.ones(2, 12), torch.zeros(2).long(), vocab_size=11, group=mesh.tp)
