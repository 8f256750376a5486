"""Seeded checkpoints with the layouts of UMA-S and eSEN, and fairchem's own calculator on them."""

import numpy as np
import torch

UMA = "fairchem.core.models.uma"
NORMALISATION = "fairchem.core.modules.normalization"
_COMMON = {"max_num_elements": 100, "lmax": 2, "mmax": 2, "cutoff": 5.0, "max_neighbors": 300, "otf_graph": True}
_COMMON |= {"direct_forces": False, "regress_stress": True, "ff_type": "spectral", "chg_spin_emb_type": "rand_emb"}
_NARROW = {"sphere_channels": 8, "hidden_channels": 12, "edge_channels": 6, "num_distance_basis": 16, "num_layers": 2}
_EXPERTS = {"model": f"{UMA}.escn_moe.eSCNMDMoeBackbone", "num_experts": 4, "use_composition_embedding": True}
_EXPERTS |= {"moe_layer_type": "pytorch", "dataset_mapping": {"omat": "omat", "omol": "omol"}}
_HEAD = {"head_cls": f"{UMA}.escn_md.MLP_EFS_Head", "head_kwargs": {"wrap_property": False}}
_SHARED_HEAD = _HEAD | {"module": f"{UMA}.escn_moe.DatasetSpecificSingleHeadWrapper", "dataset_names": ["omat", "omol"]}
_EXPERT_HEAD = _HEAD | {
    "module": f"{UMA}.escn_moe.DatasetSpecificMoEWrapper",
    "dataset_mapping": _EXPERTS["dataset_mapping"],
}
_BALANCING = {"charge_balanced_channels": [0, 1], "spin_balanced_channels": [3]}
_FULL = {"sphere_channels": 128, "hidden_channels": 128, "edge_channels": 128, "num_distance_basis": 64}
_ESEN = {"model": f"{UMA}.escn_md.eSCNMDBackbone", "use_dataset_embedding": False, "chg_spin_emb_type": "pos_emb"}
LAYOUTS = {  # the backbone, the head and the model's id
    "uma-1.1": (_EXPERTS | {"model_version": 1.1}, _SHARED_HEAD, None),
    "uma-1.2": (_EXPERTS | _BALANCING, _EXPERT_HEAD, "UMA-S-1.2"),
    "esen": (_ESEN | {"lmax": 3, "ff_type": "grid", "max_neighbors": 30}, {"module": _HEAD["head_cls"]}, None),
    "benchmark": (_EXPERTS | _FULL | {"num_experts": 32, "num_layers": 4, "cutoff": 6.0}, _SHARED_HEAD, "UMA-S"),
}


def _tasks(name, prefix, seed):
    references = {
        "_target_": "torch.DoubleTensor",
        "_args_": [np.random.default_rng(seed).uniform(-2000, 0, 100).tolist()],
    }
    for quantity, level, size in (("energy", "system", 1), ("forces", "atom", 3), ("stress", "system", 9)):
        task = {"_target_": "fairchem.core.units.mlip_unit.mlip_unit.Task", "name": prefix + quantity, "level": level}
        task |= {"property": quantity, "out_spec": {"dim": [size], "dtype": "float32"}, "datasets": [name]}
        mean = 0.25 * (quantity == "energy")
        task["normalizer"] = {"_target_": f"{NORMALISATION}.normalizer.Normalizer", "mean": mean, "rmsd": 1.423 + seed}
        task["loss_fn"] = {"_target_": "fairchem.core.modules.loss.MAELoss"}
        if quantity == "energy":
            kind = f"{NORMALISATION}.element_references.ElementReferences"
            task["element_references"] = {"_target_": kind, "element_references": references}
        yield task


def checkpoint(layout, finish=lambda model: None):
    """What fairchem would save. `finish` may change the model before each of its two sets of weights is taken."""
    import hydra
    from fairchem.core.units.mlip_unit.api.inference import MLIPInferenceCheckpoint
    from omegaconf import OmegaConf

    backbone, head, identity = LAYOUTS[layout]
    config = {"_target_": "fairchem.core.models.base.HydraModel", "backbone": _COMMON | _NARROW | backbone}
    config |= {"heads": {"efs": head}, "pass_through_head_outputs": True, "model_id": identity}
    torch.manual_seed(0)
    model = hydra.utils.instantiate(config)
    finish(model)
    unaveraged = {name: values.clone() for name, values in model.state_dict().items()}
    with torch.no_grad():  # so that forces are near 1 eV/Å, and experts and elements differ
        for name, values in model.named_parameters():
            scale = 3 if "routing" in name or "so2" in name else 1.7 if "energy_block" in name else 1
            scale = 1 if layout == "benchmark" else scale
            values.mul_(scale).add_(torch.randn_like(values) * (0.3 if "embedding.weight" in name else 0.01))
    tasks = [*_tasks("omat", "", 0)] if layout == "esen" else [*_tasks("omat", "omat_", 0), *_tasks("omol", "omol_", 1)]
    finish(model)
    averaged = torch.optim.swa_utils.AveragedModel(model).state_dict()
    return MLIPInferenceCheckpoint(
        config, unaveraged, averaged, OmegaConf.create(tasks) if layout == "uma-1.2" else tasks
    )


def makers_calculator(path, task, dtype="float64", **settings):
    from fairchem.core import FAIRChemCalculator
    from fairchem.core.units.mlip_unit import InferenceSettings, load_predict_unit

    settings = InferenceSettings(**{"compile": False, "base_precision_dtype": dtype} | settings)
    return FAIRChemCalculator(load_predict_unit(str(path), settings, device="cpu", seed=0), task)
