"""Seeded checkpoints with the layouts of UMA-S, UMA-M and eSEN, and fairchem's own calculator on them."""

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
_RARE = {"act_type": "s2", "norm_type": "layer_norm_sh", "ff_type": "grid", "grid_resolution": 8, "mmax": 1}
_RARE |= {"moe_expert_coefficient_norm": "pnorm", "moe_type": "notso2", "use_composition_embedding": False}
_RARER = {"norm_type": "layer_norm", "chg_spin_emb_type": "lin_emb", "lmax": 1, "mmax": 1, "moe_type": "so2m0"}
_WITH_LARGE_RADIAL_WEIGHTS = ("uma-m", "rough")
LAYOUTS = {  # the backbone, the head and the model's id
    "uma-1.1": (_EXPERTS | {"model_version": 1.1}, _SHARED_HEAD, None),
    "uma-1.2": (_EXPERTS | _BALANCING, _EXPERT_HEAD, "UMA-S-1.2"),
    "uma-m": (_EXPERTS | {"model_version": 1.1, "lmax": 4, "num_experts": 2}, _SHARED_HEAD, None),
    "rough": (_EXPERTS | _BALANCING | {"num_experts": 2}, _EXPERT_HEAD, "UMA-S-1.2"),
    "rare": (_EXPERTS | _RARE | {"num_experts": 2}, _SHARED_HEAD, "mine"),
    "rarer": (_EXPERTS | _RARER | {"num_experts": 2}, _SHARED_HEAD, "mine"),
    "esen": (_ESEN | {"lmax": 3, "ff_type": "grid", "max_neighbors": 30}, {"module": _HEAD["head_cls"]}, None),
    "benchmark": (_EXPERTS | _FULL | {"num_experts": 32, "num_layers": 4, "cutoff": 6.0}, _SHARED_HEAD, "UMA-S"),
}
# In the two forms of fairchem's table. It rounds them to float32, which leaves these as they are.
ISOLATED_ATOMS = """
omat_elem_refs: [0.0, -1.125, 0.25, -0.5]
omol_elem_refs:
  1: {-1: -14.25, 0: -13.5}
  8: {0: -2043.75, 1: -2030.125}
"""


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
            if layout in _WITH_LARGE_RADIAL_WEIGHTS and ("so2" in name or "rad_func" in name):
                scale = 4 if "rad_func" in name else 1
            values.mul_(scale).add_(torch.randn_like(values) * (0.3 if "embedding.weight" in name else 0.01))
    tasks = [*_tasks("omat", "", 0)] if layout == "esen" else [*_tasks("omat", "omat_", 0), *_tasks("omol", "omol_", 1)]
    finish(model)
    averaged = torch.optim.swa_utils.AveragedModel(model).state_dict()
    return MLIPInferenceCheckpoint(
        config, unaveraged, averaged, OmegaConf.create(tasks) if layout == "uma-1.2" else tasks
    )


def fine_tuned(path, finish):
    """What fairchem's recipe for fine-tuning would save: a new head and normaliser, and changed weights."""
    from fairchem.core.units.mlip_unit.api.inference import MLIPInferenceCheckpoint
    from fairchem.core.units.mlip_unit.mlip_unit import initialize_finetuning_model
    from omegaconf import OmegaConf

    torch.manual_seed(1)
    overrides = {"backbone": {"otf_graph": True, "always_use_pbc": False}, "pass_through_head_outputs": True}
    model = initialize_finetuning_model(str(path), overrides, heads={"efs": {"module": _HEAD["head_cls"]}})
    with torch.no_grad():
        for name, values in model.named_parameters():
            values.mul_(1.7 if "energy_block" in name else 1.01)
    finish(model)
    averaged = torch.optim.swa_utils.AveragedModel(model).state_dict()
    tasks = OmegaConf.create([*_tasks("omat", "", 2)])
    return MLIPInferenceCheckpoint(model.finetune_model_full_config, model.state_dict(), averaged, tasks)


def makers_calculator(path, task, dtype="float64", table=None, **settings):
    from fairchem.core import FAIRChemCalculator
    from fairchem.core.units.mlip_unit import InferenceSettings, load_predict_unit

    settings = InferenceSettings(**{"compile": False, "base_precision_dtype": dtype} | settings)
    return FAIRChemCalculator(load_predict_unit(str(path), settings, device="cpu", atom_refs=table, seed=0), task)
