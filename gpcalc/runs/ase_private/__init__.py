"""Everything that gpcalc needs of ASE and cannot get through its public interface. Such code belongs here only.

- `chains`: the variables and the targets of the Nosé-Hoover integrators, which have no getters or setters
- `trajectory`: the bytes of a trajectory file, since ASE can append frames but cannot take them back

The tests in tests/runs/ase_private fail when a release of ASE changes any of it.
"""
