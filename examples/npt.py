"""Dynamics of silicon at 1,000 K and 5 GPa. Run it again, also after a kill, and it goes on from its checkpoint."""

from ase import units
from ase.build import bulk

from gpcalc import CheckpointedRun, Dynamics, GPCalculator, show_progress

atoms = bulk("Si", cubic=True).repeat(2)
atoms.rattle(0.1, seed=0)
atoms.calc = GPCalculator("sevennet-0")

dynamics = Dynamics(
    atoms,
    timestep=2 * units.fs,
    ensemble="npt",
    temperature_K=1000,
    pressure_GPa=5,
    damping=30 * units.fs,  # how quickly the thermostat acts; the barostat takes ten times as long
)
show_progress(dynamics)

# The folder holds the checkpoint, a trajectory with every 20th step, and a log.
run = CheckpointedRun(dynamics, "silicon-npt", resume=True, frame_interval=20)
run.run(100)
print(f"{atoms.get_volume() / len(atoms):.2f} Å³ per atom; the trajectory and the log are in silicon-npt/")
