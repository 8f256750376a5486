"""The eSCN network of UMA and eSEN (Passaro and Zitnick, arXiv 2302.03655; Wood et al., arXiv 2506.23971).

These plain layers define its results. `kernels/ops/escn/` describes the same for generated kernels, and its `spec.py`
gives the layouts. Features are [atoms, component, channel].

- `stack.py`: the whole network. Start here.
- `edges.py`: what all layers derive from an edge: its frame, and the inputs of the radial networks.
- `messages.py`: the sums over an atom's edges.
- `atomwise.py`: the norm and the two feed-forward layers.
- `grid.py`: from components to points on the sphere, and back.
"""
