"""At a job's time limit a peer may die first. The driver's own SIGTERM then comes while it deals with that error."""

import itertools
import signal
import sys

import pytest

from gpcalc import CheckpointedRun, WorkerError
from gpcalc.pool.jobs.advance import Journey
from gpcalc.runs.checkpoint import Checkpoint
from tests.dynamics.systems import dynamics, fluid
from tests.runs.test_run import make
from tests.toy_models import Toy

pytestmark = pytest.mark.slow

_ON_THE_WAY_OUT = ("runs/loop.py", "dynamics/dynamics.py", "runtime/signals.py", "contextlib.py")


class Loss:
    """Calling it raises a WorkerError. SIGTERM follows so many lines later, as long as gpcalc's handler is in place."""

    def __init__(self, lines):
        self.lines = lines

    def __call__(self):
        frame = sys._getframe()
        while frame := frame.f_back:
            frame.f_trace = self._trace
        sys.settrace(self._trace)
        raise WorkerError("a task is lost")

    def _trace(self, frame, event, _):
        is_handled = callable(signal.getsignal(signal.SIGTERM))
        if event == "line" and is_handled and frame.f_code.co_filename.endswith(_ON_THE_WAY_OUT):
            self.lines -= 1
            if self.lines == 0:
                signal.raise_signal(signal.SIGTERM)
        return self._trace


def assert_saves_step_3_wherever_the_signal_lands(folder, make_dynamics):
    for lines in itertools.count(1):
        loss = Loss(lines)
        md = make_dynamics(loss)
        try:
            with pytest.raises((SystemExit, WorkerError)):
                CheckpointedRun(md, folder / str(lines), frame_interval=0, log_interval=0).run(5)
        finally:
            sys.settrace(None)
        stored = Checkpoint.load(folder / str(lines))
        assert stored.header["step"] == md.nsteps == 3 and stored.atoms() == md.atoms, f"after {lines} lines"
        if loss.lines > 0:
            break
    assert lines > 10


def test_on_the_ranks(tmp_path, pooled, monkeypatch):
    go = Journey.run

    def make_dynamics(loss):
        def fail_after_step_3(journey, last_step, *rest):
            go(journey, min(last_step, 3), *rest)
            if last_step > 3:
                loss()

        monkeypatch.setattr(Journey, "run", fail_after_step_3)
        return dynamics(fluid(pooled(Toy, workers=1, dtype="float64"), counts=(3, 2, 2)), "langevin")

    assert_saves_step_3_wherever_the_signal_lands(tmp_path, make_dynamics)


def test_with_one_of_ases_integrators(tmp_path):
    def make_dynamics(loss):
        md = make()
        md.attach(loss, interval=-4)
        return md

    assert_saves_step_3_wherever_the_signal_lands(tmp_path, make_dynamics)
