"""Row programs on a GPU. Each stage is one launch on a chunk of rows: a generated kernel, or a product of torch's."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.base import GraphArrays
from gpcalc.backends.gpu.plain_formula import run_formula
from gpcalc.backends.gpu.selfcheck import checked, sample, trial_degrees
from gpcalc.backends.gpu.sweeps import Binder, GpuTile, Launch, NeedsHost, most_edges_of_a_tile, run_code
from gpcalc.backends.plan import Action, Buffer, Rows
from gpcalc.kernels.gpu.compiler import Kernel, load_kernel
from gpcalc.kernels.gpu.program import generate_formula, layout_of
from gpcalc.kernels.programs.stages import ARGUMENT_HOMES, Blend, Formula, Home, Product, Program
from gpcalc.nn.recompute import tiles

_SCRATCH_REALS = 1 << 26  # of one chunk

_Kernels = dict[int, Kernel]  # of a program's formulas, by the number of the stage


def _kernels_of(program: Program, dtype: str) -> _Kernels:
    formulas = [number for number, stage in enumerate(program.stages) if isinstance(stage, Formula)]
    return {number: load_kernel(generate_formula, dtype, program, number) for number in formulas}


class GpuPrograms:
    """It follows `backends.base.TilePrograms`."""

    def __init__(self, weights: Mapping[str, Tensor], dtype: str) -> None:
        self._weights = {name: values.detach().contiguous() for name, values in weights.items()}
        self._dtype = dtype

    def action(self, program: Program, graph: GraphArrays, **fields: Rows) -> Action:
        arrays = dict(fields)
        most_rows = graph.owned
        if program.over_edges:
            assert graph.sender_numbers is not None
            most_rows = most_edges_of_a_tile(graph.edge_bounds)
            arrays |= {"edge_starts": graph.edge_starts, "senders": graph.senders, "numbers": graph.numbers}
            arrays["sender_numbers"] = graph.sender_numbers
        reals_per_row = layout_of(program).reals_per_row
        chunk = max(min(most_rows, _SCRATCH_REALS // reals_per_row), 1)
        arrays["scratch"] = Buffer((chunk, reals_per_row), graph.vectors.dtype)
        arrays["places"] = Buffer((2, chunk), torch.int64)
        kernels = _kernels_of(program, self._dtype)

        def bind(tile: GpuTile, **tensors: Tensor) -> list[Launch]:
            chosen = checked(program.name, (program, self._dtype), kernels, None, partial(self._trial, program))
            return self._bind(program, chosen, graph.edge_bounds, tile, **tensors)

        code = Binder(bind)
        return Action("kernels" if program.over_edges else "dense", code, arrays)

    def _bind(
        self,
        program: Program,
        kernels: _Kernels | None,
        edge_bounds: np.ndarray,
        tile: GpuTile,
        scratch: Tensor,
        places: Tensor,
        **given: Tensor,
    ) -> list[Launch]:
        chunk = len(scratch)
        layout = layout_of(program)
        arrays = dict(self._weights)
        for name, stride in layout.strides.items():
            arrays[name] = scratch.view(-1).narrow(0, chunk * layout.starts[name], chunk * stride).view(chunk, stride)

        launches: list[Launch] = []
        if not program.over_edges:
            for rows in tiles(range(tile.count), chunk):
                arguments = {name: tile.of(array)[rows] for name, array in given.items()}
                launches += self._stages(program, kernels, rows.stop - rows.start, arrays | arguments)
            return launches

        starts = given.pop("edge_starts")[tile.rows.start : tile.rows.stop + 1]
        by_receiver = program.fields_in([Home.RECEIVER, Home.TILE])
        arrays |= given | {field.name: tile.of(given[field.name]) for field in by_receiver}
        arrays |= {"start_of_edges": starts[:1], "end_of_edges": starts[-1:]}
        arrays["receiver_numbers"] = tile.of(given["numbers"])
        for offsets in tiles(range(edge_bounds[tile.rows.stop] - edge_bounds[tile.rows.start]), chunk):
            count = offsets.stop - offsets.start
            edges, receivers = places[:, :count]
            launches += [
                partial(torch.arange, offsets.start, offsets.stop, out=edges),
                partial(edges.add_, starts[:1]),
                partial(torch.searchsorted, starts[1:], edges, right=True, out=receivers),
                *self._stages(program, kernels, count, arrays | {"edges": edges, "receivers": receivers}),
            ]
        return launches

    def _stages(
        self, program: Program, kernels: _Kernels | None, count: int, arrays: dict[str, Tensor]
    ) -> list[Launch]:
        """The launches for one chunk of `count` rows. With no kernels, the formulas run in plain torch."""
        launches: list[Launch] = []
        for number, stage in enumerate(program.stages):
            if not isinstance(stage, Formula):
                launches += _multiplications(stage, count, arrays)
            elif kernels is not None:
                kernel = kernels[number]
                launches.append(kernel.bind(count, **{name: arrays[name] for name in kernel.signature.arrays}))
            else:
                launches.append(NeedsHost(partial(run_formula, program, stage, count, arrays)))
        return launches

    def _trial(self, program: Program, kernels: _Kernels | None) -> list[Tensor]:
        """What the program writes, on a made-up graph whose edges end before its chunk does."""
        like = next(iter(self._weights.values()))
        degrees = trial_degrees()
        atoms = len(degrees)
        starts = np.cumsum([0, *degrees])
        bounds = 2 * starts
        room = int(bounds[-1])
        arrays = {}
        for seed, field in enumerate(program.fields_in(ARGUMENT_HOMES)):
            shape = [room if program.over_edges and field.home is Home.ROW else atoms]
            if field.home is Home.TILE:
                shape.append(max(degrees))
            arrays[field.name] = sample(like, *shape, field.width, seed=seed)
        indices: dict[str, np.ndarray] = {"places": np.zeros((2, room), np.int64)}
        if program.over_edges:
            senders = np.resize(np.array([2, 1, 2, 0], np.int32), room)
            indices |= {"edge_starts": starts, "numbers": np.arange(atoms) + 1}
            indices |= {"senders": senders, "sender_numbers": senders + 1}
        others = {name: torch.from_numpy(values).to(like.device) for name, values in indices.items()}
        others["scratch"] = like.new_zeros(room, layout_of(program).reals_per_row)
        run_code(Binder(partial(self._bind, program, kernels, bounds)), atoms, arrays | others)
        return [values for name, values in arrays.items() if name in program.written]


def _multiplications(stage: Product | Blend, count: int, arrays: dict[str, Tensor]) -> list[Launch]:
    """They work where the fields lie, with no temporaries."""
    source = arrays[stage.source.field][:count, stage.source.columns]
    target = arrays[stage.target.field][:count, stage.target.columns]
    matrix = arrays[stage.matrix.name].T if stage.matrix.transposed else arrays[stage.matrix.name]
    beta = int(stage.adds)
    if isinstance(stage, Blend):
        source, target = (rows.unflatten(1, (-1, stage.channels)) for rows in (source, target))
        return [partial(target.baddbmm_, matrix.expand(count, -1, -1), source, beta=beta)]
    source, target = (rows.unflatten(1, (stage.lines, -1)).transpose(0, 1) for rows in (source, target))
    launches: list[Launch] = [partial(target.baddbmm_, source, matrix.expand(stage.lines, -1, -1), beta=beta)]
    if stage.bias is not None:
        launches.append(partial(target.add_, arrays[stage.bias]))
    return launches
