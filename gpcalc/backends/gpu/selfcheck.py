"""A generated kernel is trusted on a device only once it has matched its plain twin there."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpcalc.backends.gpu.sweeps import Binder, bind_code
from gpcalc.kernels.gpu.compiler import interpreting

Form = TypeVar("Form")

REALISTIC_DEGREES = (54, 0, 1, 32, 33, 130)  # those of water and of diamond, and those at the ends of a warp
_INTERPRETED_DEGREES = (2, 0, 1, 3)  # the interpreter's time goes with the most edges of any receiver
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-5}  # of the largest value; they allow for the radial tables
# Triton and cuBLAS have no class of error for it.
_WORDS_FOR_NO_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_verdicts: dict[Hashable, bool] = {}


def trial_degrees() -> tuple[int, ...]:
    """How many edges each receiver of a check has."""
    return _INTERPRETED_DEGREES if interpreting() else REALISTIC_DEGREES


def sample(like: Tensor, *shape: int, seed: int) -> Tensor:
    """Normal numbers of `like`'s dtype and device. The model's random state is left alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=like.dtype).to(like.device)


def checked(name: str, key: Hashable, fused: Form, plain: Form, trial: Callable[[Form], Sequence[Tensor]]) -> Form:
    """Return `fused` if its `trial` gives what that of `plain` does, and otherwise warn and return `plain`.

    The trial is run once for each `key`, which stands for the generated code. If memory runs out, that says nothing
    about the kernel: the error is raised, and the next call tries again.
    """
    if (name, key) not in _verdicts:
        with _full_precision():
            fault = _fault(trial, fused, expected=trial(plain))
        if fault is not None:
            warnings.warn(f"the fused {name} kernel {fault}, so the far slower plain one is used", stacklevel=1)
        _verdicts[name, key] = fault is None
    return fused if _verdicts[name, key] else plain


def checked_code(name: str, key: Hashable, fused: Any, plain: Any, trial: Callable[[Any], Sequence[Tensor]]) -> Binder:
    """The same for an action's code. The check waits until the plan is whole, so its kernels compile together."""
    return Binder(lambda tile, **arrays: bind_code(checked(name, key, fused, plain, trial), tile, arrays))


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """With TF32, the plain form's own error would be as large as the tolerance."""
    chosen = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(chosen)


def _fault(trial: Callable[[Form], Sequence[Tensor]], fused: Form, expected: Sequence[Tensor]) -> str | None:
    """What is wrong with the fused form, if anything."""
    try:
        for found, exact in zip(trial(fused), expected, strict=True):
            error = float((found - exact).abs().max())
            size = float(exact.abs().max())
            tolerance = _TOLERANCES[exact.dtype] if exact.is_floating_point() else 0
            if not error <= tolerance * size:  # written so that NaN fails too
                return f"differs from the plain one by {error:.2g} in {size:.2g}"
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # Triton, its C compiler or the GPU's assembler can fail in any way
        if any(words in str(failure) for words in _WORDS_FOR_NO_MEMORY):
            raise
        return f"cannot be compiled or run ({type(failure).__name__}: {str(failure).strip()[-300:]})"
    return None
