"""The row-wise kernels touch each byte about once."""

import pytest

pytest.importorskip("triton")

from benchmarks.kernel_traffic import NOT_ROW_WISE, TARGET, ratios
from tests.kernels.cases import CASES


@pytest.mark.parametrize("case", [c for c in CASES if c.name not in NOT_ROW_WISE], ids=lambda case: case.name)
def test_bytes_moved_are_near_the_least_possible(case):
    for ratio in ratios(case, 256):
        assert 1 <= ratio <= TARGET
