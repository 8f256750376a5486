"""Read a file of dicts, numbers and tensors that `torch.save` wrote, without running any code from it."""

import io
import pickle
import re
import warnings
from typing import Any

import numpy as np
import torch

from gpcalc.catalogue.recognise import DAMAGED
from gpcalc.errors import ModelError

_PLAIN_DTYPES = "?bBhHiIlLqQefdU"  # NumPy's codes for booleans, integers, reals and text


def read_torch_file(content: bytes) -> Any:
    """Return what the file holds, through torch's restricted unpickler, with NumPy's arrays as the only addition."""
    try:
        with torch.serialization.safe_globals(_numpy_globals()), warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # damaged bytes can fail in any way
        # torch names a class or function that it refused, but can also read such a name into bytes that are no pickle.
        refused = re.search(r"GLOBAL (\S+)", str(error))
        is_archive_or_pickle = content.startswith((b"PK", pickle.PROTO))
        if isinstance(error, pickle.UnpicklingError) and refused and is_archive_or_pickle:
            raise ModelError(f"it asks to run {refused[1]}, and gpcalc runs no code from checkpoints") from None
        raise ModelError(DAMAGED) from error


def _numpy_globals() -> list[Any]:
    """Return the classes and functions that a pickle needs for plain NumPy arrays and scalars."""
    allowed: list[Any] = [np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in _PLAIN_DTYPES}
    # The two functions that build them are private, but an array and a scalar say which they are when pickled.
    build_array = np.empty(0).__reduce__()[0]
    build_scalar = np.float64().__reduce__()[0]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # their home in NumPy 1, and in NumPy 2
        allowed.append((build_array, f"{module}._reconstruct"))
        allowed.append((build_scalar, f"{module}.scalar"))
    return allowed
