"""The step job: compute one structure's energy, forces and stress."""

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpcalc.domain.elements import check_elements
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure, check_geometry
from gpcalc.pool.budget import Sizes
from gpcalc.pool.client import Client
from gpcalc.pool.engine import Engine
from gpcalc.pool.evaluation import Evaluation
from gpcalc.pool.jobs import merge, rebuild
from gpcalc.pool.planner import Planner
from gpcalc.pool.report import Report
from gpcalc.protocol.messages import Reply, Step


def run(engine: Engine, planner: Planner, structure: Structure, velocities: np.ndarray | None = None) -> Evaluation:
    """Evaluate a structure on the engine's pool. With `velocities`, that includes the heat flux.

    Raises:
        InputError: If the structure cannot be used, or does not fit in memory.
        ModelError: If the results are not finite.
        WorkerError: If a rank raises, or the pool fails again and again.
    """
    check_geometry(structure)
    with engine.lock:
        evaluation = engine.run(
            partial(_attempt, engine=engine, planner=planner, structure=structure, velocities=velocities)
        )
        evaluation.check(engine.source.name)
        engine.report.steps += 1
        if planner.last_layout is not None and not planner.same_atoms(structure):
            engine.close_pairs.allow_again()
        # The planner learns only from steps that succeed, so that a second attempt gets the same layout.
        planner.observe(evaluation)
        engine.close_pairs.warn_once(evaluation)
        return evaluation


def _attempt(
    client: Client, engine: Engine, planner: Planner, structure: Structure, velocities: np.ndarray | None
) -> Evaluation:
    """Send each rank the positions of its atoms, after a rebuild if one is due, and collect the replies."""
    started = time.perf_counter()
    layout = _choose_layout(client, engine, planner, structure)
    rebuild.run(client, layout, replaced=planner.last_layout)

    info = client.declared_info(structure.info)
    merge.run(client, layout.composition, info)
    requests = [Step(structure.positions.take(ids, axis=0), structure.cell, info) for ids in layout.owned]
    if velocities is not None:
        client.budget.check_heat_flux()
        for request, ids in zip(requests, layout.owned, strict=True):
            request.velocities = velocities[ids]
    replies = client.ask(requests, timed=True)

    record_loads(engine.report, replies)
    evaluation = Evaluation(layout, [reply.body for reply in replies], structure.volume)
    engine.report.step_seconds = time.perf_counter() - started
    return evaluation


def _choose_layout(client: Client, engine: Engine, planner: Planner, structure: Structure) -> Layout:
    """Return the last step's layout if it still holds, and otherwise split the atoms between the ranks afresh."""
    cutoff = client.ready.cutoff
    layout = planner.reusable_layout(structure, cutoff)
    if layout is not None:
        return layout
    check_elements(structure.numbers, client.ready.elements, engine.source.name)
    client.budget.check_step(Sizes(len(structure.numbers), ghosts=0, edges=0))
    return planner.new_layout(structure, cutoff, ranks=len(client.pool.ranks))


def record_loads(report: Report, replies: Sequence[Reply]) -> None:
    """Note each rank's atoms, ghosts, edges and traffic in one step."""
    for entry, reply in zip(report.ranks, replies, strict=True):
        entry.owned = len(reply.body.energies)
        entry.ghosts = reply.body.ghosts
        entry.edges = int(reply.body.edge_counts.sum())
        entry.bytes_exchanged = reply.bytes_sent
