"""The model contract: what the runtime asks of a torch module. docs/own-models.md describes it for users."""

import inspect
import math
import numbers
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpcalc.errors import ModelError
from gpcalc.graph.graph import Graph


def check_contract(model: object) -> nn.Module:
    name = type(model).__name__
    if not isinstance(model, nn.Module):
        raise ModelError(f"a model must be a torch.nn.Module, but this is a {name}")
    cutoff = getattr(model, "cutoff", None)
    if isinstance(cutoff, torch.Tensor) and cutoff.numel() == 1:
        cutoff = cutoff.item()
    if not isinstance(cutoff, numbers.Real) or not 0 < float(cutoff) < math.inf:
        raise ModelError(f"{name}.cutoff must be a positive distance in Å, but is {cutoff!r}")
    try:
        known_elements(model)
    except (AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"{name}.elements must list the atomic numbers that the model knows") from error
    try:
        inspect.signature(model.forward).bind("graph")
    except TypeError as error:
        raise ModelError(f"{name}.forward must take one argument, the graph") from error
    return model


def known_elements(model: nn.Module) -> tuple[int, ...]:
    return tuple(sorted({int(number) for number in getattr(model, "elements")}))  # noqa: B009


def cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert to `dtype`. In a model of mixed precision the float64 tensors are meant, and stay."""
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    mixed = len({tensor.dtype for tensor in tensors}) > 1
    for tensor in tensors:
        if not (mixed and tensor.dtype == torch.float64):
            tensor.data = tensor.data.to(dtype)
    return model


def move(model: nn.Module, device: torch.device) -> nn.Module:
    """Tensors that modules hold as plain attributes move too."""
    for module in model.modules():
        attributes = vars(module)
        attributes.update({name: value.to(device) for name, value in attributes.items() if torch.is_tensor(value)})
    return model.to(device)


def owned_energies(model: Callable[[Graph], Tensor], graph: Graph) -> Tensor:
    energies = model(graph)
    if not isinstance(energies, Tensor) or energies.shape != (graph.owned,):
        found = f"shape {tuple(energies.shape)}" if isinstance(energies, Tensor) else type(energies).__name__
        raise TypeError(f"a model must return one energy per owned atom, shape ({graph.owned},), not {found}")
    return energies
