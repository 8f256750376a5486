"""What turns the last features into one data set's energies.

gpcalc's "head" is what fairchem calls a data set, such as "omat". fairchem's "task" is one property of a data set, such
as its energy, and fairchem's "head" is the module that predicts it. This file uses fairchem's words.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpcalc.errors import ModelError
from gpcalc.models.reading import not_implemented
from gpcalc.models.uma.options import PACKAGE, refuse_interpolations
from gpcalc.models.uma.weights import Weights, linear_layer, perceptron

_PERCEPTRON_HEADS = (f"{PACKAGE}.escn_md.MLP_EFS_Head", f"{PACKAGE}.escn_md.MLP_Energy_Head")
_LINEAR_HEAD = f"{PACKAGE}.escn_md.Linear_Energy_Head"
_HEADS_WITHOUT_ENERGY = (f"{PACKAGE}.escn_md.Linear_Force_Head", f"{PACKAGE}.escn_md.MLP_Stress_Head")
_SHARING_WRAPPER = f"{PACKAGE}.escn_moe.DatasetSpecificSingleHeadWrapper"  # all data sets have the same weights
_EXPERT_WRAPPER = f"{PACKAGE}.escn_moe.DatasetSpecificMoEWrapper"  # each has its own

_NORMALISATION = "fairchem.core.modules.normalization"
_NORMALISERS = (f"{_NORMALISATION}.normalizer.Normalizer", f"{_NORMALISATION}.normalizer.create_normalizer")
_REFERENCES = f"{_NORMALISATION}.element_references.ElementReferences"
_TENSOR_DTYPES = {"torch.DoubleTensor": "float64", "torch.FloatTensor": "float32", "torch.tensor": "float64"}


class Output(NamedTuple):
    """An atom's energy is perceptron(scalars) · scale + shift, and the whole structure has the offset once."""

    perceptron: nn.Sequential
    scale: float  # eV
    offset: float  # eV
    shift: Tensor  # [atomic number], eV, in float64


def datasets_with_energies(tasks: list[dict[str, Any]]) -> list[str]:
    """Return their names, each once, in the file's order."""
    names = [name for task in tasks if task["property"] == "energy" for name in task["datasets"]]
    refuse_interpolations(names)
    return list(dict.fromkeys(names))


def read_output(contents: dict[str, Any], options: dict[str, Any], weights: Weights, dataset: str) -> Output:
    tasks = {task["property"]: task for task in contents["tasks_config"] if dataset in task["datasets"]}
    scale, offset = _normaliser(tasks["energy"]["normalizer"])
    for name in sorted(tasks.keys() & {"forces", "stress"}):
        if _normaliser(tasks[name]["normalizer"]) != (scale, 0):
            raise ModelError(f"its normaliser for {name} differs from the energy's, so they are not its gradient")
    references = tasks["energy"].get("element_references")
    shift = np.zeros(options["max_num_elements"]) if references is None else _references(references)
    layers = _energy_layers(contents["model_config"], options, weights, dataset, key=tasks["energy"]["name"])
    return Output(perceptron(layers), scale, offset, torch.from_numpy(shift))


def _normaliser(config: dict[str, Any]) -> tuple[float, float]:
    """Return its scale and its offset."""
    refuse_interpolations(config)
    if config["_target_"] not in _NORMALISERS:
        raise not_implemented(f"the normaliser {config['_target_']}")
    others = sorted(config.keys() - {"_target_", "mean", "rmsd", "stdev"})
    if others:
        raise not_implemented(f"a normaliser with the option {others[0]}")
    scale = config.get("rmsd", config.get("stdev", 1.0))
    return _numbers(scale).item(), _numbers(config.get("mean", 0.0)).item()


def _references(config: dict[str, Any]) -> np.ndarray:
    refuse_interpolations(config)
    if config["_target_"] != _REFERENCES:
        raise not_implemented(f"the element references {config['_target_']}")
    return _numbers(config["element_references"])


def _numbers(value: Any) -> np.ndarray:
    """Return in float64 what a configuration gives as numbers, or as the call that makes a tensor of them."""
    if isinstance(value, dict):
        if value["_target_"] not in _TENSOR_DTYPES:
            raise not_implemented(f"numbers that come from {value['_target_']}")
        listed = value["data"] if "data" in value else value["_args_"][0]
        value = np.asarray(listed, _TENSOR_DTYPES[value["_target_"]])
    return np.asarray(value).astype(np.float64)


def _energy_layers(
    config: dict[str, Any], options: dict[str, Any], weights: Weights, dataset: str, key: str
) -> list[nn.Linear]:
    """Return the layers of the head that gives the output called `key`."""
    for name, outer in sorted(config["heads"].items()):
        refuse_interpolations(outer)
        is_wrapped = outer["module"] in (_SHARING_WRAPPER, _EXPERT_WRAPPER)
        kind = outer["head_cls"] if is_wrapped else outer["module"]
        head = (outer.get("head_kwargs") or {}) if is_wrapped else outer
        experts = _expert_of_each_dataset(outer) if is_wrapped else {}

        # fairchem names an output in one of three ways.
        if not config.get("pass_through_head_outputs"):
            gives_key = name == key
        elif is_wrapped:
            gives_key = dataset in experts
        else:
            gives_key = key == (f"{head['prefix']}_energy" if head.get("prefix") else "energy")
        if not gives_key or kind in _HEADS_WITHOUT_ENERGY:
            continue
        if kind not in (*_PERCEPTRON_HEADS, _LINEAR_HEAD):
            raise not_implemented(f"the head {kind}")
        if head.get("reduce", "sum") != "sum":
            raise not_implemented(f"a head with reduce={head['reduce']!r}")
        others = sorted(head.keys() - {"module", "prefix", "reduce", "wrap_property"})
        if others:
            raise not_implemented(f"a head with the option {others[0]}")

        block = f"output_heads.{name}.head.energy_block" if is_wrapped else f"output_heads.{name}.energy_block"
        names = [block] if kind == _LINEAR_HEAD else [f"{block}.{index}" for index in (0, 2, 4)]
        widths = [options["sphere_channels"], *[options["hidden_channels"]] * (len(names) - 1), 1]
        shapes = zip(names, itertools.pairwise(widths), strict=True)
        if outer["module"] == _EXPERT_WRAPPER:
            return [_expert(weights, layer, *shape, len(experts), experts[dataset]) for layer, shape in shapes]
        return [weights.linear(layer, *shape) for layer, shape in shapes]
    raise ModelError(f"none of its heads gives {key}")


def _expert_of_each_dataset(wrapper: dict[str, Any]) -> dict[str, int]:
    """A data set may use another's expert. The experts are numbered in the order of their names."""
    mapping = wrapper.get("dataset_mapping") or {name: name for name in wrapper["dataset_names"]}
    in_use = sorted(set(mapping.values()))
    return {name: in_use.index(target) for name, target in mapping.items()}


def _expert(weights: Weights, name: str, inputs: int, outputs: int, experts: int, chosen: int) -> nn.Linear:
    stack = weights.take(f"{name}.weights", experts, outputs, inputs)
    return linear_layer(stack[chosen].clone(), weights.take(f"{name}.bias", outputs))
