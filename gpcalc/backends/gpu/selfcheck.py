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
    """`fused` if its `trial` has once given what that of `plain` does. `key` stands for the generated code."""
    if (name, key) not in _verdicts:
        expected, fault = trial(plain), None
        try:
            for found, exact in zip(trial(fused), expected, strict=True):
                error, size = float((found - exact).abs().max()), float(exact.abs().max())
                if not error <= _TOLERANCES[exact.dtype] * size:
                    fault = f"differs from the plain one by {error:.2g} in {size:.2g}"
        except Exception as error:  # Triton, its C compiler or the GPU's assembler can fail in any way
            fault = f"cannot be compiled or run ({type(error).__name__}: {str(error).strip()[-300:]})"
        if fault:
            warnings.warn(f"the fused {name} kernel {fault}, so the far slower plain one is used", stacklevel=1)
        _verdicts[name, key] = fault is None
    return fused if _verdicts[name, key] else plain


def pull_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], adjoint: Tensor) -> Sequence[Tensor]:
    """The gradients of adjoint · function(*inputs)."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, adjoint, materialize_grads=True)
