"""The eSCN-MD network of UMA and eSEN (Wood et al., arXiv 2506.23971), on fairchem's layers.

Features are [atoms, component, channel], where the components are those of the spherical harmonics, and the first is
the scalar. Each block adds to them a sum over the atom's edges, and then a function of the atom alone.
"""

import warnings
from collections.abc import Callable
from functools import partial
from numbers import Real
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
_RANGES = {"charge": (-100, 100), "spin": (0, 100)}  # the least and the most that fairchem's embeddings cover
_DEGENERACY = 0.01  # Å²; fairchem also keeps neighbours whose squared distance is this close to the last one's


class Output(NamedTuple):
    """How the last features become energies: layers(scalars) · scale + shift, and once for the structure, offset."""

    layers: nn.Module  # [atoms, channels] → [atoms, 1]
    expert: int | None  # the data set's, if those layers have one for each
    scale: float  # eV
    offset: float  # eV
    shift: Tensor  # [atomic number], eV


class Uma(nn.Module):
    """fairchem's backbone and one data set's output, as a model that keeps gpcalc's contract."""

    info_keys = tuple(_RANGES)

    def __init__(self, backbone: Any, output: Output, dataset: str, knows_lone_atoms: bool) -> None:
        super().__init__()
        self.cutoff = backbone.cutoff
        self.elements = range(1, min(backbone.max_num_elements, len(output.shift)))
        self.backbone = backbone
        self.readout = output.layers
        self.shift = output.shift  # a plain attribute stays float64
        self._scale = output.scale
        self._offset = output.offset
        self._dataset = dataset
        self._knows_lone_atoms = knows_lone_atoms
        self._components = backbone.sph_feature_size
        self._channels = backbone.sphere_channels

        self.mixtures = MergedExperts(backbone.blocks)
        if output.expert is not None:
            readout_mixtures = MergedExperts(self.readout)
            one_hot = torch.eye(len(readout_mixtures.experts[0]))[output.expert]
            readout_mixtures.merge(one_hot)

        # The first step starts the features from the edges alone. Each of the others belongs to a block.
        frames = EdgeFrames(backbone)
        layers = [backbone.edge_degree_embedding] + [block.edge_wise for block in backbone.blocks]
        self.steps = nn.ModuleList(EdgeStep(frames, layer, (self._components, self._channels)) for layer in layers)

    def prepare(self, composition: dict[int, int], info: dict[str, Any]) -> None:
        """Embed the structure's charge and spin, and merge the experts for it."""
        is_molecular = self._dataset == "omol"
        values = {"charge": 0, "spin": 1 if is_molecular else 0} | info
        for name, (least, most) in _RANGES.items():
            if not (isinstance(values[name], Real) and values[name] in range(least, most + 1)):
                raise InputError(
                    f"atoms.info[{name!r}] must be a whole number from {least} to {most}, but is {values[name]!r}"
                )
        missing = [name for name in _RANGES if name not in info]
        if is_molecular and missing:
            warnings.warn(
                f"atoms.info has no {' or '.join(missing)}; omol's defaults are charge 0, spin 1", stacklevel=1
            )

        self._charge = int(values["charge"])
        self._spin = int(values["spin"])
        charge = torch.tensor([self._charge]).to(self.shift.device)
        spin = torch.tensor([self._spin]).to(self.shift.device)
        self._system = self.backbone.csd_embedding(charge, spin, [self._dataset])  # [1, channels]
        if len(self.mixtures.experts) > 0:
            self.mixtures.merge(routing(self.backbone, composition, self._system))

    def forward(self, graph: Graph) -> Tensor:
        """Return the owned atoms' energies in eV, in float64."""
        numbers = graph.numbers[: graph.owned]
        weights = self._edge_weights(graph)
        is_lone_atom = graph.total_atoms == graph.owned == 1 and len(graph.vectors) == 0
        if is_lone_atom and not self._knows_lone_atoms:
            warnings.warn(
                "this model was not trained on lone atoms; fairchem looks their energies up instead", stacklevel=1
            )

        first_step, *block_steps = self.steps
        embedding = self.backbone.sphere_embedding(numbers) + self._system
        features = _add_scalars(first_step(graph, None, weights), embedding)
        for block, step in zip(self.backbone.blocks, block_steps, strict=True):
            local = graph.exchange(_in_tiles(partial(self._before_edges, block), features))
            features = _in_tiles(partial(self._after_edges, block), features + step(graph, local, weights))
            features = self._balanced(features, graph)
        energies = _in_tiles(self._read_out, features, width=1)[:, 0]
        return energies.double() * self._scale + self.shift[numbers] + self._offset / max(graph.total_atoms, 1)

    def _before_edges(self, block: Any, features: Tensor) -> Tensor:
        return _add_scalars(block.norm_1(features), self._system)

    @staticmethod
    def _after_edges(block: Any, features: Tensor) -> Tensor:
        return features + block.atom_wise(block.norm_2(features))

    def _read_out(self, features: Tensor) -> Tensor:
        return self.readout(self.backbone.norm(features)[:, 0])

    def _balanced(self, features: Tensor, graph: Graph) -> Tensor:
        """Make some scalar channels sum to the structure's charge, and others to its number of unpaired spins."""
        backbone = self.backbone
        charge_channels = slice(backbone.charge_channel_start, backbone.charge_channel_end)
        spin_channels = slice(backbone.spin_channel_start, backbone.spin_channel_end)
        features = self._shifted_to_total(features, graph, charge_channels, total=self._charge)
        return self._shifted_to_total(features, graph, spin_channels, total=self._spin - 1)

    def _shifted_to_total(self, features: Tensor, graph: Graph, channels: slice, total: int) -> Tensor:
        """Shift these scalar channels of every atom alike, so that each sums to `total` over the atoms of all ranks."""
        if channels.stop <= channels.start:
            return features
        sums = graph.sum(features[:, 0, channels].double().sum(dim=0))
        excess = (sums - total) / max(graph.total_atoms, 1)
        shift = nn.functional.pad(-excess.to(features.dtype), (channels.start, self._channels - channels.stop))
        return _add_scalars(features, shift[None])

    def _edge_weights(self, graph: Graph) -> Tensor | None:
        """Return one for each edge that fairchem keeps and zero for the others, or None if it keeps all.

        It keeps only the nearest `max_neighbors` senders of each receiver.
        """
        most = self.backbone.max_neighbors
        if not 0 < most < graph.most_neighbours:
            return None
        squares = graph.vectors.detach().double().square().sum(dim=1)  # [edges], Å²
        # The fraction is below one, so this sorts by receiver, and each receiver's edges by length.
        order = (graph.receivers + squares / (2 * self.cutoff**2)).argsort()
        # As in fairchem, the limit is set by the edge after the first `most`, or by the last if there are no more.
        limiting_edges = torch.minimum(graph.edge_starts[:-1] + most, graph.edge_starts[1:] - 1)  # [owned]
        limits = squares[order][limiting_edges] + _DEGENERACY
        return (squares <= limits[graph.receivers]).to(graph.vectors.dtype)

    def footprint(self, fused: bool) -> Footprint:
        """Estimate the peak memory. The unit is one atom's features; the counts are rough."""
        row = self._components * self._channels
        blocks = len(self.backbone.blocks)
        return Footprint(
            owned=(3 * blocks + 6) * row,  # the inputs of each block's three parts are kept, and a few are in use
            ghost=(blocks + 3) * row,  # only the input of each block's edge step
            edge=8 if fused else 12 * blocks * row,  # the fused form keeps no edge's messages
        )


def _add_scalars(features: Tensor, scalars: Tensor) -> Tensor:
    """Add `scalars`, [atoms or 1, channels], to the first component."""
    return torch.cat([features[:, :1] + scalars[:, None], features[:, 1:]], dim=1)


def _in_tiles(function: Callable[[Tensor], Tensor], features: Tensor, width: int | None = None) -> Tensor:
    """Apply a function of single atoms tile by tile, keeping only its input for the reverse pass.

    It returns features again or, if `width` is given, [atoms, width].
    """
    if len(features) > 0:
        return tiled(function, features, [], _ATOMS_PER_TILE)
    # fairchem's layers take no empty input. A slice of the features keeps an empty rank's place in autograd.
    if width is None:
        return features
    return features[:, 0, :width]
