"""Relax cells with SevenNet-0 in another package, for `benchmarks.batches`. It must not import gpcalc.

It reads a pickle of (package, cells, fmax, most steps) from standard input, and writes one of (seconds, evaluations,
energies, volumes) to standard output. Loading the model and one first relaxation are not timed.
"""

import os
import pickle
import sys
import time

from ase import Atoms

_CELLS_AT_ONCE = 16  # for torch-sim, whose own choice of batches needs a GPU


def with_ase(fmax, steps):
    from ase.filters import FrechetCellFilter
    from ase.optimize import LBFGS
    from sevenn.calculator import SevenNetCalculator

    calc = SevenNetCalculator("sevennet-0", device="cpu")

    def relax(cells):
        evaluations = 0
        energies = []
        for atoms in cells:
            atoms.calc = calc
            optimiser = LBFGS(FrechetCellFilter(atoms), logfile=None)
            optimiser.run(fmax, steps)
            evaluations += optimiser.nsteps + 1
            energies.append(float(atoms.get_potential_energy()))
        return evaluations, energies, [float(atoms.get_volume()) for atoms in cells]

    return relax


def with_torch_sim(fmax, steps):
    import torch_sim
    from sevenn.torchsim import SevenNetModel

    class CountingModel(SevenNetModel):
        evaluations = 0

        def forward(self, state, **keywords):
            self.evaluations += state.n_systems
            return super().forward(state, **keywords)

    model = CountingModel("sevennet-0", device="cpu")

    def relax(cells):
        model.evaluations = 0
        atoms_at_once = _CELLS_AT_ONCE * max(map(len, cells)) // 2
        state = torch_sim.optimize(
            cells,
            model,
            optimizer=torch_sim.Optimizer.lbfgs,
            cell_filter=torch_sim.CellFilter.frechet,
            convergence_fn=torch_sim.generate_force_convergence_fn(fmax, include_cell_forces=True),
            max_steps=steps,
            autobatcher=torch_sim.InFlightAutoBatcher(
                model, memory_scales_with="n_atoms", max_memory_scaler=atoms_at_once
            ),
        )
        return model.evaluations, state.energy.tolist(), state.volume.abs().tolist()

    return relax


def main():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what the packages print must not mix with the answer
    package, arrays, fmax, steps = pickle.load(sys.stdin.buffer)
    cells = [Atoms(numbers, positions, cell=cell, pbc=True) for numbers, positions, cell in arrays]
    relax = (with_ase if package == "sevenn" else with_torch_sim)(fmax, steps)
    relax([cells[0].copy()])
    started = time.perf_counter()
    found = relax(cells)
    pickle.dump((time.perf_counter() - started, *found), answers)
    answers.flush()


if __name__ == "__main__":
    main()
