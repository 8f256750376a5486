"""Row programs: work on each atom, or on each edge, that mixes matrix products with formulas.

A program is a list of stages, which hand their results to each other in named fields. It says nothing of loops, tiles
or devices. `cpu/program.py` and `gpu/program.py` print any program, and its reverse pass is derived, never written.

- `stages.py`: what a program consists of. Start here.
- `writer.py`: how one is put together.
- `reverse.py`: the program that gives another's gradients.
- `scratch.py`: where a program's own fields lie in memory.

`ops/escn/` describes UMA and eSEN in this way.
"""
