"""A new kind of request needs a function on each side and one row in the ranks' table, and nothing else."""

import os
import signal
from dataclasses import dataclass

import pytest

from gpcalc import GPCalculator, GPCalcWarning, InputError
from gpcalc.pool.jobs import rebuild
from gpcalc.rank import jobs
from gpcalc.rank.refusal import Refusal
from tests.helpers import copper, pids
from tests.toy_models import Toy


@dataclass
class Count:
    number: int


def count_on_a_rank(state, request):
    if request.number < 1:
        raise Refusal(InputError("no such element"))
    subdomain = state.evaluator.subdomain
    return int((subdomain.numbers[: subdomain.plan.owned] == request.number).sum())


class AddsAJob(Toy):
    """Loading it on a rank adds the row to that rank's table."""

    def __setstate__(self, state):
        super().__setstate__(state)
        jobs.JOBS[Count] = count_on_a_rank


def count(calc, number):
    def attempt(client):
        rebuild.run(client, calc._evaluation.layout)
        replies = client.ask([Count(number)] * len(client.pool.ranks), timed=False)
        return sum(reply.body for reply in replies)

    return calc._engine.run(attempt)


def test_a_new_job_gets_refusals_and_recovery_for_nothing():
    atoms = copper(2)
    atoms.numbers[:5] = 47
    with GPCalculator(AddsAJob(), workers=1, threads=1) as calc:
        calc.get_forces(atoms)
        (pid,) = pids(calc)
        assert count(calc, 47) == 5
        with pytest.raises(InputError, match="no such element"):
            count(calc, 0)
        assert pids(calc) == [pid]

        os.kill(pid, signal.SIGKILL)
        with pytest.warns(GPCalcWarning, match="killed by SIGKILL"):
            assert count(calc, 29) == 27
