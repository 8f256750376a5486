"""A generated kernel is trusted on a device only once it has matched its plain twin there."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Form = TypeVar("Form")

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-5}  # of the largest value; they allow for the radial tables
_verdicts: dict[Hashable, bool] = {}


def sample(like: Tensor, *shape: int, seed: int) -> Tensor:
    """Normal numbers of `like`'s dtype and device. The model's random state is left alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=like.dtype).to(like.device)


def checked(name: str, key: Hashable, fused: Form, plain: Form, trial: Callable[[Form], Sequence[Tensor]]) -> Form:
    """Return `fused` if its `trial` gives what that of `plain` does, and otherwise warn and return `plain`.

    The trial is run once for each `key`, which stands for the generated code.
    """
    if (name, key) not in _verdicts:
        fault = _fault(trial, fused, expected=trial(plain))
        if fault is not None:
            warnings.warn(f"the fused {name} kernel {fault}, so the far slower plain one is used", stacklevel=1)
        _verdicts[name, key] = fault is None
    return fused if _verdicts[name, key] else plain


def _fault(trial: Callable[[Form], Sequence[Tensor]], fused: Form, expected: Sequence[Tensor]) -> str | None:
    """What is wrong with the fused form, if anything."""
    try:
        for found, exact in zip(trial(fused), expected, strict=True):
            error = float((found - exact).abs().max())
            size = float(exact.abs().max())
            tolerance = _TOLERANCES[exact.dtype] if exact.is_floating_point() else 0
            if not error <= tolerance * size:  # written so that NaN fails too
                return f"differs from the plain one by {error:.2g} in {size:.2g}"
    except Exception as failure:  # Triton, its C compiler or the GPU's assembler can fail in any way
        return f"cannot be compiled or run ({type(failure).__name__}: {str(failure).strip()[-300:]})"
    return None
