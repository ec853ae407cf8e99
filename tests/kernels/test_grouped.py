"""The grouped matmuls across many tiles, and compiled for GPUs at the settings of a real layer."""

import re
from itertools import pairwise

import pytest
import torch

from parallel_core import backends, moe
from parallel_kernels import grouped
from parallel_kernels.backend import forced_backend
from tests.kernels.compare import assert_close


@torch.no_grad()
@pytest.mark.parametrize(
    ("counts", "outputs", "inputs"), [([0, 33, 1, 0, 0, 16, 17, 2], 130, 40), ([3, 0], 1160, 130)]
)
def test_runs_and_tiles_may_end_anywhere(device, counts, outputs, inputs):
    backend, total, groups = forced_backend(), sum(counts), len(counts)
    tokens, grad = (
        torch.randn(total + 20, inputs, device=device),
        torch.randn(total + 20, outputs, device=device),
    )
    weight, slots = (
        torch.randn(groups, outputs, inputs, device=device),
        torch.randperm(total + 20, device=device),
    )
    ends, valid, sources = grouped.locate_rows(
        backend, tokens, torch.tensor(counts, device=device), slots[:, None], len(slots)
    )
    assert valid
    tokens[slots >= total] = grad[total:] = torch.nan
    rows, runs = tokens[slots.argsort()].double(), [slice(*pair) for pair in pairwise([0, *ends.tolist()])]

    products = [rows[run] @ matrix.double().t() for run, matrix in zip(runs, weight, strict=True)]
    found = grouped.product(backend, tokens, weight, ends, sources, None, None, False)
    assert_close(found, torch.cat([*products, rows.new_zeros(20, outputs)]))

    expected = weight + torch.stack([grad[run].double().t() @ rows[run] for run in runs])
    into = weight.mT.contiguous().mT
    grouped.outer_product.fill(backend, (into,), grad, tokens, ends, None, sources, into.dtype, True)
    assert_close(into, expected)


@pytest.mark.parametrize(("target", "backend"), [("sm_90", "fp8"), ("sm_80", "native"), ("gfx942", "native")])
def test_a_layer_of_qwen3_compiles_for_tensor_cores(target, backend, tmp_path):
    pytest.importorskip("triton")
    from tests.kernels.test_gpu_targets import TARGETS, WIDE_LOAD, compiling, spilled_bytes

    bias = backend == "native"
    layer = moe.Experts(2048, 768, 128, group=None, bias=bias, device="meta", dtype=torch.float16)
    backends.use(layer, backend)
    for weight in layer.parameters():
        weight.requires_grad_(weight is layer.down_weight)
    x = torch.empty(8192, 2048, dtype=torch.float16, device="meta")
    counts, slots = x.new_empty(128, dtype=torch.int64), x.new_empty(8192, 8, dtype=torch.int32)
    with compiling(target) as compiled:
        out = layer(x, counts, slots=slots, weights=slots.float().requires_grad_())
        out.backward(torch.empty_like(out))
    products = [kernel for kernel in compiled if "grouped" in kernel.name]
    assert len(products) == 4 + bias
    assert any(kernel.name == "_weighted_backward" for kernel in compiled)
    assert target == "gfx942" or not any(spilled_bytes(kernel, tmp_path) for kernel in compiled)
    for kernel in products:
        assert kernel.metadata.shared <= min(TARGETS[target][2], 99 * 1024)  # The least of any Ampere card.
        if target == "gfx942":
            assert "v_mfma" in kernel.asm["amdgcn"]
            continue
        assert re.search(WIDE_LOAD, kernel.asm["ptx"])
        assert ("wgmma" if target == "sm_90" else "mma.sync") in kernel.asm["ptx"]
