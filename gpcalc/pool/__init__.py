"""The driver: the part of gpcalc that runs in the user's process. It starts ranks, talks to them, and replaces them.

It never imports torch. A request passes through these on its way from the calculator to the ranks:

    jobs/            one file for each kind of request: it makes the messages, and puts the replies together
    engine.py        Engine: outlives pools. It starts one when needed, and repeats a job on a new one after a failure.
    client.py        Client: what one pool's ranks hold, and `ask`, which every job uses
    supervisor.py    Pool: the running ranks, which start together and are killed together
    round.py         Round: one request to each rank, until all have replied or one has failed (RankFailure)
    long_round.py    LongRound: the same for dynamics, whose ranks report on their way and can be asked to stop
    watchdog.py      Watchdog: tells a slow rank from a frozen one
    launchers/       Launcher: starts ranks on this host, on Ray, or under srun and its like. It has its own map.

The jobs also use these:

    planner.py       Planner: decides when to split the atoms between the ranks again
    dealing.py       deals whole structures to the ranks, for batches
    budget.py        MemoryBudget: refuses a structure that cannot fit
    evaluation.py    Evaluation: one step's results, in the caller's atom order
    point.py         Point: a whole step of dynamics, from which any pool can go on
    close_pairs.py   ClosePairWarner: warns of atoms that are too close
    report.py        Report: each rank's load and time. html.py shows it in a notebook.

gpus.py finds out which GPUs this host has.
"""
