"""The ASE calculator. It keeps ASE's conventions and its cache of results, and leaves the work to `gpcalc.pool`."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, Parameters, PropertyNotImplementedError, all_changes
from ase.outputs import Properties
from numpy.typing import ArrayLike

from gpcalc.catalogue.source import resolve_model
from gpcalc.domain import committee
from gpcalc.domain.structure import Structure
from gpcalc.errors import InputError, NoHeatFlux, warn
from gpcalc.motion.heat_flux import checked_velocities, convective_flux
from gpcalc.pool.engine import Engine
from gpcalc.pool.evaluation import Evaluation
from gpcalc.pool.html import facts_table
from gpcalc.pool.jobs import hessian, step
from gpcalc.pool.launchers.attached import attach
from gpcalc.pool.planner import Planner
from gpcalc.pool.report import Report
from gpcalc.protocol.settings import DEFAULT_SKIN, STUDENTS_SKIN, Settings, did_you_mean

_ALWAYS_RECORDED = ("model", "model_sha256", "dtype")
_FLUXES = ("heat_flux", "heat_flux_potential")
_GIVE_RESULTS = ("calculate", "get_property", "get_forces", "get_stress", "get_potential_energy")
_LEADING_ROWS = 8  # of an array, which are compared first
_FEW_VALUES = 4096
_COMPARED = {
    "positions": attrgetter("positions"),
    "numbers": attrgetter("numbers"),
    "cell": attrgetter("cell.array"),
    "pbc": attrgetter("pbc"),
}


class _MissingProperty(InputError, PropertyNotImplementedError):
    """Scripts may catch either gpcalc's error or ASE's."""


class GPCalculator(Calculator):
    """An ASE calculator that splits the atoms between several worker processes, the ranks.

    The ranks of one calculator are its pool. The pool starts on first use and serves every later structure, until
    `close` is called or the calculator is dropped. A rank that dies or freezes is replaced, and the step is computed
    again.

    One evaluation gives all of these properties:

    | Property | Shape | Unit |
    |---|---|---|
    | `energy`, `free_energy` | a float | eV |
    | `energies` | `[atoms]` | eV |
    | `forces` | `[atoms, 3]` | eV/Å |
    | `stress` | `[6]`, in ASE's sign and Voigt order | eV/Å³ |
    | `stresses` | `[atoms, 6]` | eV/Å³ |

    `get_property("heat_flux", atoms)` and `"heat_flux_potential"` give `[3]`, in eV Å per ASE's unit of time.

    A committee also has `energy_comm`, `forces_comm` and `stress_comm`, which have a row for each member, and the
    members' variances `energy_var`, `forces_var` and `stress_var`.

    Threads that call one calculator take turns. A copy made by `copy.deepcopy` or `pickle` carries the weights and the
    results, and starts its own pool when it needs one.

    Args:
        model: The name of a known model, the path of a checkpoint, or a `torch.nn.Module` that follows the model
            contract. A file is read at once. Its weights and options are checked when the pool starts. A list of
            models is a committee, whose results are their mean.
        workers: The number of ranks. By default there is one for each GPU. Without GPUs there is one for each usable
            core, up to 16, and up to as many as fit in half of the available memory.
        threads: The threads of each rank. By default the usable cores are divided between the ranks.
        device: `"auto"` for GPUs where there are some, `"cpu"`, `"cuda"` for all visible GPUs, `"cuda:N"` for one of
            them, or a list with one device for each rank.
        dtype: The precision of the model: `"float32"` or `"float64"`, as a string or as NumPy's or torch's dtype.
            Positions and totals are always float64.
        head: The head, modality or task to use, for a model that has several. A committee may have a list, with one
            name or None for each member.
        dispersion: Adds D3 dispersion with Becke-Johnson damping. Give the name of the functional that the model was
            trained on, such as `"pbe"`. Or give a dict with any of `functional`, `s6`, `s8`, `a1`, `a2`, `cutoff`,
            `fade` and `coordination_cutoff`.
        partition: How the atoms are split. `"spatial"` gives each rank a compact region, and `"index"` gives it
            consecutive atoms.
        skin: How much further than the model's cutoff the neighbour list reaches, from 0 to 10 Å. The list is rebuilt
            when an atom has moved half as far. With 0 it is rebuilt on every step. A student's default is 1.5.
        kernels: `"fused"` for gpcalc's generated kernels, or `"plain"` for ordinary torch operations, which take
            several MB for each atom.
        launcher: Where the ranks run. `"local"` starts child processes, `"ray"` uses a Ray cluster, and `"attach"`
            uses the tasks of torchrun, srun or mpirun.
        timeout: The seconds without any progress after which a rank counts as frozen; at least 1. A step that is
            merely slow may take longer than this.
        tf32: Whether GPUs may round float32 matrix products to TF32, which is faster and less exact.
        trust_checkpoint: Whether options and modules in a model's file that gpcalc does not know give a warning, in
            place of an error. No file runs code either way.
        **unknown: Any other argument is refused, with a suggestion of what may have been meant.

    Raises:
        InputError: If an argument is bad.
        ModelError: If the model cannot be found or read.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress", "stresses", *_FLUXES]  # noqa: RUF012
    _fluxes: dict[str, np.ndarray]  # of `atoms`. They are not in `results`, where parts of ASE refuse unknown names.
    _evaluation: Evaluation | None  # the step behind `results`, from which the per-atom properties are made on request

    def __init__(
        self,
        model: Any = "sevennet-0",
        *,
        workers: int | None = None,
        threads: int | None = None,
        device: Any = "auto",
        dtype: Any = "float32",
        head: str | Sequence[str | None] | None = None,
        dispersion: str | Mapping[str, Any] | None = None,
        partition: str = "spatial",
        skin: float = DEFAULT_SKIN,
        kernels: str = "fused",
        launcher: str = "local",
        timeout: float = 60.0,
        tf32: bool = False,
        trust_checkpoint: bool = False,
        **unknown: Any,
    ) -> None:
        _refuse_unknown(unknown)
        settings = Settings.checked(
            {
                "workers": workers,
                "threads": threads,
                "device": device,
                "dtype": dtype,
                "head": head,
                "dispersion": dispersion,
                "partition": partition,
                "skin": skin,
                "kernels": kernels,
                "launcher": launcher,
                "timeout": timeout,
                "tf32": tf32,
                "trust_checkpoint": trust_checkpoint,
            }
        )
        if settings.launcher == "attach":
            attach()  # before the model is looked for: only the first task needs it
        super().__init__()
        source = resolve_model(model)
        if skin is DEFAULT_SKIN and source.distillation:
            settings = replace(settings, skin=STUDENTS_SKIN)
        self._use(Engine(source, settings))

    def _use(self, engine: Engine) -> None:
        """Take an engine's arguments for this calculator's own, and drop any results."""
        self._engine = engine
        self._planner = Planner(engine.settings)
        source = engine.source
        of_committee = committee.PROPERTIES if source.members else ()
        self.implemented_properties = [*type(self).implemented_properties, *of_committee]
        if engine.settings.dispersion and source.distillation.get("dispersion"):
            warn(f"{source.name} has learnt its teacher's dispersion, so with dispersion= that is counted twice")
        self.parameters = Parameters(model=source.name, model_sha256=source.sha256, **asdict(engine.settings))
        self.reset()

    # The pool's life

    def start(self) -> Self:
        """Start the pool and load the model at once, rather than on first use.

        `with GPCalculator() as calc:` calls this, and calls `close` at the end of the block.

        Returns:
            This calculator.

        Raises:
            InputError: If a device or the head is absent, or the ranks do not fit in memory.
            ModelError: If the model cannot be loaded.
            WorkerError: If the ranks cannot be started.
        """
        self._engine.start()
        return self

    def close(self) -> None:
        """Stop the pool. The results stay readable, and a later calculation starts a new pool."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def share(self) -> Self:
        """Make another calculator that has its own results, but uses the same pool.

        Give one to each image of a nudged elastic band, for instance. The images then keep their results and their
        neighbour lists, and the model is loaded only once.

        Returns:
            The new calculator. Closing either of the two stops the pool of both.
        """
        other = copy.copy(self)
        other._use(self._engine)
        return other

    # Energy, forces and stress

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        """Return one property, and calculate it first unless the stored results still hold.

        ASE's `get_potential_energy`, `get_forces` and the like all call this.

        Args:
            name: One of `energy`, `free_energy`, `energies`, `forces`, `stress`, `stresses`, `heat_flux` and
                `heat_flux_potential`. The last two also follow the atoms' momenta and masses.
            atoms: The structure. By default it is that of the last calculation.
            allow_calculation: If False, None is returned in place of a property that is not stored.

        Returns:
            A float, or a copy of the stored array.
        """
        with self._engine.lock:
            if name not in _FLUXES:
                return super().get_property(name, atoms, allow_calculation)
            if not allow_calculation and not self._has_fluxes_of(self.atoms if atoms is None else atoms):
                return None
            return self._fluxes_of(self._given_or_last(atoms))[name].copy()

    def _has_fluxes_of(self, atoms: Atoms | None) -> bool:
        if atoms is None or self.atoms is None or not self._fluxes or self.check_state(atoms):
            return False
        has_same_masses = np.array_equal(atoms.get_masses(), self.atoms.get_masses())
        return has_same_masses and np.array_equal(atoms.get_momenta(), self.atoms.get_momenta())

    def _fluxes_of(self, atoms: Atoms) -> dict[str, np.ndarray]:
        """Return both fluxes. The step that computes them gives the other results too."""
        if not self._has_fluxes_of(atoms):
            masses = atoms.get_masses()
            velocities = checked_velocities(atoms.get_momenta(), masses)
            try:
                evaluation = self._evaluate(atoms, velocities)
            except NoHeatFlux as refusal:
                raise _MissingProperty(str(refusal)) from None
            potential = evaluation.potential_heat_flux()
            whole = potential + convective_flux(evaluation.energies(), masses, velocities)
            self._fluxes = dict(zip(_FLUXES, (whole, potential), strict=True))
        return self._fluxes

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Evaluate a structure, unless it is that of the last calculation, and put its properties in `results`.

        Args:
            atoms: The structure, which is not changed. By default it is that of the last calculation.
            properties: The energy and the forces are always stored, and so is the stress if the cell has a volume.
                The others are stored only if they are named here, because ASE writes all of `results`
                into every frame of a trajectory.
            system_changes: It is ignored. The calculator finds out itself what has changed.

        Raises:
            InputError: If the structure cannot be used, or does not fit in memory.
            ModelError: If the model cannot be loaded, or gives results that are not finite.
            WorkerError: If a rank raises an exception, or the pool fails again and again.
            PropertyNotImplementedError: If a stress is wanted, but the cell has no volume.
        """
        with self._engine.lock:
            atoms = self._given_or_last(atoms)
            wanted = set(properties or ())
            if wanted & {"stress", "stresses"} and not structure_of(atoms).volume:
                raise PropertyNotImplementedError("stress needs a volume, but the cell is missing or not 3D")
            fluxes = {name: self._fluxes_of(atoms)[name].copy() for name in wanted.intersection(_FLUXES)}
            evaluation = self._evaluation
            if evaluation is None or not self.results or self.check_state(atoms):
                evaluation = self._evaluate(atoms)
            self.results.update(fluxes)
            if "energies" in wanted:
                self.results["energies"] = evaluation.energies()
            if "stresses" in wanted:
                self.results["stresses"] = evaluation.stresses()

    def _evaluate(self, atoms: Atoms, velocities: np.ndarray | None = None) -> Evaluation:
        """Run one step on the pool, and store its results beside a copy of the atoms."""
        self.reset()  # whatever fails below, old results are not left beside new positions
        snapshot = _copy_without_info(atoms)
        structure = replace(structure_of(snapshot), info=dict(atoms.info))
        evaluation = step.run(self._engine, self._planner, structure, velocities)
        self._store(snapshot, atoms, evaluation)
        return evaluation

    def _store(self, snapshot: Atoms, atoms: Atoms, evaluation: Evaluation) -> None:
        """Keep an evaluation's results beside `snapshot`, which is a copy of its atoms without their info."""
        snapshot.info = copy.deepcopy(self._declared_info(atoms))  # known only once the pool has started
        self.results = evaluation.standard_results()
        self.atoms = snapshot
        self._evaluation = evaluation

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """List what has changed since the last calculation, of the things that the model can see.

        Args:
            atoms: The structure to compare with the last one.
            tol: It is ignored. The comparison is exact, which is also the fastest.

        Returns:
            Any of `positions`, `numbers`, `cell` and `pbc`, and `info` if an entry of `atoms.info` that the model
            declares has changed. If there are no results to compare with, all of ASE's changes are listed.
        """
        last = self.atoms
        if last is None:
            return list(all_changes)
        changes = []
        for name, read in _COMPARED.items():
            if not _equal(read(last), read(atoms)):
                changes.append(name)
        if not _equal_info(last.info, self._declared_info(atoms)):
            changes.append("info")
        return changes

    def reset(self) -> None:
        """Drop the results. The pool goes on running."""
        super().reset()
        self._evaluation = None
        self._fluxes = {}

    def export_properties(self) -> Properties:
        """Return the stored results that ASE has names for."""
        return Properties({name: value for name, value in self.results.items() if name not in committee.PROPERTIES})

    def get_spin_polarized(self) -> bool:
        """Return False: the models have no spin density."""
        # Without this, ASE stores a bound method on the instance, and that cycle keeps dropped pools alive.
        return False

    def _given_or_last(self, atoms: Atoms | None) -> Atoms:
        if atoms is not None:
            return atoms
        if self.atoms is None:
            raise InputError("there are no atoms to calculate: pass them, or call this through atoms.calc")
        return self.atoms

    def _declared_info(self, atoms: Atoms) -> dict[str, Any]:
        """Return the entries of `atoms.info` that the model reads."""
        ready = self._engine.ready
        if ready is None:
            return {}
        return {key: atoms.info[key] for key in ready.info_keys if key in atoms.info}

    # Second derivatives

    def get_hessian(self, atoms: Atoms | None = None, indices: ArrayLike | None = None) -> np.ndarray:
        """Compute the second derivatives of the energy with respect to the positions. Constraints are ignored.

        For a built-in model they are differences of the fused kernels' forces in float64, whatever the dtype. For your
        own model, and with `kernels="plain"`, autograd gives them. A calculation that takes a while shows its progress.

        Args:
            atoms: The structure. By default it is that of the last calculation.
            indices: The atoms whose rows and columns are wanted. By default those of all atoms are.

        Returns:
            The symmetric matrix `[3 atoms, 3 atoms]` in eV/Å², as ASE's `VibrationsData.from_2d` takes it.

        Raises:
            InputError: If an index or the structure is bad, or the calculation does not fit in memory.
            ModelError: If the derivatives are not finite.
        """
        with self._engine.lock:
            return hessian.matrix(self._engine, self._planner, structure_of(self._given_or_last(atoms)), indices)

    def get_hessian_product(self, atoms: Atoms, vectors: ArrayLike) -> np.ndarray:
        """Multiply the Hessian by vectors without forming it, which suits structures too large for the matrix.

        Args:
            atoms: The structure.
            vectors: One vector of shape `[atoms, 3]` or `[3 atoms]`, or a stack of such vectors.

        Returns:
            The products, in the shape of `vectors`. For vectors in Å they are in eV/Å.

        Raises:
            InputError: If the vectors or the structure are bad, or the calculation does not fit in memory.
            ModelError: If the derivatives are not finite.
        """
        with self._engine.lock:
            return hessian.products(self._engine, self._planner, structure_of(self._given_or_last(atoms)), vectors)

    # Arguments and descriptions

    def set(self, **changes: Any) -> dict[str, Any]:
        """Change some of the calculator's arguments.

        If any differs from its old value, the results are dropped, and the next calculation starts a new pool.
        Calculators that shared the old pool keep it.

        Args:
            **changes: Any of the arguments of `GPCalculator`.

        Returns:
            The parameters that have changed, with their new values.

        Raises:
            InputError: If an argument is unknown or bad. Nothing is changed then.
            ModelError: If a new model cannot be found or read.
        """
        if not changes:  # ASE's own constructor calls this, before there is an engine
            return {}
        _refuse_unknown(changes)
        old_engine = self._engine
        old_parameters = dict(self.parameters)
        settings = Settings.checked(asdict(old_engine.settings) | changes)
        source = resolve_model(changes["model"]) if "model" in changes else old_engine.source
        if source != old_engine.source or settings != old_engine.settings:
            with old_engine.lock:
                self._use(Engine(source, settings))
        return {name: value for name, value in self.parameters.items() if value != old_parameters[name]}

    def todict(self, skip_default: bool = True) -> dict[str, Any]:
        """Return the parameters that ASE's trajectories and databases record.

        Args:
            skip_default: Whether to leave out the arguments that have their default values.

        Returns:
            The arguments by name. The model's name, its SHA-256 checksum and the dtype are always among them.
        """
        recorded = {}
        for name, value in self.parameters.items():
            has_default = name in _DEFAULTS and value == _DEFAULTS[name]
            if name in _ALWAYS_RECORDED or not (skip_default and has_default):
                recorded[name] = value
        return recorded

    def report(self) -> Report:
        """Say what each rank has done so far: its load, its traffic, its memory and its time.

        Returns:
            A copy that later steps do not change. It prints as a table, and its `to_dict` gives the numbers.
        """
        return copy.deepcopy(self._engine.report)  # without the lock, which dynamics may hold for minutes

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self.todict().items() if name != "model_sha256"]
        return f"GPCalculator({', '.join(arguments)})"

    def _repr_html_(self) -> str:
        """Show the model, its licence and the pool's speed as a table in a notebook."""
        source = self._engine.source
        settings = self._engine.settings
        details = [source.name]
        if settings.head:
            details.append(f"head {settings.head}")
        details.append(settings.dtype)
        if settings.dispersion:
            details.append(f"D3(BJ) {settings.dispersion}")

        facts = {"Model": ", ".join(details)}
        entry = source.entry
        if source.details:
            making = "Distilled from" if source.distillation else "Fine-tuned from"
            facts[making] = source.details.get("base_model", "")
        if entry is None:
            facts["Licence"] = "unknown: see where the model came from"
        else:
            facts["Licence"] = entry.licence.restriction or entry.licence.name
            facts["Please cite"] = entry.citation
        return facts_table(facts | self._engine.report.summary())


def engine_of(calc: GPCalculator) -> Engine:
    """Return a calculator's engine. This and the next four functions serve dynamics and batches."""
    return calc._engine


def is_committee(calc: GPCalculator) -> bool:
    return bool(calc._engine.source.members)


def overridden_method(calc: GPCalculator) -> str | None:
    """Return a method by which a subclass may change the results, which work on the ranks would pass by."""
    return next((name for name in _GIVE_RESULTS if getattr(type(calc), name) is not getattr(GPCalculator, name)), None)


def store_results(calc: GPCalculator, atoms: Atoms, evaluation: Evaluation) -> None:
    """Give a calculator the results that its ranks have computed for these atoms."""
    with calc._engine.lock:
        calc.reset()
        calc._store(_copy_without_info(atoms), atoms, evaluation)


@contextlib.contextmanager
def results_kept(calc: GPCalculator, atoms: Atoms) -> Iterator[None]:
    """Put a calculator's results back after a block that may use it for other atoms, unless these have changed."""
    engine = calc._engine
    snapshot = calc.atoms
    evaluation = calc._evaluation
    yield
    with calc._engine.lock:
        if evaluation is None or calc._evaluation is evaluation or calc._engine is not engine:
            return
        if calc.check_state(atoms):
            calc.reset()
            calc.atoms = snapshot
            calc.results = evaluation.standard_results()
            calc._evaluation = evaluation


# Every argument's name and default, as the signature above gives them.
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(GPCalculator).parameters.items()
    if parameter.kind != parameter.VAR_KEYWORD
}


def _refuse_unknown(arguments: Mapping[str, Any]) -> None:
    """Raise an `InputError` if the calculator does not have one of these arguments."""
    unknown = [name for name in arguments if name not in _DEFAULTS]
    if unknown:
        hint = did_you_mean(unknown[0], _DEFAULTS) or f" The arguments are {', '.join(_DEFAULTS)}."
        raise InputError(f"GPCalculator has no argument {unknown[0]!r}.{hint}")


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two arrays. In dynamics every atom moves, so the leading rows usually settle it."""
    if first.size <= _FEW_VALUES and first.shape == second.shape and first.tobytes() == second.tobytes():
        return True  # ASE asks several times in each step, and this is ten times quicker than NumPy
    if not np.array_equal(first[:_LEADING_ROWS], second[:_LEADING_ROWS]):
        return False
    return np.array_equal(first[_LEADING_ROWS:], second[_LEADING_ROWS:])


def _equal_info(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Compare two dicts whose values may be arrays."""
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def _copy_without_info(atoms: Atoms) -> Atoms:
    """Copy the atoms, but not their `info`: it may hold anything, and ASE would copy it deeply."""
    shallow = copy.copy(atoms)
    shallow.info = {}
    return shallow.copy()


def structure_of(atoms: Atoms) -> Structure:
    """Return what gpcalc needs of the atoms. The numbers and the positions are shared with them."""
    return Structure(
        numbers=atoms.numbers,
        positions=np.ascontiguousarray(atoms.positions, dtype=np.float64),
        cell=atoms.cell.array.copy(),
        pbc=atoms.pbc.copy(),
        info=dict(atoms.info),
    )
