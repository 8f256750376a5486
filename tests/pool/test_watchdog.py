"""The watchdog has its own clock, so these run on made-up time."""

from gpcalc.pool.watchdog import BUSY_TIMEOUTS, Watchdog
from gpcalc.protocol.messages import Heartbeat


def seconds_until(verdict, each_second):
    watch = Watchdog(ranks=2, timeout=10)
    for second in range(1, 1000):
        watch.advance(1)
        each_second(watch, second)
        if verdict(watch):
            return second
    return None


def test_a_laptops_sleep_is_not_a_stall():
    watch = Watchdog(ranks=1, timeout=10)
    watch.advance(8 * 3600)
    assert not watch.stalled(0)


def test_silence_and_idle_heartbeats_are_a_stall():
    def idle(watch, second):
        watch.heard(0, Heartbeat(ticks=0, collectives=0, waiting=False))
        watch.used_cpu(0, second * 0.001)

    assert seconds_until(lambda watch: watch.stalled(0), lambda *_: None) == 11
    assert seconds_until(lambda watch: watch.stalled(0), idle) == 12


def test_waiting_for_a_working_rank_never_trips():
    def beat(watch, second):
        watch.heard(0, Heartbeat(ticks=second, collectives=0, waiting=False))
        watch.heard(1, Heartbeat(ticks=0, collectives=1, waiting=True))

    assert seconds_until(lambda w: w.stalled(0) or w.stalled(1) or w.deadlocked({0, 1}), beat) is None


def test_ranks_that_all_wait_are_deadlocked():
    def beat(watch, _):
        for rank in range(2):
            watch.heard(rank, Heartbeat(ticks=0, collectives=1, waiting=True))

    assert seconds_until(lambda watch: watch.deadlocked({0, 1}), beat) == 12


def test_an_endless_loop_ends_too():
    spinning = seconds_until(lambda watch: watch.stalled(0), lambda watch, second: watch.used_cpu(0, second))
    assert spinning == (BUSY_TIMEOUTS + 1) * 10
