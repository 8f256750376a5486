"""The `gpcalc` command. `main` parses the command line and runs one of the commands.

Each command is a module with `add_arguments` and `execute`:

- `evaluate` (which is `gpcalc run`), `relax`, `md`, `lammps`, `train`, `distil`, `plot`, `bench`, `models` and `doctor`

They share:

- `options`: the options of the calculator, the input and the output
- `structures`: reads the input through `gpcalc.formats`, and says what was read
- `labels`: keeps the results that a file came with apart from the model's
- `masses`: repartitions those of hydrogen
- `writing`: writes structures in the format that a file's name implies

`evaluate` and `relax` also have:

- `batch`: takes many frames through the calculator, and writes the outputs
- `spool`: holds the frames that have been read until their turn comes
- `journal`: the results so far, from which a killed command goes on
- `table`: the table of all structures
- `comparison`: the model's errors against the files' labels, for `evaluate`
- `relax_one`: relaxes a single structure with ASE's optimisers

`models` also has the folder `check`, which compares a model with its makers' calculator.

`md` also has:

- `starting`: the atoms and options of a new run or of a stored one
- `other_run`: the last state and the model of a run that a new one starts from
- `supercell`: repeats the input
- `resuming`: checks the structure file that a resume names
- `velocities`: those that a new run starts with
- `ensembles`: checks the options, and makes `Dynamics` of them
- `ase_integrators`: makes ASE's integrator and its ramps, for a run that cannot use `Dynamics`
"""
