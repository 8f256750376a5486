"""The start job: start a pool, have its ranks load the model, and learn from them what the model needs."""

from gpcalc.catalogue.source import ModelSource
from gpcalc.pool.budget import MemoryBudget
from gpcalc.pool.client import Client, mixtures_of
from gpcalc.pool.launchers.base import Launcher
from gpcalc.pool.report import Report
from gpcalc.pool.supervisor import Pool
from gpcalc.protocol.messages import Start
from gpcalc.protocol.settings import Settings

LEAST_TIMEOUT = 10.0  # seconds; importing torch from a cold disk shows little progress


def run(source: ModelSource, settings: Settings, launcher: Launcher, report: Report) -> Client:
    """Return the client of a new pool, whose ranks are ready for a rebuild."""
    shipments = source.shipments
    pool = Pool(launcher, source.bytes_per_rank)
    shape = launcher.shape
    assert shape is not None
    report.take_shape(shape)
    requests = [
        Start(
            rank=rank,
            ranks=len(shape.devices),
            threads=shape.threads,
            device=device,
            sources=[shipment.for_ranks for shipment in shipments],
            settings=settings,
            mailboxes=pool.mailboxes,
        )
        for rank, device in enumerate(shape.devices)
    ]
    client = Client(pool, settings, report, mixtures_of(shipments, is_inner=False))
    try:
        replies = client.ask(requests, timed=False, least_timeout=LEAST_TIMEOUT)
    except BaseException:
        pool.close()  # after a refusal the ranks are alive, but have no model
        raise

    readies = [reply.body for reply in replies]
    client.ready = readies[0]
    client.budget = MemoryBudget(readies, pool.ranks, _ways_to_save_memory(settings))
    for entry, rank in zip(report.ranks, pool.ranks, strict=True):
        entry.pid = rank.pid
        entry.host = rank.host
    return client


def _ways_to_save_memory(settings: Settings) -> list[str]:
    """List the arguments that would need less memory than those that the user gave."""
    ways = []
    if settings.kernels == "plain":
        ways.append('kernels="fused"')
    if settings.dtype == "float64":
        ways.append('dtype="float32"')
    if settings.partition == "index":
        ways.append('partition="spatial"')
    return ways
