"""A formula of a row program in plain torch. It checks the generated kernel, and stands in if that fails."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpcalc.kernels.expression import Expr, walk
from gpcalc.kernels.programs.stages import Formula, Home, Program

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": lambda first, *others: sum(others, first),
    "exp": torch.exp,
    "log": torch.log,
    "mul": torch.mul,
    "reciprocal": torch.reciprocal,
    "rsqrt": torch.rsqrt,
    "saturate": lambda x: x.clamp(0, 1),
    "sigmoid": torch.sigmoid,
    "step": lambda x: (x > 0).to(x.dtype),
}


def run_formula(program: Program, formula: Formula, count: int, arrays: dict[str, Tensor]) -> None:
    """Do what the kernel of `generate_formula` does with the same arguments. Over edges, it waits for the device."""
    indices = _indices(program, count, arrays)
    like = arrays[next(iter(formula.results)).kind]

    def columns(cell: Expr) -> Tensor:
        field = program.fields[cell.kind]
        array = arrays[field.name].flatten(0, 1) if field.home is Home.TILE else arrays[field.name]
        return array.narrow(-1, cell.index, 1 if field.scalars else formula.channels)

    values: dict[Expr, Tensor] = {}
    for node in walk(formula.results.values()):
        if node.op == "constant":
            values[node] = like.new_full((), node.value)
        elif node.op != "symbol":
            values[node] = _FUNCTIONS[node.op](*(values[argument] for argument in node.args))
        elif program.fields[node.kind].home is Home.WEIGHTS:
            values[node] = columns(node)
        else:
            values[node] = columns(node).index_select(0, indices[program.fields[node.kind].home])

    for cell, result in formula.results.items():
        field = program.fields[cell.kind]
        rows = indices[field.home]
        value = values[result].expand(len(rows), formula.channels)
        if field.scalars:
            value = value.sum(dim=1, keepdim=True)
        if cell in formula.added:
            columns(cell).index_add_(0, rows, value)
        else:
            columns(cell).index_copy_(0, rows, value)


def _indices(program: Program, count: int, arrays: dict[str, Tensor]) -> dict[Home, Tensor]:
    """For each home, the row of its arrays that each of the chunk's rows uses."""
    device = next(iter(arrays.values())).device
    if not program.over_edges:
        return dict.fromkeys((Home.SCRATCH, Home.ROW), torch.arange(count, device=device))
    count = max(min(count, int(arrays["end_of_edges"][0] - arrays["edges"][0])), 0)
    edges = arrays["edges"][:count]
    receivers = arrays["receivers"][:count]
    return {
        Home.SCRATCH: torch.arange(count, device=device),
        Home.ROW: edges,
        Home.TILE: edges - arrays["start_of_edges"],
        Home.SENDER: arrays["senders"][edges].long(),
        Home.RECEIVER: receivers,
        Home.SENDER_ELEMENT: arrays["sender_numbers"][edges].long(),
        Home.RECEIVER_ELEMENT: arrays["receiver_numbers"][receivers],
    }
