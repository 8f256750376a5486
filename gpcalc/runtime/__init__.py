"""What a process needs at run time, whatever it computes. Nothing here knows of atoms, or imports torch.

For computing:
    alignment.py  Arrays that start on a cache line or on a page.
    arena.py      Memory for a step's large arrays, which is kept between steps.
    packing.py    One block of memory for arrays that are in use at different times.
    team.py       The compute threads of one rank, and their scratch memory.
    mailboxes.py  The files in memory through which the ranks of one machine exchange their data.
    resources.py  The cores and memory that this process may really use.
    topology.py   Which CPUs share a physical core or a NUMA node, and how ranks divide them.
    meter.py      Where a rank's time goes, and how much memory it has used.

For files:
    cache.py      The cache on disk, for downloaded models and compiled kernels.
    files.py      Writing a user's file so that a kill never leaves half of it.
    text.py       Reading a user's text file, whatever its compression, encoding and line ends.
    signals.py    Ctrl-C and SIGTERM as exceptions that never land in the middle of a write.
    bars.py       Progress bars.
"""
