"""Compile Triton's functions in the background: side by side, and once for all the ranks of a host.

Triton keeps what it has compiled in a cache on disk. So a rank that finds another at work on a function goes on to its
next one, and later only reads the result.
"""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from gpcalc.runtime.cache import one_at_a_time
from gpcalc.runtime.resources import usable_cores

_PATIENCE = 20  # seconds to wait for another rank, after which this one compiles the function too
_MOST_THREADS = 16  # Triton's front end is Python, so more would only wait for each other


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), thread_name_prefix="gpcalc-compiler")


def start_once_on_this_host(name: str, work: Callable[[], Any]) -> Future:
    """Run `work` on a thread, while no other process of this user's on this host runs the work of that name."""
    lock = Path(tempfile.gettempdir()) / f"gpcalc-{os.getuid()}" / name
    outcome: Future = Future()

    def attempt(is_last: bool) -> None:
        try:
            with one_at_a_time(lock, patience=_PATIENCE if is_last else 0) as locked:
                if locked or is_last:
                    outcome.set_result(work())
                    return
            _threads().submit(attempt, is_last=True)
        except BaseException as error:  # whoever needs the result raises it
            outcome.set_exception(error)

    _threads().submit(attempt, is_last=False)
    return outcome
