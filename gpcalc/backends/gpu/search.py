"""The neighbour search in torch, for ranks on a GPU. It gives what `find_pairs` does."""

import numpy as np
import torch

from gpcalc.backends.columns import Columns, expand_runs
from gpcalc.domain.structure import check_apart, check_neighbours

_RECEIVERS = 1 << 17  # whose runs exist at once
_CANDIDATES = 1 << 23  # pairs that are looked at at once


def find_pairs_on(
    device: torch.device, sites: np.ndarray, own_sites: np.ndarray, cutoff: float, reach: float, site_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    counts, found = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
    if len(own_sites) == 0:
        return counts[0], found[0]
    points, own = torch.from_numpy(sites).to(device), torch.from_numpy(own_sites).to(device)
    columns = Columns(points, reach + 1e-9, divisions=2)
    places, done = columns.places(own), 0
    while done < len(own):
        runs = columns.runs(places[done : done + _RECEIVERS], places[done : done + _RECEIVERS])
        candidates = (runs[..., 1] - runs[..., 0]).sum(dim=1).cumsum(0)
        taken = max(int((candidates <= _CANDIDATES).sum()), 1)  # few, in a collapsed clump, which is then refused
        receivers, ids = own[done : done + taken], site_ids[own_sites[done : done + taken]]
        row, place = expand_runs(runs[:taken])
        site = columns.order[place]
        distance = (points[site] - points[receivers[row]]).norm(dim=1)
        (kept,) = ((distance <= reach + 1e-9) & (site != receivers[row])).nonzero(as_tuple=True)
        row, site, distance = row[kept], site[kept], distance[kept]
        check_neighbours(row[distance < cutoff].bincount(minlength=taken).cpu().numpy(), ids, cutoff)
        if len(kept):
            closest = int(distance.argmin())
            check_apart(float(distance[closest]), ids[int(row[closest])], site_ids[int(site[closest])])
        nearest_first = (2 * row + distance / reach).argsort(stable=True)
        counts.append(row.bincount(minlength=taken).cpu().numpy())
        found.append(site[nearest_first].int().cpu().numpy())
        done += taken
    return np.concatenate(counts), np.concatenate(found)
