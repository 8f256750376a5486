"""The anonymous files in memory through which the ranks of one Linux machine exchange their data.

The files have no name, so no other user can reach them and nothing outlives the pool. The driver makes a `Mailbox` for
each rank, and every rank inherits all of them. `transport/post.py` says how they are used.
"""

import os
from typing import NamedTuple

MOST_RANKS = 64  # every rank holds a few descriptors for each of the others
SEMAPHORE_BYTES = 64  # room for a POSIX semaphore
NOTE_BYTES = 3 * SEMAPHORE_BYTES
INBOX_BYTES = MOST_RANKS * NOTE_BYTES  # a note from each rank


class Mailbox(NamedTuple):
    """One rank's file descriptors."""

    outbox: int  # for what this rank sends
    inbox: int  # for the notes that tell this rank what the others have for it

    @classmethod
    def create(cls) -> "Mailbox":
        """Open the files. The caller must close both descriptors."""
        mailbox = cls._make(os.memfd_create("gpcalc") for _ in cls._fields)
        os.ftruncate(mailbox.inbox, INBOX_BYTES)
        return mailbox


def mailboxes_suit(ranks: int) -> bool:
    """Say whether a pool of this many ranks on this machine should use mailboxes rather than gloo's sockets."""
    if os.environ.get("GPCALC_TRANSPORT") == "gloo":
        return False
    return 1 < ranks <= MOST_RANKS and hasattr(os, "memfd_create")
