"""The two ends of a step on a GPU."""

import torch

from gpcalc.graph.geometry import Geometry, PlainGeometry
from gpcalc.graph.workspace import Workspace


def make_geometry(cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
    """A GPU has no kernels for them, and runs the plain definition."""
    return PlainGeometry(cutoff, dtype, workspace.device)
