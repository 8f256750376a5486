"""The ways to start ranks: as children, under Ray actors, or under the tasks of torchrun, srun or mpirun.

    base.py          Launcher starts a pool's ranks. RankHandle is the driver's hold on one of them.
    choice.py        picks the launcher that the settings name
    local.py         LocalLauncher: ranks as children of the driver
    on_ray.py        RayLauncher: ranks under Ray actors
    attached.py      AttachLauncher and `attach`: ranks under the tasks of a cluster job

Whichever launcher is used, a rank is a fresh Python process:

    process.py       RankProcess starts that process, measures it, and kills it
    environment.py   the environment variables that it gets
    forks.py         ForkSafe keeps a fork of the user's script away from the ranks

On another host, the rank's parent is a keeper, which runs in a Ray actor or in a task. The driver sends the keeper an
Invitation, the keeper calls back, and the driver answers with a LaunchOrder.

    keeper.py        the keeper's side. HostCores says which ranks share the same cores.
    remote.py        the driver's side: RemoteRank, and `gather_ranks`
    network.py       authenticated TCP connections
    cluster_job.py   ClusterJob: what torchrun, srun or mpirun says about this task
    tasks.py         OtherTasks holds the first task's lines to the rest, which serve it
    meeting.py       how those lines are made: where the first task listens, and the others call
    trust.py         Trust: which secret the tasks prove to each other
    secret_files.py  the private files in which they leave secrets
"""
