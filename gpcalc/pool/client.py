"""The driver's side of one pool's life: what its ranks hold, and the one way to ask them for something."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpcalc.catalogue.experts import Experts
from gpcalc.catalogue.source import Shipment
from gpcalc.domain.layout import Layout
from gpcalc.errors import warn
from gpcalc.motion.recipe import Recipe
from gpcalc.pool.budget import MemoryBudget, Sizes
from gpcalc.pool.point import Point
from gpcalc.pool.report import Report, record_costs
from gpcalc.pool.round import Round
from gpcalc.pool.supervisor import MakeRound, Pool
from gpcalc.protocol.messages import Member, Ready, Refused, Reply, Trainable
from gpcalc.protocol.settings import Settings


@dataclass
class Mixture:
    """One model's experts, and how the ranks hold them merged. The merge job sets the last two."""

    member: Member
    experts: Experts
    merged_for: dict[int, bytes] = field(default_factory=dict)  # by rank: the pickled composition and info
    shares: dict[int, np.ndarray] = field(default_factory=dict)  # by rank


class KeptLists(NamedTuple):
    """Neighbour lists that the ranks keep while they work with others."""

    label: int
    sizes: Sizes


def mixtures_of(shipments: Sequence[Shipment], is_inner: bool) -> list[Mixture]:
    """Return one for each of these models that has experts."""
    experts = [shipment.experts for shipment in shipments]
    return [Mixture(Member(is_inner, index), own) for index, own in enumerate(experts) if own is not None]


class Client:
    """What a job talks to. It lives as long as its pool: a replacement pool gets a new client.

    Attributes:
        pool: The running ranks.
        settings: The calculator's arguments.
        report: The engine's report, which outlives the pool.
        mixtures: Those of the model, if it has any.
        inner: The inner model of dynamics that the ranks hold, and what they said about it. The inner job sets it.
        inner_mixtures: That model's.
        ready: What the ranks said about the model. The start job sets it.
        budget: How much fits in the ranks' memory. The start job sets it.
        layout: The layout whose neighbour lists the ranks hold, if any. The rebuild job sets it.
        kept_lists: That one's, and those of other layouts that some calculator still has.
        moving: Or the point of dynamics whose lists they hold, with its recipe and info. The advance job sets it.
        trainable: What the ranks said about training the model, once the learn job has asked.
    """

    ready: Ready
    budget: MemoryBudget

    def __init__(self, pool: Pool, settings: Settings, report: Report, mixtures: list[Mixture]) -> None:
        self.pool = pool
        self.settings = settings
        self.report = report
        self.mixtures = mixtures
        self.inner: tuple[tuple, Ready] | None = None
        self.inner_mixtures: list[Mixture] = []
        self.layout: Layout | None = None
        self.kept_lists: weakref.WeakKeyDictionary[Layout, KeptLists] = weakref.WeakKeyDictionary()
        self.moving: tuple[Point, Recipe, dict[str, Any]] | None = None
        self.trainable: Trainable | None = None

    def ask(
        self, requests: Sequence[object], *, timed: bool, least_timeout: float = 0.0, make_round: MakeRound = Round
    ) -> list[Reply]:
        """Send one request to each rank, and return their replies in the same order. Their warnings are repeated here.

        Args:
            requests: One message for each rank, all of the same job.
            timed: Whether the report counts the ranks' time towards its times per step.
            least_timeout: Seconds without progress that are allowed even if the user's timeout is shorter.
            make_round: Makes the round that sees the requests through.

        Raises:
            GPCalcError: If the ranks refuse the request. The pool stays usable.
            RankFailure: If a rank raises, dies or freezes. The pool is closed.
        """
        try:
            replies = self.pool.ask(requests, max(self.settings.timeout, least_timeout), make_round)
        except BaseException:  # Ctrl-C too leaves the ranks out of step
            self.pool.close()
            raise
        record_costs(self.report, replies, timed=timed)
        _repeat_warnings(replies)
        for reply in replies:
            if isinstance(reply.body, Refused) and reply.body.error is not None:
                raise reply.body.error
        return replies

    def declared_info(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `atoms.info` that the model reads. The others need not even be picklable."""
        return {key: info[key] for key in self.ready.info_keys if key in info}


def _repeat_warnings(replies: Sequence[Reply]) -> None:
    """Give each of the ranks' warnings once, however many ranks gave it."""
    texts = [text for reply in replies for text in reply.warnings]
    for text in dict.fromkeys(texts):
        warn(text)
