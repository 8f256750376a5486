"""A subdomain's lists, as the tensors that a planned step reads.

With few atoms, writing a plan costs as much as several steps. So a small rank's tensors have room to spare, and as long
as its atoms and its halo stay the same, a rebuild only copies the new lists into them and the plan goes on.
"""

import numpy as np
import torch
from torch import Tensor

from gpcalc.graph.shard import Shard

_SPARE_SHARE = 0.25
_LEAST_SPARE = 8  # edges of a receiver, or sites


class StepLists:
    """The attributes that are tensors are named as in the chores that read them.

    Attributes:
        is_reusable: Whether there is room to spare, as there is with up to `most_reused` owned atoms.
        most_neighbours: No receiver has more edges than this.
        edge_bounds: [owned + 1], the starts of a list in which every receiver has at least its edges.
    """

    def __init__(self, shard: Shard, most_reused: int) -> None:
        subdomain = shard.subdomain
        owned = subdomain.plan.owned
        self._device = shard.workspace.device
        self._outline = _outline(shard)
        self.is_reusable = owned <= most_reused
        self.most_neighbours = _most_neighbours(shard)
        self.edge_bounds = subdomain.edge_starts
        sites = len(subdomain.site_atoms)
        if self.is_reusable:
            self.most_neighbours = _with_spare(self.most_neighbours)
            self.edge_bounds = self.most_neighbours * np.arange(owned + 1)
            sites = _with_spare(sites) if sites else 0  # a spare site is an image of atom 0, which must exist

        order, reference, skin_starts, skin_sites, site_atoms, site_shifts, site_numbers = _arrays(shard)
        self.order = self._tensor(order, owned)
        self.reference = self._tensor(reference, owned)
        self.skin_starts = self._tensor(skin_starts, owned + 1)
        self.skin_sites = self._tensor(skin_sites, int(self.edge_bounds[-1]))
        self.site_atoms = self._tensor(site_atoms, sites)
        self.site_shifts = self._tensor(site_shifts, sites)
        self.site_numbers = self._tensor(site_numbers, sites)

    def _tensor(self, array: np.ndarray, rows: int) -> Tensor:
        """Unless it will be written to, a tensor on the host shares the array's memory."""
        if self.is_reusable:
            array = np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)

    def take(self, shard: Shard) -> bool:
        """Copy another shard's lists into the tensors, if a plan that reads them is right for it. Say whether it is."""
        if not self.is_reusable or _outline(shard) != self._outline:
            return False
        if _most_neighbours(shard) > self.most_neighbours or len(shard.subdomain.site_atoms) > len(self.site_atoms):
            return False
        of_atoms = self.order, self.reference, self.skin_starts
        of_sites = self.site_atoms, self.site_shifts, self.site_numbers
        for tensor, array in zip([*of_atoms, self.skin_sites, *of_sites], _arrays(shard), strict=True):
            tensor[: len(array)] = torch.from_numpy(array)
        return True


def _arrays(shard: Shard) -> list[np.ndarray]:
    subdomain = shard.subdomain
    of_atoms = [subdomain.order, subdomain.reference, subdomain.edge_starts]
    site_numbers = subdomain.numbers[subdomain.site_atoms].astype(np.int32)
    return [*of_atoms, subdomain.edge_sites, subdomain.site_atoms, subdomain.site_shifts, site_numbers]


def _outline(shard: Shard) -> tuple:
    """All else that a plan depends on."""
    plan = shard.subdomain.plan
    halo = plan.owned, plan.interior, plan.send_rows.tobytes(), plan.send_counts, plan.receive_counts
    structures = None if shard.batch is None else shard.batch.starts.tobytes()
    return shard.composition, shard.subdomain.numbers.tobytes(), halo, structures


def _most_neighbours(shard: Shard) -> int:
    return int(np.diff(shard.subdomain.edge_starts).max(initial=0))


def _with_spare(count: int) -> int:
    return count + max(int(_SPARE_SHARE * count), _LEAST_SPARE)
