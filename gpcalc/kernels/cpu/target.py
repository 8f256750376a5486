"""The instruction set that kernels are generated for."""

import os
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from gpcalc.errors import InputError


class _InstructionSet(NamedTuple):
    vector_bytes: int
    registers: int  # for vectors
    feature: str | None  # that an x86 CPU needs; LLVM can turn the others into code for any CPU


_INSTRUCTION_SETS = {  # the best first
    "avx512": _InstructionSet(64, 32, "avx512f"),
    "avx2": _InstructionSet(32, 16, "avx2"),
    "neon": _InstructionSet(16, 32, None),
    "generic": _InstructionSet(16, 16, None),
}


@dataclass(frozen=True)
class Target:
    """An instruction set, by name, and what LLVM needs to know of the CPU."""

    name: str
    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        return _INSTRUCTION_SETS[self.name].vector_bytes

    @property
    def registers(self) -> int:
        return _INSTRUCTION_SETS[self.name].registers

    @property
    def roomy(self) -> bool:
        """Whether a value that is used again is better kept in a register than loaded again."""
        return self.registers >= 32


@cache
def host_target() -> Target:
    """The host's widest instruction set, or the narrower one that GPCALC_ISA names."""
    triple = llvm.get_process_triple()
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them everywhere; the CPU's name then implies them
        features = {}
    usable = [name for name, needs in _INSTRUCTION_SETS.items() if needs.feature is None or features.get(needs.feature)]
    best = usable[0]
    if best == "neon" and not triple.startswith(("aarch64", "arm64")):
        best = "generic"
    name = os.environ.get("GPCALC_ISA") or best
    if name not in usable:
        raise InputError(f"GPCALC_ISA={name!r}, but this CPU can run only {', '.join(usable)}")
    if name != "avx512":  # or LLVM would use its registers and instructions for narrower vectors too
        features = {key: on and not key.startswith(("avx512", "avx10")) for key, on in features.items()}
    flags = ",".join(f"+{key}" if on else f"-{key}" for key, on in sorted(features.items()))
    return Target(name, triple, llvm.get_host_cpu_name(), flags)
