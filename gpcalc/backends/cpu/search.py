"""The neighbour search for ranks on a CPU, with its chunks of receivers spread over the team's threads."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from gpcalc.backends.columns import Columns
from gpcalc.domain.structure import MAX_NEIGHBOURS, check_apart, check_neighbours
from gpcalc.domain.subdomain import Search
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.search import MOST_RECEIVERS, generate_search
from gpcalc.runtime.team import Team

_FEW_PAIRS = 1 << 18  # of a receiver and a site; looking at so many takes less time than sorting the sites
_MOST_PAIRS = 1 << 20  # that a thread looks at at once, which bounds the search's memory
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
    reach += _ROUNDING
    if len(own_sites) * len(sites) <= _FEW_PAIRS:
        candidates = _all_sites(len(sites), own_sites)
    else:
        candidates = _sites_in_near_columns(sites, own_sites, reach)
    searcher = _Searcher(sites, site_ids, candidates, cutoff, reach)

    def search_chunk(start: int) -> Found:
        return searcher.search(candidates.own_places[start : start + MOST_RECEIVERS])

    return _joined(team.map(search_chunk, range(0, len(own_sites), MOST_RECEIVERS)))


class _Candidates(NamedTuple):
    """An order of the sites, in which those that may be near a receiver lie in a few runs. It is as in `Columns`."""

    site_of_place: np.ndarray
    own_places: np.ndarray  # of the receivers
    runs_near: Callable[[np.ndarray], np.ndarray]  # from some places to [places, runs, 2]


def _all_sites(count: int, own_sites: np.ndarray) -> _Candidates:
    def runs_near(places: np.ndarray) -> np.ndarray:
        return np.full((len(places), 1, 2), (0, count), np.int32)

    return _Candidates(np.arange(count), own_sites, runs_near)


def _sites_in_near_columns(sites: np.ndarray, own_sites: np.ndarray, reach: float) -> _Candidates:
    columns = Columns(torch.from_numpy(sites), reach, divisions=1)

    def runs_near(places: np.ndarray) -> np.ndarray:
        return columns.runs(lowest=torch.from_numpy(places), highest=torch.from_numpy(places)).numpy()

    return _Candidates(columns.order.numpy(), columns.places(torch.from_numpy(own_sites)).numpy(), runs_near)


class _Searcher:
    """Runs the kernel on some receivers' candidates, and checks and sorts the edges that it finds."""

    def __init__(
        self, sites: np.ndarray, site_ids: np.ndarray, candidates: _Candidates, cutoff: float, reach: float
    ) -> None:
        self._site_ids = site_ids
        self._candidates = candidates
        self._cutoff = cutoff
        order = candidates.site_of_place
        self._kernel = load_kernel(generate_search, "float64").bind(
            reach=np.array([reach]), points=sites.take(order, axis=0), site_of_place=order
        )

    def search(self, own_places: np.ndarray) -> Found:
        """Find the edges of the receivers that lie at these places."""
        runs = self._candidates.runs_near(own_places)
        room = int((runs[..., 1] - runs[..., 0]).sum())
        if room > _MOST_PAIRS and len(own_places) > 1:
            # In halves, a collapsed clump is refused before its pairs can fill the memory.
            return _joined([self.search(half) for half in np.array_split(own_places, 2)])

        starts = np.empty(len(own_places) + 1, np.int64)
        keys = np.empty(room, np.int64)
        lengths = np.empty(room)
        kernel = self._kernel.bind(own_places=own_places, runs=runs, edge_starts=starts, keys=keys, lengths=lengths)
        kernel(0, len(own_places))
        keys = keys[: starts[-1]]
        counts = np.diff(starts)

        receiver_ids = self._site_ids[self._candidates.site_of_place[own_places]]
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
