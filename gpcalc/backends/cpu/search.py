"""The neighbour search for ranks on a CPU."""

from functools import partial

from gpcalc.backends.base import Search
from gpcalc.domain.search import find_pairs
from gpcalc.graph.workspace import Workspace


def make_search(workspace: Workspace) -> Search:
    """The search of `domain/`, with its chunks of receivers spread over the team's threads."""
    return partial(find_pairs, map_chunks=workspace.team.map)
