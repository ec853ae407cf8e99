"""The overlap and FP8 scripts at their smallest size."""

import pytest


def test_fp8(command_line):
    from benchmarks import fp8

    results = command_line("--quick")
    fp8.main()
    assert [[row["ms"] > 0 for row in case["rows"]] for case in results()["cases"]] == [
        [1, 1],
        [1, 1],
        [1, 1, 1],
    ]


@pytest.mark.world(2)
@pytest.mark.lenient
def test_overlap(command_line, mesh):
    from benchmarks import overlap

    results = command_line("--quick")
    overlap.main()
    if mesh.world.rank == 0:
        assert [row["ms"] > 0 for case in results()["cases"] for row in case["rows"]] == [True] * 8
