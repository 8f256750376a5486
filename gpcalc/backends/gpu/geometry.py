"""The two ends of a step under autograd on a GPU."""

import torch

from gpcalc.graph.geometry import Geometry, PlainGeometry
from gpcalc.graph.workspace import Workspace


def make_geometry(cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
    """Autograd needs arrays of the edges' exact number, and so a wait in any case. It runs the plain definition."""
    return PlainGeometry(cutoff, dtype, workspace.device)
