"""Give a plan's buffers their memory: one block, in which buffers that are never in use together share their space.

A buffer is in use from the first entry that names it to the last. So what a forward pass keeps for the reverse pass
needs no declaring, and everything else is gone as early as it can be.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpcalc.backends.plan import Array, Buffer, Entry, Plan, Start, Sweep
from gpcalc.runtime.packing import Use, pack

_ALIGNMENT = 256  # bytes, which suits a CPU's cache lines and a GPU's


class Placement:
    """The memory of one plan.

    Args:
        plan: It must be complete.
        results: The buffers that are read after a replay. Each gets a tensor of its own, which may outlive the plan.
    """

    def __init__(self, plan: Plan, results: Iterable[Array]) -> None:
        workspace = plan.workspace
        wanted = [array.whole for array in results if isinstance(array, Buffer)]
        self._tensors = {buffer: workspace.empty(buffer.shape, buffer.dtype) for buffer in wanted}

        uses = {buffer: use for buffer, use in _uses(plan).items() if buffer not in self._tensors}
        _merge_replacements(uses)
        self.block_bytes = pack(list(dict.fromkeys(uses.values())))
        block = workspace.empty((self.block_bytes,), torch.uint8)
        for buffer, use in uses.items():
            self._tensors[buffer] = _typed(block, use.start, buffer)

    def tensor(self, array: Array) -> Tensor:
        """The tensor that a buffer stands for. A tensor stands for itself."""
        if not isinstance(array, Buffer):
            return array
        if array not in self._tensors:
            whole = self._tensors[array.whole].view(-1)
            first = array.offset // array.dtype.itemsize
            self._tensors[array] = whole[first : first + array.nbytes // array.dtype.itemsize].view(array.shape)
        return self._tensors[array]

    def tensors(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """An action's arguments, with tensors in place of its buffers."""
        return {name: self.tensor(array) if isinstance(array, Buffer) else array for name, array in arrays.items()}


def _typed(block: Tensor, start: int, buffer: Buffer) -> Tensor:
    return block[start : start + buffer.nbytes].view(buffer.dtype).view(buffer.shape)


def _uses(plan: Plan) -> dict[Buffer, Use]:
    copies_at_once = plan.link.copies_at_once(plan.workspace.device)
    uses: dict[Buffer, Use] = {}
    for number, entry in enumerate(plan.entries):
        for array in _arrays(entry, copies_at_once):
            if not isinstance(array, Buffer):
                continue
            whole = array.whole
            if whole in uses:
                uses[whole].last = number
            else:
                uses[whole] = Use(first=number, last=number, size=whole.nbytes + -whole.nbytes % _ALIGNMENT)
    return uses


def _merge_replacements(uses: dict[Buffer, Use]) -> None:
    """Give each buffer that can take another's place one use together with that. `uses` is in the order of `first`."""
    for buffer, use in uses.items():
        earlier = uses.get(buffer.may_replace) if isinstance(buffer.may_replace, Buffer) else None
        if earlier is not None and earlier.last == use.first and earlier.size == use.size:
            earlier.last = use.last
            uses[buffer] = earlier


def _arrays(entry: Entry, copies_at_once: bool) -> Iterator[Any]:
    """The arrays that an entry uses. Unless the link copies at once, an exchange holds both of its own throughout."""
    if isinstance(entry, Sweep):
        for action in entry.actions:
            yield from action.all_arrays()
    elif not copies_at_once:
        yield entry.exchange.sent
        yield entry.exchange.received
    elif isinstance(entry, Start):
        yield entry.exchange.sent
    else:
        yield entry.exchange.received
