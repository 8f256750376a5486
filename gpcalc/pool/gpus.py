"""The GPUs that ranks on this host could use. A subprocess looks for them, since CUDA must not start in the driver."""

import ctypes
import os
import subprocess
import sys
from functools import cache

from gpcalc.errors import warn

_PATIENCE = 300  # seconds; importing torch from a cluster's file system can be slow
_FAILED = "torch fails to list the GPUs"
# Where CUDA cannot start, as with a driver that is too old, torch only warns. Where there is no GPU, it is silent.
_QUESTION = """
import warnings, torch
warnings.filterwarnings("error", "CUDA initialization")
print(torch.version.cuda, torch.cuda.device_count() if torch.cuda.is_available() else 0)
"""


def visible_gpus() -> tuple[int, str]:
    """Return how many GPUs there are, and the reason if there are none."""
    return _look(os.environ.get("CUDA_VISIBLE_DEVICES"))


def warn_if_a_search_failed(reasons: dict[str, str]) -> None:
    """For device="auto", which then takes the CPU. `reasons` are those that `visible_gpus` has given, by host."""
    for host, reason in reasons.items():
        if reason.startswith(_FAILED):
            warn(f'the ranks use the CPU, because on {host} {reason}. Pass device="cpu" if that is what you want.')
            return


@cache
def _look(visible_devices: str | None) -> tuple[int, str]:
    """Ask torch, but only once for each value of CUDA_VISIBLE_DEVICES, and only if the host has a driver."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, "this host has no NVIDIA driver"
    try:
        answer = subprocess.run([sys.executable, "-c", _QUESTION], capture_output=True, text=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return 0, f"{_FAILED} (no answer in {_PATIENCE} s)"
    try:
        *_, cuda_version, count_text = answer.stdout.split()  # other packages may print before the answer
        count = int(count_text)
    except ValueError:
        *_, last_words = [f"exit status {answer.returncode}", *answer.stderr.strip().splitlines()]
        return 0, f"{_FAILED} ({last_words})"
    if count > 0:
        return count, ""
    if cuda_version == "None":
        return 0, "this build of torch has no CUDA"
    if visible_devices is not None:
        return 0, f"torch sees no GPU with CUDA_VISIBLE_DEVICES={visible_devices!r}"
    return 0, "torch sees no GPU"
