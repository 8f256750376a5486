"""Hand generated source to Triton, and launch what it has compiled."""

import hashlib
import linecache
import math
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from gpcalc.kernels.gpu.building import start_once_on_this_host
from gpcalc.kernels.gpu.source import WIDEST, Module, Source
from gpcalc.kernels.signature import Array, Binding, SignatureError

Generator = Callable[..., None]  # writes a kernel, given the `Module` and the kernel's description


def interpreting() -> bool:
    """Whether Triton runs kernels in NumPy, on the host."""
    return os.environ.get("TRITON_INTERPRET") == "1"


class Piece:
    """One function of Triton's."""

    def __init__(self, code: Source) -> None:
        import triton
        import triton.language

        self.code = code
        text = code.text()
        self._name = hashlib.sha256(f"{text}{code.argument_types}{code.options}".encode()).hexdigest()[:16]
        file = f"<gpcalc kernel {self._name}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # Triton reads the source
        scope: dict[str, Any] = {"tl": triton.language, "__name__": "gpcalc_kernel"}
        exec(compile(text, file, "exec"), scope)
        self._function = triton.jit(scope[code.name])
        self._is_interpreted = not isinstance(self._function, triton.JITFunction)
        self._compiling: Future

    def start_compiling(self, target: Any = None) -> None:
        """For the GPU that Triton's `target` describes, or else for this process's own."""
        import triton

        if self._is_interpreted:
            return
        try:
            target = target or triton.runtime.driver.active.get_current_target()
        except Exception as error:  # as on a host with no C compiler; the kernel's check reports it
            self._compiling = Future()
            self._compiling.set_exception(error)
            return
        source = triton.compiler.ASTSource(self._function, self.code.argument_types)  # for any values and addresses
        work = partial(triton.compile, source, target, self.code.options)
        self._compiling = start_once_on_this_host(self._name, work)

    @property
    def compiled(self) -> Any:
        """Wait for the compiler. This raises whatever it has."""
        return self._compiling.result()

    def launch(self, count: int, values: list[Any], parts: int) -> None:
        grid = math.ceil(count / self.code.rows), self.code.programs_per_row, parts
        function = self._function if self._is_interpreted else self.compiled
        function[grid](count, *values)


class Kernel:
    """Generated Triton with a signature. `kernel(count, name=tensor, ...)` checks the tensors and launches it."""

    def __init__(self, generator: Generator, dtype: str, description: tuple, for_interpreter: bool) -> None:
        module = Module(generator.__name__.removeprefix("generate_"), dtype, for_interpreter)
        generator(module, *description)
        self.pieces = [Piece(code) for code in module.sources]
        self.signature = module.sources[0].signature
        self._aligned = set().union(*(code.aligned_arrays for code in module.sources))

    def __call__(self, count: int, **tensors: Any) -> None:
        self.bind(count, **tensors)()

    def bind(self, count: int, **tensors: Any) -> Callable[[], None]:
        """Check the tensors now, and return the function that launches the kernel on them."""
        return self.bind_in_parts(count, 1, **tensors)

    def bind_in_parts(self, count: int, parts: int, **tensors: Any) -> Callable[[], None]:
        """The same for a kernel that can share each row's edges among `parts` programs."""
        binding = Binding(self.signature).with_forms(self.signature.forms_of(tensors))
        binding.check_launch(0, count)
        devices = {tensor.device for tensor in tensors.values()}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise SignatureError(f"the kernel {self.signature.kernel} needs its tensors on one device, not on {names}")
        for name in self._aligned:
            if tensors[name].storage_offset() * tensors[name].element_size() % WIDEST:
                raise self.signature.error(f"needs {name} to begin on a multiple of {WIDEST} bytes")
        values = []
        for argument in self.signature.arguments:
            values.append(tensors[argument.name] if isinstance(argument, Array) else binding.sizes[argument.name])
        return partial(self.launch, count, values, parts)

    def launch(self, count: int, values: list[Any], parts: int) -> None:
        """Queue every piece, with arguments that have been checked."""
        if count == 0:
            return
        for piece in self.pieces:
            piece.launch(count, values, parts)


@cache
def load_kernel(generator: Generator, dtype: str, *description: Hashable) -> Kernel:
    """The kernel that `generator` writes. It is compiled in the background, and its first launch waits for that."""
    kernel = Kernel(generator, dtype, description, interpreting())
    for piece in kernel.pieces:
        piece.start_compiling()
    return kernel
