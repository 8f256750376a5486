"""Read a file that torch.save wrote, without running any code from it."""

import io
import pickle
import re
import warnings
from typing import Any

import numpy as np
import torch

from gpcalc.catalogue.recognise import DAMAGED
from gpcalc.errors import ModelError


def _numpy_globals() -> list[Any]:
    """What plain numeric arrays and scalars need, under the names that NumPy 1 and 2 give them."""
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    aliases = [(f, f"numpy.{core}.multiarray.{name}") for name, f in builders.items() for core in ("core", "_core")]
    return [*aliases, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}]


def read_torch_file(content: bytes) -> Any:
    try:
        with torch.serialization.safe_globals(_numpy_globals()), warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # damaged bytes can fail in any way
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named and content.startswith((b"PK", b"\x80")):
            raise ModelError(f"it asks to run {named[1]}, and gpcalc runs no code from checkpoints") from None
        raise ModelError(DAMAGED) from error
