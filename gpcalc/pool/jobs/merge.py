"""The merge job: give the ranks of a model with mixtures of experts the weights for one structure."""

import pickle
from typing import Any

import numpy as np

from gpcalc.pool.client import Client
from gpcalc.protocol.messages import Merge, Route


def run(client: Client, composition: dict[int, int], info: dict[str, Any]) -> None:
    """Make sure that the ranks can evaluate a structure with this composition and info. Usually nothing is sent.

    The ranks work out the experts' shares, and the driver, which alone has the experts, forms their sum.

    Raises:
        InputError: If the model refuses the info.
        ModelError: If the model's file has changed.
    """
    if client.experts is None:
        return
    system = pickle.dumps((composition, info))
    if system == client.merged_for:
        return
    ranks = len(client.pool.ranks)
    shares = client.ask([Route(composition, info)] * ranks, timed=False)[0].body
    if not np.array_equal(shares, client.merged_shares):
        weights = client.experts.merged(shares, client.settings.dtype)
        client.ask([Merge(shares, weights)] * ranks, timed=False)
        client.merged_shares = shares
    client.merged_for = system
