"""Relax graphite's atoms and its cell.

Its layers are held together by dispersion. The model was trained on the PBE functional, which lacks that, so the D3
correction for PBE is added.
"""

from ase.filters import FrechetCellFilter
from ase.lattice.hexagonal import Graphite
from ase.optimize import LBFGS
from threadpoolctl import threadpool_limits

from gpcalc import GPCalculator, show_progress

atoms = Graphite("C", latticeconstant={"a": 2.5, "c": 7.0})
atoms.calc = GPCalculator("sevennet-0", workers=1, dispersion="pbe")

# The filter lets the optimiser change the cell too. Its tiny matrix products would wake BLAS's threads, which then
# compete with the ranks for the cores, so BLAS is held to one thread.
with threadpool_limits(1, user_api="blas"):
    optimiser = LBFGS(FrechetCellFilter(atoms), logfile=None)
    show_progress(optimiser)
    optimiser.run(fmax=0.005, steps=200)

a, _, c = atoms.cell.lengths()
print(f"a = {a:.3f} Å, c = {c:.3f} Å")
