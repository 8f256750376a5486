"""The merge job: give the ranks of a model with mixtures of experts the weights for one structure."""

import pickle
from typing import Any

import numpy as np

from gpcalc.pool.client import Client
from gpcalc.protocol.messages import Merge, Route


def run(client: Client, composition: dict[int, int], info: dict[str, Any], with_inner: bool = False) -> None:
    """Make sure that the ranks can evaluate a structure with this composition and info. Usually nothing is sent.

    The ranks work out the experts' shares, and the driver, which alone has the experts, forms their sum.

    Raises:
        InputError: If the model refuses the info.
        ModelError: If the model's file has changed.
    """
    ranks = len(client.pool.ranks)
    for mixture in client.mixtures + (client.inner_mixtures if with_inner else []):
        system = pickle.dumps((composition, info))
        if system == mixture.merged_for:
            continue
        shares = client.ask([Route(mixture.member, composition, info)] * ranks, timed=False)[0].body
        if not np.array_equal(shares, mixture.shares):
            weights = mixture.experts.merged(shares, client.settings.dtype)
            client.ask([Merge(mixture.member, shares, weights)] * ranks, timed=False)
            mixture.shares = shares
        mixture.merged_for = system
