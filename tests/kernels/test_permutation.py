"""What `permute` and `combine` do beyond the cases that every kernel has: gaps, skipped slots and any k."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import parallel_kernels as kernels
from parallel_kernels.errors import InputError
from tests.kernels.cases import reference_combine, reference_permute
from tests.kernels.compare import assert_matches, randn


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    tokens=st.integers(0, 9),
    top_k=st.integers(0, 5),
    rows=st.integers(0, 30),
    width=st.sampled_from([1, 24, 768]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_gaps_are_zero_and_slots_out_of_range_are_skipped(device, tokens, top_k, rows, width, dtype):
    slots = (torch.randperm(rows + tokens * top_k) - 3)[: tokens * top_k].view(tokens, top_k).to(device)
    x, y = (randn(count, width, device=device, dtype=dtype) for count in (tokens, rows))
    assert_matches(
        lambda x: kernels.permute(x, slots, rows), lambda x: reference_permute(x, slots, rows), [x]
    )
    assert_matches(
        lambda y, weights: kernels.combine(y, slots, weights),
        lambda y, weights: reference_combine(y, slots, weights),
        [y, randn(tokens, top_k, device=device)],
    )


def test_a_nan_stays_with_its_token(device):
    slots = torch.tensor([[0, -1], [2**40, 2], [-(2**40), 4]], device=device)
    x = torch.tensor([[math.nan], [2.0], [3.0]], device=device, requires_grad=True)
    weights = torch.tensor([[1.0, 1.0], [math.nan, 5.0], [1.0, 1.0]], device=device, requires_grad=True)
    rows = kernels.permute(x, slots, 4)
    out = kernels.combine(rows, slots, weights)
    assert rows[1:, 0].tolist() == [0, 2, 0]
    assert out[1:, 0].tolist() == [10, 0]
    out.backward(torch.tensor([[math.nan], [1.0], [1.0]], device=device))
    assert x.grad[1:, 0].tolist() == [5, 0]
    assert weights.grad.flatten()[1:].tolist() == [0, 0, 2, 0, 0]


def test_sums_are_wider_than_bf16(device):
    rows = torch.tensor([[256.0], *[[1.0]] * 4], dtype=torch.bfloat16, device=device)
    assert kernels.combine(rows, torch.arange(5, device=device)[None]).item() == 260


def test_a_32_bit_slot_reaches_past_32_bits(device):
    rows = torch.empty(2**31 + 16, dtype=torch.bfloat16, device=device).as_strided((3, 16), (2**30, 1))
    rows[2] = 3
    weights = torch.ones(1, 1, device=device, requires_grad=True)
    out = kernels.combine(rows, torch.tensor([[2]], dtype=torch.int32, device=device), weights)
    assert out.tolist() == [[3] * 16]
    assert torch.autograd.grad(out.sum(), weights)[0].item() == 48


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, slots: kernels.permute(x, slots[:2], 6), "3 tokens, slots for 2"),
        (lambda x, slots: kernels.permute(x, slots.float(), 6), "slots has dtype"),
        (lambda x, slots: kernels.permute(x[None], slots, 6), "two dimensions"),
        (lambda x, slots: kernels.combine(x, slots, torch.ones(3)), "weights has shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.ones(3, 4), torch.arange(6).view(3, 2))
