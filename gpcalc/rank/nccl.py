"""Join the ranks' GPUs by NCCL, or agree that all go through their hosts' memory.

When NCCL fails on one rank, the others often wait for ever inside it. So each rank makes its attempt on a thread, while
its main thread keeps meeting the others through gloo, until all have succeeded, one has failed, or the time is up.
"""

import json
import os
import threading
import time
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from gpcalc.rank.rendezvous import NEVER, DriverStore, RelayedValues
from gpcalc.transport.link import Link

_PAUSE = 0.02  # seconds between two meetings


def nccl_suits(gpu_names: list[str]) -> bool:
    """Say whether NCCL can join the ranks. It needs several ranks, each with a GPU to itself."""
    all_on_gpus = all(gpu_names)
    none_shared = len(set(gpu_names)) == len(gpu_names)
    return len(gpu_names) > 1 and all_on_gpus and none_shared


def join_gpus(link: Link, store: DriverStore, device: torch.device, patience: float) -> None:
    """Give the link an NCCL group on every rank or on none, within `patience` seconds. Every rank must call it."""
    if "0" in link.gather_texts(os.environ.get("GPCALC_NCCL", "")):
        return
    values = store.relay_from_now_on()
    attempt = _Attempt(device)
    failure = _first_failure(link, attempt, values, patience)
    if failure is None:
        link.device_group = attempt.group
        return
    if attempt.group is not None:  # its kernels may be waiting on the GPU
        threading.Thread(target=attempt.group.abort, daemon=True).start()
    if link.rank == 0:
        warnings.warn(
            f"NCCL cannot join the GPUs, so halos go through the hosts' memory, which is slower ({failure}). "
            "Under SLURM, ask for --gpus-per-node and not --gpus-per-task. GPCALC_NCCL=0 skips the attempt.",
            stacklevel=1,
        )


class _Attempt:
    """One rank's, on a thread of its own."""

    def __init__(self, device: torch.device) -> None:
        self.group: dist.ProcessGroup | None = None
        self.has_succeeded = False
        self.failure = ""
        threading.Thread(target=self._run, args=[device], daemon=True).start()

    def _run(self, device: torch.device) -> None:
        try:
            self.group = _new_group(device)
            _try_out(self.group, device)
            self.has_succeeded = True
        except Exception as error:
            self.failure = " ".join(f"{type(error).__name__}: {error}".split())


def _new_group(device: torch.device) -> dist.ProcessGroup:
    torch.cuda.set_device(device)  # each thread has its own
    torch.cuda.set_stream(torch.cuda.Stream())  # so that a collective that never ends holds up no other work
    return dist.new_group(backend="nccl", timeout=NEVER)


def _try_out(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL connects on the first use of each kind of collective."""
    ranks = group.size()
    sums = torch.ones(ranks, device=device)
    dist.all_reduce(sums, group=group)
    received = torch.zeros_like(sums)
    dist.all_to_all_single(received, sums + group.rank(), group=group)
    if received.tolist() != list(range(ranks, 2 * ranks)):
        raise RuntimeError("a test exchange gave wrong numbers")


class _News(NamedTuple):
    """What a rank says at a meeting."""

    has_succeeded: bool
    failure: str
    values: dict[str, str]  # that its NCCL has put in the store since the last meeting, in hex


def _first_failure(link: Link, attempt: _Attempt, values: RelayedValues, patience: float) -> str | None:
    """Every rank gets the same answer."""
    deadline = time.monotonic() + patience
    while True:
        has_succeeded = attempt.has_succeeded
        is_late = not has_succeeded and time.monotonic() > deadline
        failure = attempt.failure or (f"no connection after {patience:g} s" if is_late else "")
        own = _News(has_succeeded, failure, {key: value.hex() for key, value in values.take_new().items()})
        all_news = [_News(*json.loads(text)) for text in link.gather_texts(json.dumps(own))]
        for rank, news in enumerate(all_news):
            if news.failure:
                return f"rank {rank}: {news.failure}"
            values.learn({key: bytes.fromhex(value) for key, value in news.values.items()})
        if all(news.has_succeeded for news in all_news):
            return None
        time.sleep(_PAUSE)
