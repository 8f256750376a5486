"""The public names, arguments and flags of whichever gpcalc is imported, as plain data."""

import argparse
import dataclasses
import importlib
import inspect

FUNCTIONS_AND_CLASSES = {
    "gpcalc": "GPCalculator CheckpointedRun Dynamics attach evaluate relax show_progress",
    "gpcalc.dynamics.statistics": (
        "ForceDeviations ForceDifferences HeatFluxes MeanSquaredDisplacements RadialDistributions"
    ),
    "gpcalc.plot": "conductivity domains overview thermodynamics timings",
    "gpcalc.testing": "check_model",
    "gpcalc.parallel": "Collectives CooperativeExchange Groups Prediction build_graph predict",
    "gpcalc.nn": "FeedForward Float8 Float8Gradients NeighbourAttention attend attend_float8",
}
# They serve checkpoints and logs.
INTERNAL_METHODS = "stops", "setup", "variables", "set_variables", "from_variables", "from_rows"
INTERNAL_METHODS += ("last_force_differences",)
ERRORS = "DeviationError", "ExplosionError", "GPCalcError", "GPCalcWarning", "InputError", "ModelError", "WorkerError"


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in parameters
        if p.name != "self"
    ]


def callables():
    """By dotted name. A class brings the public methods that gpcalc defines for it."""
    found = {}
    for module, names in FUNCTIONS_AND_CLASSES.items():
        for name in names.split():
            item = getattr(importlib.import_module(module), name)
            found[f"{module}.{name}"] = arguments(item)
            for member, method in inspect.getmembers(item, inspect.isroutine) if inspect.isclass(item) else ():
                is_internal = member.startswith("_") or member in INTERNAL_METHODS
                if not is_internal and (getattr(method, "__module__", None) or "").startswith("gpcalc"):
                    found[f"{module}.{name}.{member}"] = arguments(method)
    return found


def errors():
    gpcalc = importlib.import_module("gpcalc")
    return {name: [base.__name__ for base in getattr(gpcalc, name).__mro__] for name in ERRORS}


def flags(parser=None, command="gpcalc"):
    """By command and spelling."""
    found = {}
    for action in (parser or importlib.import_module("gpcalc.cli.main")._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= flags(inner, f"{command} {name}")
        elif not isinstance(action, argparse._HelpAction):
            facts = {"values": action.nargs, "choices": list(action.choices or ()), "required": action.required}
            for spelling in action.option_strings or [action.dest]:
                found[f"{command} {spelling}"] = facts | {"default": repr(action.default)}
    return found


def report_keys():
    report = importlib.import_module("gpcalc").GPCalculator(workers=1).report()
    rank = dataclasses.asdict(report.ranks[0])
    return [*report.to_dict(), *(f"ranks.{key}" for key in rank), *(f"seconds.{key}" for key in rank["seconds"])]


def model_names():
    return [entry.name for entry in importlib.import_module("gpcalc.catalogue.entries").ENTRIES]


def whole():
    parts = callables, errors, flags, report_keys, model_names
    return {part.__name__: part() for part in parts}
