"""Time gpcalc against the makers' calculator on the same cores: whole steps, a step's fixed cost, and start-up."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from statistics import median

from ase import Atoms

from benchmarks import peer
from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.structures import water
from gpcalc import GPCalculator

# The script whose whole run is timed as the start-up. `make_calc` stands for the lines that differ between the two.
FIRST_FORCES = """
from ase.build import bulk
{make_calc}
atoms = bulk("Si", cubic=True)
atoms.calc = calc
atoms.get_forces()
"""
MAKE_PEER_CALC = """
from sevenn.calculator import SevenNetCalculator
calc = SevenNetCalculator("7net-0")
"""
MAKE_OWN_CALC = """
from gpcalc import GPCalculator
calc = GPCalculator()
"""


def compare_steps(python: str, model: str, atoms: Atoms, rounds: int, peer_steps: int, own_steps: int) -> None:
    """Print both times per step. gpcalc takes more steps in a round, so that its rebuilds are counted too."""
    with GPCalculator(model, workers=2) as calc, peer.PeerRun(python, model, atoms) as peer_run:
        own_run = Run(atoms, calc)
        theirs, ours = alternate(rounds, partial(peer_run.time, peer_steps), partial(own_run.time, own_steps))
        report = calc.report()
    print(
        f"{model}, {len(atoms)} atoms: makers {1e3 * median(theirs):.1f} ms, gpcalc {1e3 * median(ours):.1f} ms "
        f"per step ({report.rebuilds} rebuilds in {report.steps} steps): {ratio(theirs, ours)}"
    )


def time_first_forces(python: str, make_calc: str, environment: dict[str, str]) -> float:
    """Return the seconds that a new interpreter takes to compute the forces on eight atoms, and end."""
    script = FIRST_FORCES.format(make_calc=make_calc)
    started = time.perf_counter()
    subprocess.run([python, "-c", script], env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - started


def compare_start(python: str, rounds: int) -> None:
    time_peer = partial(time_first_forces, python, MAKE_PEER_CALC, environment=peer.BEST_MALLOC)
    time_own = partial(time_first_forces, sys.executable, MAKE_OWN_CALC, environment={})
    theirs, ours = alternate(rounds, time_peer, time_own)
    print(f"python to first forces: makers {median(theirs):.1f} s, gpcalc {median(ours):.1f} s: {ratio(theirs, ours)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_argument(parser)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    compare_steps(args.peer, "sevennet-0", water(6), args.rounds, peer_steps=1, own_steps=40)
    compare_steps(args.peer, "sevennet-l3i5", water(4), args.rounds, peer_steps=1, own_steps=40)

    # With two atoms there is hardly anything to compute, so what is left is a step's fixed cost.
    dimer = Atoms("H2", positions=[(0, 0, 0), (0.75, 0, 0)], cell=[12, 12, 12], pbc=True)
    compare_steps(args.peer, "sevennet-0", dimer, args.rounds, peer_steps=10, own_steps=100)

    compare_start(args.peer, rounds=min(args.rounds, 3))


if __name__ == "__main__":
    main()
