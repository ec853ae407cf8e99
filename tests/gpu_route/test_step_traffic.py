"""The bytes that a step moves outside matmuls and attention, on an H100's routes."""

import pytest
import torch
import torch.nn.functional as F

import parallel_kernels as kernels

pytest.importorskip("triton")

from benchmarks.step_traffic import counting


def test_the_counter_agrees_with_a_count_by_hand():
    x, table = (torch.empty(rows, 64, dtype=torch.bfloat16, device="meta") for rows in (8, 1000))
    ids = torch.empty(8, dtype=torch.int64, device="meta")
    with counting() as traffic:
        x[:, :16].add_(x[0, :16].expand(8, 16))
        torch.empty_like(x).copy_(x.t().t())
        F.embedding(ids, table) @ table.T
        kernels.swiglu(x, x)
        torch.ones(9).sum()  # This is the host's.
    assert traffic.moved == {
        "add_": 2 * (2 * 8 * 16 + 16),
        "copy_": 2 * x.nbytes,
        "embedding": ids.nbytes + 2 * x.nbytes,
        "triton _activation_forward": 3 * x.nbytes,
    }
    assert (traffic.launches.total(), traffic.arithmetic) == (4, {"mm": 1})
