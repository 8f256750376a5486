"""The toolkit for running and training a graph-parallel torch model in your own processes, such as under `torchrun`.

Each process is called a rank. The ranks of a graph-parallel group share one structure or graph: each owns some of its
atoms or nodes. An operation in which all of them take part is called a collective, and every rank of the group must
call the same collectives in the same order.

- `Groups` (groups.py) divides the ranks into such groups.
- `build_graph` and `predict` (training.py) give a rank its `Graph` of a structure, and a model's `Prediction` for it.
- `Collectives` (collectives.py) has differentiable scatter, gather, reduce and all-to-all.
- `CooperativeExchange` (cooperative.py) fetches rows from the ranks that own them, for graphs that are not of atoms.
"""

from gpcalc.graph.graph import Graph
from gpcalc.parallel.collectives import Collectives
from gpcalc.parallel.cooperative import CooperativeExchange
from gpcalc.parallel.groups import Groups
from gpcalc.parallel.training import Prediction, build_graph, predict

__all__ = ["Collectives", "CooperativeExchange", "Graph", "Groups", "Prediction", "build_graph", "predict"]
