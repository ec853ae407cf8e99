"""A pytest plugin that gives a test one outcome on all ranks, and ends the run when a rank hangs.

Ranks talk through the launcher's store, so that a test which broke its process groups can still be reported.
A rank that is stuck inside a collective can't be interrupted: its watchdog names it and exits the process.
"""

import faulthandler
import json
import os
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

GRACE = 10  # Seconds that a rank gets to finish once another has failed.


def _connect():
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.PrefixStore("pytest", dist.TCPStore(address, port, timeout=timedelta(hours=1)))


class Ranks:
    def __init__(self, config, rank, world, deadline, on_failure):
        self.config, self.rank, self.world = config, rank, world
        self.deadline, self.on_failure = deadline, on_failure
        self.store = _connect()
        self.phase = 0
        self.running = None
        threading.Thread(target=self._watch, args=(_connect(),), daemon=True).start()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self):
        if self.rank:
            self.config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115

    def share(self, key, value):
        """Rank 0's value."""
        if self.rank == 0:
            self.store.set(f"shared/{key}", value)
        return self.store.get(f"shared/{key}").decode()

    def _start(self, item):
        marker = item.get_closest_marker("deadline")
        self.phase += 1
        self.running = (
            self.phase,
            item.nodeid,
            time.monotonic(),
            marker.args[0] if marker else self.deadline,
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        self._start(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item):
        self._start(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item):
        self._start(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        self.store.set(f"{self.phase}/{self.rank}", json.dumps([report.outcome, report.longreprtext]))
        outcomes = [json.loads(self.store.get(f"{self.phase}/{rank}")) for rank in range(self.world)]
        self.running = None
        if len({outcome for outcome, _ in outcomes}) > 1 or report.failed:
            texts = {}
            for rank, (outcome, text) in enumerate(outcomes):
                if outcome != "passed":
                    texts.setdefault(text, f"rank {rank} {outcome}:\n{text}")
            report.outcome, report.longrepr = "failed", "\n\n".join(texts.values())
            self.on_failure()
        return report

    def _watch(self, store):
        failed_at = {}
        while True:
            time.sleep(0.5)
            running = self.running
            if running is None:
                continue
            phase, test, started, deadline = running
            if time.monotonic() - started < 1:
                continue
            finished = {
                rank: json.loads(store.get(f"{phase}/{rank}"))
                for rank in range(self.world)
                if store.check([f"{phase}/{rank}"])
            }
            failures = {rank: text for rank, (outcome, text) in finished.items() if outcome == "failed"}
            if failures:
                deadline = min(deadline, failed_at.setdefault(phase, time.monotonic()) - started + GRACE)
            if time.monotonic() - started > deadline and len(finished) < self.world:
                self._abort(test, [rank for rank in range(self.world) if rank not in finished], failures)

    def _abort(self, test, stuck, failures):
        self.config.pluginmanager.getplugin("capturemanager").suspend_global_capture()
        if self.rank == stuck[0]:
            for rank, text in failures.items():
                print(f"\nrank {rank} failed:\n{text}", file=sys.stderr)
        if self.rank in stuck:
            time.sleep(0.1 * self.rank)
            print(f"\nFAILED {test}: rank {self.rank} hangs here", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(sys.stderr)
        time.sleep(2)  # The launcher ends every rank when one exits, so let the others report first.
        os._exit(1)
