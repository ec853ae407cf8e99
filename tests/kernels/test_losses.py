"""Both cross entropies: their options, shards, and the memory of the chunked one."""

import math
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import parallel_kernels as kernels
from parallel_kernels.projection import Projection
from tests.kernels.cases import reference_loss
from tests.kernels.compare import assert_close, assert_matches, outputs_and_grads, randn

REDUCTIONS = ["mean", "sum", "none"]


class Watch(TorchDispatchMode):
    """Counts operators, and the bytes of the storages that they make for as long as those live."""

    def __init__(self):
        super().__init__()
        self.calls, self.live, self.peak = Counter(), {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func.overloadpacket.__name__] += 1
        given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage._cdata not in given:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result

    @property
    def matmuls(self):
        return sum(self.calls[name] for name in ("mm", "addmm", "addmm_"))


def head(rows=6, features=4, classes=11, dtype=torch.float32, device="cpu"):
    hidden, weight = (randn(n, features, device=device, dtype=dtype) for n in (rows, classes))
    return hidden, weight, torch.randint(classes, (rows,)).to(device)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("targets", [[[2, 10], [2, 0], [7, 2]], [[2, 2]] * 3], ids=["half", "all"])
def test_ignored_targets_add_nothing(device, reduction, targets):
    target = torch.tensor(targets, device=device)
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": 0.2, "z_loss": 0.1}
    inputs = [randn(3, 2, 4, device=device), randn(11, 4, device=device)]
    for loss in (
        lambda x, w: kernels.cross_entropy(x @ w.T, target, **options),
        lambda x, w: kernels.linear_cross_entropy(x, w, target.int(), chunk_size=4, **options),
        lambda x, w: kernels.linear_cross_entropy(x, w, target, **options),
    ):
        assert_matches(loss, lambda x, w: reference_loss(x @ w.T, target, **options), inputs)


def test_the_largest_vocabulary_with_banned_classes(device):
    logits = torch.randn(1, 262_144) * 10
    logits[:, :5000] = -math.inf
    target = torch.tensor([262_143], device=device)
    inputs = [logits.to(device).requires_grad_()]
    assert_matches(lambda x: kernels.cross_entropy(x, target), lambda x: F.cross_entropy(x, target), inputs)


@pytest.mark.parametrize("form", ["logits", "early", "late"])
@pytest.mark.parametrize("sizes", [(6, 5), (1, 1, 1, 0)])
def test_shards_give_the_whole_loss(device, sizes, form):
    total, options = sum(sizes), {"label_smoothing": 0.1, "z_loss": 0.05}
    hidden, weight, target = head(classes=total, device=device)
    target[1] = -100
    sent = [[] for _ in sizes]

    def loss(rank, gather):
        start = sum(sizes[:rank])
        local, shard = weight[start : start + sizes[rank]], kernels.VocabShard(start, total, gather)
        if form == "logits":
            return kernels.cross_entropy(hidden @ local.T, target, shard=shard, **options)
        reduction = "sum" if form == "early" else "none"
        return (
            kernels.linear_cross_entropy(
                hidden, local, target, shard=shard, chunk_size=4, reduction=reduction, **options
            ).sum()
            / 5
        )

    # A first round records what each rank sends, and a second plays it back to all.
    with torch.no_grad():
        for rank, log in enumerate(sent):
            loss(rank, lambda statistics, log=log: log.append(statistics) or statistics[None])
    assert [len(log) for log in sent] == [1 if form == "logits" else 2] * len(sizes)
    expected = reference_loss(hidden.double() @ weight.double().T, target, **options)
    for rank in range(len(sizes)):
        replies = [torch.stack(parts) for parts in zip(*sent, strict=True)]
        result = loss(rank, lambda _, replies=replies: replies.pop(0))
        assert not replies
        assert_close(result, expected)
        result.backward()
    for x, grad in zip((hidden, weight), torch.autograd.grad(expected, (hidden, weight)), strict=True):
        assert_close(x.grad, grad)


@pytest.mark.parametrize(
    ("rows", "dtype", "reduction", "trained", "matmuls"),
    [
        (16, torch.bfloat16, "none", (True, True), 3),
        (16, torch.float16, "mean", (True, True), 3),
        (17, torch.bfloat16, "mean", (True, True), 3),
        (17, torch.bfloat16, "none", (True, True), 4),
        (17, torch.float16, "mean", (True, True), 4),
        (9, torch.float32, "none", (True, True), 4),
        (6, torch.float32, "sum", (True, False), 2),
        (6, torch.float32, "none", (True, False), 3),
        (6, torch.float32, "sum", (False, True), 2),
    ],
)
def test_matmuls_and_no_host_sync(rows, dtype, reduction, trained, matmuls):
    hidden, weight, target = head(rows, dtype=dtype)
    hidden.requires_grad_(trained[0]), weight.requires_grad_(trained[1])
    with Watch() as watch:
        kernels.linear_cross_entropy(hidden, weight, target, reduction=reduction).sum().backward()
    assert watch.matmuls == matmuls
    assert not {"_local_scalar_dense", "nonzero", "is_nonzero"} & set(watch.calls)
    with Watch() as watch, torch.no_grad():
        kernels.linear_cross_entropy(hidden, weight, target, reduction=reduction)
    assert watch.matmuls == 1


def test_a_chunk_size_bounds_the_logits_that_would_be_kept():
    hidden, weight, target = head(rows=8, features=64, classes=512)
    with Watch() as watch:
        loss = kernels.linear_cross_entropy(hidden, weight, target, reduction="none", chunk_size=2)
    assert loss.requires_grad
    assert watch.peak < 3 * 512 * 4


# Rows, and what three calls hold in gradients of the weight: the logits of all or of two, or one gradient.
@pytest.mark.parametrize(("rows", "held"), [(16, 1.5), (32, 2), (65, 1)])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_microbatches_in_flight_hold_at_most_two_weight_gradients(checkpointed, rows, held):
    hidden, weight, target = head(rows, features=32, classes=4096, dtype=torch.float64)

    def loss(x):
        return kernels.linear_cross_entropy(x, weight, target)

    with Watch() as watch:
        losses = [
            checkpoint(loss, hidden * i, use_reentrant=False) if checkpointed else loss(hidden * i)
            for i in (1, 2, 3)
        ]
    assert held <= sum(watch.live.values()) / weight.nbytes < held + 0.1
    for each in losses:
        each.backward()
    expected = sum(F.cross_entropy(hidden * i @ weight.T, target) for i in (1, 2, 3))
    assert_close(weight.grad, torch.autograd.grad(expected, weight)[0])
    for _ in range(3):
        loss(hidden)  # A graph that is dropped gives its room back, as one that ran backward does.
    with Watch() as watch:
        loss(hidden).backward()
    assert watch.matmuls == 3


@pytest.mark.parametrize(
    ("compiler", "rows", "sharded", "matmuls"),
    [
        ("aot_eager", 4, False, [3, 3, 4]),
        ("inductor", 9, False, [3, 4, 4]),
        ("aot_eager", 4, True, [3, 3, 4]),
        ("aot_eager", 9, True, [4, 4, 4]),
    ],
)
def test_one_compiled_graph_takes_three_matmuls_while_there_is_room(compiler, rows, sharded, matmuls):
    torch.compiler.reset()
    hidden, weight, target = head(rows, dtype=torch.float64)
    bias, counter = randn(11, device="cpu", dtype=torch.float64), CompileCounterWithBackend(compiler)
    shard = kernels.VocabShard(0, 11, lambda statistics: statistics[None]) if sharded else None

    @torch.compile(backend=counter, fullgraph=True)
    def loss(x):
        return kernels.linear_cross_entropy(x.sin(), weight, target, bias=bias, shard=shard) * 3

    loss(hidden * 1)  # This graph is dropped.
    losses, found = [loss(hidden * i) for i in (1, 2, 3)], []
    for i, each in enumerate(losses, 1):
        with mock.patch.object(Projection, "logits", autospec=True, side_effect=Projection.logits) as again:
            grads = torch.autograd.grad(each / i, (hidden, weight, bias))
        found.append(3 + again.call_count)
        expected = 3 * F.cross_entropy(F.linear((hidden * i).sin(), weight, bias), target) / i
        for pair in zip(grads, torch.autograd.grad(expected, (hidden, weight, bias)), strict=True):
            assert_close(*pair)
    assert (found, counter.frame_count) == (matmuls, 1)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_the_compilers_operators_pass_opcheck(chunk_size):
    hidden, weight, target = (x.detach() for x in head(dtype=torch.float64))
    objective = (0, 11, -100, 0.1, 0.0, 1.0, 0.0, "sum", False, False, False)
    options = (*objective, "", torch.float64, None, chunk_size, [True, True, False])
    inputs, operators = (hidden, weight, None, target, None, None, None), torch.ops.parallel_kernels
    torch.library.opcheck(operators.linear_loss_statistics, (*inputs, False, *options))
    statistics = operators.linear_loss_statistics(*inputs, False, *options)
    saved = statistics, statistics[:, :1].clone(), torch.ones(1, dtype=torch.float64)
    torch.library.opcheck(operators.linear_loss_gradients, (*inputs, *saved, *options))


def peak_bytes(loss):
    hidden, weight, target = head(8192, 2048, 128_256, torch.bfloat16, "meta")
    with kernels.use_backend("torch"), Watch() as watch:
        loss(hidden, weight, target).sum().backward()
    return watch.peak


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_quarter_of_the_peak_memory_at_llama_3_size(reduction):
    """Meta tensors have sizes and no memory, so the count is exact at the full size."""
    plain = peak_bytes(lambda x, w, t: F.cross_entropy(F.linear(x, w).float(), t, reduction=reduction))
    chunked = peak_bytes(lambda *inputs: kernels.linear_cross_entropy(*inputs, reduction=reduction))
    print(f"{chunked:,} bytes beside {plain:,}")
    assert chunked <= plain / 4


def test_many_bf16_chunks_lose_no_accuracy():
    hidden, weight, target = head(1024, 8, 8, torch.bfloat16)
    exact = weight.detach().double().requires_grad_()
    F.cross_entropy(hidden.detach().double() @ exact.T, target).backward()
    kernels.linear_cross_entropy(hidden, weight, target, chunk_size=2).backward()
    assert (weight.grad - exact.grad).norm() < 2**-8 * exact.grad.norm()


def test_fp16_gradients_wait_for_the_loss_scale():
    hidden, weight, target = head(512, 8, 4096, torch.float16)
    hidden, target = hidden.detach().abs() / 8, target * 0
    exact = weight.detach().double().requires_grad_()
    (F.cross_entropy(hidden.double() @ exact.T, target) * 2**15).backward()
    (kernels.linear_cross_entropy(hidden, weight, target) * 2**15).backward()
    torch.testing.assert_close(weight.grad.double(), exact.grad, rtol=5e-3, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_multiplies_in_16_bits_for_fp32_weights(device, reduction):
    *inputs, target = head(device=device)

    def loss(x, w):
        return kernels.linear_cross_entropy(x, w, target, reduction=reduction, chunk_size=4)

    with torch.autocast(device, torch.bfloat16):
        actual = outputs_and_grads(loss, inputs)
    expected = outputs_and_grads(loss, [x.bfloat16() for x in inputs])
    assert torch.equal(actual[0], expected[0])
    for pair in zip(actual, expected, strict=True):
        assert pair[0].dtype == torch.float32
        assert_close(*pair, dtype=torch.bfloat16)
