"""What training changes in a MACE model."""

import torch
from torch import Tensor

from gpcalc.catalogue.record import Record
from gpcalc.models.reading import choose_head

_WITH_CONSTANTS = ("atomic_energies_fn", "pair_repulsion_fn", "scale_shift", "distance_transform", "cutoff_fn")


def mace_parameters(module: Record, prefix: str = "") -> dict[str, Tensor]:
    """Those of the makers' modules, by their names in the makers' model."""
    state = module.state if isinstance(module.state, dict) else {}  # e3nn's generated code is pickled otherwise
    found = {}
    for name, values in state.get("_parameters", {}).items():
        if isinstance(values, Tensor) and values.numel():
            found[prefix + name] = values
    for name, child in state.get("_modules", {}).items():
        if isinstance(child, Record) and name not in _WITH_CONSTANTS:
            found |= mace_parameters(child, f"{prefix}{name}.")
    return found


def shift_mace(model: Record, head: str | None, changes: Tensor) -> None:
    numbers = [int(number) for number in model["atomic_numbers"]]
    block = model["atomic_energies_fn"]
    energies = torch.as_tensor(block["atomic_energies"], dtype=torch.float64).contiguous().clone()
    energies.view(-1, len(numbers))[choose_head(head, model.get("heads", ["Default"]))] += changes[numbers]
    block.state["_buffers"]["atomic_energies"] = energies
