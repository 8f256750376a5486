"""What each rank did, and where its time went."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gpcalc.pool.html import numbers_table
from gpcalc.pool.launchers.base import PoolShape
from gpcalc.protocol.messages import Reply
from gpcalc.runtime.meter import COLUMNS

_NS_PER_DAY = 0.0864  # at one step of 1 fs per second: a day has 86,400 s


def _no_seconds() -> dict[str, float]:
    return dict.fromkeys(COLUMNS, 0.0)


@dataclass
class RankReport:
    """One rank's load, memory and time.

    Attributes:
        device: Its device, as torch names it on its host.
        host: The name of its host. It is empty in a local pool.
        pid: The id of its process.
        owned: The atoms that it owned in the last step.
        ghosts: The atoms of other ranks that it needed in the last step.
        edges: The edges that its owned atoms received in the last step.
        bytes_exchanged: The bytes that it sent to other ranks in the last step.
        peak_memory: Its largest resident size so far, in bytes, with its halo outbox.
        seconds: Its time in each phase, summed over all steps and their rebuilds.
    """

    device: str = "cpu"
    host: str = ""
    pid: int = 0
    owned: int = 0
    ghosts: int = 0
    edges: int = 0
    bytes_exchanged: int = 0
    peak_memory: int = 0
    seconds: dict[str, float] = field(default_factory=_no_seconds)


@dataclass(repr=False)
class Report:
    """What a calculator's ranks have done. It prints as a table, with times in milliseconds per step.

    Attributes:
        model: The model's name.
        threads: The threads of each rank.
        ranks: One entry for each rank.
        steps: The evaluations so far.
        rebuilds: How often the neighbour lists have been built.
        restarts: How often a failed pool has been replaced.
        step_seconds: The time of the last step, as the driver saw it.
    """

    model: str
    threads: int = 0
    ranks: list[RankReport] = field(default_factory=list)
    steps: int = 0
    rebuilds: int = 0
    restarts: int = 0
    step_seconds: float = 0.0

    def take_shape(self, shape: PoolShape | None) -> None:
        """Make an entry for each rank, the first time that the pool's shape is known."""
        if shape is not None and not self.ranks:
            self.threads = shape.threads
            self.ranks = [RankReport(device) for device in shape.devices]

    @property
    def imbalance(self) -> float:
        """The largest rank's edges over the mean, in the last step."""
        edges = [rank.edges for rank in self.ranks]
        if not any(edges):
            return 1.0
        return max(edges) * len(edges) / sum(edges)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes and the imbalance as plain data, with one dict for each rank."""
        return asdict(self) | {"imbalance": self.imbalance}

    def summary(self) -> dict[str, str]:
        """Describe the ranks, their load and their speed in a line each."""
        if not self.ranks:
            return {"Ranks": "not started"}
        devices = ", ".join(dict.fromkeys(rank.device for rank in self.ranks))
        noun = "threads" if self.threads > 1 else "thread"
        facts = {"Ranks": f"{len(self.ranks)} × {self.threads} {noun}, on {devices}"}
        if self.steps:
            atoms = sum(rank.owned for rank in self.ranks)
            gigabytes = sum(rank.peak_memory for rank in self.ranks) / 1e9
            milliseconds = 1e3 * self.step_seconds
            ns_per_day = _NS_PER_DAY / self.step_seconds
            facts["Load"] = f"{atoms:,} atoms, imbalance {self.imbalance:.2f}, a peak of {gigabytes:.2f} GB"
            facts["Speed"] = f"{milliseconds:,.1f} ms for the last step, {ns_per_day:.3g} ns/day at 1 fs"
            facts["Steps"] = f"{self.steps:,}, with {self.rebuilds:,} rebuilds and {self.restarts} restarts"
        return facts

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [self._title()]
        for row in rows:
            cells = [text.rjust(width) for text, width in zip(row, widths, strict=True)]
            lines.append("  ".join(cells))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return numbers_table(self._title(), self._rows())

    def _title(self) -> str:
        return (
            f"{self.model}, ranks × threads {len(self.ranks)} × {self.threads}: steps {self.steps}, rebuilds "
            f"{self.rebuilds}, restarts {self.restarts}, imbalance {self.imbalance:.2f}; times in ms per step"
        )

    def _rows(self) -> list[list[str]]:
        """Return the table's cells: a header, and a row for each rank."""
        rows = [["rank", "owned", "ghosts", "edges", "sent MB", "peak MB", *COLUMNS]]
        for index, rank in enumerate(self.ranks):
            counts = [f"{count:,}" for count in (index, rank.owned, rank.ghosts, rank.edges)]
            megabytes = [f"{rank.bytes_exchanged / 1e6:.2f}", f"{rank.peak_memory / 1e6:.0f}"]
            times = [f"{1e3 * seconds / max(self.steps, 1):.1f}" for seconds in rank.seconds.values()]
            rows.append(counts + megabytes + times)
        return rows


def record_costs(report: Report, replies: Sequence[Reply], *, timed: bool) -> None:
    """Add the memory of any request to the report, and its time too if it is `timed` as a part of a step."""
    for entry, reply in zip(report.ranks, replies, strict=True):
        entry.peak_memory = max(entry.peak_memory, reply.peak_memory)
        if timed:
            for phase, seconds in reply.seconds.items():
                entry.seconds[phase] += seconds
