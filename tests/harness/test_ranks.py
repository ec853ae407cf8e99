"""The harness itself: one rank's failure or hang must fail the test on all."""

from tests.harness.launch import torchrun


def test_a_failure_or_a_hang_on_one_rank_is_reported_by_rank():
    run = torchrun(2, "-m", "pytest", "-v", "tests/harness/misbehaving.py", timeout=120)
    assert run.returncode != 0
    assert "test_one_rank_fails FAILED" in run.stdout
    assert "test_the_next_one_still_runs PASSED" in run.stdout
    assert "test_one_rank_hangs: rank 1 hangs here" in run.stdout
    assert "rank 0 hangs" not in run.stdout
