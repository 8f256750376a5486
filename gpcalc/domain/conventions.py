"""Constants that arrays all over gpcalc are laid out by."""

# Tables that are indexed by atomic number have this many entries: 0, which ASE calls X, to 118.
ATOMIC_NUMBERS = 119

# The pairs of axes behind the six components of a stress or a virial, in ASE's order: xx, yy, zz, yz, xz, xy.
VOIGT = ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))
