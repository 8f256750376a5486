"""How ranks reach each other. The names below are public, and docs/toolkit.md describes them."""

from gpcalc.graph.graph import Graph
from gpcalc.parallel.collectives import Collectives
from gpcalc.parallel.cooperative import CooperativeExchange
from gpcalc.parallel.groups import Groups
from gpcalc.parallel.training import Prediction, build_graph, predict

__all__ = ["Collectives", "CooperativeExchange", "Graph", "Groups", "Prediction", "build_graph", "predict"]
