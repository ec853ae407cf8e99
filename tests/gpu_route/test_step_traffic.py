"""The bytes that a step moves outside matmuls and attention, on an H100's routes."""

import pytest
import torch
import torch.nn.functional as F

import parallel_kernels as kernels

pytest.importorskip("triton")

from benchmarks.step_traffic import LLAMA_1B, counting, step_traffic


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


@pytest.mark.parametrize("packed", [False, True])
def test_llama_1b_moves_at_most_40_gb_in_forward_and_backward(packed):
    traffic = step_traffic(LLAMA_1B, packed=packed)
    assert traffic.moved.total() <= 40e9
    # Nothing clears, scales or adds the gradient of the tied table. `add` is the residual stream's.
    table_bytes = 4 * LLAMA_1B.vocab_size * LLAMA_1B.hidden
    others = {name: size for name, size in traffic.moved.items() if "triton" not in name and name != "add"}
    assert sum(others.values()) < table_bytes / 4, others
    matmuls = sum(count for name, count in traffic.arithmetic.items() if "attention" not in name)
    assert matmuls == 3 * (4 * LLAMA_1B.layers + 1)
