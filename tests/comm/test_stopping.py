import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

import parallel_core as pc
from parallel_core import comm


@pytest.mark.world(1, 3)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_stops_all_at_the_second_call_after_it(mesh, number):
    before, answers = signal.getsignal(number), []
    with pc.StopSignal(mesh, signals=[number]) as stop, comm.count_host_syncs() as syncs:
        for step in range(6):
            if step == 2 and mesh.world.rank == mesh.world.size - 1:
                signal.raise_signal(number)
            answers.append(stop.requested())
    assert answers == [False] * 3 + [True] * 3
    assert (stop.reason, syncs, signal.getsignal(number)) == (number.name, [], before)


@pytest.mark.world(1, 2)
def test_the_earliest_deadline_stops_all_ranks(mesh):
    hour = timedelta(hours=1)
    for past, far in [(0, 3600), (-hour, hour), (datetime.now(UTC), datetime.now() + hour)]:
        with pc.StopSignal(mesh, deadline=far if mesh.world.rank else past) as stop:
            assert [stop.requested(), stop.requested(), stop.reason] == [False, True, "deadline"]
        with pc.StopSignal(mesh, deadline=far) as stop:
            assert [stop.requested(), stop.requested(), stop.reason] == [False, False, None]


@pytest.mark.world(2)
@pytest.mark.lenient
def test_a_call_does_not_wait_for_the_other_ranks_to_make_it(mesh, shared_path):
    with pc.StopSignal(mesh) as stop:
        for step in range(3):
            mark, end = shared_path / str(step), time.monotonic() + 20
            while mesh.world.rank and not mark.exists():
                assert time.monotonic() < end, "rank 0 is still in its call"
                time.sleep(0.01)
            assert not stop.requested()
            mark.touch()


def test_two_listeners_both_hear_and_may_close_in_any_order():
    before = signal.getsignal(signal.SIGTERM)
    first, second = pc.StopSignal(None), pc.StopSignal(None)
    signal.raise_signal(signal.SIGTERM)
    assert [stop.requested() for stop in (first, second) * 2] == [False, False, True, True]
    first.close()
    assert signal.getsignal(signal.SIGTERM) != before
    second.close()
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_handler_that_is_set_later_does_not_keep_the_signal_from_the_listeners():
    before, calls = signal.getsignal(signal.SIGTERM), []
    try:
        with pc.StopSignal(None) as first, pc.StopSignal(None) as second:
            signal.signal(signal.SIGTERM, lambda *_: calls.append("own"))
            with pytest.warns(UserWarning, match="set for SIGTERM after the StopSignal"):
                assert [first.requested(), second.requested()] == [False, False]
            signal.raise_signal(signal.SIGTERM)
            assert [stop.requested() for stop in (first, second) * 2] == [False, False, True, True]
        assert not calls
        signal.raise_signal(signal.SIGTERM)
        assert calls == ["own"]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_signal_in_an_epochs_last_step_is_reported_once_by_the_next_listener():
    with pc.StopSignal(None) as stop:
        signal.raise_signal(signal.SIGTERM)
        assert not stop.requested()
    for expected in ([False, True], [False, False]):
        with pc.StopSignal(None) as stop:
            assert [stop.requested(), stop.requested()] == expected


def test_a_new_listener_at_each_step_is_refused():
    with ExitStack() as stack, pytest.raises(pc.ConfigError, match="make one before the loop"):
        [stack.enter_context(pc.StopSignal(None)).requested() for _ in range(40)]


def test_a_forked_child_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    running = context.Event()
    with pc.StopSignal(None):
        child = context.Process(target=lambda: (running.set(), [time.sleep(0.1) for _ in range(200)]))
        child.start()
    running.wait(20)
    os.kill(child.pid, signal.SIGTERM)
    child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"signals": signals}
            for signals in (signal.SIGTERM, "SIGTERM", [signal.SIGTERM, signal.SIGKILL], [999])
        ),
        *({"deadline": deadline} for deadline in (1.8e9, float("nan"), "1:00:00", True)),
    ],
)
def test_bad_options_are_refused_before_any_handler_is_set(options):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(pc.ConfigError, match=f"{next(iter(options))} is"):
        pc.StopSignal(None, **options)
    assert signal.getsignal(signal.SIGTERM) == before


def test_another_thread_may_have_only_a_deadline_and_a_closed_listener_says_so():
    with ThreadPoolExecutor() as pool:
        with pytest.raises(pc.ConfigError, match="main thread"):
            pool.submit(pc.StopSignal, None).result()
        stop = pool.submit(pc.StopSignal, None, signals=(), deadline=60).result()
    stop.close()
    with pytest.raises(pc.ConfigError, match="closed"):
        stop.requested()
