"""The fused forms of layers: how the plain definitions in `nn/` are run on generated kernels.

What is the same on every device lies here:

- `base.py`: the protocol that a back end follows. Start here.
- `choice.py`: the one place where a back end is chosen.
- `fuser.py`: which fused form belongs to which kind of layer.
- `interaction.py`: the fused block, with its halo exchange.
- `sequence.py`: the forward and reverse actions of a sequence of node operations.
- `derived.py`: runs any node operation from its plain definition.
- `edge_chunks.py`: the fused form of a sum over edges that is written in torch.
- `radial_tables.py`: radial networks as splines.
- `pair_sums.py`, `plain_pair_sum.py` and `columns.py`: sums over all pairs within a wide cutoff.

`cpu/` and `gpu/` hold the two back ends, under the same file names.
"""
