"""In an all-to-all a rank waits only for those that it trades with, by mailboxes and over gloo."""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

from gpcalc.runtime.mailboxes import Mailbox
from gpcalc.runtime.meter import Meter
from gpcalc.transport import link as link_module
from gpcalc.transport.link import Link
from gpcalc.transport.post import Post

RANKS = 3
ROUNDS = 50


def rank_process(rank, store, parent, mailboxes, pair_is_done, all_are_done):
    """Ranks 0 and 1 trade with each other, and 2 trades with nobody. It begins only when they have finished."""
    meter = Meter()
    post = None
    if mailboxes:
        reopened = [Mailbox._make(os.open(f"/proc/{parent}/fd/{fd}", os.O_RDWR) for fd in box) for box in mailboxes]
        post = Post(rank, reopened, meter)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    dist.barrier()
    link = Link(dist.group.WORLD, meter, post)
    if rank == 2:
        assert pair_is_done.wait(60)

    for number in range(ROUNDS):
        counts = [[0, number, 0], [number, 0, 0], [0, 0, 0]][rank]
        received = link.exchange(torch.full((sum(counts), 5), 100 * rank + number), counts, counts)
        assert received.shape == (sum(counts), 5) and (received == 100 * (1 - rank) + number).all()
    if rank == 0:
        pair_is_done.set()

    # Now only rank 0 sends, and nothing makes it wait. It must not overwrite what rank 2 has yet to read.
    link_module._MOST_AT_ONCE = 3001  # and gloo's messages go in pieces, as those of gigabytes do
    rows = torch.arange(2000).view(2, 1000)
    for number in range(ROUNDS):
        sent = rows[: 2 if rank == 0 else 0] + number
        received = link.exchange(sent, [0, 0, len(sent)], [2 if rank == 2 else 0, 0, 0])
        assert torch.equal(received, rows[: 2 if rank == 2 else 0] + number)
    assert len(set(link.all_gather(torch.tensor(link.signature)).tolist())) == 1
    all_are_done.wait(60)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["mailboxes", "gloo"])
def test_a_late_rank_holds_up_only_its_neighbours(transport, tmp_path):
    context = multiprocessing.get_context("spawn")
    mailboxes = [Mailbox.create() for _ in range(RANKS)] if transport == "mailboxes" else []
    arguments = tmp_path / "store", os.getpid(), mailboxes, context.Event(), context.Barrier(RANKS)
    ranks = [context.Process(target=rank_process, args=(rank, *arguments)) for rank in range(RANKS)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(90)
        assert [rank.exitcode for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
        for mailbox in mailboxes:
            for descriptor in mailbox:
                os.close(descriptor)
