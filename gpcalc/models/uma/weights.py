"""The weights of a fairchem checkpoint, by name and with their shapes checked."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpcalc.errors import ModelError
from gpcalc.models.reading import finite, not_implemented

# The first are constants of fairchem's rotations. The others belong to data sets that were not chosen.
_NOT_NEEDED = re.compile(r"backbone\.(Jd_\d+|dataset_embedding\..*)")


class Weights:
    """Hands out copies of the weights, and notes which it has handed out.

    Attributes:
        mixtures: By the name of each mixture of experts, the weights of the linear layer that stands in its place.
            They are zero until the experts have been merged.
    """

    def __init__(self, stored: dict[str, Any], dtype: torch.dtype, experts: int) -> None:
        """A mixture is stored as its shape: see `catalogue/experts.py`."""
        # A name starts with "module." once for each wrapper that the model was trained in.
        self._stored = {re.sub(r"^(module\.)+", "", name): values for name, values in stored.items()}
        self._unused = {name for name in self._stored if name.startswith("backbone.")}
        self.dtype = dtype
        self._experts = experts
        self.mixtures: dict[str, Tensor] = {}

    def exact(self, name: str, *shape: int) -> Tensor:
        """In float64."""
        values = self._stored[name]
        self._check_shape(name, tuple(values.shape), shape)
        return finite(name, values if torch.is_tensor(values) else torch.from_numpy(np.array(values)))

    def take(self, name: str, *shape: int) -> Tensor:
        return self.exact(name, *shape).to(self.dtype)

    def linear(self, name: str, inputs: int, outputs: int, biased: bool = True) -> nn.Linear:
        """A linear layer, or a mixture of them."""
        bias = self.take(f"{name}.bias", outputs) if biased else None
        mixture = f"{name}.weights"
        if mixture not in self._stored:
            return linear_layer(self.take(f"{name}.weight", outputs, inputs), bias)
        self._check_shape(mixture, self._stored[mixture], (self._experts, outputs, inputs))
        layer = linear_layer(torch.zeros(outputs, inputs, dtype=self.dtype), bias)
        self.mixtures[mixture] = layer.weight
        return layer

    def exact_linear(self, name: str, inputs: int, outputs: int) -> nn.Linear:
        """In float64."""
        return linear_layer(self.exact(f"{name}.weight", outputs, inputs), self.exact(f"{name}.bias", outputs))

    def refuse_unused(self) -> None:
        """A backbone's weights that nothing has asked for belong to a layer that gpcalc does not know."""
        unknown = sorted(name for name in self._unused if not _NOT_NEEDED.fullmatch(name))
        if unknown:
            raise not_implemented(f"a layer with the weights {unknown[0]}")

    def _check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        self._unused.discard(name)
        if found != expected:
            raise ModelError(f"its weights do not fit its configuration: {name} is {list(found)}, not {list(expected)}")


def linear_layer(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    outputs, inputs = weight.shape
    layer = nn.Linear(1, 1, bias=False)  # a small one, whose own weights cost nothing to draw
    layer.in_features = inputs
    layer.out_features = outputs
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def perceptron(layers: list[nn.Linear]) -> nn.Sequential:
    """With SiLU between the layers."""
    modules: list[nn.Module] = []
    for layer in layers:
        modules += [layer, nn.SiLU()]
    return nn.Sequential(*modules[:-1])
