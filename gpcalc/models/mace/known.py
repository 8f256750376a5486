"""Every submodule and parameter that the MACE reader accounts for. Another might change the network unseen."""

import re
from collections.abc import Iterator

from gpcalc.models.io.inert import Record

INTERACTIONS = [f"RealAgnostic{kind}InteractionBlock" for kind in ("", "Residual", "Density", "DensityResidual")]

_INTERACTION = "linear_up|conv_tp|conv_tp_weights|linear|skip_tp|reshape"
_MODEL = "node_embedding|radial_embedding|spherical_harmonics|atomic_energies_fn|pair_repulsion_fn"
_MODEL += "|interactions|products|readouts"
TOP_LEVEL = f"{_MODEL}|scale_shift"
# For each class, a pattern for the names of its submodules and parameters.
_PARTS = {
    "MACE": _MODEL,
    "ScaleShiftMACE": TOP_LEVEL,
    "LinearNodeEmbeddingBlock": "linear",
    "RadialEmbeddingBlock": "bessel_fn|cutoff_fn|distance_transform",
    "BesselBasis": "bessel_weights",
    "AgnesiTransform": "a|p|q",
    "ZBLBasis": "a_exp|a_prefactor|cutoff",  # old releases kept a cutoff there, and never called it
    **{kind: _INTERACTION + "|density_fn" * ("Density" in kind) for kind in INTERACTIONS},
    "EquivariantProductBasisBlock": "symmetric_contractions|linear",
    "SymmetricContraction": "contractions",
    "Contraction": "weights|weights_max",
    "LinearReadoutBlock": "linear",
    "NonLinearReadoutBlock": "linear_1|non_linearity|linear_2",
    "Activation": "acts",
    "FullyConnectedNet": r"layer\d+",
    "_Layer": "weight|act",
    "normalize2mom": "f",
    "Linear": "weight|bias",
    **dict.fromkeys(["TensorProduct", "FullyConnectedTensorProduct"], "weight"),
    **dict.fromkeys(["ModuleList", "ParameterList", "ParameterDict"], r"\d+"),
    "ModuleDict": r"\d+x\d[eo]",
    **dict.fromkeys(["AtomicEnergiesBlock", "PolynomialCutoff", "ScaleShiftBlock", "SphericalHarmonics"], ""),
    **dict.fromkeys(["reshape_irreps", "ELU", "ReLU", "Sigmoid", "SiLU", "Tanh"], ""),
}
_GENERATED_CODE = re.compile(r"_compiled_\w+|graph_opt_main|contractions_(features|weighting)")


def unknown_modules(model: Record) -> list[str]:
    return list(_unknown(model, path=""))


def _unknown(module: Record, path: str) -> Iterator[str]:
    if module.kind not in _PARTS:
        yield f"the MACE module {path.rstrip('.')} ({module.origin})"
        return
    for name, part in (module.children() | module.state.get("_parameters", {})).items():
        if part is None or _GENERATED_CODE.fullmatch(name):
            continue
        if not re.fullmatch(_PARTS[module.kind], name):
            yield f"the MACE {'module' if isinstance(part, Record) else 'parameter'} {path}{name}"
        elif isinstance(part, Record):
            yield from _unknown(part, f"{path}{name}.")
