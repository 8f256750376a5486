"""The neighbour search for ranks on a CPU, with its chunks of receivers spread over the team's threads."""

from functools import partial

import numpy as np
import torch

from gpcalc.backends.columns import Columns
from gpcalc.domain.structure import MAX_NEIGHBOURS, check_apart, check_neighbours
from gpcalc.domain.subdomain import Search
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.search import MOST_RECEIVERS, generate_search
from gpcalc.runtime.team import Team

_CANDIDATES = 1 << 20  # pairs that a thread looks at at once, which bounds the search's memory
_ROUNDING = 1e-9  # Å

Found = tuple[np.ndarray, np.ndarray]  # the number of each receiver's edges, and the site of each edge's sender


def make_search(workspace: Workspace) -> Search:
    return partial(_find_pairs, workspace.team)


def _find_pairs(
    team: Team, sites: np.ndarray, own_sites: np.ndarray, cutoff: float, reach: float, site_ids: np.ndarray
) -> Found:
    """It follows `domain.subdomain.Search`."""
    if len(own_sites) == 0:
        return np.empty(0, np.int64), np.empty(0, np.int32)
    sorted_sites = _SortedSites(sites, site_ids, cutoff, reach + _ROUNDING)
    own_places = sorted_sites.columns.places(torch.from_numpy(own_sites))

    def search_chunk(start: int) -> Found:
        return sorted_sites.search(own_places[start : start + MOST_RECEIVERS])

    return _joined(team.map(search_chunk, range(0, len(own_sites), MOST_RECEIVERS)))


class _SortedSites:
    """The sites in columns, and the kernel that searches them."""

    def __init__(self, sites: np.ndarray, site_ids: np.ndarray, cutoff: float, reach: float) -> None:
        self.columns = Columns(torch.from_numpy(sites), reach, divisions=1)
        self._site_of_place = self.columns.order.numpy()
        self._site_ids = site_ids
        self._cutoff = cutoff
        self._kernel = load_kernel(generate_search, "float64").bind(
            reach=np.array([reach]), points=sites.take(self._site_of_place, axis=0), site_of_place=self._site_of_place
        )

    def search(self, own_places: torch.Tensor) -> Found:
        """Find the edges of the receivers that lie at these places."""
        runs = self.columns.runs(lowest=own_places, highest=own_places).numpy()
        candidates = int((runs[..., 1] - runs[..., 0]).sum())
        if candidates > _CANDIDATES and len(own_places) > 1:
            # In halves, a collapsed clump is refused before its pairs can fill the memory.
            return _joined([self.search(half) for half in own_places.chunk(2)])

        starts = np.empty(len(own_places) + 1, np.int64)
        keys = np.empty(candidates, np.int64)
        lengths = np.empty(candidates)
        kernel = self._kernel.bind(own_places=own_places, runs=runs, edge_starts=starts, keys=keys, lengths=lengths)
        kernel(0, len(own_places))
        keys = keys[: starts[-1]]
        counts = np.diff(starts)

        receiver_ids = self._site_ids[self._site_of_place[own_places.numpy()]]
        self._check(receiver_ids, counts, keys, lengths[: len(keys)])
        keys.sort()
        return counts, keys.astype(np.int32)  # the cast keeps the low 32 bits: the sender's site

    def _check(self, receiver_ids: np.ndarray, counts: np.ndarray, keys: np.ndarray, lengths: np.ndarray) -> None:
        """Raise an `InputError` if a receiver has too many neighbours, or one that coincides with it."""
        if counts.max() > MAX_NEIGHBOURS:
            receivers = np.repeat(np.arange(len(counts)), counts)
            counts_within_cutoff = np.bincount(receivers[lengths < self._cutoff], minlength=len(counts))
            check_neighbours(counts_within_cutoff, receiver_ids, self._cutoff)
        if len(lengths):
            shortest = lengths.argmin()
            receiver = np.searchsorted(counts.cumsum(), shortest, side="right")
            check_apart(lengths[shortest], receiver_ids[receiver], self._site_ids[keys[shortest].astype(np.int32)])


def _joined(parts: list[Found]) -> Found:
    counts, sites = zip(*parts, strict=True)
    return np.concatenate(counts), np.concatenate(sites)
