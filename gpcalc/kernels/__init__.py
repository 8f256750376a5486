"""Descriptions of the hot operations, and the printers that turn them into machine code. None of it imports torch.

- `expression.py`: the small language in which operations are described, with its derivatives.
- `irreps.py`: the layout of features, and the coefficients that couple them.
- `programs/`: longer descriptions, which mix such expressions with matrix products.
- `ops/`: each operation described once, for one channel or one edge, with no loops and no device.
- `tables/`: radial functions as splines.
- `signature.py`: the named and checked arguments of a kernel.
- `cpu/` and `gpu/`: the two printers. A *generator* there puts loops around a description, and writes it as code.
"""
