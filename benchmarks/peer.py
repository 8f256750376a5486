"""Another calculator, run in its own environment and timed on request."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

# glibc then keeps freed memory, which makes the makers' code up to three times faster.
BEST_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
CHECKOUT = Path(__file__).parents[1]


def add_argument(parser, required=True):
    parser.add_argument("--peer", required=required, help="the python of an environment with sevenn==0.13.0")


class PeerRun:
    """Like `dynamics.Run`, in another process."""

    def __init__(self, python, model, atoms, warm_up=2, package="sevenn", cores=None):
        lean = package.endswith("checkpointing")  # its memory is compared too, which that setting would raise
        environment = ({} if lean else BEST_MALLOC) | ({"OMP_NUM_THREADS": str(cores)} if cores else {})
        if package == "symmetrix":  # it asks for this
            environment |= {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}
        command = [python, "-W", "ignore", "-m", "benchmarks.peer"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=CHECKOUT, env=os.environ | environment, **pipes)
        self.first_forces = self._ask((package, str(model), atoms.todict(), warm_up))

    def _ask(self, request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def time(self, steps):
        return self._ask(steps)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def _calculator(package, model):
    if package == "sevenn":
        from sevenn.calculator import SevenNetCalculator

        return SevenNetCalculator(model, device="cpu")
    if package == "mace":
        from mace.calculators import MACECalculator

        return MACECalculator(model, device="cpu", default_dtype="float32")
    if package == "symmetrix":
        from symmetrix import Symmetrix

        return Symmetrix(model, dtype="float32")
    if package.startswith("fairchem"):
        from tests.models.uma.seeded import makers_calculator

        lean = package.endswith("checkpointing")
        fast = {"merge_mole": not lean, "compile": package.endswith("compiled")}
        return makers_calculator(model, "omat", "float32", activation_checkpointing=lean, **fast)
    from nequix.calculator import NequixCalculator

    return NequixCalculator(model_path=model, backend="jax", use_kernel=False)


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native code prints too
    from ase import Atoms

    from benchmarks.dynamics import Run

    package, model, atoms, warm_up = pickle.load(sys.stdin.buffer)
    atoms, calc = Atoms.fromdict(atoms), _calculator(package, model)
    answer = calc.get_forces(atoms).tolist()
    run = Run(atoms, calc, warm_up - 1)
    while True:
        pickle.dump(answer, replies)
        replies.flush()
        answer = run.time(pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
