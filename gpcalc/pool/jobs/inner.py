"""The inner job: have the ranks load a second model, which drives the inner steps of dynamics."""

from typing import NamedTuple

from gpcalc.catalogue.source import ModelSource
from gpcalc.pool.client import Client, mixtures_of
from gpcalc.pool.jobs.start import LEAST_TIMEOUT
from gpcalc.protocol.messages import LoadInner, Ready
from gpcalc.protocol.settings import Head


class InnerModel(NamedTuple):
    """A model, and those of the calculator's arguments that are its own. It shares all others with the outer one."""

    source: ModelSource
    head: Head = None
    dispersion: str | dict | None = None
    trust_checkpoint: bool = False


def run(client: Client, model: InnerModel) -> Ready:
    """Make sure that the ranks hold this inner model, and return what they said about it. Usually nothing is sent.

    Raises:
        GPCalcError: If it cannot be loaded. The pool stays usable.
    """
    if client.inner is not None and client.inner[0] == model:
        return client.inner[1]
    client.inner = None
    client.inner_mixtures = []
    client.moving = None
    shipments = model.source.shipments
    request = LoadInner([own.for_ranks for own in shipments], model.head, model.dispersion, model.trust_checkpoint)
    ready = client.ask([request] * len(client.pool.ranks), timed=False, least_timeout=LEAST_TIMEOUT)[0].body
    client.inner = (model, ready)
    client.inner_mixtures = mixtures_of(shipments, is_inner=True)
    return ready
