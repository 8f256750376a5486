"""The oracle of the halo exchange. It needs no ASE, so that the toolkit's tests can use it too."""


class AllGatherHalo:
    """The same exchange from global ids alone, with every row sent to every rank."""

    def __init__(self, ids, owned, total_atoms, link):
        self._ids, self._owned, self._total_atoms, self._link = ids, owned, total_atoms, link

    def _everyone(self, rows):
        mine = rows.new_zeros((self._total_atoms, *rows.shape[1:])).index_add_(0, self._ids[: len(rows)], rows)
        return self._link.all_gather(mine).sum(dim=0)

    def extend(self, owned):
        return self._everyone(owned)[self._ids]

    def fold(self, local):
        return self._everyone(local)[self._ids[: self._owned]]
