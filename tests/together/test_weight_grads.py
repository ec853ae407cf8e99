"""Every layer's weight gradient takes `accumulate`: in fp32 to the bucket, or later under a split backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parallel_core as pc
from parallel_core import pipeline_parallel as pp
from parallel_core import tensor_parallel as tp
from parallel_core.attention import attention
from parallel_core.data_parallel import DistributedOptimizer
from tests.conftest import WORLD
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact

pytestmark = pytest.mark.world(1, 2)
VOCAB, WIDTH, TOKENS = 4, 8, 64


def zero_table(mesh, dtype=torch.bfloat16, **options):
    """Its logits are 0, so their gradients are 1/4 and -3/4, which bf16 holds exactly."""
    return tp.VocabParallelEmbedding(VOCAB, WIDTH, group=mesh.tp, init=pc.Constant(0), dtype=dtype, **options)


def powers_of_two():
    """Their products with a logit's gradient are exact in bf16. Their sums are exact in fp32, and not in bf16."""
    return 2.0 ** torch.randint(-6, 6, (TOKENS, WIDTH), dtype=torch.float64)


def step_taken(module, optimizer):
    """The gradient in the bucket: what plain SGD at rate 1 takes from a master weight of 0."""
    optimizer.step()
    return -optimizer._parameter_states()[module.weight].master.view(-1, WIDTH).double()


def assert_needs_fp32(actual, expected, table):
    assert not torch.equal(expected, expected.bfloat16().double())
    assert torch.equal(actual, expected[table.local_range.start : table.local_range.stop])


@pytest.mark.parametrize(("card", "chunk_size"), [("cpu", 1), ("H100", 24)])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_output_layers_gradient_reaches_the_bucket_unrounded(mesh, card, chunk_size, reduction, tied):
    table, expected = zero_table(mesh), torch.zeros(VOCAB, WIDTH, dtype=torch.float64, requires_grad=True)
    optimizer = DistributedOptimizer(table, torch.optim.SGD, mesh=mesh, lr=1.0)
    for _ in range(2):
        hidden, (ids, targets) = powers_of_two(), torch.randint(VOCAB, (2, TOKENS))
        upstream = powers_of_two() * tied
        loss = F.cross_entropy(hidden @ expected.T, targets, reduction="sum") / 4
        (loss + (F.embedding(ids, expected) * upstream).sum()).backward()
        with pretending(card):
            options = {
                "vocab_size": VOCAB,
                "group": mesh.tp,
                "reduction": reduction,
                "chunk_size": chunk_size,
            }
            loss = tp.linear_cross_entropy(hidden.bfloat16(), table.weight, targets, **options).sum() / 4
            (loss + (table(ids) * upstream).sum() if tied else loss).backward()
    assert_needs_fp32(step_taken(table, optimizer), expected.grad.float().double(), table)


@pytest.mark.parametrize("card", ["cpu", "H100"])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_the_embeddings_rows_are_summed_in_the_bucket(mesh, card, padding_idx):
    table = zero_table(mesh, padding_idx=padding_idx)
    expected = torch.zeros(VOCAB, WIDTH, dtype=torch.float64, requires_grad=True)
    optimizer = DistributedOptimizer(table, torch.optim.SGD, mesh=mesh, lr=1.0)
    for _ in range(2):
        ids, upstream = torch.randint(VOCAB, (2, TOKENS // 2)), powers_of_two().view(2, -1, WIDTH)
        F.embedding(ids, expected, padding_idx).backward(upstream)
        with pretending(card):
            table(ids).backward(upstream.bfloat16())
    assert_needs_fp32(step_taken(table, optimizer), expected.grad, table)


@pytest.mark.parametrize(
    "how", ["plain", "hook", "late hook", "autograd.grad", "inputs", "frozen", "compiled"]
)
def test_a_tied_table_under_the_optimizer_keeps_autograds_rules(mesh, how):
    table = tp.VocabParallelEmbedding(7, WIDTH, group=mesh.tp, dtype=torch.float64)
    expected = pc.full_state_dict(table)["weight"].clone().requires_grad_()
    optimizer = DistributedOptimizer(table, torch.optim.SGD, mesh=mesh, lr=1.0)
    (ids, targets), mine = torch.randint(7, (2, 12)), slice(table.local_range.start, table.local_range.stop)
    gains = [torch.ones(WIDTH, dtype=torch.float64, requires_grad=True) for _ in range(2)]

    def forward():
        return tp.linear_cross_entropy(
            table(ids) * gains[0], table.weight, targets, vocab_size=7, group=mesh.tp
        )

    def reference():
        return F.cross_entropy((expected[ids] * gains[1]) @ expected.T, targets)

    ours = torch.compile(forward, backend="aot_eager", fullgraph=True) if how == "compiled" else forward
    returned = []
    for run, weight, gain in zip((ours, reference), (table.weight, expected), gains, strict=True):
        weight.requires_grad_(how != "frozen")
        if how == "hook":
            weight.register_hook(torch.tanh)
        loss = run()
        if how == "late hook":
            weight.register_hook(torch.tanh)
        if how == "autograd.grad":
            returned += torch.autograd.grad(loss, weight, retain_graph=True)
        loss.backward(inputs=[gain] if how in ("inputs", "autograd.grad") else None)
    assert_exact(gains[0].grad, gains[1].grad)
    if returned:
        assert_exact(returned[0], returned[1][mine])
    if expected.grad is None:
        assert table.weight.grad is None
    else:
        assert_exact(table.weight.grad, expected.grad[mine])
    optimizer.close()


def test_a_pipeline_adds_each_microbatchs_rows_to_a_16_bit_grad_at_once(mesh):
    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = zero_table(mesh)

        def forward(self, previous, ids):
            return self.table(ids).float().sum()

    # In bf16, 256 + 1 is 256.
    stage, batch = Stage(), [torch.zeros(count, dtype=torch.int64) for count in (256, 64)]
    pp.Pipeline({0: stage}, group=None, schedule="zero_bubble").step(batch)
    assert pc.full_grads(stage)["table.weight"][:, 0].tolist() == [320, 0, 0, 0]


class Gain(pc.DeclaredModule):
    """A user's layer, from public names alone. It notes when its gradients are computed, and into what."""

    def __init__(self, dtype, init=pc.Normal()):  # noqa: B008
        super().__init__({"weight": pc.Sharding.replicated((WIDTH,), init=init)}, dtype=dtype)
        self.log = []

    def forward(self, x):
        return _Gain.apply(x, self.weight, self.log)


class _Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, log):
        ctx.save_for_backward(x, weight)
        ctx.sink, ctx.log = pc.WeightGradSink(weight), log
        return x * weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        (x, weight), log = ctx.saved_tensors, ctx.log

        def compute(total):
            log.append("W" if total is not None else "returned")
            return (grad * x).sum(0) if total is None else total.add_((grad * x).sum(0, dtype=total.dtype))

        grad_weight = pc.accumulate(ctx.sink, compute, reads=(grad, x))
        log.append("I")
        return grad * weight, grad_weight, None


def test_a_users_function_writes_to_the_fp32_bucket(mesh):
    layer, x = Gain(torch.bfloat16, pc.Constant(0)), powers_of_two()
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=mesh, lr=1.0)
    layer(x.bfloat16()).sum().backward()
    assert not torch.equal(x.sum(0), x.sum(0).bfloat16().double())
    assert torch.equal(step_taken(layer, optimizer)[0], x.sum(0))


def test_a_zero_bubble_schedule_defers_a_users_function(make_mesh):
    class Stage(nn.Module):
        def __init__(self, last):
            super().__init__()
            self.gain, self.last = Gain(torch.float64), last

        def forward(self, previous, x):
            out = self.gain(x if previous is None else previous).tanh()
            return out.sum() if self.last else out

    mesh, batch = make_mesh(pp=WORLD), list(torch.randn(4, 3, WIDTH, dtype=torch.float64))
    stages = [Stage(index == WORLD - 1) for index in range(WORLD)]
    stage, weights = copy.deepcopy(stages[mesh.pp.rank]), [each.gain.weight for each in stages]
    pipeline = pp.Pipeline({mesh.pp.rank: stage}, group=mesh.pp, schedule="zero_bubble")
    optimizer = DistributedOptimizer(pipeline, torch.optim.SGD, mesh=mesh, lr=1.0)
    with optimizer.last_backward():
        pipeline.step(batch)
    optimizer.step()
    for x in batch:
        for weight in weights:
            x = (x * weight).tanh()
        x.sum().backward()
    assert_exact(stage.gain.weight, weights[mesh.pp.rank] - weights[mesh.pp.rank].grad)
    actions = pp.build_schedule("zero_bubble", ranks=WORLD, microbatches=4).actions[mesh.pp.rank]
    assert stage.gain.log == [kind for _, kind, _ in actions if kind != "F"]


def test_a_declared_parameter_that_nothing_would_fill_is_refused():
    with pytest.raises(pc.ConfigError, match=r"Nothing would fill \['weight'\]"):
        Gain(torch.float32, init=None)


def test_a_compute_that_leaves_the_total_alone_is_refused():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            ctx.sink = pc.WeightGradSink(weight)
            return 2 * weight

        @staticmethod
        def backward(ctx, grad):
            return pc.accumulate(ctx.sink, lambda total: 2 * grad)

    layer = nn.Linear(2, 2)
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=None, lr=1.0)
    with pytest.raises(pc.InputError, match="return total itself"):
        Scale.apply(layer.weight).sum().backward()
    optimizer.zero_grad()


def test_second_derivatives_are_right_or_refused():
    plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    ours, x = pp.defer_weight_grads(copy.deepcopy(plain)), torch.randn(5, 3, dtype=torch.float64)
    for model in (plain, ours):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_exact([ours[i].weight.grad for i in (0, 2)], [plain[i].weight.grad for i in (0, 2)])
    q = torch.randn(1, 4, 2, 8, requires_grad=True)
    with pytest.raises(pc.ConfigError, match="create_graph"):
        torch.autograd.grad(attention(q, q, q).sum(), q, create_graph=True)


def test_an_embedding_under_an_optimizer_can_be_mapped():
    table = tp.VocabParallelEmbedding(VOCAB, WIDTH, group=None)
    optimizer = DistributedOptimizer(table, torch.optim.SGD, mesh=None, lr=1.0)
    ids = torch.tensor([[0, 3], [2, 2]])
    assert_exact(torch.vmap(lambda scale: scale * table(ids))(torch.ones(2))[1], table.weight[ids])
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(table.weight, torch.ones_like(table.weight))
        rows = torch.func.functional_call(table, {"weight": dual}, (ids,))
        assert torch.autograd.forward_ad.unpack_dual(rows).tangent.unique().tolist() == [1]
    optimizer.zero_grad()
