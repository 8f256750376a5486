"""The ASE calculator."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, Parameters, PropertyNotImplementedError, all_changes
from numpy.typing import ArrayLike

from gpcalc.catalogue.source import ModelSource, resolve_model
from gpcalc.domain.structure import Structure
from gpcalc.errors import InputError
from gpcalc.pool.engine import Engine
from gpcalc.pool.evaluation import Evaluation
from gpcalc.pool.html import facts_table
from gpcalc.pool.jobs import hessian, step
from gpcalc.pool.launchers.attached import attach
from gpcalc.pool.report import Report
from gpcalc.protocol.settings import Settings, did_you_mean

_ON_REQUEST = ("energies", "stresses")  # in `results` they would be written to every frame of a trajectory


class GPCalculator(Calculator):
    """Energy, forces and stress from a pool of ranks that split the atoms between them.

    The pool starts on first use and serves every later structure, until `close()` or until the
    calculator is dropped.

    Args:
        model: A known name, a checkpoint's path, or a torch module that follows the model contract.
        workers: The number of ranks. By default, as many as suit the usable cores.
        threads: Threads per rank. By default, the usable cores divided among the ranks.
        device: "auto", "cpu", "cuda" for all visible GPUs, "cuda:N", or a list with one device for each rank.
        dtype: "float32" or "float64", as a string or a NumPy or torch dtype.
        head: The head or modality, for a model that has several.
        dispersion: A functional's name, or a dict of parameters and cutoffs, adds D3(BJ) dispersion.
        partition: "spatial", or "index" for consecutive runs of atoms.
        skin: The neighbour list's margin in Å. 0 rebuilds the list on every step.
        kernels: "fused" for generated kernels, or "plain" for ordinary torch operations.
        launcher: "local" for child processes, "ray", or "attach" under torchrun, srun or mpirun.
        timeout: Seconds without progress after which a rank counts as frozen.
        tf32: Whether GPUs may round float32 matrix products to TF32.
        trust_checkpoint: Whether a fairchem checkpoint may run any code that it names, and whether options
            and modules that gpcalc does not know are ignored in the other families' files.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]  # noqa: RUF012

    def __init__(
        self,
        model: Any = "sevennet-0",
        *,
        workers: int | None = None,
        threads: int | None = None,
        device: Any = "auto",
        dtype: Any = "float32",
        head: str | None = None,
        dispersion: str | Mapping[str, Any] | None = None,
        partition: str = "spatial",
        skin: float = 0.6,
        kernels: str = "fused",
        launcher: str = "local",
        timeout: float = 60.0,
        tf32: bool = False,
        trust_checkpoint: bool = False,
        **unknown: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name in _ARGUMENTS}
        _refuse_unknown(unknown)
        settings = Settings.checked(arguments)
        if settings.launcher == "attach":
            attach()  # before the model is looked for: only the first task needs it
        super().__init__()
        self._use(Engine(resolve_model(model), settings))

    def _use(self, engine: Engine) -> None:
        self._engine = engine
        source: ModelSource = engine.source
        self.parameters = Parameters(model=source.name, model_sha256=source.sha256, **asdict(engine.settings))
        self.reset()

    def start(self) -> Self:
        """Start the pool and load the model now, rather than on first use."""
        self._engine.start()
        return self

    def close(self) -> None:
        """Stop the pool. Results stay readable, and a later calculation starts a new pool."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def share(self) -> Self:
        """Another calculator with its own results on the same pool: one for each NEB image, say."""
        other = copy.copy(self)
        other._use(self._engine)
        return other

    def report(self) -> Report:
        """Each rank's load, traffic, memory and time. It prints as a table; `to_dict()` gives the numbers."""
        with self._engine.lock:
            return copy.deepcopy(self._engine.report)

    def __repr__(self) -> str:
        shown = {name: value for name, value in self.todict().items() if name != "model_sha256"}
        return f"GPCalculator({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def _repr_html_(self) -> str:
        source, settings = self._engine.source, self._engine.settings
        details = [source.name, *([f"head {settings.head}"] if settings.head else []), settings.dtype]
        facts = {"Model": ", ".join(details + [f"D3(BJ) {settings.dispersion}"] * bool(settings.dispersion))}
        facts["Licence"] = "unknown: see where the model came from"
        if entry := source.entry:
            facts |= {"Licence": entry.licence.restriction or entry.licence.name, "Please cite": entry.citation}
        return facts_table(facts | self._engine.report.summary())

    def get_hessian(self, atoms: Atoms | None = None, indices: ArrayLike | None = None) -> np.ndarray:
        """d²E/dx dx in eV/Å², [3 atoms, 3 atoms], as `VibrationsData.from_2d` takes it. Constraints are ignored.

        With `indices`, only those atoms' rows and columns are computed.
        """
        with self._engine.lock:
            return hessian.matrix(self._engine, _structure(self._given(atoms)), indices)

    def get_hessian_product(self, atoms: Atoms, vectors: ArrayLike) -> np.ndarray:
        """The Hessian times [atoms, 3] or [3 atoms] `vectors`, or a stack of them. The result has their shape."""
        with self._engine.lock:
            return hessian.products(self._engine, _structure(self._given(atoms)), vectors)

    def _given(self, atoms: Atoms | None) -> Atoms:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("there are no atoms to calculate: pass them, or call this through atoms.calc")
        return atoms

    def set(self, **changes: Any) -> dict[str, Any]:
        """Change arguments. If any differs, results are dropped and the next calculation uses a new pool."""
        if not changes:
            return {}
        _refuse_unknown({name: value for name, value in changes.items() if name not in _ARGUMENTS})
        old, before = self._engine, dict(self.parameters)
        settings = Settings.checked(asdict(old.settings) | changes)
        source = resolve_model(changes["model"]) if "model" in changes else old.source
        if (source, settings) != (old.source, old.settings):
            with old.lock:
                self._use(Engine(source, settings))
        return {name: value for name, value in self.parameters.items() if value != before[name]}

    def todict(self, skip_default: bool = True) -> dict[str, Any]:
        """What trajectories and databases record. The model, its checksum and the dtype always appear."""
        defaults = {name: _ARGUMENTS[name].default for name in _ARGUMENTS.keys() - {"model", "dtype"}}
        return {
            name: value
            for name, value in self.parameters.items()
            if not (skip_default and name in defaults and value == defaults[name])
        }

    def reset(self) -> None:
        super().reset()
        self._evaluation: Evaluation | None = None

    def _declared_info(self, atoms: Atoms) -> dict[str, Any]:
        keys = self._engine.ready.info_keys if self._engine.ready else ()
        return {key: atoms.info[key] for key in keys if key in atoms.info}

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """What has changed that the model can see. The comparison is exact, which is also the fastest."""
        known = self.atoms
        if known is None:
            return list(all_changes)
        names = ("positions", "numbers", "cell", "pbc")
        changes = [name for name in names if not _equal(getattr(known, name)[:], getattr(atoms, name)[:])]
        info = self._declared_info(atoms)
        if info.keys() != known.info.keys() or not all(np.array_equal(info[k], known.info[k]) for k in info):
            changes.append("info")
        return changes

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        with self._engine.lock:
            return super().get_property(name, atoms, allow_calculation)

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        with self._engine.lock:
            atoms = self._given(atoms)
            wanted = set(properties or ())
            if wanted & {"stress", "stresses"} and not _structure(atoms).volume:
                raise PropertyNotImplementedError("stress needs a volume, but the cell is missing or not 3D")
            if self._evaluation is None or not self.results or self.check_state(atoms):
                self._evaluate(atoms)
            for name in wanted.intersection(_ON_REQUEST):
                assert self._evaluation is not None
                self.results[name] = getattr(self._evaluation, name)()

    def _evaluate(self, atoms: Atoms) -> None:
        self.reset()  # whatever fails below, old results are not left beside new positions
        snapshot = copy.copy(atoms)
        snapshot.info = {}  # it may hold anything, and ASE would copy it deeply
        snapshot = snapshot.copy()
        evaluation = step.run(self._engine, replace(_structure(snapshot), info=dict(atoms.info)))
        snapshot.info = copy.deepcopy(self._declared_info(atoms))
        self._evaluation, self.atoms, self.results = evaluation, snapshot, evaluation.standard_results()

    def get_spin_polarized(self) -> bool:
        # Without this, ASE stores a bound method on the instance, and that cycle keeps dropped pools alive.
        return False


_ARGUMENTS = {
    name: parameter
    for name, parameter in inspect.signature(GPCalculator).parameters.items()
    if parameter.kind != parameter.VAR_KEYWORD
}


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    for name in arguments:
        hint = did_you_mean(name, _ARGUMENTS) or f" The arguments are {', '.join(_ARGUMENTS)}."
        raise InputError(f"GPCalculator has no argument {name!r}.{hint}")


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    """In dynamics every atom moves, so the leading rows usually settle it."""
    return np.array_equal(first[:8], second[:8]) and np.array_equal(first[8:], second[8:])


def _structure(atoms: Atoms) -> Structure:
    positions = np.ascontiguousarray(atoms.positions, dtype=np.float64)
    return Structure(atoms.numbers, positions, atoms.cell.array.copy(), atoms.pbc.copy(), dict(atoms.info))
