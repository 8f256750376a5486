"""Has ranks on CPUs try to join as GPUs do, with a second gloo group in NCCL's place. STAND_IN_NCCL names a fault."""

import os
import threading

import torch.distributed as dist

from gpcalc.rank import nccl


def new_group(device):
    fault = os.environ["STAND_IN_NCCL"]
    if fault == f"rank {dist.get_rank()} raises":  # the others then wait for it
        raise RuntimeError("peer access is not supported")
    if fault == f"rank {dist.get_rank()} hangs":
        threading.Event().wait()
    return dist.new_group(backend="gloo")


nccl.nccl_suits = lambda names: True
if "STAND_IN_NCCL" in os.environ:  # otherwise it is the real one, on ranks that share a GPU
    nccl._new_group = new_group
