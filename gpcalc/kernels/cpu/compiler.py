"""Compile generated IR in this process, and cache the machine code on disk."""

import hashlib
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from gpcalc.kernels.cpu.builder import Function
from gpcalc.kernels.cpu.launch import KERNEL_TYPE, Kernel
from gpcalc.kernels.cpu.target import Target, host_target
from gpcalc.kernels.signature import Signature
from gpcalc.runtime.cache import cache_folder, read_entry, write_entry

Generator = Callable[..., None]  # writes a kernel, given the `Function`, the `Target` and the kernel's description
_DIGEST_BYTES = hashlib.sha256().digest_size


def vector_lanes(dtype: str) -> int:
    """How many reals one vector holds in the kernels that `load_kernel` gives."""
    return host_target().vector_bytes // np.dtype(dtype).itemsize


def _link(machine_code: bytes, target: Target, signature: Signature) -> Kernel:
    """Load an object file into this process."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    function = KERNEL_TYPE(engine.get_function_address("kernel"))
    function.engine = engine  # type: ignore[attr-defined]  # the machine code lasts only as long as its engine
    return Kernel.unbound(function, signature)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The printed order keeps few values alive. LLVM's scheduler trades that away for latency, which the CPU hides.
    llvm.set_option("gpcalc", "-enable-misched=false")


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(cpu=target.cpu, features=target.features, opt=3, jit=True)


def generate(generator: Generator, dtype: str, target: Target, *description: Hashable) -> Function:
    """Run a generator, and return the code that it wrote."""
    code = Function(generator.__name__.removeprefix("generate_"), dtype, target.vector_bytes)
    generator(code, target, *description)
    return code


def optimise(code: Function, target: Target) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """Parse and tidy the IR. The machine that is returned with it can emit assembly, or an object file."""
    machine = _machine(target)
    module = llvm.parse_assembly(code.text())
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The generator has already vectorised, hoisted and ordered. The standard pipeline only adds spills.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


@cache
def _generator_version() -> str:
    """A digest of all source in `kernels/`, so that no change there can meet stale machine code in the cache."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _read_verified(path: Path) -> bytes | None:
    """An entry after its digest, or None if it is missing or damaged."""
    stored = read_entry(path) or b""
    entry = stored[_DIGEST_BYTES:]
    return entry if hashlib.sha256(entry).digest() == stored[:_DIGEST_BYTES] else None


def load_kernel(generator: Generator, dtype: str, *description: Hashable) -> Kernel:
    """The kernel that `generator` writes for this CPU: from memory, from the cache on disk, or compiled now.

    The `repr` of the description is part of the key on disk, so it must tell different kernels apart.
    """
    return _load_kernel(generator, dtype, host_target(), description)


@cache
def _load_kernel(generator: Generator, dtype: str, target: Target, description: tuple) -> Kernel:
    name = f"{generator.__module__}.{generator.__name__}"
    key = repr((name, dtype, target, description, _generator_version(), llvm.llvm_version_info))
    path = cache_folder("kernels") / hashlib.sha256(key.encode()).hexdigest()[:32]
    # An entry is its SHA-256, the signature as one line of JSON, and an object file.
    entry = _read_verified(path)
    if entry is None:
        code = generate(generator, dtype, target, *description)
        module, machine = optimise(code, target)
        entry = code.signature.to_json().encode() + b"\n" + machine.emit_object(module)
        write_entry(path, hashlib.sha256(entry).digest() + entry)
    signature, _, machine_code = entry.partition(b"\n")
    return _link(machine_code, target, Signature.from_json(signature))
