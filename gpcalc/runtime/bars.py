"""Progress bars that suit a terminal, a notebook and a batch job's log."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_SECONDS_PER_REDRAW = 0.5
_SECONDS_PER_LINE = 10
_SECONDS_WORTH_A_BAR = 2


def progress_bar(name: str, unit: str, **options: Any) -> tqdm:
    """Make a tqdm that is a bar in a terminal or a notebook, and a whole line now and then in a batch job's log."""
    if _in_a_notebook():  # which would show standard error in red
        return tqdm(desc=name, unit=unit, file=sys.stdout, mininterval=_SECONDS_PER_REDRAW, **options)
    if sys.stderr.isatty():
        return tqdm(desc=name, unit=unit, file=sys.stderr, mininterval=_SECONDS_PER_REDRAW, **options)
    return _Lines(desc=name, unit=unit, file=sys.stderr, mininterval=_SECONDS_PER_LINE, miniters=1, **options)


def _in_a_notebook() -> bool:
    """A script may import Jupyter's packages too, but only a notebook runs in a shell that has a kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class _Lines(tqdm):
    """A tqdm that prints a new line each time, instead of drawing over the last one."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        layout = "{desc}: {n}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
        fields = self.format_dict | {"bar_format": layout}
        print(self.format_meter(**fields), file=self.fp, flush=True)
        return True


def with_bar_if_slow(total: int, at_once: int, name: str, unit: str) -> Iterator[range]:
    """Yield `range(total)` in pieces. A bar appears as soon as it is plain that they will take a while."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        bar = None
        for start in range(0, total, at_once):
            batch = range(start, min(start + at_once, total))
            yield batch
            if bar is not None:
                bar.update(len(batch))
            elif batch.stop < total and (time.monotonic() - started) * total / batch.stop > _SECONDS_WORTH_A_BAR:
                bar = stack.enter_context(progress_bar(name, unit, total=total, initial=batch.stop))
