"""A graph-parallel ASE calculator for machine-learned interatomic potentials.

    from gpcalc import GPCalculator

    atoms.calc = GPCalculator("sevennet-0", workers=4)

The user's process is the driver. It splits the atoms between worker processes, the ranks, which run the model.
Importing gpcalc imports neither torch nor ASE.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gpcalc.errors import (
    DeviationError,
    ExplosionError,
    GPCalcError,
    GPCalcWarning,
    InputError,
    ModelError,
    WorkerError,
)

if TYPE_CHECKING:
    from gpcalc.calculator import GPCalculator
    from gpcalc.coupling.session import attach_lammps
    from gpcalc.distillation.distil import distil
    from gpcalc.dynamics.dynamics import Dynamics
    from gpcalc.pool.launchers.attached import attach
    from gpcalc.progress import show_progress
    from gpcalc.runs.green_kubo import thermal_conductivity
    from gpcalc.runs.records import diffusion_coefficients
    from gpcalc.runs.run import CheckpointedRun
    from gpcalc.screening.evaluate import evaluate
    from gpcalc.screening.relax import relax
    from gpcalc.training.train import train

__all__ = [
    "CheckpointedRun",
    "DeviationError",
    "Dynamics",
    "ExplosionError",
    "GPCalcError",
    "GPCalcWarning",
    "GPCalculator",
    "InputError",
    "ModelError",
    "WorkerError",
    "attach",
    "attach_lammps",
    "diffusion_coefficients",
    "distil",
    "evaluate",
    "relax",
    "show_progress",
    "thermal_conductivity",
    "train",
]

# The module of each name that is imported only on first use, so that gpcalc.parallel and gpcalc.nn work without ASE.
_HOMES = {
    "CheckpointedRun": "runs.run",
    "Dynamics": "dynamics.dynamics",
    "GPCalculator": "calculator",
    "attach": "pool.launchers.attached",
    "attach_lammps": "coupling.session",
    "diffusion_coefficients": "runs.records",
    "distil": "distillation.distil",
    "evaluate": "screening.evaluate",
    "relax": "screening.relax",
    "show_progress": "progress",
    "thermal_conductivity": "runs.green_kubo",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use."""
    if name == "plot":
        return importlib.import_module("gpcalc.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'gpcalc' has no attribute {name!r}")
    home = importlib.import_module(f"gpcalc.{_HOMES[name]}")
    return getattr(home, name)


def __dir__() -> list[str]:
    return sorted(set(globals()) | set(__all__))
