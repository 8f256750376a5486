"""UMA's mixtures of linear experts, which are nearly all of its file.

A mixture has several weight matrices, its experts, and applies their weighted sum. The experts' shares depend only on
the whole structure's composition, charge and spin, and on the data set. So the driver forms that sum once, straight
from the file, and the ranks never hold the experts.
"""

import re
from typing import Any

import numpy as np

from gpcalc.catalogue.fairchem import WEIGHTS
from gpcalc.catalogue.mapped import MappedFile, reading

_MIXTURE = re.compile(r"(module\.)*(backbone\..*\.weights)")
# So few of the file's pages are held at once, and little is converted to another dtype.
_EXPERTS_AT_ONCE = 4
_COLUMNS_AT_ONCE = 1 << 18


class Experts:
    """The experts of all mixtures, as [experts, outputs, inputs] by the mixture's name."""

    def __init__(self, stacks: dict[str, np.ndarray], file: MappedFile | None) -> None:
        self._stacks = stacks
        self._file = file
        self._last: tuple[bytes, dict[str, np.ndarray]] = (b"", {})

    @property
    def merged_bytes(self) -> int:
        """The size of one expert of each mixture."""
        return sum(stack[:1].nbytes for stack in self._stacks.values())

    def merged(self, shares: np.ndarray, dtype: str) -> dict[str, np.ndarray]:
        """Return each mixture's weights. The last result is kept, so a replaced rank gets it without the file.

        Raises:
            ModelError: If the file has changed.
        """
        wanted = shares.tobytes() + dtype.encode()
        key, weights = self._last
        if key != wanted:
            shares = shares.astype(dtype)
            weights = {name: _weighted_sum(stack, shares, self._file) for name, stack in self._stacks.items()}
            self._last = (wanted, weights)
        return weights


def take_experts(contents: dict[str, Any], file: MappedFile | None = None) -> Experts | None:
    """Take the experts out of a fairchem checkpoint's contents, and leave the shape of each mixture in its place."""
    weights = contents[WEIGHTS]
    stacks = {}
    for name, values in weights.items():
        match = _MIXTURE.fullmatch(name)
        if match is not None and not isinstance(values, tuple):
            stacks[match[2]] = np.asarray(values)
            weights[name] = tuple(values.shape)
    return Experts(stacks, file) if stacks else None


def _weighted_sum(stack: np.ndarray, shares: np.ndarray, file: MappedFile | None) -> np.ndarray:
    experts = stack.reshape(len(stack), -1)
    result = np.zeros(experts.shape[1], shares.dtype)
    for first in range(0, len(experts), _EXPERTS_AT_ONCE):
        some = slice(first, first + _EXPERTS_AT_ONCE)
        for start in range(0, len(result), _COLUMNS_AT_ONCE):
            columns = slice(start, start + _COLUMNS_AT_ONCE)
            with reading(file):
                result[columns] += shares[some] @ experts[some, columns].astype(shares.dtype, copy=False)
    return result.reshape(stack.shape[1:])
