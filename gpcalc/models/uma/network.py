"""The eSCN-MD network of UMA and eSEN (Wood et al., arXiv 2506.23971), on fairchem's layers."""

import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpcalc.errors import InputError
from gpcalc.graph.graph import Graph
from gpcalc.models.footprint import Footprint
from gpcalc.models.uma.edges import EdgeFrames, EdgeStep
from gpcalc.models.uma.experts import MergedExperts, routing
from gpcalc.nn.recompute import tiled

_ATOMS_PER_TILE = 2048
_RANGES = {"charge": (-100, 100), "spin": (0, 100)}
_DEGENERACY = 0.01  # Å²; fairchem keeps neighbours this close to the last that it counts


class Output(NamedTuple):
    layers: nn.Module  # scalars → one energy
    expert: int | None
    scale: float
    offset: float  # eV, for the whole structure
    shift: Tensor  # [atomic number], eV


class Uma(nn.Module):
    info_keys = tuple(_RANGES)

    def __init__(self, backbone: Any, output: Output, task: str, knows_lone_atoms: bool) -> None:
        super().__init__()
        self.backbone, self.readout, self._task = backbone, output.layers, task
        self._scale, self._offset, self._knows_lone_atoms = output.scale, output.offset, knows_lone_atoms
        self.cutoff, self.elements = backbone.cutoff, range(1, min(backbone.max_num_elements, len(output.shift)))
        self.shift = output.shift  # a plain attribute stays float64
        self.mixtures = MergedExperts(backbone.blocks)
        if output.expert is not None:
            by_task = MergedExperts(self.readout)
            by_task.merge(torch.eye(len(by_task.experts[0]))[output.expert])
        frames, self._shape = EdgeFrames(backbone), (backbone.sph_feature_size, backbone.sphere_channels)
        layers = [backbone.edge_degree_embedding, *(block.edge_wise for block in backbone.blocks)]
        self.steps = nn.ModuleList(EdgeStep(frames, layer, self._shape) for layer in layers)

    def prepare(self, composition: dict[int, int], info: dict[str, Any]) -> None:
        values = {"charge": 0, "spin": int(self._task == "omol")} | info
        for name, (least, most) in _RANGES.items():
            if not (isinstance(values[name], numbers.Real) and values[name] in range(least, most + 1)):
                raise InputError(
                    f"atoms.info[{name!r}] must be a whole number from {least} to {most}, but is {values[name]!r}"
                )
        if self._task == "omol" and (missing := [name for name in _RANGES if name not in info]):
            warnings.warn(
                f"atoms.info has no {' or '.join(missing)}; omol's defaults are charge 0, spin 1", stacklevel=1
            )
        self._charge, self._spin = int(values["charge"]), int(values["spin"])
        state = [torch.tensor([value]).to(self.shift.device) for value in (self._charge, self._spin)]
        self._system = self.backbone.csd_embedding(*state, [self._task])
        if len(self.mixtures.experts):
            self.mixtures.merge(routing(self.backbone, composition, self._system))

    def forward(self, graph: Graph) -> Tensor:
        backbone, numbers, weights = self.backbone, graph.numbers[: graph.owned], self._edge_weights(graph)
        if graph.total_atoms == graph.owned == 1 and not (len(graph.vectors) or self._knows_lone_atoms):
            warnings.warn(
                "this model was not trained on lone atoms; fairchem looks their energies up instead", stacklevel=1
            )
        embedding = backbone.sphere_embedding(numbers) + self._system
        features = self._add_scalars(self.steps[0](graph, None, weights), embedding)
        for block, step in zip(backbone.blocks, list(self.steps)[1:], strict=True):
            local = graph.exchange(_by_atom(partial(self._before_edges, block), features))
            features = _by_atom(partial(self._after_edges, block), features + step(graph, local, weights))
            features = self._balanced(features, graph)
        energies = _by_atom(lambda rows: self.readout(backbone.norm(rows)[:, 0]), features, width=1)[:, 0]
        return energies.double() * self._scale + self.shift[numbers] + self._offset / max(graph.total_atoms, 1)

    @staticmethod
    def _add_scalars(features: Tensor, scalars: Tensor) -> Tensor:
        return torch.cat([features[:, :1] + scalars[:, None], features[:, 1:]], dim=1)

    def _before_edges(self, block: Any, features: Tensor) -> Tensor:
        return self._add_scalars(block.norm_1(features), self._system)

    @staticmethod
    def _after_edges(block: Any, features: Tensor) -> Tensor:
        return features + block.atom_wise(block.norm_2(features))

    def _balanced(self, features: Tensor, graph: Graph) -> Tensor:
        """Some scalar channels are shifted so that they sum, over all ranks, to the charge or the unpaired spins."""
        backbone = self.backbone
        charge = backbone.charge_channel_start, backbone.charge_channel_end, self._charge
        for start, stop, total in (charge, (backbone.spin_channel_start, backbone.spin_channel_end, self._spin - 1)):
            if stop > start:
                excess = (graph.sum(features[:, 0, start:stop].double().sum(dim=0)) - total) / max(graph.total_atoms, 1)
                shift = nn.functional.pad(-excess.to(features.dtype), (start, self._shape[1] - stop))
                features = self._add_scalars(features, shift[None])
        return features

    def _edge_weights(self, graph: Graph) -> Tensor | None:
        """One, or zero for the edges that fairchem drops where an atom has more than `max_neighbors`."""
        most = self.backbone.max_neighbors
        if not 0 < most < graph.most_neighbours:
            return None
        squares = graph.vectors.detach().double().square().sum(dim=1)
        ascending = squares[(graph.receivers + squares / (2 * self.cutoff**2)).argsort()]
        limits = ascending[torch.minimum(graph.edge_starts[:-1] + most, graph.edge_starts[1:] - 1)] + _DEGENERACY
        return (squares <= limits[graph.receivers]).to(graph.vectors.dtype)

    def footprint(self, fused: bool) -> Footprint:
        row, blocks = self._shape[0] * self._shape[1], len(self.backbone.blocks)
        return Footprint((3 * blocks + 6) * row, (blocks + 3) * row, 8 if fused else 12 * blocks * row)


def _by_atom(function: Callable[[Tensor], Tensor], features: Tensor, width: int | None = None) -> Tensor:
    """Tile by tile, keeping only the input. An empty rank still hands on its place in autograd."""
    if len(features) == 0:
        return features if width is None else features[:, 0, :width]
    return tiled(function, features, [], _ATOMS_PER_TILE)
