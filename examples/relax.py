"""Relax graphite's atoms and cell. Its layers are held together by dispersion, which PBE lacks, so D3 is added."""

from ase.filters import FrechetCellFilter
from ase.lattice.hexagonal import Graphite
from ase.optimize import LBFGS
from threadpoolctl import threadpool_limits

from gpcalc import GPCalculator, show_progress

atoms = Graphite("C", latticeconstant={"a": 2.5, "c": 7.0})
atoms.calc = GPCalculator("sevennet-0", workers=1, dispersion="pbe")

with threadpool_limits(1, user_api="blas"):  # the filter's tiny matrices would wake threads on the ranks' cores
    show_progress(LBFGS(FrechetCellFilter(atoms), logfile=None)).run(fmax=0.005, steps=200)
a, _, c = atoms.cell.lengths()
print(f"a = {a:.3f} Å, c = {c:.3f} Å")
