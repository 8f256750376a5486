"""Several whole structures as one graph, which has no ghosts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpcalc.domain.halo_plan import HaloPlan
from gpcalc.graph.graph import Graph
from gpcalc.graph.halo import Halo


def joined(graphs: Sequence[Graph]) -> Graph:
    """The atoms and edges of the first graph, then those of the second, and so on. Each must be a lone rank's."""
    first = graphs[0]
    atoms_before = np.cumsum([0, *(graph.owned for graph in graphs)]).tolist()
    edge_counts = torch.cat([first.edge_starts[:1], *(graph.edge_starts.diff() for graph in graphs)])
    atoms = atoms_before.pop()
    plan = HaloPlan(atoms, interior=atoms, send_rows=np.empty(0, np.int64), send_counts=[0], receive_counts=[0])
    return replace(
        first,
        numbers=torch.cat([graph.numbers for graph in graphs]),
        ids=torch.cat([graph.ids for graph in graphs]),
        vectors=torch.cat([graph.vectors.detach() for graph in graphs]),
        composition=dict(sum((Counter(graph.composition) for graph in graphs), Counter())),
        edge_starts=edge_counts.cumsum(0),
        senders32=torch.cat([graph.senders32 + before for graph, before in zip(graphs, atoms_before, strict=True)]),
        find_shifts=lambda: torch.cat([graph.shifts for graph in graphs]),
        halo=Halo(plan, first.halo.link, first.workspace),
    )
