"""Refuse the elements that a model does not know."""

from collections.abc import Collection

import numpy as np
from ase.data import chemical_symbols

from gpcalc.domain.structure import list_briefly
from gpcalc.errors import InputError


def check_elements(numbers: np.ndarray, known: Collection[int], model_name: str) -> None:
    """Raise an `InputError` that names the atoms whose elements the model does not know."""
    is_unknown = ~np.isin(numbers, list(known))
    if is_unknown.any():
        names = list_briefly(_element_name(number) for number in np.unique(numbers[is_unknown]))
        atoms = list_briefly(np.flatnonzero(is_unknown))
        raise InputError(f"{model_name} does not know the element {names} (atom {atoms})")


def _element_name(number: int) -> str:
    if 0 <= number < len(chemical_symbols):
        return chemical_symbols[number]
    return str(number)
