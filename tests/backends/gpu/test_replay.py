"""Which launches of a replay become CUDA graphs. test_cuda.py has real ones."""

from functools import partial
from types import SimpleNamespace

import pytest

from gpcalc.backends.gpu import replay
from gpcalc.backends.gpu.sweeps import NeedsHost


def queue_and_log(monkeypatch, capture):
    """Of 25 launches, numbers 10 and 13 need the host."""
    log = []
    launches = [partial(log.append, number) for number in range(25)]
    for number in (10, 13):
        launches[number] = NeedsHost(launches[number])
    monkeypatch.setattr(replay, "_capturer", lambda: SimpleNamespace(capture=capture))
    queue = replay._as_graphs(launches)
    for launch in queue:
        launch()
    return queue, log


def test_graphs_lie_between_the_launches_that_need_the_host(monkeypatch):
    captured = []

    def capture(launches):
        captured.append([launch.args[0] for launch in launches])
        return SimpleNamespace(replay=lambda: [launch() for launch in launches])

    queue, log = queue_and_log(monkeypatch, capture)
    assert captured == [list(range(10)), list(range(14, 25))]
    assert len(queue) == 6 and log == list(range(25))


def test_a_failed_capture_warns_and_loses_no_launch(monkeypatch):
    def capture(launches):
        raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.warns(UserWarning, match="cannot be captured as a CUDA graph.*not permitted"):
        _, log = queue_and_log(monkeypatch, capture)
    assert log == list(range(25))
