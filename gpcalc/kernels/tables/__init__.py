"""Radial functions as splines: fitting them, and laying them out for kernels to read."""
