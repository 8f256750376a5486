"""The configuration of a fairchem checkpoint, as fairchem-core 2.24 understands it."""

from typing import Any

from gpcalc.errors import ModelError
from gpcalc.kernels.ops.escn.spec import ACTIVATIONS, FEED_FORWARDS, NORMS, EscnSpec
from gpcalc.models.reading import not_implemented

PACKAGE = "fairchem.core.models.uma"
_MODELS = ("fairchem.core.models.base.HydraModel", "hydra")
_PLAIN_BACKBONES = (f"{PACKAGE}.escn_md.eSCNMDBackbone", "escnmd_backbone")
_MIXED_BACKBONES = (f"{PACKAGE}.escn_moe.eSCNMDMoeBackbone", "escnmd_moe_backbone")

# The backbone's options that shape the energy, with fairchem's defaults.
_DEFAULTS = {
    "act_type": "gate",
    "charge_balanced_channels": None,
    "chg_spin_emb_type": "pos_emb",
    "cutoff": 5.0,
    "dataset_list": None,
    "dataset_mapping": None,
    "direct_forces": True,
    "distance_function": "gaussian",
    "edge_channels": 128,
    "ff_type": "grid",
    "grid_resolution": None,
    "hidden_channels": 128,
    "lmax": 2,
    "max_neighbors": 300,
    "max_num_elements": 100,
    "mmax": 2,
    "model_version": 1.0,
    "moe_expert_coefficient_norm": "softmax",
    "norm_type": "rms_norm_sh",
    "num_distance_basis": 512,
    "num_experts": 8,
    "num_layers": 2,
    "sphere_channels": 128,
    "spin_balanced_channels": None,
    "use_composition_embedding": False,
    "use_dataset_embedding": True,
}
_CHOICES = {
    "act_type": ACTIVATIONS,
    "chg_spin_emb_type": ("pos_emb", "lin_emb", "rand_emb"),
    "distance_function": ("gaussian",),
    "ff_type": FEED_FORWARDS,
    "moe_expert_coefficient_norm": ("softmax", "pnorm"),
    "norm_type": NORMS,
}
# These only say how fairchem trains, finds neighbours or computes, or which layers are mixtures, as the weights show.
_IGNORED = (
    *("act", "activation_checkpointing", "always_use_pbc", "composition_dropout", "cs_emb_grad", "dataset_emb_grad"),
    *("direct_stress", "edge_chunk_size", "execution_mode", "hessian_vmap", "layers_moe", "model", "moe_dropout"),
    *("moe_layer_type", "moe_single", "moe_type", "num_sphere_samples", "otf_graph", "radius_pbc_version"),
    *("regress_forces", "regress_hessian", "regress_stress", "use_cuda_graph_wigner", "use_global_embedding"),
    *("use_pbc", "use_pbc_single", "use_quaternion_wigner"),
)
_OF_THE_MODEL = (
    *("_convert_", "_recursive_", "_target_", "backbone", "finetune_config", "freeze_backbone", "heads", "model_id"),
    *("otf_graph", "pass_through_head_outputs", "supports_single_atoms"),
)


def unknown_options(contents: dict[str, Any]) -> list[str]:
    """Name the options that the reader would overlook."""
    config = contents["model_config"]
    unknown = [name for name in config if name not in _OF_THE_MODEL]
    unknown += [f"backbone.{name}" for name in config["backbone"] if name not in _DEFAULTS and name not in _IGNORED]
    return [f"the fairchem option {name}" for name in unknown]


def backbone_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return the options in `_DEFAULTS`, and the model's `model_id`. Refuse what gpcalc cannot run."""
    if config["_target_"] not in _MODELS:
        raise not_implemented(f"the model class {config['_target_']}")
    if not config.get("backbone") or not config.get("heads"):
        raise not_implemented("the backbone or the heads of another checkpoint, through finetune_config")
    kind = config["backbone"]["model"]
    if kind not in _PLAIN_BACKBONES + _MIXED_BACKBONES:
        raise not_implemented(f"the backbone {kind}")

    options: dict[str, Any] = {name: config["backbone"].get(name, default) for name, default in _DEFAULTS.items()}
    options["model_id"] = config.get("model_id")
    refuse_interpolations(options)
    if kind in _PLAIN_BACKBONES:
        options["num_experts"] = 0
    if options["direct_forces"]:
        raise ModelError("it predicts forces directly, and gpcalc runs only models whose forces are gradients")
    for name, choices in _CHOICES.items():
        if options[name] not in choices:
            raise not_implemented(f"{name}={options[name]!r}")
    if options["lmax"] < 1 or not 0 <= options["mmax"] <= options["lmax"]:
        raise not_implemented(f"lmax={options['lmax']} with mmax={options['mmax']}")
    if options["num_experts"] and not options["model_id"] and str(options["model_version"]) != "1.1":
        raise ModelError("it has no model_id, like UMA 1.0, which fairchem has withdrawn: use a later release of UMA")
    return options


def spec_of(options: dict[str, Any]) -> EscnSpec:
    return EscnSpec(
        max_degree=options["lmax"],
        max_order=options["mmax"],
        channels=options["sphere_channels"],
        hidden_channels=options["hidden_channels"],
        edge_channels=options["edge_channels"],
        gaussians=options["num_distance_basis"],
        cutoff=float(options["cutoff"]),
        activation=options["act_type"],
        feed_forward=options["ff_type"],
        norm=options["norm_type"],
        grid_resolution=options["grid_resolution"],
    )


def refuse_interpolations(config: Any) -> None:
    """Refuse a value, at any depth, that OmegaConf would have computed, for instance from the environment."""
    if isinstance(config, str) and "${" in config:
        raise not_implemented(f"the interpolation {config}")
    if isinstance(config, dict):
        refuse_interpolations(list(config.values()))
    if isinstance(config, list):
        for item in config:
            refuse_interpolations(item)
