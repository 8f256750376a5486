"""The small MACE that `gpcalc distil` makes. `gpcalc.students` describes its shape and its file."""
