"""What generated code needs in order to wait for other threads and processes: a clock, and pauses."""

import time
from collections.abc import Callable

from gpcalc.kernels.cpu.builder import Function, Pointer, Value

# Going to sleep and waking again takes tens of microseconds, so a wait first spins for about as long as that.
_SPIN_NANOSECONDS = 100_000
_SLEEP_SHARE = 16  # after that, each sleep is this many times shorter than the wait so far
_LONGEST_SLEEP_MICROSECONDS = 20_000


def nanoseconds(code: Function) -> Value:
    """Read the monotonic clock."""
    moment = Pointer(code, code.stack_slot("[2 x i64]"), "i64")  # seconds and nanoseconds
    code.call_library("clock_gettime", "i32", code.constant(time.CLOCK_MONOTONIC, "i32"), moment)
    return moment.load(0) * 1_000_000_000 + moment.load(1)


def wait_while(code: Function, condition: Callable[[], Value]) -> None:
    """Wait for another thread to make `condition` false. A long wait takes almost no CPU time."""
    with code.when(condition()):
        began = nanoseconds(code)
        with code.loop_while(condition):
            waited = nanoseconds(code) - began
            with code.when(waited > _SPIN_NANOSECONDS):
                microseconds = (waited // (1000 * _SLEEP_SHARE)).at_most(_LONGEST_SLEEP_MICROSECONDS)
                code.call_library("usleep", "i32", microseconds.to("i32"))
