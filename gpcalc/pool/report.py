"""What each rank did, and where its time went."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gpcalc.pool.html import numbers_table
from gpcalc.pool.launchers.base import Shape
from gpcalc.protocol.messages import Reply, Stepped
from gpcalc.runtime.meter import PHASES


@dataclass
class RankReport:
    """Counts are those of the last step. Seconds are totals over all steps."""

    device: str = "cpu"
    host: str = ""  # empty in a local pool
    pid: int = 0
    owned: int = 0
    ghosts: int = 0
    edges: int = 0
    bytes_exchanged: int = 0  # sent to other ranks
    peak_memory: int = 0  # resident bytes, in any request so far
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys((*PHASES, "other"), 0.0))


@dataclass(repr=False)
class Report:
    model: str
    threads: int = 0
    ranks: list[RankReport] = field(default_factory=list)
    steps: int = 0
    rebuilds: int = 0
    restarts: int = 0
    step_seconds: float = 0.0  # of the last step, in the driver

    def take_shape(self, shape: Shape | None) -> None:
        if shape is not None and not self.ranks:
            self.threads, self.ranks = shape.threads, [RankReport(device) for device in shape.devices]

    @property
    def imbalance(self) -> float:
        """The largest rank's edges over the mean, in the last step."""
        edges = [rank.edges for rank in self.ranks]
        return max(edges) * len(edges) / sum(edges) if any(edges) else 1.0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"imbalance": self.imbalance}

    def _rows(self) -> list[list[str]]:
        rows = [["rank", "owned", "ghosts", "edges", "sent MB", "peak MB", *RankReport().seconds]]
        for index, rank in enumerate(self.ranks):
            counts = [f"{count:,}" for count in (index, rank.owned, rank.ghosts, rank.edges)]
            sizes = [f"{rank.bytes_exchanged / 1e6:.2f}", f"{rank.peak_memory / 1e6:.0f}"]
            rows.append(counts + sizes + [f"{1e3 * s / max(self.steps, 1):.1f}" for s in rank.seconds.values()])
        return rows

    def _title(self) -> str:
        return (
            f"{self.model}, ranks × threads {len(self.ranks)} × {self.threads}: steps {self.steps}, rebuilds "
            f"{self.rebuilds}, restarts {self.restarts}, imbalance {self.imbalance:.2f}; times in ms per step"
        )

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([self._title(), *("  ".join(map(str.rjust, row, widths)) for row in rows)])

    def _repr_html_(self) -> str:
        return numbers_table(self._title(), self._rows())

    def summary(self) -> dict[str, str]:
        """Ranks, load and speed, in words."""
        if not self.ranks:
            return {"Ranks": "not started"}
        devices = ", ".join(dict.fromkeys(rank.device for rank in self.ranks))
        facts = {"Ranks": f"{len(self.ranks)} × {self.threads} thread{'s' * (self.threads > 1)}, on {devices}"}
        if self.steps:
            atoms, seconds = sum(rank.owned for rank in self.ranks), self.step_seconds
            memory = sum(rank.peak_memory for rank in self.ranks) / 1e9
            facts["Load"] = f"{atoms:,} atoms, imbalance {self.imbalance:.2f}, a peak of {memory:.2f} GB"
            facts["Speed"] = f"{1e3 * seconds:,.1f} ms for the last step, {0.0864 / seconds:.3g} ns/day at 1 fs"
            facts["Steps"] = f"{self.steps:,}, with {self.rebuilds:,} rebuilds and {self.restarts} restarts"
        return facts


def record(report: Report, replies: Sequence[Reply], timed: bool) -> None:
    """Only steps and their rebuilds are `timed`, since the table gives times per step."""
    for rank, reply in zip(report.ranks, replies, strict=True):
        rank.peak_memory = max(rank.peak_memory, reply.peak_memory)
        if timed:
            for phase, seconds in reply.seconds.items():
                rank.seconds[phase] += seconds
        if isinstance(step := reply.body, Stepped):
            rank.owned, rank.ghosts, rank.edges = len(step.energies), step.ghosts, int(step.edge_counts.sum())
            rank.bytes_exchanged = reply.bytes_sent
