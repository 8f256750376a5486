import os
import signal
import threading
import time

import numpy as np
import pytest

from gpcalc.runtime.meter import Meter
from gpcalc.runtime.team import Team


def test_parcels_are_committed_in_order_whatever_the_timing():
    team, committed = Team(4, Meter()), []
    delays = np.random.default_rng(0).exponential(0.002, 100)

    def work(_, piece, parcel):
        parcel("label", 1)
        parcel.array("label")[0] = piece
        time.sleep(delays[piece])

    team.run_and_commit(work, lambda parcel: committed.append(parcel.array("label")[0]), range(100))
    assert committed == list(range(100))


def test_a_failing_piece_does_not_leave_threads_waiting():
    with pytest.raises(ZeroDivisionError):
        Team(3, Meter()).run_and_commit(lambda _, piece, __: 1 / piece, lambda _: None, range(50))


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("rows", [range(0), range(5, 6), range(13, 5000)])
def test_runs_cover_the_rows_once(threads, rows):
    runs = Team(threads, Meter()).split(rows, grain=12, longest=768)
    assert [row for run in runs for row in run] == list(rows) and all(len(run) <= 768 for run in runs)


@pytest.mark.parametrize("failing", [0, 1, 5])
def test_what_a_failed_pass_left_in_its_parcels_is_never_committed(failing):
    team, committed = Team(2, Meter()), []

    def work(_, piece, parcel):
        parcel("sum", 1)
        parcel.array("sum")[0] += 1
        if piece == "fail":
            raise KeyboardInterrupt

    def commit(parcel):
        committed.append(int(parcel.array("sum")[0]))
        parcel.array("sum")[0] = 0

    with pytest.raises(KeyboardInterrupt):
        team.run_and_commit(work, commit, [*range(failing), "fail", *range(9)])
    committed.clear()
    team.run_and_commit(work, commit, range(10))
    assert committed == [1] * 10


def test_helpers_are_done_when_ctrl_c_comes_through():
    helper_began, finished = threading.Event(), []

    def work(*_):
        if threading.current_thread() is threading.main_thread():
            helper_began.wait()
            return
        helper_began.set()
        for _ in range(2):  # by now the main thread only waits
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        finished.append(True)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Team(2, Meter()).run(work, range(2))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert finished
