"""The layers of UMA and eSEN as row programs. Their plain twins, which define the results, are in `nn/escn/`.

- `spec.py`: the sizes, and the layouts of rows.
- `frame.py`: an edge's length, envelope and rotation.
- `norm.py`: the layer norms.
- `radial.py`: the radial networks, computed or read from tables.
- `edges.py`: the programs over edges. They hold nearly all of the work.
- `atoms.py`: the programs over atoms.
"""
