"""Everything that passes between the driver and a rank. Each request has one reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpcalc.catalogue.source import ModelSource
from gpcalc.domain.lattice import Lattice
from gpcalc.errors import GPCalcError
from gpcalc.protocol.settings import Settings
from gpcalc.runtime.mailboxes import Mailbox


@dataclass
class Start:
    rank: int
    ranks: int
    threads: int
    device: str
    source: ModelSource
    settings: Settings
    mailboxes: Sequence[Mailbox] = ()  # none: all-to-alls go through the process group


@dataclass
class Ready:
    cutoff: float
    elements: tuple[int, ...]
    info_keys: tuple[str, ...]
    step_bytes: tuple[int, int, int]  # for each owned atom, ghost and edge
    hessian_bytes: tuple[int, int, int]
    gpu: tuple[str, int] | None  # its UUID, and the bytes that steps may use


@dataclass
class Rebuild:
    ids: np.ndarray
    numbers: np.ndarray
    positions: np.ndarray
    lattice: Lattice
    origin: np.ndarray
    composition: dict[int, int]  # of the whole structure


@dataclass
class Rebuilt:
    ghosts: int
    skin_edges: int


@dataclass
class Step:
    positions: np.ndarray  # of the owned atoms, in the order of the last Rebuild
    cell: np.ndarray
    info: dict[str, Any]


@dataclass
class Curve(Step):
    """Asks for the Hessian's products with some directions. The reply has their shape."""

    directions: np.ndarray  # [owned, directions, 3]


@dataclass
class Stepped:
    """Per-atom arrays are in the order of the last Rebuild."""

    energies: np.ndarray
    forces: np.ndarray
    virials: np.ndarray  # [owned, 6], eV, in the model's dtype: they are most of the message
    edge_counts: np.ndarray
    energy: float
    virial: np.ndarray
    close_pair: tuple[float, int, int] | None  # distance and atoms, if implausibly close
    ghosts: int


@dataclass
class Refused:
    """Every rank gave up at the same point, and is ready for the next request."""

    error: GPCalcError | None  # None on ranks that found nothing wrong themselves


@dataclass
class Reply:
    body: Any
    collectives: int
    signature: int
    seconds: dict[str, float]
    bytes_sent: int
    peak_memory: int
    warnings: list[str]


@dataclass
class Raised:
    """In place of a reply."""

    traceback: str
    in_collective: bool


@dataclass
class Heartbeat:
    ticks: int
    collectives: int
    waiting: bool


@dataclass
class Publish:
    """The driver is the store through which ranks find each other, so a pool needs no port or file for it."""

    key: str
    value: bytes


@dataclass
class LookUp:
    key: str
