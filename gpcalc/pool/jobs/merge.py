"""The merge job: give the ranks of a model with mixtures of experts the weights for one structure."""

import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpcalc.pool.client import Client
from gpcalc.protocol.messages import Idle, Merge, Route


def run(
    client: Client,
    composition: dict[int, int],
    info: dict[str, Any],
    with_inner: bool = False,
    ranks: Iterable[int] | None = None,
) -> None:
    """Make sure that the ranks can evaluate a structure with this composition and info. Usually nothing is sent.

    The ranks work out the experts' shares, and the driver, which alone has the experts, forms their sum. If only some
    `ranks` are named, the others keep the weights that they have.

    Raises:
        InputError: If the model refuses the info.
        ModelError: If the model's file has changed.
    """
    everyone = range(len(client.pool.ranks))
    wanted = list(everyone if ranks is None else ranks)
    for mixture in client.mixtures + (client.inner_mixtures if with_inner else []):
        system = pickle.dumps((composition, info))
        if all(mixture.merged_for.get(rank) == system for rank in wanted):
            continue
        shares = client.ask([Route(mixture.member, composition, info)] * len(everyone), timed=False)[0].body
        stale = [rank for rank in wanted if not np.array_equal(shares, mixture.shares.get(rank, ()))]
        if stale:
            request = Merge(mixture.member, shares, mixture.experts.merged(shares, client.settings.dtype))
            client.ask([request if rank in stale else Idle() for rank in everyone], timed=False)
            mixture.shares |= dict.fromkeys(stale, shares)
        mixture.merged_for |= dict.fromkeys(wanted, system)
