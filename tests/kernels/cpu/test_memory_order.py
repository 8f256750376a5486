"""Arm may reorder a thread's loads and stores, which neither x86 nor qemu on x86 shows. So this reads the code itself.

The threads of a replay meet only at its counters, and the ranks only at the C library's semaphores.
"""

import re

import pytest

from gpcalc.kernels.cpu import compiler
from gpcalc.kernels.cpu.mailboxes import generate_receive, generate_send
from gpcalc.kernels.cpu.replay import generate_replay
from gpcalc.kernels.cpu.target import Target

WITH_OLD_ATOMICS = Target("neon", "aarch64-unknown-linux-gnu", "cortex-a72", "")
TARGETS = [
    WITH_OLD_ATOMICS,
    Target("neon", "aarch64-unknown-linux-gnu", "neoverse-v2", ""),
    Target("neon", "arm64-apple-darwin", "apple-m1", ""),
]


def assembly_of(generator, target):
    module, machine = compiler.optimise(compiler.generate(generator, "float64", target), target)
    return machine.emit_assembly(module)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
def test_the_replays_atomic_instructions_both_acquire_and_release(target):
    """Closing runs also needs a store to be seen before a later load, which the weaker `ldapr` does not promise."""
    assembly = assembly_of(generate_replay, target)
    atomics = set(re.findall(r"(?m)^\t(ld[ax]\w+|st[lx]\w+|stadd\w*|swp\w*|cas\w*)\t", assembly))
    assert atomics == ({"ldar", "ldaxr", "stlxr"} if target is WITH_OLD_ATOMICS else {"ldar", "ldaddal", "swpal"})
    assert not re.search(r"\t(swpal|ldaddal)\t\w+, xzr,", assembly)  # one that drops its result does not acquire


def test_the_replay_reaches_its_counters_only_by_atomic_instructions():
    """Follow the addresses through the IR. The kernel never keeps one of these in a variable."""
    addresses = {"%counters", "%filled", "%signs"}
    accesses = []
    for line in compiler.generate(generate_replay, "float64", WITH_OLD_ATOMICS).text().splitlines():
        if addresses & set(re.findall(r"ptr (%[\w.]+)", line)):
            if "getelementptr" in line:
                addresses.add(line.partition(" = ")[0])
            else:
                accesses.append(line)
    assert accesses
    assert [line for line in accesses if "seq_cst" not in line] == []


@pytest.mark.parametrize("generator", [generate_replay, generate_send, generate_receive])
def test_the_system_is_called_by_name_and_never_by_number(generator):
    """The numbers differ on Arm. LLVM's helpers for atomics, which begin with __aarch64, are in no shared library."""
    assembly = assembly_of(generator, WITH_OLD_ATOMICS)
    known = {"clock_gettime", "usleep", "sem_trywait", "sem_wait", "sem_post", "pread", "pwrite"}
    called = set(re.findall(r"\tbl\t(\w+)", assembly)) | set(re.findall(r":abs_g0_nc:(\w+)", assembly))
    assert called and called <= known and "\tsvc\t" not in assembly
