"""What a layer launches on an H100, and that no fusion goes around a user's hook or patch."""

import contextlib
import dataclasses
import functools
from collections import Counter

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

import parallel_core as pc
import parallel_kernels as kernels
from benchmarks.step_traffic import counting
from parallel_core import models
from tests.harness.compare import assert_exact
from tests.kernels.cases import reference_qkv_rope
from tests.kernels.interpreter import interpreted

CONFIG = models.DecoderConfig(
    vocab_size=64, hidden=64, layers=3, heads=4, kv_heads=2, ffn_hidden=64, qk_norm=True, init_std=0.3
)
IDS = torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("qk_norm", [False, True])
def test_a_layer_launches_no_add_copy_or_norm_of_its_own(qk_norm):
    def launches(layers):
        config = dataclasses.replace(CONFIG, layers=layers, qk_norm=qk_norm)
        model = models.build(config, dtype=torch.bfloat16, device="meta")
        with counting() as traffic:
            model(IDS, targets=IDS).loss_sum.backward()
        return Counter({name.split()[-1]: count for name, count in traffic.launches.items()})

    launches(1)  # The first backward of a process probes flash attention.
    expected = {"_norm_forward": 2, "_norm_backward": 2, "_activation_forward": 1, "_gated_backward": 1}
    if qk_norm:
        expected |= {"_rotate": 1, "_norm_and_rotate_backward": 1, "_sum_partials": 3, "_to_copy": 2}
    else:
        expected |= {"_rotate": 2, "_sum_partials": 2}
    assert launches(3) - launches(2) == Counter(expected)


def doubling(module, how, monkeypatch):
    forward, of_class = module.forward, type(module).forward
    if how == "class patch":

        @functools.wraps(of_class)
        def patched(self, *args, **options):
            return (2 if self is module else 1) * of_class(self, *args, **options)

        return monkeypatch.setattr(type(module), "forward", patched)
    if how == "hook":
        return module.register_forward_hook(lambda _module, _inputs, out: 2 * out)
    if how == "global hook":
        hook = lambda part, _inputs, out: 2 * out if part is module else None  # noqa: E731
        return torch.nn.modules.module.register_module_forward_hook(hook)
    module.forward = lambda *args, **options: 2 * forward(*args, **options)
    return None


@pytest.mark.parametrize("how", ["hook", "global hook", "patch", "class patch"])
@pytest.mark.parametrize(
    "path",
    ["layers.1", "layers.1.attention_norm", "layers.1.attention.q_norm", "layers.1.mlp_dropout", "norm"],
)
def test_a_module_that_the_user_changed_is_called_with_plain_tensors(path, how, monkeypatch):
    class Twice(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        _active = sequence_parallel = False

        def forward(self, x, *args, **options):
            return 2 * self.inner(1 * x, *args, **options)

    changed, wrapped = (models.build(CONFIG, dtype=torch.float64) for _ in range(2))
    before = wrapped(IDS).logits
    wrapped.set_submodule(path, Twice(wrapped.get_submodule(path)))
    handle = doubling(changed.get_submodule(path), how, monkeypatch)
    try:
        found = changed(IDS).logits
    finally:
        handle and handle.remove()
    assert_exact(found, wrapped(IDS).logits)
    assert not torch.allclose(found, before)


@pytest.mark.parametrize(
    ("leading", "pairs", "interleaved"),
    [((), 3, False), ((2, 3), 1, False), ((2, 1, 3), 3, True), ((2,), 2, True)],
)
@pytest.mark.parametrize("normed", [False, True])
def test_qkv_rope_takes_any_leading_dimensions_and_shared_tables(leading, pairs, interleaved, normed):
    qkv, weights = torch.randn(*leading, 5 * 6, requires_grad=True), torch.randn(2, 6, requires_grad=True)
    angles = torch.randn(*leading[-1:], pairs)

    def results(function):
        options = {"heads": 3, "kv_heads": 1, "norm_weights": tuple(weights) if normed else None, "eps": 0.0}
        out = torch.cat(function(qkv, angles.cos(), angles.sin(), interleaved=interleaved, **options), -2)
        return out, torch.autograd.grad(out.sin().sum(), [qkv, weights][: 1 + normed])

    expected = results(reference_qkv_rope)
    torch.testing.assert_close(results(kernels.qkv_rope), expected)
    with interpreted():
        torch.testing.assert_close(results(kernels.qkv_rope), expected)


def test_qkv_rope_refuses_what_it_can_not_fuse():
    qkv, table, weights = torch.ones(2, 21), torch.ones(2, 2), (torch.ones(7), torch.ones(7))
    with pytest.raises(pc.InputError, match="equal heads"):
        kernels.qkv_rope(qkv, table, table, heads=3, kv_heads=1)
    with pytest.raises(pc.ConfigError, match="even width"):
        kernels.qkv_rope(qkv, table, table, heads=1, kv_heads=1, norm_weights=weights)


def gradients(model):
    model(IDS, targets=IDS).loss_sum.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["native", "fp8"])
@pytest.mark.parametrize("triton", [False, True], ids=["twins", "interpreter"])
def test_no_bit_of_a_gradient_depends_on_whether_an_add_is_fused(backend, triton):
    def build(**options):
        return models.build(
            dataclasses.replace(CONFIG, layers=2), dtype=torch.bfloat16, backend=backend, **options
        )

    wrapped = build()
    wrapped.layers["1"] = checkpoint_wrapper(wrapped.layers["1"], checkpoint_impl=CheckpointImpl.REENTRANT)
    with interpreted() if triton else contextlib.nullcontext():
        expected = gradients(build())
        for model in (build(recompute="full"), wrapped):
            torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


def test_a_branch_may_broadcast_to_the_residual():
    pair = [models.build(CONFIG, dtype=torch.float64) for _ in range(2)]
    pair[0].layers["0"].mlp.register_forward_hook(lambda _module, _inputs, out: out.mean(0, keepdim=True))
    pair[1].layers["0"].mlp.register_forward_hook(lambda _module, _inputs, out: out.mean(0).expand_as(out))
    assert_exact(*map(gradients, pair))
