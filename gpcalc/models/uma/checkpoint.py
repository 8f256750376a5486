"""Have fairchem's loader build the network from contents that are already read and checked."""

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
# Checkpointing, graphs and fast paths are gpcalc's business here. None of these changes the result.
_OVERRIDES = {"activation_checkpointing": False, "use_quaternion_wigner": True, "execution_mode": "general"}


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


def build_uma(contents: dict[str, Any], options: ReaderOptions) -> Uma:
    """Constants that the file does not hold are computed in `dtype`, as in fairchem's own predictor."""
    _check_release()
    config, tasks = contents["model_config"], contents["tasks_config"]
    if not options.trust:
        check_targets([config, tasks])
    names = list(dict.fromkeys(name for task in tasks if task["property"] == "energy" for name in task["datasets"]))
    task_name = names[choose_head(options.head, names)]
    own = {task["property"]: task for task in tasks if task_name in task["datasets"]}
    if config["backbone"].get("direct_forces", True):
        raise ModelError("it predicts forces directly, and gpcalc runs only models whose forces are gradients")
    with _default_dtype(options.dtype):
        model = _build(config, contents.pop("ema_state_dict")).to(options.dtype).eval().requires_grad_(False)
    with _default_dtype(torch.float64):
        output = _output(model, task_name, own)
    return Uma(model.backbone, output, task_name, model.supports_single_atoms)


def _build(config: Any, averaged: dict[str, Tensor]) -> Any:
    from fairchem.core.models.uma.escn_md import eSCNMDBackbone
    from fairchem.core.units.mlip_unit.api.inference import MLIPInferenceCheckpoint
    from fairchem.core.units.mlip_unit.utils import load_inference_model
    from hydra.errors import InstantiationException

    # Inference uses the averaged weights. Handed over as the only ones, they spare a copy of the whole model.
    weights = {re.sub(r"^(module\.)+", "", name): values for name, values in averaged.items() if name != "n_averaged"}
    overrides = _OVERRIDES | ({"moe_layer_type": "pytorch"} if "moe_layer_type" in config["backbone"] else {})
    preloaded = MLIPInferenceCheckpoint(config, weights, {}, {})
    try:
        model, _ = load_inference_model("this file", {"backbone": overrides}, preloaded_checkpoint=preloaded)
    except InstantiationException as error:
        raise ModelError(f"fairchem cannot build it: {error}") from error
    if type(model.backbone).forward is not eSCNMDBackbone.forward:
        raise ModelError(f"its backbone is a {type(model.backbone).__name__}, which gpcalc does not implement")
    return model


def _energy_head(model: Any, task_name: str, key: str) -> tuple[nn.Module, int | None]:
    """The layers that give the output `key`, and which of their experts, if they have one for each task."""
    from fairchem.core.models.uma.escn_md import Linear_Energy_Head, MLP_EFS_Head

    for name, outer in model.output_heads.items():
        head, prefix = getattr(outer, "head", outer), getattr(outer, "prefix", None)
        own_key = f"{prefix}_energy" if prefix else "energy"
        gives = task_name in outer.dataset_names if head is not outer else own_key == key
        if hasattr(head, "energy_block") and (gives if model.pass_through_head_outputs else name == key):
            if type(head).forward not in (MLP_EFS_Head.forward, Linear_Energy_Head.forward) or head.reduce != "sum":
                raise ModelError(
                    f"its head is a {type(head).__name__} with reduce={head.reduce!r}, not a sum over atoms"
                )
            return head.energy_block, getattr(outer, "dataset_name_to_exp", {}).get(task_name)
    raise ModelError(f"none of its heads gives {key}")


def _output(model: Any, task_name: str, tasks: dict[str, Any]) -> Output:
    from hydra.utils import instantiate

    normalisers = {name: instantiate(task["normalizer"]) for name, task in tasks.items()}
    scale, offset = float(normalisers["energy"].rmsd), float(normalisers["energy"].mean)
    for name in normalisers.keys() & {"forces", "stress"}:
        if (float(normalisers[name].rmsd), float(normalisers[name].mean)) != (scale, 0):
            raise ModelError(f"its normaliser for {name} differs from the energy's, so they are not its gradient")
    references = instantiate(tasks["energy"].get("element_references"))
    shift = torch.zeros(model.backbone.max_num_elements) if references is None else references.element_references
    return Output(*_energy_head(model, task_name, tasks["energy"]["name"]), scale, offset, shift.double())
