"""Where a program's scratch fields lie. Those that are never in use together share memory, so all stay in the cache."""

from functools import cache
from typing import NamedTuple

from gpcalc.kernels.programs.stages import Home, Program, fields_read, fields_written
from gpcalc.runtime.packing import Use, pack


class ScratchLayout(NamedTuple):
    """With room for n rows, a field is [n, its stride], and begins n × its start reals into the memory."""

    starts: dict[str, int]
    strides: dict[str, int]
    reals_per_row: int


@cache
def scratch_layout(program: Program, line: int) -> ScratchLayout:
    """Each stride is an odd multiple of `line` reals. Rows at a power of two apart would evict each other."""
    uses: dict[str, Use] = {}
    for number, stage in enumerate(program.stages):
        for name in fields_read(stage) + fields_written(stage):
            field = program.fields[name]
            if field.home is Home.SCRATCH:
                stride = field.width + (line - field.width) % (2 * line)
                uses.setdefault(name, Use(first=number, last=number, size=stride)).last = number
    size = pack(uses.values())
    starts = {name: use.start for name, use in uses.items()}
    return ScratchLayout(starts, {name: use.size for name, use in uses.items()}, size)
