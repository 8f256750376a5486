"""Check the options of `gpcalc md` against each other and against the atoms, and turn them into `Dynamics`."""

import argparse

from ase import Atoms, units
from ase.constraints import FixCom

from gpcalc.dynamics.cast import KNOWN_CONSTRAINTS
from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.errors import InputError


def is_langevin(args: argparse.Namespace) -> bool:
    """Whether the options ask for Langevin dynamics, as they do by default."""
    return args.ensemble == "nvt" and args.thermostat in (None, "langevin")


def check_ensemble(args: argparse.Namespace, atoms: Atoms) -> None:
    """Refuse options that do not fit the ensemble, or an ensemble that does not fit the atoms."""
    if args.ensemble != "nve" and args.temperature is None:
        raise InputError(f"--ensemble {args.ensemble} needs --temperature")
    if args.ensemble == "nve" and len(args.temperature or ()) > 1:
        raise InputError("--ensemble nve takes one --temperature, for the starting velocities")
    if args.ensemble != "npt" and (args.pressure is not None or args.anisotropic):
        raise InputError("--pressure and --anisotropic need --ensemble npt")
    if args.ensemble != "nvt" and args.thermostat is not None:
        raise InputError("--thermostat needs --ensemble nvt")
    holds_atoms = any(type(constraint) is not FixCom for constraint in atoms.constraints)
    if args.ensemble == "npt" and (holds_atoms or not atoms.pbc.all()):
        raise InputError("--ensemble npt needs a structure periodic in all directions, with no constraint but FixCom")
    if args.ensemble != "nve" and not is_langevin(args) and min(args.temperature) == 0:
        raise InputError("only the Langevin thermostat can hold 0 K")


def check_statistics(args: argparse.Namespace, atoms: Atoms) -> None:
    """Refuse displacements, distribution functions and heat fluxes that cannot be recorded."""
    if args.rdf_cutoff is not None and not args.rdf_interval:
        raise InputError("--rdf-cutoff needs --rdf-interval")
    constraint = constraint_for_ase(atoms)
    if constraint and (args.msd_interval or args.rdf_interval):
        raise InputError(
            f"the constraint {constraint} needs ASE's integrator, which has no --msd-interval and no --rdf-interval"
        )
    if constraint and args.heat_flux:
        raise InputError(f"the constraint {constraint} needs ASE's integrator, which has no --heat-flux")


def check_students(args: argparse.Namespace, atoms: Atoms) -> None:
    """Refuse options about a student that do not fit each other."""
    if args.inner_steps is not None and args.inner is None:
        raise InputError("--inner-steps needs --inner")
    if args.inner is not None and (args.teacher is not None or args.check_interval):
        raise InputError("with --inner, --model is the teacher and checks every step: give no other")
    if args.teacher is not None and not args.check_interval:
        raise InputError("--teacher needs --check-interval")
    is_compared = args.inner is not None or args.check_interval
    if not is_compared and (args.difference_limit is not None or args.failed_frames is not None):
        raise InputError("--difference-limit and --failed-frames need --inner or --check-interval")
    constraint = constraint_for_ase(atoms)
    if constraint and is_compared:
        raise InputError(f"the constraint {constraint} needs ASE's integrator, which has no --inner and no checks")


def check_committee(args: argparse.Namespace, atoms: Atoms) -> None:
    """Refuse thresholds on the deviation that cannot be kept."""
    if (args.uncertain_frames is None) != (args.save_above is None):
        raise InputError("--uncertain-frames and --save-above need each other")
    if args.save_above is None and args.stop_above is None:
        return
    if not isinstance(args.model, list):
        raise InputError("--save-above and --stop-above need a committee: give --model several times")
    constraint = constraint_for_ase(atoms)
    if constraint:
        raise InputError(
            f"the constraint {constraint} needs ASE's integrator, which has no --save-above or --stop-above"
        )


def constraint_for_ase(atoms: Atoms) -> str | None:
    """Return the name of a constraint that only ASE's integrators can keep, if the atoms have one."""
    return next((type(item).__name__ for item in atoms.constraints if type(item) not in KNOWN_CONSTRAINTS), None)


def on_ranks(args: argparse.Namespace, atoms: Atoms, ramp_steps: int) -> Dynamics:
    """Return the `Dynamics` that the options ask for."""
    return Dynamics(
        atoms,
        args.timestep * units.fs,
        ensemble=args.ensemble,
        temperature_K=None if args.ensemble == "nve" else args.temperature,
        pressure_GPa=args.pressure,
        thermostat=args.thermostat,
        damping=args.damping * units.fs,
        anisotropic=args.anisotropic,
        seed=args.seed,
        ramp_steps=max(ramp_steps, 1),
        msd_interval=args.msd_interval,
        rdf_interval=args.rdf_interval,
        rdf_cutoff=args.rdf_cutoff,
        heat_flux_interval=args.heat_flux,
        inner=args.inner,
        inner_steps=args.inner_steps,
        check_interval=args.check_interval,
        teacher=args.teacher,
        difference_limit=args.difference_limit,
        failed_frames=args.failed_frames,
        uncertain_frames=args.uncertain_frames,
        save_above=args.save_above,
        save_interval=args.save_interval,
        stop_above=args.stop_above,
    )
