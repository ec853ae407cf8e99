"""The route through `flash-linear-attention`, with a stand-in for its kernels, and against its published source."""

import ast
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import testing
from parallel_core.backends.vendor import fla
from parallel_core.transformer import GatedDeltaNet, Sequences
from tests.harness.cards import on_device, pretending, record_of
from tests.harness.compare import assert_relative
from tests.transformer.delta_reference import recurrence

MODULE = "fla.ops.gated_delta_rule"
SOURCE = Path(__file__).parents[2] / ".venv/sources/fla/ops/gated_delta_rule"


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False
):
    """It has no `cu_seqlens`, with which the real one waits for the device."""
    assert (scale, use_qk_l2norm_in_kernel) == (None, True)
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert g.shape == beta.shape == v.shape[:3]
    assert v.shape[2] % k.shape[2] == k.shape[3] % 2 == v.shape[3] % 2 == 0
    assert k.shape[3] <= 256
    # The kernels know the decays only as running sums in fp32, which start anew every 64 tokens.
    g = torch.cat([F.pad(part.float().cumsum(1), (0, 0, 1, 0)).diff(dim=1) for part in g.split(64, 1)], 1)
    q, k = (x.float().repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    first = torch.zeros(len(v), *k.shape[2:], v.shape[3]) if initial_state is None else initial_state
    out, last = torch.vmap(recurrence)(q, k, v.float(), g, beta, first)
    return out.to(v.dtype), last if output_final_state else None


@pytest.fixture
def package(monkeypatch):
    def counted(**arguments):
        package.calls += 1
        return chunk_gated_delta_rule(**arguments)

    package = SimpleNamespace(chunk_gated_delta_rule=counted, calls=0)
    monkeypatch.setitem(sys.modules, MODULE, package)
    return package


@pytest.mark.parametrize(
    ("card", "version", "triton", "chosen"),
    [
        ("H100", "0.6.2", "3.6.0", False),
        ("H100", "0.6.2", "3.7.0+git1234", False),
        ("H100", "0.6.2", "3.7.1", True),
        ("H100", "0.10.0", "3.8.0", True),
        ("H100", "0.4.1", "3.8.0", False),
        ("A100", "0.6.2", "3.6.0", True),
        ("B200", "0.6.2", "3.6.0", True),
        ("MI300", "0.6.2", "3.8.0", False),
    ],
)
def test_the_record_chooses_it_only_where_it_is_right(card, version, triton, chosen):
    assert record_of(card, {"fla-core": version, "triton": triton}).fla == chosen
    assert not record_of(card, {"triton": triton}).fla


@pytest.mark.parametrize(
    ("dtype", "key_dim", "calls"),
    [(torch.float16, 8, 1), (torch.float32, 8, 0), (torch.float16, 7, 0), (torch.float16, 258, 0)],
)
def test_a_layer_gives_it_what_it_takes_and_gets_the_same_answer(package, dtype, key_dim, calls):
    layer = GatedDeltaNet(8, 4, key_heads=2, key_dim=key_dim, value_dim=16, group=None, dtype=dtype)
    x, upstream = torch.randn(2, 70, 8, dtype=dtype)
    results = []
    for installed in (True, False):
        with pretending("A100", fla=installed):
            out = layer(x, Sequences("thd", cu_seqlens=on_device([0, 9, 9, 10, 66, 70])))
            results.append([out, *torch.autograd.grad(out, list(layer.parameters()), upstream)])
    assert package.calls == calls
    for ours, theirs in zip(*results, strict=True):
        assert_relative(ours, theirs, 5e-3)


def test_check_device_finds_a_wrong_backward(package, monkeypatch):
    def miscompiled(k, **arguments):
        return chunk_gated_delta_rule(k=2 * k - k.detach(), **arguments)

    others = "cpu_attention flash_attention efficient_attention fp32_accumulation cuda_graphs"
    monkeypatch.setenv("PARALLEL_KERNELS_DISABLE", others)
    with pretending("A100", fla=True):
        assert [row.route for row in testing.check_device()] == ["fla", "fla", "offload"]
        assert package.calls == 2
        package.chunk_gated_delta_rule = miscompiled
        with pytest.raises(AssertionError, match=r"^fla \(the delta rule.*PARALLEL_KERNELS_DISABLE=fla\.$"):
            testing.check_device()


def test_a_broken_installation_names_the_switch(monkeypatch):
    monkeypatch.setitem(sys.modules, MODULE, None)
    layer = GatedDeltaNet(8, 2, group=None, dtype=torch.bfloat16)
    with pretending("A100", fla=True), pytest.raises(pc.ConfigError, match="PARALLEL_KERNELS_DISABLE=fla"):
        layer(torch.zeros(1, 3, 8, dtype=torch.bfloat16))


@pytest.mark.skipif(not SOURCE.exists(), reason="needs `make .venv/sources/.ready`")
def test_our_call_and_the_stand_in_fit_the_published_signature():
    """The real function ignores a keyword that it does not know, so a misspelt one would go unseen."""
    name = chunk_gated_delta_rule.__name__
    assert f"'{name}'" in (SOURCE / "__init__.py").read_text()
    body = ast.parse((SOURCE / "chunk.py").read_text()).body
    (given,) = [node.args for node in body if getattr(node, "name", None) == name]
    names = [argument.arg for argument in given.args]
    defaults = dict(zip(names[::-1], map(ast.literal_eval, given.defaults[::-1]), strict=False))
    for index, parameter in enumerate(inspect.signature(chunk_gated_delta_rule).parameters.values()):
        assert (parameter.name, parameter.default) == (
            names[index],
            defaults.get(names[index], parameter.empty),
        )
    nodes = ast.walk(ast.parse(inspect.getsource(fla)))
    (call,) = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(name)]
    assert {*names} - {*defaults} <= {keyword.arg for keyword in call.keywords} <= {*names}
