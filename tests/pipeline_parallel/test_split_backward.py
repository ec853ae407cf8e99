import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import pipeline_parallel as pp
from parallel_core import tensor_parallel as tp
from parallel_core import transformer
from parallel_core._autograd.weight_grads import WeightGradQueue
from tests.conftest import WORLD
from tests.harness import reference
from tests.harness.compare import assert_exact, assert_local_grads, randomize
from tests.pipeline_parallel.toys import assert_same_grads, chain, microbatches, pipeline_of, through


class Plain(nn.Module):
    """Layers of one width on a residual stream, whose gradient Inductor keeps in one buffer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6, dtype=torch.float64) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.tanh())
        return x


def split_passes(module, run, inputs, upstream):
    """Forward and input gradient for all inputs, and only then the weight gradients."""
    queues = [WeightGradQueue(module) for _ in inputs]
    for queue, x, grad in zip(queues, inputs, upstream, strict=True):
        with queue.collecting():
            run(x).backward(grad)
    assert all((p.grad is None) == (p.ndim == 2) for p in module.parameters())
    for queue in queues:
        queue.run()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: module,
        lambda module: lambda x: checkpoint(module, x, use_reentrant=False),
        lambda module: (
            lambda x: checkpoint(torch.compile(module, backend="aot_eager"), x, use_reentrant=False)
        ),
        lambda module: torch.compile(module, fullgraph=True),
    ],
    ids=["eager", "recompute", "recompute-compiled", "inductor"],
)
def test_plain_linears_put_their_weight_gradients_off(wrap):
    expected = Plain()
    module = pp.defer_weight_grads(copy.deepcopy(expected))
    inputs, upstream = torch.randn(2, 3, 4, 6, dtype=torch.float64)
    mine, theirs = [x.clone().requires_grad_() for x in inputs], inputs.clone().requires_grad_()
    split_passes(module, wrap(module), mine, upstream)
    expected(theirs).backward(upstream)
    assert_exact(torch.stack([x.grad for x in mine]), theirs.grad)
    assert_exact(pc.full_grads(module), pc.full_grads(expected))


@pytest.mark.world(2)
def test_compiled_sequence_parallel_linears_put_theirs_off(mesh):
    module = transformer.MLP(
        6, 9, group=mesh.tp, activation="silu", sequence_parallel=True, dtype=torch.float64
    )
    weights = randomize(module)
    inputs, upstream = torch.randn(2, 3, 4, 6, dtype=torch.float64)
    local = [whole.chunk(2, 1)[mesh.tp.rank].contiguous() for whole in (inputs, upstream)]
    split_passes(module, torch.compile(module, fullgraph=True, backend="aot_eager"), *local)
    reference.mlp(weights, inputs, "silu").backward(upstream)
    assert_local_grads(module, weights)


@pytest.mark.world(2)
@pytest.mark.parametrize("inner", [9, 1], ids=["uneven", "a rank has no features"])
def test_compiled_layers_of_which_only_some_defer_gather_in_one_order(mesh, inner):
    options = {"group": mesh.tp, "activation": "silu", "sequence_parallel": True, "dtype": torch.float64}
    module = nn.Sequential(*(transformer.MLP(6, inner, **options) for _ in range(2)))
    weights, (x, upstream) = randomize(module), torch.randn(2, 4, 6, dtype=torch.float64)
    queue = WeightGradQueue(module, at_once={id(weight) for weight in module[0].parameters()})
    for layer in module:
        layer.compile(fullgraph=True, backend="aot_eager")
    with queue.collecting():
        module(x.chunk(2)[mesh.tp.rank].clone().requires_grad_()).backward(upstream.chunk(2)[mesh.tp.rank])
    assert len(queue.tasks) == 2
    queue.run()
    for index in "01":
        own = {name[2:]: weight for name, weight in weights.items() if name[0] == index}
        x = reference.mlp(own, x, "silu")
    x.backward(upstream)
    assert_local_grads(module, weights)


@pytest.mark.world(2)
def test_compiled_stages_in_a_pipeline(make_mesh):
    stages, batch = chain(2), microbatches(2)[1:] * 3
    pipeline = pipeline_of(stages, make_mesh(pp=WORLD).pp, "zero_bubble")
    for stage in pipeline.stages.values():
        stage.compile(backend="aot_eager", fullgraph=True)
    assert_exact(pipeline.evaluate(batch, broadcast=True), [through(stages, item) for item in batch])
    pipeline.step(batch)
    sum(through(stages, item) for item in batch).backward()
    assert_same_grads(pipeline, stages)


@pytest.mark.parametrize("schedule", ["gpipe", "zero_bubble"])
def test_hooks_see_every_gradient_and_other_modules_compute_both_at_once(schedule):
    stages, batch, seen = chain(3), microbatches(3), []
    pipeline = pipeline_of(stages, pc.Group(), schedule)
    pipeline.stages["2"].linear = copy.deepcopy(stages[2].linear)
    for weight in (pipeline.stages["0"].linear.weight, stages[0].linear.weight):
        weight.register_hook(lambda grad: 2 * grad)
    pipeline.stages["1"].linear.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(weight.grad.clone())
    )
    pipeline.step(batch)
    sum(through(stages, item) for item in batch).backward()
    assert_same_grads(pipeline, stages)
    assert len(seen) == len(batch)
    assert_exact(seen[-1], stages[1].linear.weight.grad)


def test_a_first_gradient_that_was_put_off_is_not_copied():
    weight, queue, grad = nn.Parameter(torch.ones(2, 3)), WeightGradQueue(), torch.ones(2, 3)
    queue.enqueue(weight, lambda into: grad)
    queue.run()
    assert weight.grad.data_ptr() == grad.data_ptr()


def test_a_complex_linear_keeps_its_gradients():
    expected, x = nn.Linear(3, 3, dtype=torch.complex128), torch.randn(2, 3, dtype=torch.complex128)
    module = pp.defer_weight_grads(copy.deepcopy(expected))
    for each in (module, expected):
        each(each(x)).abs().sum().backward()
    assert torch.equal(module.weight.grad, expected.weight.grad)


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "gradient"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: pp.defer_weight_grads(nn.Linear(3, 3)),
        lambda: tp.ColumnParallelLinear(3, 3, group=None),
        lambda: tp.RowParallelLinear(3, 3, group=None),
    ],
)
def test_a_write_to_what_a_weight_gradient_waits_for_is_refused(make, changed):
    layer, queue, tensors = make(), WeightGradQueue(), (torch.ones(2, 3), torch.ones(2, 3))
    with queue.collecting():
        layer(tensors[0]).backward(tensors[1])
    tensors[changed].zero_()
    with pytest.raises(pc.InputError, match="changed in place while the weight's gradient was put off"):
        queue.run()


@pytest.mark.world(4)
def test_stages_under_fsdp2_send_their_gradients_through_autograd(make_mesh):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh, stages = make_mesh(pp=2), chain(2)
    stage = pp.defer_weight_grads(copy.deepcopy(stages[mesh.pp.rank]))
    fully_shard(stage, mesh=DeviceMesh.from_group(mesh.dp.process_group, "cpu"))
    pipeline = pp.Pipeline({mesh.pp.rank: stage}, group=mesh.pp, schedule="zero_bubble")
    batch = [item for item in microbatches(8) if item.numel()]
    pipeline.step(batch[mesh.dp.rank :: 2], scale=2)  # FSDP2 averages.
    sum(through(stages, item) for item in batch).backward()
    assert_exact(stage.linear.weight.grad.full_tensor(), stages[mesh.pp.rank].linear.weight.grad)
    with pytest.raises(pc.LayoutError, match="is a DTensor"):
        pp.Pipeline(
            {mesh.pp.rank: stage}, group=mesh.pp, global_names=True, tied=["linear.weight", "linear.bias"]
        )
