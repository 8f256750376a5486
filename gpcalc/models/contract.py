"""The model contract: what a rank asks of any torch module that it runs. docs/own-models.md describes it for users.

A model has a `cutoff` in Å and the atomic numbers that it knows as `elements`. Its `forward` takes a `Graph`, and
returns the energy of each owned atom in eV.
"""

import inspect
import math
import numbers
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpcalc.errors import ModelError
from gpcalc.graph.graph import Graph


def check_contract(model: object) -> nn.Module:
    """Return the model, or raise a `ModelError` that names the part of the contract that it breaks."""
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
    """Return the model's atomic numbers in ascending order, each once."""
    elements = getattr(model, "elements")  # noqa: B009 (torch declares every attribute to be a tensor or a module)
    return tuple(sorted({int(number) for number in elements}))


def cast(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert the model's parameters and buffers to `dtype`, in place.

    A model that mixes precisions keeps its float64 tensors. Its author chose them, usually for reference energies.
    """
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    is_mixed = len({tensor.dtype for tensor in tensors}) > 1
    for tensor in tensors:
        if not (is_mixed and tensor.dtype == torch.float64):
            tensor.data = tensor.data.to(dtype)
    return model


def move(model: nn.Module, device: torch.device) -> nn.Module:
    """Move the model to `device`, with the tensors that its modules hold as plain attributes, which torch leaves."""
    for module in model.modules():
        attributes = vars(module)
        for name, value in list(attributes.items()):
            if torch.is_tensor(value):
                attributes[name] = value.to(device)
    return model.to(device)


def owned_energies(model: Callable[[Graph], Tensor], graph: Graph) -> Tensor:
    """Run the model, and check that it gives one energy for each owned atom."""
    energies = model(graph)
    if not isinstance(energies, Tensor) or energies.shape != (graph.owned,):
        found = f"shape {tuple(energies.shape)}" if isinstance(energies, Tensor) else type(energies).__name__
        raise TypeError(f"a model must return one energy per owned atom, shape ({graph.owned},), not {found}")
    return energies
