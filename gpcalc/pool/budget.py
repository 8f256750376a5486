"""Refuse a structure that cannot fit, before the machine swaps."""

from collections import Counter
from collections.abc import Sequence

from gpcalc.errors import InputError
from gpcalc.pool.launchers.base import Rank
from gpcalc.pool.resources import available_memory
from gpcalc.protocol.messages import Ready

_DRIVER_BYTES_PER_ATOM = 400
_BYTES_PER_IDLE_RANK = 200 * 2**20  # torch and the model, without the libraries' pages that ranks share
_COPIES_WHILE_LOADING = 2  # of a checkpoint: its bytes, and its tensors
_HOST_BYTES_BESIDE_A_GPU = 900, 500, 30  # for each owned atom, ghost and edge, at a rebuild
_PATIENCE = 5.0  # seconds for another host to say how much memory it has

Sizes = Sequence[float]  # atoms, ghosts and edges


def _bytes_per_rank(model_bytes: int) -> int:
    return _BYTES_PER_IDLE_RANK + _COPIES_WHILE_LOADING * model_bytes


def ranks_that_fit(model_bytes: int) -> int:
    """How many leave half of the available memory for the atoms; at least one."""
    return max(available_memory() // 2 // _bytes_per_rank(model_bytes), 1)


def check_room_for_ranks(ranks: int, model_bytes: int) -> None:
    needed, available = ranks * _bytes_per_rank(model_bytes), available_memory()
    if needed > available:
        raise InputError(
            f"{ranks} ranks need at least {_shortfall(needed, available)} Use fewer workers, and more threads."
        )


def _shortfall(needed: float, available: float, where: str = "(cgroup limits included)") -> str:
    return f"{needed / 2**30:.2f} GiB, but only {available / 2**30:.2f} GiB is available {where}."


def _total(costs: Sequence[int], sizes: Sizes) -> float:
    return sum(cost * size for cost, size in zip(costs, sizes, strict=True))


def _evenly_usable(places: Sequence[str], available: dict[str, int]) -> float:
    """Ranks get equal shares, so the host or GPU with the least for each of its ranks sets the total."""
    return len(places) * min(available[place] / count for place, count in Counter(places).items())


class MemoryBudget:
    def __init__(self, readies: Sequence[Ready], ranks: Sequence[Rank], advice: str) -> None:
        self._ready, self._ranks, self._advice = readies[0], ranks, advice
        self._idle = [rank.vitals(_PATIENCE).resident_memory for rank in ranks]
        self._granted = 0.0
        gpus = [ready.gpu for ready in readies if ready.gpu]
        self._gpu_share = len(gpus) / len(readies)
        self._gpu_memory = _evenly_usable([name for name, _ in gpus], dict(gpus)) if gpus else 0.0

    def _host_memory(self) -> float:
        """What is available, with what the ranks' earlier steps hold."""
        available: dict[str, int] = {}
        for rank, idle in zip(self._ranks, self._idle, strict=True):
            vitals = rank.vitals(_PATIENCE)
            held = max(vitals.resident_memory - idle, 0)
            available[rank.host] = available.get(rank.host, vitals.available_memory) + held
        return _evenly_usable([rank.host for rank in self._ranks], available)

    def _needs(self, costs: Sequence[int], sizes: Sizes) -> tuple[float, float]:
        """On the hosts, and on the GPUs."""
        share, needed = self._gpu_share, _total(costs, sizes)
        beside = share * _total(_HOST_BYTES_BESIDE_A_GPU, sizes)
        return sizes[0] * _DRIVER_BYTES_PER_ATOM + (1 - share) * needed + beside, share * needed

    def check(self, atoms: int, ghosts: int = 0, edges: int = 0) -> None:
        """Before the neighbour search only the atoms are known, which gives a lower bound."""
        needs = self._needs(self._ready.step_bytes, (atoms, ghosts, edges))
        if sum(needs) > self._granted:
            self._require(*needs, f"{atoms:,} atoms need {'about' if edges else 'at least'}", self._advice)
            self._granted = sum(needs)

    def check_hessian(self, atoms: int, ghosts: int, edges: int, result_bytes: int) -> None:
        on_hosts, on_gpus = self._needs(self._ready.hessian_bytes, (atoms, ghosts, edges))
        self._require(on_hosts + result_bytes, on_gpus, f"second derivatives of {atoms:,} atoms need about", "")

    def most_atoms(self, edges_per_atom: float, ghosts_per_atom: float) -> int:
        on_hosts, on_gpus = self._needs(self._ready.step_bytes, (1, ghosts_per_atom, edges_per_atom))
        return int(min([self._host_memory() / on_hosts, *([self._gpu_memory / on_gpus] if on_gpus else [])]))

    def _require(self, on_hosts: float, on_gpus: float, subject: str, advice: str) -> None:
        remedy = f"Use {advice}fewer atoms, or a machine or allocation with more memory."
        if on_gpus > self._gpu_memory:
            raise InputError(f"{subject} {_shortfall(on_gpus, self._gpu_memory, 'on the GPUs')} {remedy}")
        if on_hosts > (available := self._host_memory()):
            raise InputError(f"{subject} {_shortfall(on_hosts, available)} {remedy}")
