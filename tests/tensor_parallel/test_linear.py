import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import comm
from parallel_core import tensor_parallel as tp
from parallel_core.backends.matmul import Gemm
from tests.harness.compare import assert_exact, assert_local_grads, randomize, saved_bytes

DOUBLE = {"dtype": torch.float64}
every_size = pytest.mark.world(1, 2, 3, 4)
shapes = {
    "width": st.integers(1, 9),
    "units": st.integers(1, 9),
    "unit": st.integers(1, 3),
    "leading": st.sampled_from([(12,), (12, 2), (0,), (12, 1, 3)]),
    "bias": st.booleans(),
    "sequence_parallel": st.booleans(),
}


def rows(x, group, split=True):
    return x.tensor_split(group.size)[group.rank] if split else x


def features(x, held):
    return x[..., held.start : held.stop]


@every_size
@given(**shapes, gather=st.booleans())
def test_column_linear_equals_plain_torch(mesh, width, units, unit, leading, bias, sequence_parallel, gather):
    options = {"sequence_parallel": sequence_parallel, "gather_output": gather, "unit": unit}
    layer = tp.ColumnParallelLinear(width, units * unit, bias, group=mesh.tp, **options, **DOUBLE)
    weights = randomize(layer)
    x = torch.randn(*leading, width, **DOUBLE, requires_grad=True)
    expected = F.linear(x, weights["weight"], weights.get("bias"))
    upstream = torch.randn_like(expected)
    expected.backward(upstream)

    local = rows(x, mesh.tp, sequence_parallel).detach().requires_grad_()
    held = range(units * unit) if gather else layer.local_range
    out = layer(local)
    out.backward(features(upstream, held))
    assert_exact(out, features(expected, held))
    assert_exact(local.grad, rows(x.grad, mesh.tp, sequence_parallel))
    assert_local_grads(layer, weights)
    assert len(layer.local_range) == unit * len(rows(torch.arange(units), mesh.tp))


@every_size
@given(**shapes)
def test_row_linear_equals_plain_torch(mesh, width, units, unit, leading, bias, sequence_parallel):
    options = {"sequence_parallel": sequence_parallel, "unit": unit}
    layer = tp.RowParallelLinear(units * unit, width, bias, group=mesh.tp, **options, **DOUBLE)
    weights = randomize(layer)
    x = torch.randn(*leading, units * unit, **DOUBLE, requires_grad=True)
    expected = F.linear(x, weights["weight"], weights.get("bias"))
    upstream = torch.randn_like(expected)
    expected.backward(upstream)

    local = features(x, layer.local_range).detach().requires_grad_()
    out = layer(local)
    out.backward(rows(upstream, mesh.tp, sequence_parallel))
    assert_exact(out, rows(expected, mesh.tp, sequence_parallel))
    assert_exact(local.grad, features(x.grad, layer.local_range))
    assert_local_grads(layer, weights)


@every_size
def test_a_gathered_fused_output_has_its_parts_in_order(mesh):
    layer = tp.ColumnParallelLinear(
        3, {"a": 10, "b": 3}, group=mesh.tp, gather_output=True, unit={"a": 2}, **DOUBLE
    )
    weights, x = randomize(layer), torch.randn(4, 3, **DOUBLE)
    expected = torch.cat(
        [F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in "ab"], -1
    )
    out = layer(x)
    assert_exact(out, expected)
    out.sin().sum().backward()
    expected.sin().sum().backward()
    assert_local_grads(layer, weights)


@pytest.mark.world(2)
def test_backward_posts_each_collective_before_a_matmul_and_waits_after(mesh, monkeypatch):
    layer = tp.ColumnParallelLinear(4, 6, group=mesh.tp, sequence_parallel=True)
    out = layer(torch.randn(3, 4, requires_grad=True))
    with comm.trace() as trace:
        for name in ("input_grad", "weight_grad"):

            def noted(*args, name=name, product=getattr(Gemm, name), **options):  # noqa: B008
                trace.events.append(comm.Event(name, -1))
                return product(*args, **options)

            monkeypatch.setattr(Gemm, name, noted)
        out.sum().backward()
    order = ["all_gather", "input_grad", "reduce_scatter", "wait", "weight_grad", "wait"]
    assert [event.kind for event in trace.events] == order


@pytest.mark.world(2)
def test_only_the_local_input_is_saved_and_none_when_frozen(mesh):
    column = tp.ColumnParallelLinear(8, 8, group=mesh.tp, sequence_parallel=True)
    row = tp.RowParallelLinear(8, 8, group=mesh.tp, sequence_parallel=True)
    x = torch.randn(5, 8, requires_grad=True)
    with saved_bytes(column) as saved:
        column(x)
    assert sum(saved.values()) == x.nbytes
    frozen = torch.nn.Sequential(column, row).requires_grad_(False)
    with saved_bytes(frozen) as saved:
        out = frozen(x)
    with comm.trace() as trace:
        out.sum().backward()
    assert saved == {}
    assert column.weight.grad is None
    assert trace.count("all_gather") == 1
    assert x.grad.any()


@pytest.mark.world(2)
def test_outputs_may_be_changed_in_place(mesh):
    def grads(inplace):
        torch.manual_seed(0)
        column = tp.ColumnParallelLinear(4, 6, group=mesh.tp, sequence_parallel=True, **DOUBLE)
        row = tp.RowParallelLinear(6, 4, group=mesh.tp, sequence_parallel=True, **DOUBLE)
        model = torch.nn.Sequential(column, torch.nn.ReLU(inplace), row, torch.nn.ReLU(inplace))
        model(torch.randn(2, 3, 4, **DOUBLE)).sum().backward()
        return pc.full_grads(model)

    assert_exact(grads(True), grads(False))


@pytest.mark.world(2)
def test_bad_arguments_raise_on_every_rank(mesh):
    group = mesh.tp
    with pytest.raises(pc.InputError, match=r"needs 4 features.*\(3, 5\)"):
        tp.ColumnParallelLinear(4, 6, group=group)(torch.ones(3, 5))
    with pytest.raises(pc.InputError, match=r"needs 3 features.*this rank's share"):
        tp.RowParallelLinear(6, 4, group=group)(torch.ones(3, 6))
    with pytest.raises(pc.LayoutError, match="Pad it to 4"):
        tp.RowParallelLinear(6, 4, group=group, sequence_parallel=True)(torch.ones(3, 2, 3))
    with pytest.raises(pc.InputError, match="float64"):
        tp.ColumnParallelLinear(4, 6, group=group)(torch.ones(3, 4, **DOUBLE))
    with pytest.raises(pc.LayoutError, match="Use 8 or 12"):
        tp.ColumnParallelLinear(4, 10, group=group, unit=4)
    with pytest.raises(pc.LayoutError, match="cover 0 to 6"):
        tp.ColumnParallelLinear(4, 6, group=group, ranges=[range(4), range(3, 6)])
    with pytest.raises(pc.LayoutError, match="count twice"):
        tp.RowParallelLinear(6, 4, group=group, ranges=[range(6), range(6)])
    with pytest.raises(pc.ConfigError, match="out_features"):
        tp.ColumnParallelLinear(4, 0, group=group)
