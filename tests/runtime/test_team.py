import os
import signal
import threading
import time

import pytest

from gpcalc.runtime.meter import Meter
from gpcalc.runtime.team import Team


def test_a_failing_piece_stops_the_others():
    begun = []

    def work(piece):
        begun.append(1 / piece)
        time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        Team(3, Meter()).run(work, range(500))
    assert len(begun) < 400


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("rows", [range(0), range(5, 6), range(13, 5000)])
def test_runs_cover_the_rows_once(threads, rows):
    runs = Team(threads, Meter()).split(rows, grain=12, longest=768)
    assert [row for run in runs for row in run] == list(rows) and all(len(run) <= 768 for run in runs)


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

    with pytest.raises(KeyboardInterrupt):
        Team(2, Meter()).run(work, range(2))
    assert finished
