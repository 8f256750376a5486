"""Every option that `nequix` up to 0.4 writes to a file. Another might change the network unseen."""

import re
from typing import Any

_OF_THE_NETWORK = """
    atom_energies atomic_numbers avg_n_neighbors cutoff hidden_irreps index_weights kernel layer_norm lmax n_layers
    radial_basis_size radial_mlp_layers radial_mlp_size radial_polynomial_p scale shift
"""
_OF_TRAINING = """
    avg_n_edges avg_n_nodes batch_size checkpoint_grad_energy displacement ema_decay extra_train_steps finetune_from
    grad_clip_norm learning_rate log_every loss_type max_n_edges max_n_nodes mlp_init_scale n_epochs optimizer
    readout_initialization resume_from seed val_every warmup_epochs warmup_factor weight_decay
"""
_KNOWN = set(_OF_THE_NETWORK.split()) | set(_OF_TRAINING.split())
_ALSO_OF_TRAINING = re.compile(r"\w+_(dir|frac|path)|wandb\w*|(extra_)?(energy|force|hessian|stress)_weight")


def unknown_options(contents: dict[str, Any]) -> list[str]:
    """Describe the options in the file that the reader does not know."""
    names = [name for name in contents["config"] if name not in _KNOWN and not _ALSO_OF_TRAINING.fullmatch(name)]
    return [f"the Nequix option {name}" for name in sorted(names)]
