"""The environment that a rank runs in, as opposed to the one that its parent happens to have."""

import os
import socket

# All of these are beginnings of names.
MPI_VARIABLES = ("OMPI_", "PMI_", "PMIX_")
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
_SLURM_VARIABLES = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS")
_PINNING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OVERRIDING_VARIABLES = ("GLOO_", "PYTHONINSPECT", "TORCH_ALLOW_TF32")

# A rank must not take another launcher's view of the world for its own. Pinning would put every rank on the same
# cores, and the rest would override what gpcalc decides.
_NOT_INHERITED = MPI_VARIABLES + _TORCHRUN_VARIABLES + _SLURM_VARIABLES + _PINNING_VARIABLES + _OVERRIDING_VARIABLES


def rank_environment(threads: int, interface: str | None = None) -> dict[str, str]:
    """Return the environment variables of a rank. Ranks meet on the network `interface`, or else on loopback."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    if interface is None:
        interface = _loopback_interface()
        nccl_interface = interface
    else:
        nccl_interface = inherited.get("NCCL_SOCKET_IFNAME", interface)
    return inherited | {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": nccl_interface,
        # The driver watches the ranks. NCCL's own watchers would use the store from other threads.
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "PASSIVE",  # idle OpenMP threads would spin on the cores that the kernels use
        "PYTHONUNBUFFERED": "1",
    }


def _loopback_interface() -> str:
    """Return "lo0" on macOS, and "lo" on Linux."""
    names = [name for _, name in socket.if_nameindex()]
    return "lo0" if "lo0" in names and "lo" not in names else "lo"
