"""Each primitive alone under the compiler, which in torch 2.11 gives some Functions gradients of zero."""

import pytest
import torch

from parallel_core import tensor_parallel as tp


@pytest.mark.world(1, 2)
@pytest.mark.lenient
def test_every_primitive_compiles_to_eagers_gradients(mesh):
    group, targets = mesh.tp, torch.arange(4)
    layers = torch.nn.ModuleList(
        [
            tp.ColumnParallelLinear(16, 16 * group.size, group=group, gather_output=True),
            tp.RowParallelLinear(16 * group.size, 16, group=group),
            tp.RowParallelLinear(16 * group.size, 16, group=group, backend="fp8"),
            tp.RowParallelLinear(16 * group.size, 16, group=group, sequence_parallel=True),
            tp.SequenceParallelLayerNorm(16, group=group),
        ]
    )
    embedding = tp.VocabParallelEmbedding(16 * group.size, 16, group=group)
    vocabulary = {"vocab_size": 16 * group.size, "group": group}
    calls = [
        *layers,
        lambda x: x + embedding(targets),
        lambda x: tp.scatter_tokens(x, group),
        lambda x: tp.gather_tokens(x, group),
        lambda x: tp.gather_tokens(x, group, partial_grad=True),
        lambda x: tp.sum_grads(x, group),
        lambda x: tp.sum_partials(x, group),
        lambda x: tp.sum_partials(x, group, scatter=True),
        lambda x: tp.split(x, [6, 10], -1)[1],
        lambda x: tp.cross_entropy(x, targets, **vocabulary),
        lambda x: tp.linear_cross_entropy(x, embedding.weight, targets, **vocabulary),
    ]
    inputs = [torch.randn(4, 16, requires_grad=True) for _ in calls]

    def loss():
        return sum(call(x).sin().sum() for call, x in zip(calls, inputs, strict=True))

    leaves = [*inputs, *layers.parameters(), embedding.weight]
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)()
    torch.testing.assert_close(torch.autograd.grad(compiled, leaves), torch.autograd.grad(loss(), leaves))
