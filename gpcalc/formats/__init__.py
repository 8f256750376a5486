"""Readers for the file formats that ASE alone would misread.

`readers` tells a file's format and hands the file to the right module. Start there. `frames` puts the place
into its errors, and is what other parts of gpcalc call.

These modules make the atoms themselves:

- `cif` and `pdb`, for which gemmi does the parsing
- `gro`, for GROMACS
- `lammps`, which lets ASE parse and then names the elements

These correct the text with a function `tidy_lines`, and leave the rest to ASE:

- `xyz`, for plain and extended XYZ
- `poscar`, for VASP
- `espresso`, for Quantum ESPRESSO

Two serve several formats:

- `elements` decides which element a symbol, a type's number or an atom's name means
- `symmetry` makes all the atoms of a cell from its independent sites
"""
