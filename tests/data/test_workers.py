import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.harness.launch import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs to know a signal's sender")


@contextmanager
def running(*arguments):
    """The program, in a process group of its own. Its workers share its output, which so ends only when they do."""
    command = [sys.executable, ROOT / "tests/data/signalled.py", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "running\n"
            yield job
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            raise


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_outlive_signals_to_the_whole_job_and_end_with_their_rank(method):
    with running(method, "yes") as job:
        os.killpg(job.pid, signal.SIGTERM)
        os.killpg(job.pid, signal.SIGUSR1)
        os.killpg(job.pid, signal.SIGHUP)
        assert job.communicate("\n", timeout=30)[0] == f"{list(range(1, 9))} False True\n"
    assert job.returncode == 0


def test_workers_end_with_a_rank_that_dies_of_the_signal():
    with running("fork", "no") as job:
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate(timeout=30)
    assert job.returncode == -signal.SIGTERM
