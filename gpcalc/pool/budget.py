"""Refuse a structure that cannot fit in memory, before the machine swaps."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpcalc.errors import InputError
from gpcalc.pool.launchers.base import RankHandle
from gpcalc.protocol.messages import BytesPer, Ready
from gpcalc.runtime.resources import available_memory

_GIB = 2**30
_DRIVER_BYTES_PER_ATOM = 400
_BYTES_PER_IDLE_RANK = 200 * 2**20  # torch and the model, without the libraries' pages that ranks share
_COPIES_WHILE_LOADING = 2  # of a checkpoint: its bytes, and its tensors
_HOST_BYTES_BESIDE_A_GPU = BytesPer(owned=900, ghost=500, edge=30)  # at a rebuild
_STEPS_IN_A_FLUX = 3  # of memory: its own plan is twice a step's, and that one is kept beside it
_PATIENCE = 5.0  # seconds for another host to say how much memory it has


class Sizes(NamedTuple):
    """The counts that a step's memory grows with, summed over all ranks."""

    atoms: float
    ghosts: float
    edges: float


class _Needs(NamedTuple):
    """Bytes, summed over all ranks."""

    on_hosts: float
    on_gpus: float


def ranks_that_fit(model_bytes: int) -> int:
    """Return how many ranks leave half of the available memory for the atoms, but at least one."""
    return max(available_memory() // 2 // _bytes_per_rank(model_bytes), 1)


def check_room_for_ranks(ranks: int, model_bytes: int) -> None:
    """Raise an `InputError` if so many ranks could not even load the model on this host."""
    needed = ranks * _bytes_per_rank(model_bytes)
    available = available_memory()
    if needed > available:
        raise InputError(
            f"{ranks} ranks need at least {_shortfall(needed, available)} Use fewer workers, and more threads."
        )


class MemoryBudget:
    """Compares the ranks' own estimates of their memory with what their hosts and GPUs have free."""

    def __init__(self, readies: Sequence[Ready], ranks: Sequence[RankHandle], savings: Sequence[str]) -> None:
        """Make the budget of a pool that has just started.

        Args:
            readies: Each rank's reply to the start job.
            ranks: The ranks, which can say how much memory they hold and their hosts have.
            savings: Arguments with which a step would need less memory. An error suggests them.
        """
        self._ready = readies[0]
        self._ranks = ranks
        self._savings = savings
        self._idle_bytes = [rank.vitals(_PATIENCE).resident_memory for rank in ranks]
        self._granted_bytes = 0.0  # the most that a step has been allowed so far
        self._granted_for_hessians = 0.0
        self._granted_for_flux = 0.0
        self._granted_for_two = 0.0
        self.sizes = Sizes(0, 0, 0)  # of the lists that the ranks hold; the rebuild job sets it

        gpus = [ready.gpu for ready in readies if ready.gpu is not None]
        self._share_on_gpus = len(gpus) / len(readies)
        self._gpu_memory = 0.0
        if gpus:
            free_bytes = {gpu.name: gpu.free_bytes for gpu in gpus}
            self._gpu_memory = _evenly_usable([gpu.name for gpu in gpus], free_bytes)

    def check_step(self, sizes: Sizes) -> None:
        """Raise an `InputError` if a step would not fit.

        Before the neighbour search only the atoms are known. Zero ghosts and edges then give a lower bound.
        """
        needs = self._needs(self._ready.step_bytes, sizes)
        total = needs.on_hosts + needs.on_gpus
        if total > self._granted_bytes:  # otherwise there is no need to ask the hosts
            how_much = "about" if sizes.edges else "at least"
            self._require(needs, f"{sizes.atoms:,} atoms need {how_much}", self._savings)
            self._granted_bytes = total

    def check_heat_flux(self) -> None:
        """Raise an `InputError` if the heat flux of the ranks' atoms would not fit."""
        needs = self._needs(self._ready.step_bytes, self.sizes)
        needs = _Needs(_STEPS_IN_A_FLUX * needs.on_hosts, _STEPS_IN_A_FLUX * needs.on_gpus)
        if sum(needs) > self._granted_for_flux:
            self._require(needs, f"the heat flux of {self.sizes.atoms:,} atoms needs about", self._savings)
            self._granted_for_flux = sum(needs)

    def check_with_inner(self, inner: BytesPer) -> None:
        """The same for a step with an inner model, whose lists are taken to be as large as the outer one's."""
        needs = self._needs(BytesPer(*map(sum, zip(self._ready.step_bytes, inner, strict=True))), self.sizes)
        if sum(needs) > self._granted_for_two:
            self._require(needs, f"{self.sizes.atoms:,} atoms with two models need about", self._savings)
            self._granted_for_two = sum(needs)

    def check_hessian(self, result_bytes: int) -> None:
        """The same for their Hessian products, together with the driver's `result_bytes`."""
        needs = self._needs(self._ready.hessian_bytes, self.sizes)
        needs = _Needs(on_hosts=needs.on_hosts + result_bytes, on_gpus=needs.on_gpus)
        if sum(needs) > self._granted_for_hessians:
            self._require(needs, f"second derivatives of {self.sizes.atoms:,} atoms need about", savings=())
            self._granted_for_hessians = sum(needs)

    def check_training(self, bytes_per: BytesPer) -> None:
        """The same for a step of training on them."""
        self._require(self._needs(bytes_per, self.sizes), f"training on {self.sizes.atoms:,} atoms needs about", ())

    def most_atoms(self, edges_per_atom: float, ghosts_per_atom: float) -> int:
        """Return how many atoms a step could have."""
        per_atom = self._needs(self._ready.step_bytes, Sizes(atoms=1, ghosts=ghosts_per_atom, edges=edges_per_atom))
        most = self._host_memory() / per_atom.on_hosts
        if per_atom.on_gpus:
            most = min(most, self._gpu_memory / per_atom.on_gpus)
        return int(most)

    def _needs(self, bytes_per: BytesPer, sizes: Sizes) -> _Needs:
        """Split the memory of a job between the hosts and the GPUs."""
        for_driver = sizes.atoms * _DRIVER_BYTES_PER_ATOM
        for_all_ranks = _total_bytes(bytes_per, sizes)
        for_cpu_ranks = (1 - self._share_on_gpus) * for_all_ranks
        beside_gpus = self._share_on_gpus * _total_bytes(_HOST_BYTES_BESIDE_A_GPU, sizes)
        return _Needs(on_hosts=for_driver + for_cpu_ranks + beside_gpus, on_gpus=self._share_on_gpus * for_all_ranks)

    def _host_memory(self) -> float:
        """Return the bytes that a job may use on the hosts: what is available, and what earlier steps still hold."""
        usable: dict[str, int] = {}
        for rank, idle_bytes in zip(self._ranks, self._idle_bytes, strict=True):
            vitals = rank.vitals(_PATIENCE)
            usable.setdefault(rank.host, vitals.available_memory)
            usable[rank.host] += max(vitals.resident_memory - idle_bytes, 0)
        return _evenly_usable([rank.host for rank in self._ranks], usable)

    def _require(self, needs: _Needs, subject: str, savings: Sequence[str]) -> None:
        """Raise an `InputError` whose text begins with `subject`, unless the needs can be met."""
        remedies = ", ".join([*savings, "fewer atoms"])
        advice = f"Use {remedies}, or a machine or allocation with more memory."
        if needs.on_gpus > self._gpu_memory:
            raise InputError(f"{subject} {_shortfall(needs.on_gpus, self._gpu_memory, 'on the GPUs')} {advice}")
        available = self._host_memory()
        if needs.on_hosts > available:
            raise InputError(f"{subject} {_shortfall(needs.on_hosts, available)} {advice}")


def _bytes_per_rank(model_bytes: int) -> int:
    return _BYTES_PER_IDLE_RANK + _COPIES_WHILE_LOADING * model_bytes


def _total_bytes(bytes_per: BytesPer, sizes: Sizes) -> float:
    return bytes_per.owned * sizes.atoms + bytes_per.ghost * sizes.ghosts + bytes_per.edge * sizes.edges


def _evenly_usable(places: Sequence[str], available: dict[str, int]) -> float:
    """Return the bytes that all ranks can use together, given each rank's host or GPU and the bytes available there.

    Ranks get equal shares of the atoms, so the place that has the least for each of its ranks sets the total.
    """
    least_per_rank = min(available[place] / rank_count for place, rank_count in Counter(places).items())
    return len(places) * least_per_rank


def _shortfall(needed: float, available: float, where: str = "(cgroup limits included)") -> str:
    return f"{needed / _GIB:.2f} GiB, but only {available / _GIB:.2f} GiB is available {where}."
