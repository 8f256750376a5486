"""What the network is told of the whole structure, and the shares of its experts that follow from that.

All this is small, and is worked out on the host in float64, whatever the network's own device and dtype.
"""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from gpcalc.errors import InputError
from gpcalc.models.uma.weights import Weights, perceptron
from gpcalc.nn.escn.stack import Conditions

RANGES = {"charge": (-100, 100), "spin": (0, 100)}  # the least and the most that fairchem's embeddings cover
MOLECULAR_DATASET = "omol"
_LEAST_SHARE = 0.005  # which each expert gets beside its part of a softmax


class State(NamedTuple):
    charge: int
    spin: int  # the multiplicity, or zero if it is not given


def state_in(info: dict[str, Any], dataset: str) -> State:
    """Return the charge and the spin in `atoms.info`, or the data set's defaults."""
    values = {"charge": 0, "spin": 1 if dataset == MOLECULAR_DATASET else 0} | info
    for name, (least, most) in RANGES.items():
        if not (isinstance(values[name], Real) and values[name] in range(least, most + 1)):
            raise InputError(
                f"atoms.info[{name!r}] must be a whole number from {least} to {most}, but is {values[name]!r}"
            )
    return State(int(values["charge"]), int(values["spin"]))


class Conditioner:
    """Makes the network's `Conditions` for one data set."""

    def __init__(self, options: dict[str, Any], weights: Weights, dataset: str) -> None:
        self._channels = options["sphere_channels"]
        self._charge_channels = list(options["charge_balanced_channels"] or ())
        self._spin_channels = list(options["spin_balanced_channels"] or ())
        self._tables = {name: _embedding_table(name, options, weights) for name in RANGES}
        self._of_dataset = torch.empty(0, dtype=torch.float64)
        if options["use_dataset_embedding"]:
            name = options["dataset_mapping"][dataset] if options["dataset_mapping"] else dataset
            stored = weights.exact(f"backbone.dataset_embedding.dataset_emb_dict.{name}.weight", 1, self._channels)
            self._of_dataset = stored[0]
        inputs = 2 * self._channels + len(self._of_dataset)
        self._mix = weights.exact_linear("backbone.mix_csd", inputs, self._channels)

    def __call__(self, state: State) -> Conditions:
        of_charge = self._tables["charge"][state.charge - RANGES["charge"][0]]
        embedding = silu(self._mix(torch.cat([of_charge, self._tables["spin"][state.spin], self._of_dataset])))
        is_balanced = torch.zeros(self._channels, dtype=torch.float64)
        is_balanced[self._charge_channels + self._spin_channels] = 1
        totals = torch.zeros_like(is_balanced)
        totals[self._charge_channels] = state.charge
        totals[self._spin_channels] = state.spin - 1
        return Conditions(embedding, is_balanced, totals)


def _embedding_table(name: str, options: dict[str, Any], weights: Weights) -> Tensor:
    """Return [value, channels], for each charge or each spin in its range."""
    least, most = RANGES[name]
    channels = options["sphere_channels"]
    prefix = f"backbone.{name}_embedding"
    values = torch.arange(least, most + 1, dtype=torch.float64)
    if options["chg_spin_emb_type"] == "rand_emb":
        return weights.exact(f"{prefix}.rand_emb.weight", len(values), channels)
    if options["chg_spin_emb_type"] == "lin_emb":
        if name == "spin":
            values[0] = -100  # fairchem's mark for a spin that is not given
        return weights.exact_linear(f"{prefix}.lin_emb", 1, channels)(values[:, None])
    phases = 2 * math.pi * values[:, None] * weights.exact(f"{prefix}.W", channels // 2)
    table = torch.cat([phases.sin(), phases.cos()], dim=1)
    if name == "spin":
        table[0] = 0
    return table


class Router:
    """Decides the experts' shares."""

    def __init__(self, options: dict[str, Any], weights: Weights) -> None:
        channels = options["sphere_channels"]
        experts = options["num_experts"]
        self._uses_softmax = options["moe_expert_coefficient_norm"] == "softmax"
        # That release was trained with one more row, of zeros, in its mean over the atoms.
        self._further_rows = 1 if options["model_id"] == "UMA-S-1.2" else 0
        self._of_elements = None
        if options["use_composition_embedding"]:
            name = "backbone.composition_embedding.weight"
            self._of_elements = weights.exact(name, options["max_num_elements"], channels)
        widths = [channels if self._of_elements is None else 2 * channels, 2 * experts, 2 * experts, experts]
        layers = [weights.exact_linear(f"backbone.routing_mlp.{2 * n}", widths[n], widths[n + 1]) for n in range(3)]
        self._perceptron = perceptron(layers)

    def __call__(self, composition: dict[int, int], embedding: Tensor) -> Tensor:
        """Return [experts], from the count of each atomic number and the `Conditions`' embedding."""
        inputs = embedding
        if self._of_elements is not None:
            numbers = sorted(composition)
            counts = torch.tensor([composition[number] for number in numbers], dtype=torch.float64)
            fractions = counts / max(sum(composition.values()) + self._further_rows, 1)
            inputs = torch.cat([fractions @ self._of_elements[numbers], embedding])
        scores = silu(self._perceptron(inputs))
        if self._uses_softmax:
            return scores.softmax(dim=0) + _LEAST_SHARE
        sizes = scores.abs() + 2
        return sizes / sizes.sum()
