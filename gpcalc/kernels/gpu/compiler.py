"""Hand generated source to Triton, which compiles it on first use and keeps its own cache."""

import hashlib
import linecache
import math
import os
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

from gpcalc.kernels.gpu.source import Module, Source
from gpcalc.kernels.signature import Array, Binding, SignatureError

Generator = Callable[..., None]  # writes a kernel, given the `Module` and the kernel's description


def interpreting() -> bool:
    """Whether Triton runs kernels in NumPy, on the host."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _jit(code: Source) -> Any:
    """Triton's function for this source."""
    import triton
    import triton.language

    text = code.text()
    name = f"<gpcalc kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source
    scope: dict[str, Any] = {"tl": triton.language, "__name__": "gpcalc_kernel"}
    exec(compile(text, name, "exec"), scope)
    # Otherwise a tile of one atom, or a slice at an odd address, would be compiled anew.
    arguments = list(code.argument_types)
    return triton.jit(do_not_specialize=arguments, do_not_specialize_on_alignment=arguments)(scope["kernel"])


class Kernel:
    """Generated Triton with a signature. `kernel(count, name=tensor, ...)` checks the tensors and launches it."""

    def __init__(self, generator: Generator, dtype: str, description: tuple, for_interpreter: bool) -> None:
        module = Module(generator.__name__.removeprefix("generate_"), dtype, for_interpreter)
        generator(module, *description)
        self.pieces = [(code, _jit(code)) for code in module.sources]
        self.signature = module.sources[0].signature

    def __call__(self, count: int, **tensors: Any) -> None:
        self.bind(count, **tensors)()

    def bind(self, count: int, **tensors: Any) -> Callable[[], None]:
        """Check the tensors now, and return the function that launches the kernel on them."""
        binding = Binding(self.signature).with_forms(self.signature.forms_of(tensors))
        binding.check_launch(0, count)
        devices = {tensor.device for tensor in tensors.values()}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise SignatureError(f"the kernel {self.signature.kernel} needs its tensors on one device, not on {names}")
        values = []
        for argument in self.signature.arguments:
            values.append(tensors[argument.name] if isinstance(argument, Array) else binding.sizes[argument.name])
        return partial(self.launch, count, values)

    def launch(self, count: int, values: list[Any]) -> None:
        """Queue every piece, with arguments that have been checked."""
        if count == 0:
            return
        for code, function in self.pieces:
            grid = math.ceil(count / code.rows), code.programs_per_row
            function[grid](count, *values, **code.options)


@cache
def load_kernel(generator: Generator, dtype: str, *description: Hashable) -> Kernel:
    """The kernel that `generator` writes. Triton compiles it at its first launch."""
    return Kernel(generator, dtype, description, interpreting())
