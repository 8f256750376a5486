"""Make a calculator the potential of LAMMPS, through the `fix external` of its stock Python package.

- `session`: `attach_lammps`, and what happens before and after each of LAMMPS's commands
- `potential`: the fix, whose callback gives LAMMPS the calculator's results, or stops it
- `pair_style`: the pair style that stands in for the model, and those that an input has for other potentials
- `rules`: what is refused, because LAMMPS would compute it without the model
- `inventory`: asks LAMMPS which fixes, computes and styles it has
- `script`: follows an input's `if`, `jump` and `include`, so that every command passes through the session
- `syntax`: the lines and words of an input
- `library`: starts LAMMPS for the command line

Only `library` imports the package `lammps`, and only when it is called.
"""
