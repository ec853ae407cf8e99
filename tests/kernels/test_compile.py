"""The kernels under `torch.compile`, `torch.export` and `torch.library.opcheck`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import parallel_kernels as kernels
from parallel_kernels.dispatch import Operator
from tests.kernels.cases import CASES, as_tuple
from tests.kernels.compare import assert_close, outputs_and_grads

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles(function, inputs, **options):
    actual = outputs_and_grads(torch.compile(function, fullgraph=True, **options), inputs)
    for pair in zip(actual, outputs_and_grads(function, inputs), strict=True):
        assert_close(*pair)


@every_case
def test_one_graph_gives_eager_results(case, device):
    assert_compiles(case.kernel, case.inputs(6, 16, device=device), backend="aot_eager")


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_gives_eager_results_at_dynamic_sizes(place):
    keys = torch.arange(6, device=place)
    shard = kernels.VocabShard(0, 8, lambda statistics: statistics[None])

    def layer(x, weight):
        normed, x = kernels.add_rms_norm(x, x, weight[0], 1e-5)
        x = kernels.dropout(kernels.swiglu(torch.cat([normed, x], -1)), 0.5, keys, key=-(2**63), residual=x)
        return kernels.linear_cross_entropy(x, weight, keys, shard=shard)

    assert_compiles(
        layer, [torch.randn(n, 16, device=place, requires_grad=True) for n in (6, 8)], dynamic=True
    )


def test_new_dropout_keys_need_no_new_graph():
    counter, x, rows = CompileCounter(), torch.ones(3, 40), torch.arange(3)

    def drop(key):
        return kernels.dropout(x, 0.5, rows, key=key)

    compiled = torch.compile(drop, fullgraph=True, backend=counter)
    for key in (5, 2**62 + 1, -(2**63), 77, 2**63 - 1):
        assert torch.equal(compiled(key), drop(key))
    assert counter.frame_count <= 2


@every_case
def test_the_operators_pass_opcheck(case, device, monkeypatch):
    calls, call = {}, Operator.__call__

    def record(operator, *args):
        calls[operator.registered] = tuple(x.detach() if torch.is_tensor(x) else x for x in args)
        return call(operator, *args)

    monkeypatch.setattr(Operator, "__call__", record)
    inputs = case.inputs(3, 8, torch.bfloat16, device)
    # With one call waiting, linear_cross_entropy takes its other way too.
    _waiting = case.kernel(*inputs)
    outputs_and_grads(case.kernel, inputs)
    assert calls
    for operator, args in calls.items():
        torch.library.opcheck(operator, args)


@every_case
def test_an_export_has_standard_operators_only(case):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return case.kernel(*inputs)

    example, inputs = (tuple(x.detach() for x in case.inputs(rows, 16)) for rows in (3, 4))
    rows = torch.export.Dim.AUTO
    shapes = tuple(
        {0: rows} if x.shape[0] != y.shape[0] else None for x, y in zip(example, inputs, strict=True)
    )
    with kernels.use_backend("triton"):
        program = torch.export.export(Model(), example, dynamic_shapes=(shapes,))
    assert not any("parallel_kernels" in str(node.target) for node in program.graph.nodes)
    for pair in zip(as_tuple(program.module()(*inputs)), as_tuple(case.kernel(*inputs)), strict=True):
        assert_close(*pair)
