"""The neighbour search for ranks on a GPU, in torch."""

from functools import partial

import numpy as np
import torch

from gpcalc.backends.columns import Columns, expand_runs
from gpcalc.domain.structure import check_apart, check_neighbours
from gpcalc.domain.subdomain import Search
from gpcalc.graph.workspace import Workspace

_RECEIVERS = 1 << 17  # whose runs exist at once
_CANDIDATES = 1 << 23  # pairs that are looked at at once
_ROUNDING = 1e-9  # Å


def make_search(workspace: Workspace) -> Search:
    return partial(_find_pairs, workspace.device)


def _find_pairs(
    device: torch.device, sites: np.ndarray, own_sites: np.ndarray, cutoff: float, reach: float, site_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """It follows `domain.subdomain.Search`."""
    if len(own_sites) == 0:
        return np.empty(0, np.int64), np.empty(0, np.int32)
    points = torch.from_numpy(sites).to(device)
    own = torch.from_numpy(own_sites).to(device)
    columns = Columns(points, reach + _ROUNDING, divisions=2)
    own_places = columns.places(own)
    counts = []
    found = []
    done = 0
    while done < len(own):
        # Take as many receivers as have a bearable number of candidates. In a collapsed clump those are few, and the
        # clump is refused below before it can exhaust the memory.
        places = own_places[done : done + _RECEIVERS]
        runs = columns.runs(lowest=places, highest=places)
        candidates_so_far = (runs[..., 1] - runs[..., 0]).sum(dim=1).cumsum(0)
        taken = max(int((candidates_so_far <= _CANDIDATES).sum()), 1)
        receiver_sites = own[done : done + taken]
        receiver_ids = site_ids[own_sites[done : done + taken]]

        # One entry for each candidate pair.
        receiver, place = expand_runs(runs[:taken])
        site = columns.order[place]
        distance = (points[site] - points[receiver_sites[receiver]]).norm(dim=1)
        (kept,) = ((distance <= reach + _ROUNDING) & (site != receiver_sites[receiver])).nonzero(as_tuple=True)
        receiver = receiver[kept]
        site = site[kept]
        distance = distance[kept]

        check_neighbours(receiver[distance < cutoff].bincount(minlength=taken).cpu().numpy(), receiver_ids, cutoff)
        if len(kept):
            closest = int(distance.argmin())
            check_apart(float(distance[closest]), receiver_ids[int(receiver[closest])], site_ids[int(site[closest])])
        nearest_first = (2 * receiver + distance / reach).argsort(stable=True)  # by receiver, and then by distance
        counts.append(receiver.bincount(minlength=taken).cpu().numpy())
        found.append(site[nearest_first].int().cpu().numpy())
        done += taken
    return np.concatenate(counts), np.concatenate(found)
