"""The row-wise gradient of an embedding."""

from collections import Counter
from unittest import mock

import pytest
import torch

from parallel_kernels.backend import forced_backend
from parallel_kernels.embedding import embedding_gradient

ROWS, PADDING = 12, 3


def added(table, grad, ids, overwrite=False):
    embedding_gradient.fill(forced_backend(), (table,), grad, ids, len(table), PADDING, overwrite)
    return table


def exact(table, grad, ids):
    counted = (ids >= 0) & (ids < len(table)) & (ids != PADDING)
    return table.double().index_add(0, ids[counted], grad[counted].double())


# How often each id comes, from -1 up. Runs begin and end on the edges of the 64-token spans, and beside them.
@pytest.mark.parametrize(
    ("counts", "width", "dtype", "overwrite"),
    [
        ([0, 64, 1, 129, 70, 0, 56], 5, torch.float32, False),
        ([66, 1, 0, 190, 2, 0, 0, 0, 0, 0, 0, 0, 3, 65], 8, torch.bfloat16, False),
        ([1, 2, 0, 1, 1, 5], 1030, torch.float32, True),
        ([0], 8, torch.float32, True),
    ],
)
def test_each_row_gets_its_tokens_sum_rounded_once(device, counts, width, dtype, overwrite):
    ids = torch.arange(-1, len(counts) - 1).repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids))].to(device)
    # Sums of these are exact in fp32, and not in bf16. The gradient and the table both have strides.
    grad = (2.0 ** torch.randint(-6, 6, (len(ids), 2 * width))).to(device, torch.bfloat16)[:, :width]
    grad[(ids < 0) | (ids == PADDING)] = torch.nan
    table = torch.randint(9, (width, ROWS)).to(device, dtype).t()
    table = table if dtype == torch.bfloat16 else table.contiguous()
    expected = exact(table * (not overwrite), grad, ids).to(dtype)
    assert torch.equal(added(table.fill_(torch.nan) if overwrite else table, grad, ids, overwrite), expected)


def test_no_program_is_serial_over_a_frequent_token():
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpreterBuilder

    from tests.kernels.interpreter import interpreted

    ids, grad = torch.arange(512).clamp(min=255) - 255, torch.ones(512, 8)
    load, loads = InterpreterBuilder.create_masked_load, Counter()

    def counting(builder, pointers, *args):
        if pointers.data.shape[-1] == grad.shape[1]:
            loads[len(launches), builder.grid_idx] += 1
        return load(builder, pointers, *args)

    with interpreted() as launches, mock.patch.object(InterpreterBuilder, "create_masked_load", counting):
        table = added(torch.zeros(257, 8), grad, ids)
    assert torch.equal(table.double(), exact(0 * table, grad, ids))
    # Of the 256 tokens of id 0: its own span four at a time, the sums of three more spans, and the table's row.
    assert max(loads.values()) == 64 // 4 + 1 + 1
