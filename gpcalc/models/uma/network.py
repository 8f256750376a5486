"""UMA or eSEN for one data set, as a model that keeps gpcalc's contract."""

import math
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpcalc.backends.escn import ROWS_IN_USE, ROWS_OF_A_BLOCK
from gpcalc.catalogue.experts import Experts
from gpcalc.graph.graph import Graph
from gpcalc.kernels.signature import dtype_name
from gpcalc.models.footprint import Footprint
from gpcalc.models.uma.conditions import MOLECULAR_DATASET, RANGES, Conditioner, Router, state_in
from gpcalc.nn.escn.stack import Conditions, EscnStack


class Mixtures(NamedTuple):
    """A network's mixtures of experts."""

    router: Router
    layers: dict[str, str]  # by each mixture's name in the file, the name of the stack's weights that it fills
    experts: Experts | None  # None on a rank of a pool, whose driver merges them


class Uma(nn.Module):
    """An `EscnStack`, with what must be done for it once for each composition, charge and spin."""

    info_keys = tuple(RANGES)

    def __init__(
        self,
        stack: EscnStack,
        elements: Collection[int],
        dataset: str,
        conditioner: Conditioner,
        mixtures: Mixtures | None,
        isolated_atoms: dict[int, dict[int | None, float]] | None,
    ) -> None:
        """`isolated_atoms` has their energies by atomic number and charge. It is None if the network knows them."""
        super().__init__()
        self.cutoff = stack.spec.cutoff
        self.elements = elements
        self._stack = stack
        self._dataset = dataset
        self._conditioner = conditioner
        self._mixtures = mixtures
        self._isolated_atoms = isolated_atoms
        self._merged_shares: np.ndarray | None = None

    def stack(self) -> EscnStack:
        return self._stack

    def expert_shares(self, composition: dict[int, int], info: dict[str, Any]) -> np.ndarray:
        """Return the weights with which the experts must be merged for this structure."""
        assert self._mixtures is not None
        conditions = self._conditioner(state_in(info, self._dataset))
        return self._mixtures.router(composition, conditions.embedding).numpy()

    def take_merged(self, shares: np.ndarray, weights: dict[str, np.ndarray]) -> None:
        """Take the weights that `Experts.merged` gives for these shares."""
        assert self._mixtures is not None
        for name, layer in self._mixtures.layers.items():
            self._stack.get_parameter(layer).copy_(torch.from_numpy(weights[name]))
        self._merged_shares = shares

    def prepare(self, composition: dict[int, int], info: dict[str, Any]) -> None:
        """Embed the structure's charge and spin, and see that the experts are merged for it."""
        state = state_in(info, self._dataset)
        missing = [name for name in RANGES if name not in info]
        if self._dataset == MOLECULAR_DATASET and missing:
            warnings.warn(
                f"atoms.info has no {' or '.join(missing)}; omol's defaults are charge 0, spin 1", stacklevel=1
            )

        like = self._stack.elements
        embedding, is_balanced, totals = (values.to(like.device) for values in self._conditioner(state))
        self._stack.conditions = Conditions(embedding.to(like.dtype), is_balanced, totals)
        if self._mixtures is None:
            return
        shares = self.expert_shares(composition, info)
        if self._mixtures.experts is not None:
            self.take_merged(shares, self._mixtures.experts.merged(shares, dtype_name(like.dtype)))
        if self._merged_shares is None or not np.allclose(shares, self._merged_shares, rtol=1e-9, atol=0):
            raise RuntimeError("the experts have not been merged for this structure")

    def forward(self, graph: Graph) -> Tensor:
        """Return the owned atoms' energies in eV, in float64."""
        return self._stack(graph)

    def isolated_energy(self, number: int, info: dict[str, Any]) -> float | None:
        """Return the energy of one atom in open space from the makers' table, or None if the network gives it."""
        if self._isolated_atoms is None:
            return None
        by_charge = self._isolated_atoms.get(number, {})
        energy = by_charge.get(state_in(info, self._dataset).charge, by_charge.get(None))
        if energy is None:
            warnings.warn(
                "this model was not trained on lone atoms, and gpcalc has no table of the makers' with this one's "
                "element and charge, so its energy means little",
                stacklevel=1,
            )
        return energy

    def footprint(self, fused: bool) -> Footprint:
        """Estimate the peak memory. With plain kernels the counts are rough."""
        spec = self._stack.spec
        blocks = len(list(self._stack.blocks))
        if fused:
            rows = ROWS_OF_A_BLOCK * blocks + ROWS_IN_USE
            return Footprint(owned=rows * spec.width, ghost=(blocks + 3) * spec.width, edge=1)
        # Autograd keeps about a dozen rows for each block's atoms and edges. On a grid, a row has all its points.
        channels = max(spec.channels, spec.hidden_channels)
        atom_row = math.prod(spec.grid_shape(spec.max_degree)) if spec.feed_forward == "grid" else spec.components
        edge_row = math.prod(spec.grid_shape(spec.max_order)) if spec.activation == "s2" else spec.components
        return Footprint(
            owned=12 * blocks * atom_row * channels,
            ghost=(blocks + 3) * spec.width,
            edge=12 * blocks * edge_row * channels,
        )
