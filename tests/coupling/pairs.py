"""A model that LAMMPS has as a pair style of its own, so that LAMMPS alone is the oracle for a whole input."""

import torch

ELEMENTS = ["Ar", "Kr"]
PAIR_STYLE = """
pair_style lj/cut 6.0
pair_modify shift yes
pair_coeff 1 1 0.0104 3.4
pair_coeff 2 2 0.0140 3.6
"""


class Pairs(torch.nn.Module):
    """Lennard-Jones argon and krypton, with geometric mixing."""

    cutoff = 6.0
    elements = (18, 36)

    def forward(self, graph):
        is_argon = (graph.numbers == 18).to(graph.vectors.dtype)
        depths = 0.0140 + (0.0104 - 0.0140) * is_argon
        sizes = 3.6 + (3.4 - 3.6) * is_argon
        depth = (depths[graph.receivers] * depths[graph.senders]).sqrt()
        size = (sizes[graph.receivers] * sizes[graph.senders]).sqrt()

        def energy(distance):
            return 4 * depth * ((size / distance) ** 12 - (size / distance) ** 6)

        halves = (energy(graph.vectors.norm(dim=1)) - energy(self.cutoff)) / 2
        return halves.new_zeros(graph.owned).index_add(0, graph.receivers, halves)
