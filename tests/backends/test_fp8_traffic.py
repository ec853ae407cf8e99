"""The launches and bytes of a Llama 3 8B block's forward and backward in FP8, on an H100's routes."""

import pytest
import torch

from parallel_core import backends, comm

pytest.importorskip("triton")

from benchmarks.fp8 import LLAMA_8B, our_blocks
from benchmarks.step_traffic import counting

TOKENS, HIDDEN, QKV, INNER = 8192, 4096, 6144, 14_336
WEIGHTS = HIDDEN * (QKV + HIDDEN + 3 * INNER)
CASTS = ("triton _norm_maxima", "triton _cast_maxima", "triton _scaled_cast", "zero_")


def microbatches(backend):
    """The traffic of a step's first microbatch, and of its second."""
    block, found = our_blocks(LLAMA_8B._replace(layers=1), "meta"), []
    backends.use(block, backend)
    with backends.reuse_weight_casts(block), comm.count_host_syncs() as syncs:
        for _ in range(2):
            block.zero_grad()
            x = torch.empty(1, TOKENS, HIDDEN, device="meta", dtype=torch.bfloat16, requires_grad=True)
            with counting() as traffic:
                block(x).backward(x.detach())
            found.append(traffic)
    assert not syncs
    return found


@pytest.mark.parametrize(("backend", "reads"), [("fp8", 2), ("fp8_rowwise", 2), ("fp8_blockwise", 1)])
def test_each_matrix_is_cast_once_and_no_norm_or_activation_is_written(backend, reads):
    (first, later), (_, bf16) = microbatches(backend), microbatches("native")
    assert later.arithmetic["_scaled_mm"] == 12
    assert [first.launches[name] for name in CASTS] == ([2, 10, 12, 12] if reads == 2 else [2, 0, 12, 0])
    assert [later.launches[name] for name in CASTS] == ([2, 6, 8, 8] if reads == 2 else [2, 0, 8, 0])
    assert (later.launches - bf16.launches).keys() <= set(CASTS)
    gone = {"triton _norm_forward": 2, "triton _activation_forward": 1, "triton _gated_backward": 1}
    assert bf16.launches - later.launches == gone

    # Each cast reads two bytes of each of its inputs, once or twice, and writes one byte in each layout.
    norms = (2 + 6 + 2 * 4) * HIDDEN
    alone = (2 * reads + 2) * (QKV + 3 * HIDDEN)
    gated = (4 * reads + 2) * INNER + (6 * reads + 4) * INNER
    moved, with_weights = (sum(traffic.moved[name] for name in CASTS) for traffic in (later, first))
    scales = 1.015 if reads == 1 else 1.001
    assert 1 <= moved / (TOKENS * (norms + alone + gated)) <= scales
    assert 1 <= (with_weights - moved) / ((2 * reads + 2) * WEIGHTS) <= 1.001
