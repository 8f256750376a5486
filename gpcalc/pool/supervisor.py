"""A set of running ranks, which are started together and killed together."""

import contextlib
import selectors
import weakref
from collections.abc import Callable, Sequence

from gpcalc.pool.launchers.base import Launcher, RankHandle
from gpcalc.pool.round import Round
from gpcalc.protocol.messages import Reply

MakeRound = Callable[[list[RankHandle], selectors.BaseSelector, float], Round]


class Pool:
    """The ranks that one launch has started. It knows nothing of what the requests mean.

    Attributes:
        ranks: A handle on each rank.
        mailboxes: The shared memory through which ranks on one host exchange halos. It may be empty.
        close: Call this to kill the ranks. It also runs when the pool is dropped, and at exit.
    """

    def __init__(self, launcher: Launcher, model_bytes: int) -> None:
        self.ranks: list[RankHandle] = []
        cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, _stop, self.ranks, cleanup)
        try:
            self.mailboxes = launcher.launch(self.ranks, cleanup, model_bytes)
            self._selector = cleanup.enter_context(selectors.DefaultSelector())
            for index, rank in enumerate(self.ranks):
                self._selector.register(rank.channel.socket, selectors.EVENT_READ, data=index)
                self._selector.register(rank.log_socket, selectors.EVENT_READ, data=index)
        except BaseException:
            self.close()
            raise

    @property
    def usable(self) -> bool:
        """Whether the pool is open, and belongs to this process rather than to the parent of a fork."""
        return self.close.alive and not self.ranks[0].inherited

    def ask(self, requests: Sequence[object], timeout: float, make_round: MakeRound = Round) -> list[Reply]:
        """Send one request to each rank, and return their replies.

        After any exception from here, the ranks are out of step, and the caller must close the pool.

        Raises:
            RankFailure: If a rank raises, dies, or makes no progress for `timeout` seconds.
        """
        return make_round(self.ranks, self._selector, timeout).run(requests)


def _stop(ranks: list[RankHandle], cleanup: contextlib.ExitStack) -> None:
    """Kill all ranks before waiting for any, and then give back what the launcher has reserved."""
    with cleanup:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.reap()
