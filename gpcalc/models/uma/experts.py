"""UMA's mixtures of linear experts, merged into plain linear layers for one system at a time.

A mixture has several weight matrices, its experts, and applies their weighted mean. The experts' shares depend only on
the whole structure's composition, charge and spin, and on the data set. So the mean is formed once, not on every step.
"""

from typing import Any

import torch
from torch import Tensor, nn


class MergedExperts(nn.Module):
    """Puts a linear layer in the place of each mixture under `root`, and keeps the experts so as to merge again."""

    def __init__(self, root: nn.Module) -> None:
        from fairchem.core.models.uma.nn.mole import MOLE

        super().__init__()
        self.experts = nn.ParameterList()  # [experts, outputs, inputs] for each layer
        self._layers: list[nn.Linear] = []
        for parent in list(root.modules()):
            for name, child in list(parent._modules.items()):
                if isinstance(child, MOLE):
                    layer = nn.Linear(child.in_features, child.out_features, bias=False, dtype=child.weights.dtype)
                    layer.bias = child.bias
                    setattr(parent, name, layer.requires_grad_(False))
                    self.experts.append(child.weights)
                    self._layers.append(layer)

    def merge(self, shares: Tensor) -> None:
        """Set each layer's weights to the mean of its experts, with these `shares`, [experts]."""
        with torch.no_grad():
            for experts, layer in zip(self.experts, self._layers, strict=True):
                mean = shares.to(experts) @ experts.flatten(1)
                layer.weight.copy_(mean.view_as(layer.weight))


def routing(backbone: Any, composition: dict[int, int], system: Tensor) -> Tensor:
    """Return the experts' shares, [experts].

    Args:
        backbone: fairchem's.
        composition: How many atoms of each atomic number the whole structure has.
        system: The embedding of its charge, its spin and the data set, [1, channels].
    """
    inputs = system
    if backbone.use_composition_embedding:
        inputs = torch.cat([_mean_embedding(backbone, composition), system], dim=1)
    return backbone.mole_expert_coefficient_norm(backbone.routing_mlp(inputs))[0]


def _mean_embedding(backbone: Any, composition: dict[int, int]) -> Tensor:
    """Return the mean, over all atoms, of their elements' embeddings, [1, channels]."""
    table = backbone.composition_embedding.weight  # [atomic number, channels]
    counts = torch.zeros(backbone.max_num_elements).double()
    counts[list(composition)] = torch.tensor(list(composition.values())).double()
    atoms = counts.sum()
    if backbone.model_id == "UMA-S-1.2":  # that release was trained with one more row, of zeros, in its mean
        atoms = atoms + 1
    fractions = counts / atoms.clamp(min=1)
    return fractions.to(table)[None] @ table
