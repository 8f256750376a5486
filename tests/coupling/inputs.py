"""Pieces of LAMMPS inputs, and what the tests read from an instance."""

import numpy as np
from ase import Atoms


def crystal(units="metal", boundary="p p p", tilts="", before_box="", lattice=5.5):
    """An input for 108 atoms of argon and krypton, rattled and warm, in a box that does not start at the origin."""
    return f"""
    units {units}
    boundary {boundary}
    atom_modify map yes sort 3 2.0
    {before_box}
    lattice fcc {lattice} origin 0.25 0.25 0.25
    region box {"prism" if tilts else "block"} -1 2 1 4 -5 -2 {tilts}
    create_box 2 box
    create_atoms 1 box
    mass 1 39.948
    mass 2 83.798
    set group all type/ratio 2 0.4 11
    displace_atoms all random 0.15 0.15 0.15 12 units box
    velocity all create 60 13
    neigh_modify delay 0 every 1
    timestep {0.005 if units == "metal" else 5}
    """


def per_atom(lammps, name):
    """An array of the atoms, or a per-atom compute such as c_energies, in the order of the ids."""
    count = lammps.extract_setting("nlocal")
    order = np.argsort(lammps.numpy.extract_atom("id")[:count])
    if name.startswith("c_"):
        return lammps.numpy.extract_compute(name[2:], 1, 2 if name == "c_stresses" else 1)[order]
    return lammps.numpy.extract_atom(name)[order]


def atoms_of(lammps, elements):
    low, high, xy, yz, xz, periodic, _ = lammps.extract_box()
    cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
    symbols = [elements[number - 1] for number in per_atom(lammps, "type")]
    return Atoms(symbols, per_atom(lammps, "x"), cell=cell, pbc=periodic)
