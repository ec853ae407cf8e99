"""The router's kernels against a ranking in Python, and compiled for GPUs."""

import math
import re

import pytest
import torch

from parallel_kernels.routing import route, sort_choices
from tests.kernels.cases import reference_route
from tests.kernels.compare import assert_close

OPTIONS = [
    {"top_k": 1, "renormalize": False},
    {"top_k": 3, "renormalize": False, "sigmoid": True, "forced": True, "scale": 2.5},
    {"top_k": 5, "groups": 4, "top_groups": 2, "padding_mask": True, "scale": 2.5},
    {"top_k": 2, "groups": 12, "top_groups": 3, "bias": True},
    {
        "top_k": 4,
        "groups": 3,
        "top_groups": 2,
        "sigmoid": True,
        "bias": True,
        "forced": True,
        "padding_mask": True,
    },
]


def with_tensors(options, tokens, experts, device):
    index = torch.arange(tokens, device=device)
    forced = (index[:, None] + torch.arange(options["top_k"], device=device)) % experts
    tensors = {
        "bias": torch.arange(experts, device=device) % 2 / 7,
        "padding_mask": index % 5 != 1,
        "forced": forced.where(index[:, None] % 3 == 0, -1),
    }
    return options | {name: x for name, x in tensors.items() if name in options}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_option_ranks_as_python_does_and_the_first_of_a_tie_wins(device, options):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4, generator=generator)
    logits = values[torch.randint(4, (70, 12), generator=generator)].to(device).requires_grad_()
    options, exact = with_tensors(options, 70, 12, device), logits.detach().double().requires_grad_()
    (weights, ids), (expected, expected_ids) = route(logits, **options), reference_route(exact, **options)
    assert torch.equal(ids, expected_ids)
    grad = torch.randn(weights.shape, generator=generator).to(device)
    assert_close(weights, expected)
    assert_close(
        *torch.autograd.grad(weights, logits, grad), *torch.autograd.grad(expected, exact, grad.double())
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_logits_that_are_not_finite_still_give_different_experts(device, groups):
    logits = torch.tensor([[math.nan] * 6, [-math.inf] * 6, [0, 1, math.nan, 2, 0, 0]], device=device)
    weights, ids = route(logits, 2, groups=groups)
    assert ids.tolist() == [[0, 1], [0, 1], [2, 3 if groups == 1 else 1]]
    assert weights.isnan().all()


@pytest.mark.parametrize(
    ("shape", "bins"), [((131, 3), 7), ((40, 8), 64), ((1, 1), 1), ((5, 2), 0), ((0, 2), 3)]
)
def test_choices_are_sorted_stably_and_strays_left_out(device, shape, bins):
    ids = torch.randint(-2, bins + 2, shape, generator=torch.Generator().manual_seed(0))
    flat = ids.flatten().tolist()
    order = sorted((i for i, key in enumerate(flat) if 0 <= key < bins), key=flat.__getitem__)
    slots, counts = sort_choices(ids.to(device), bins)
    assert slots.flatten().tolist() == [order.index(i) if i in order else -1 for i in range(len(flat))]
    assert counts.tolist() == [flat.count(key) for key in range(bins)]


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "sm_100", "gfx942"])
def test_deepseeks_routing_and_the_sort_compile(target, tmp_path):
    targets = pytest.importorskip("tests.kernels.test_gpu_targets")
    options = with_tensors(OPTIONS[-1] | {"top_k": 8, "groups": 8, "top_groups": 4}, 8192, 256, "meta")
    with targets.compiling(target) as compiled:
        weights, ids = route(torch.empty(8192, 256, device="meta", requires_grad=True), **options)
        weights.sum().backward()
        sort_choices(ids, 256)
    assert len(compiled) == 4
    for kernel in compiled if target == "sm_90" else ():
        assert targets.spilled_bytes(kernel, tmp_path) == 0, kernel.name
        assert not re.search(r"\b(atom|red)\.global", kernel.asm["ptx"]), kernel.name
