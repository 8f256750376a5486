"""Find the barrier for a vacancy's hop in copper, with a nudged elastic band whose images share one set of ranks."""

from ase.build import bulk
from ase.mep import NEB
from ase.optimize import FIRE

from gpcalc import GPCalculator

calc = GPCalculator("sevennet-0", workers=1)

# Take an atom out of the crystal. In the last image, one of its neighbours has hopped into its place.
crystal = bulk("Cu", cubic=True).repeat(2)
vacancy = crystal.pop(0).position
images = [crystal.copy() for _ in range(5)]
images[-1].positions[0] = vacancy

# ASE wants a calculator for each image. `share` makes one that has its own results, but starts no more processes.
for image in images:
    image.calc = calc.share()

# Relax the two ends, and then the path between them.
for end in (images[0], images[-1]):
    FIRE(end, logfile=None).run(fmax=0.05)
band = NEB(images, climb=True, method="improvedtangent")
band.interpolate()
FIRE(band, logfile=None).run(fmax=0.05, steps=100)

energies = [image.get_potential_energy() for image in images]
print(f"barrier: {max(energies) - energies[0]:.2f} eV")
