"""The overlap and FP8 scripts at their smallest size."""

import importlib.util

import pytest


def test_fp8(command_line):
    from benchmarks import fp8

    results = command_line("--quick")
    fp8.main()
    blocks, cast = ([row.get("ms", 0) > 0 for row in case["rows"]] for case in results()["cases"])
    assert blocks == [True] * 4 + [importlib.util.find_spec("torchao") is not None] * 2
    assert cast == [True] * 3


def test_the_block_that_torchao_gets_computes_what_ours_does():
    import torch

    from benchmarks import fp8

    (ours,), x = fp8.our_blocks(fp8.SMALL, "cpu").float(), torch.randn(1, fp8.SMALL.tokens, fp8.SMALL.hidden)
    torch.testing.assert_close(fp8.TorchBlock(ours, fp8.SMALL)(x), ours(x))


@pytest.mark.world(2)
@pytest.mark.lenient
def test_overlap(command_line, mesh):
    from benchmarks import overlap

    results = command_line("--quick")
    overlap.main()
    if mesh.world.rank == 0:
        assert [row["ms"] > 0 for case in results()["cases"] for row in case["rows"]] == [True] * 12
