"""Dynamics that survive a kill: a run directory with a checkpoint, a trajectory and a log.

- `run`: `CheckpointedRun`, the public class. Start here.
- `loop`: makes the steps, and saves the last whole one however the run ends
- `directory`: one job's hold on a run directory; it keeps the three files consistent with each other
- `checkpoint`: the state between two steps, and its file
- `outputs`: appends to the trajectory and the log, and cuts them back to a checkpoint
- `log`: the columns of the log, and the numbers in a row
- `system`: the constraints, charge, spin and model, which a checkpoint keeps for a new run to start from
- `damage`: checksums that notice a changed trajectory or log
- `integrators`: which integrators can be resumed, and their state as plain data
- `records`: reads what a run has recorded, and has the public `diffusion_coefficients`
- `table`: reads a log, also one that a spreadsheet has saved
- `diffusion`: a diffusion coefficient and its error, from mean squared displacements
- `green_kubo`: the public `thermal_conductivity`, and the heat flux as a table
- `conductivity`: a thermal conductivity and its error, from samples of the heat flux
- `physics`: the density, the conserved energy, the drift of the centre of mass, and checks of the integrator
- `ase_private`: everything that depends on ASE's internals
"""
