"""Describe this installation and machine, and check two ranks' fused kernels against one rank's plain ones."""

import argparse
import os
import platform
from importlib.metadata import PackageNotFoundError, version

from ase.build import molecule

from gpcalc.cli import options
from gpcalc.errors import GPCalcError
from gpcalc.kernels.cpu.target import host_target
from gpcalc.pool.gpus import visible_gpus
from gpcalc.runtime.cache import cache_folder, write_entry
from gpcalc.runtime.resources import allowed_cores, available_memory, usable_cores
from gpcalc.runtime.topology import numa_nodes

_PACKAGES = ("gpcalc", "torch", "ase", "numpy", "scipy", "llvmlite", "triton", "ray", "huggingface_hub")
_TOLERANCE = 2e-4  # eV/Å


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc doctor`."""
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Print the facts first, so that they are there to be reported even if the self-check fails."""
    for name, text in _facts().items():
        _print_row(name, text)
    _print_row("self-check", f"passed: {_self_check(args)}")


def _print_row(name: str, text: str) -> None:
    print(f"{name:17}{text}", flush=True)


def _facts() -> dict[str, str]:
    """Describe the installation and the machine."""
    gpus, why_none = visible_gpus()
    target = host_target()
    facts = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    for package in _PACKAGES:
        facts[package] = _version(package)
    facts["cores"] = _describe_cores()
    facts["memory"] = f"{available_memory() / 2**30:.1f} GiB available"
    facts["instruction set"] = f"{target.name} ({target.cpu})"
    facts["GPUs"] = str(gpus) if gpus else f"none: {why_none}"
    facts["cache"] = _describe_cache()
    return facts


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _describe_cores() -> str:
    text = f"{usable_cores()} usable of {os.cpu_count()} CPUs"
    nodes = numa_nodes(allowed_cores())
    return f"{text}, in {len(nodes)} NUMA nodes" if len(nodes) > 1 else text


def _describe_cache() -> str:
    """Say where the cache is, and either how large it is or that it cannot be written to."""
    folder = cache_folder("")
    probe = cache_folder("kernels") / "probe"
    if not write_entry(probe, b""):
        return f"{folder}, read-only: kernels are compiled on every start"
    probe.unlink(missing_ok=True)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return f"{folder}, {size / 1e6:.0f} MB"


def _self_check(args: argparse.Namespace) -> str:
    """Compare the forces on a small molecule with those of one rank's plain kernels, and say how they differ.

    Raises:
        GPCalcError: They differ by more than the tolerance.
    """
    atoms = molecule("CH3CH2OH")
    atoms.rattle(0.05, seed=0)
    atoms.info |= {"charge": 0, "spin": 1}  # some models need them
    default_workers = None if args.launcher == "attach" else 2  # an attached job has its own number of ranks
    with options.calculator(args, workers=args.workers or default_workers) as calc:
        forces = calc.get_forces(atoms)
        ranks = calc.report().ranks
    with options.calculator(args, workers=1, kernels="plain", device="cpu", launcher="local") as calc:
        plain_forces = calc.get_forces(atoms)

    error = abs(forces - plain_forces).max()
    outcome = f"forces on {len(ranks)} ranks ({ranks[0].device}) differ from plain torch by {error:.1e} eV/Å"
    if not error < _TOLERANCE:  # written so that NaN fails too
        raise GPCalcError(f"the self-check failed: {outcome}")
    return outcome
