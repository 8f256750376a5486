"""Have fairchem's loader build the network from contents that are already read.

gpcalc's "head" is what fairchem calls a data set, such as "omat". fairchem's "task" is one property of a data set, such
as its energy, and fairchem's "head" is the module that predicts it.
"""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpcalc.errors import ModelError
from gpcalc.models.reading import ReaderOptions, choose_head
from gpcalc.models.uma.contents import check_targets
from gpcalc.models.uma.network import Output, Uma

SUPPORTED_RELEASE = "2.24"  # gpcalc calls the layers inside fairchem's blocks, which change between releases
# gpcalc does its own recomputing, so fairchem's checkpointing and fast paths are off. None of this changes the result.
_OVERRIDES = {"activation_checkpointing": False, "use_quaternion_wigner": True, "execution_mode": "general"}


def build_uma(contents: dict[str, Any], options: ReaderOptions) -> Uma:
    """Return the network for one data set, in the dtype that was asked for.

    The constants that the file does not hold are computed in that dtype too, as in fairchem's own predictor.
    """
    _check_release()
    config = contents["model_config"]
    tasks = contents["tasks_config"]
    if not options.trust:
        check_targets([config, tasks])
    datasets = _datasets_with_energies(tasks)
    dataset = datasets[choose_head(options.head, datasets)]
    if config["backbone"].get("direct_forces", True):
        raise ModelError("it predicts forces directly, and gpcalc runs only models whose forces are gradients")

    with _default_dtype(options.dtype):
        # The weights may be gigabytes, so they leave the contents, and are freed once the model has copied them.
        model = _load_with_fairchem(config, contents.pop("ema_state_dict"))
        model = model.to(options.dtype).eval().requires_grad_(False)
    with _default_dtype(torch.float64):
        output = _output(model, dataset, tasks)
    return Uma(model.backbone, output, dataset, knows_lone_atoms=model.supports_single_atoms)


def _check_release() -> None:
    try:
        found = importlib.metadata.version("fairchem-core")
    except importlib.metadata.PackageNotFoundError:
        raise ModelError("it is a fairchem checkpoint: install gpcalc with its extra, gpcalc[uma]") from None
    if not f"{found}.".startswith(f"{SUPPORTED_RELEASE}."):
        raise ModelError(f"gpcalc supports fairchem-core {SUPPORTED_RELEASE}.x, but {found} is installed")


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _datasets_with_energies(tasks: Any) -> list[str]:
    """Return their names, each once, in the file's order."""
    names: list[str] = []
    for task in tasks:
        if task["property"] == "energy":
            names += task["datasets"]
    return list(dict.fromkeys(names))


def _load_with_fairchem(config: Any, averaged_weights: dict[str, Tensor]) -> Any:
    """Return fairchem's model, which is a backbone and its heads."""
    from fairchem.core.models.uma.escn_md import eSCNMDBackbone
    from fairchem.core.units.mlip_unit.api.inference import MLIPInferenceCheckpoint
    from fairchem.core.units.mlip_unit.utils import load_inference_model
    from hydra.errors import InstantiationException

    # Inference uses the averaged weights. Handed over as the only ones, they spare a copy of the whole model. Their
    # names start with "module." once for each wrapper that the model was trained in.
    weights = {}
    for name, values in averaged_weights.items():
        if name != "n_averaged":
            weights[re.sub(r"^(module\.)+", "", name)] = values
    overrides = dict(_OVERRIDES)
    if "moe_layer_type" in config["backbone"]:
        overrides["moe_layer_type"] = "pytorch"
    checkpoint = MLIPInferenceCheckpoint(config, weights, {}, {})
    try:
        model, _ = load_inference_model("this file", {"backbone": overrides}, preloaded_checkpoint=checkpoint)
    except InstantiationException as error:
        raise ModelError(f"fairchem cannot build it: {error}") from error
    if type(model.backbone).forward is not eSCNMDBackbone.forward:
        raise ModelError(f"its backbone is a {type(model.backbone).__name__}, which gpcalc does not implement")
    return model


def _output(model: Any, dataset: str, tasks: Any) -> Output:
    """Return what turns the backbone's last features into the data set's energies in eV."""
    from hydra.utils import instantiate

    own_tasks = {task["property"]: task for task in tasks if dataset in task["datasets"]}
    normalisers = {name: instantiate(task["normalizer"]) for name, task in own_tasks.items()}
    scale = float(normalisers["energy"].rmsd)
    offset = float(normalisers["energy"].mean)
    for name in normalisers.keys() & {"forces", "stress"}:
        if float(normalisers[name].rmsd) != scale or float(normalisers[name].mean) != 0:
            raise ModelError(f"its normaliser for {name} differs from the energy's, so they are not its gradient")
    references = instantiate(own_tasks["energy"].get("element_references"))
    shift = torch.zeros(model.backbone.max_num_elements) if references is None else references.element_references
    layers, expert = _energy_layers(model, dataset, key=own_tasks["energy"]["name"])
    return Output(layers=layers, expert=expert, scale=scale, offset=offset, shift=shift.double())


def _energy_layers(model: Any, dataset: str, key: str) -> tuple[nn.Module, int | None]:
    """Return the layers that give the output called `key`, and the data set's expert if each has its own in them."""
    from fairchem.core.models.uma.escn_md import Linear_Energy_Head, MLP_EFS_Head

    for name, wrapper in model.output_heads.items():
        head = getattr(wrapper, "head", wrapper)  # only a head that serves several data sets has a wrapper
        if not hasattr(head, "energy_block"):
            continue
        # fairchem names an output in one of three ways.
        if not model.pass_through_head_outputs:
            gives_key = name == key
        elif head is not wrapper:
            gives_key = dataset in wrapper.dataset_names
        else:
            prefix = getattr(head, "prefix", None)
            gives_key = key == (f"{prefix}_energy" if prefix else "energy")
        if not gives_key:
            continue
        if type(head).forward not in (MLP_EFS_Head.forward, Linear_Energy_Head.forward) or head.reduce != "sum":
            raise ModelError(f"its head is a {type(head).__name__} with reduce={head.reduce!r}, not a sum over atoms")
        experts = getattr(wrapper, "dataset_name_to_exp", {})
        return head.energy_block, experts.get(dataset)
    raise ModelError(f"none of its heads gives {key}")
