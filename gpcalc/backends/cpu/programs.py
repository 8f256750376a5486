"""Row programs on the CPU. Each is one kernel."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from gpcalc.backends.base import GraphArrays
from gpcalc.backends.cpu.private_sums import summing_to_senders
from gpcalc.backends.plan import Action, Rows
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.kernels.cpu.product import cut_into_panels, panels_shape
from gpcalc.kernels.cpu.program import argument_name, generate_program
from gpcalc.kernels.cpu.target import host_target
from gpcalc.kernels.programs.stages import WEIGHT_HOMES, Blend, Formula, Home, Matrix, Program
from gpcalc.kernels.signature import TileBuffer
from gpcalc.runtime.alignment import CACHE_LINE, aligned_zeros, zeros_on_huge_pages

_REALS_WORTH_HUGE_PAGES = 1 << 20  # with fewer, much of the last page would be wasted


class CpuPrograms:
    """It follows `backends.base.TilePrograms`. Each weight is packed when a program first needs it, and held once."""

    def __init__(self, weights: Mapping[str, Tensor], dtype: str) -> None:
        self._dtype = dtype
        self._weights = {name: values.detach().numpy() for name, values in weights.items()}
        self._kernels: dict[Program, Kernel] = {}
        self._copies: dict[str, np.ndarray] = {}
        self._panels: dict[Matrix, np.ndarray] = {}
        # Every chunk of rows reads all the panels, which on small pages would outrun the TLB. Unused room is free.
        forms = [form for values in self._weights.values() for form in (values, values.T)]
        room = sum(_room_for(self._panels_shape(form)) for form in forms)
        self._free_room = (zeros_on_huge_pages if room > _REALS_WORTH_HUGE_PAGES else aligned_zeros)(room, dtype)

    def action(self, program: Program, graph: GraphArrays, **fields: Rows) -> Action:
        kernel = self._kernel(program)
        scratch = TileBuffer(f"scratch of {program.name}", (kernel.signature.scratch.fixed,), self._dtype)
        arrays = fields | {"scratch": scratch}
        if not program.over_edges:
            return Action("dense", kernel, arrays)

        assert graph.sender_numbers is not None
        arrays |= {
            "edge_starts": graph.edge_starts,
            "receiver_numbers": graph.numbers,
            "sender_numbers": graph.sender_numbers,
            "senders": graph.senders,
        }
        to_senders = [field.name for field in program.fields_in([Home.SENDER]) if field.name in program.written]
        if not to_senders:
            return Action("kernels", kernel, arrays | {"sum_rows": graph.senders})
        (name,) = to_senders
        shared = arrays.pop(name)
        assert not isinstance(shared, TileBuffer)
        action = Action("kernels", kernel, arrays)
        threads = graph.workspace.team.size
        return summing_to_senders(action, name, shared, graph.edge_starts, graph.senders, graph.edge_bounds, threads)

    def _kernel(self, program: Program) -> Kernel:
        """With its weights bound."""
        if program not in self._kernels:
            weights = {field.name: self._copy(field.name) for field in program.fields_in(WEIGHT_HOMES)}
            for stage in program.stages:
                if isinstance(stage, Formula):
                    continue
                if isinstance(stage, Blend):
                    weights[argument_name(stage.matrix)] = np.ascontiguousarray(self._matrix(stage.matrix))
                    continue
                weights[argument_name(stage.matrix)] = self._panels_of(stage.matrix)
                if stage.bias is not None:
                    weights[stage.bias] = self._copy(stage.bias)
            self._kernels[program] = load_kernel(generate_program, self._dtype, program).bind(**weights)
        return self._kernels[program]

    def _copy(self, name: str) -> np.ndarray:
        if name not in self._copies:
            values = self._weights.pop(name)
            self._copies[name] = self._take_room(values.shape)
            self._copies[name][...] = values
        return self._copies[name]

    def _matrix(self, matrix: Matrix) -> np.ndarray:
        values = self._weights[matrix.name]
        return values.T if matrix.transposed else values

    def _panels_of(self, matrix: Matrix) -> np.ndarray:
        """The reverse pass will need the transpose, so both are cut at once, and the matrix is let go."""
        if matrix not in self._panels:
            for form in (Matrix(matrix.name), Matrix(matrix.name, transposed=True)):
                values = self._matrix(form)
                self._panels[form] = self._take_room(self._panels_shape(values))
                cut_into_panels(values, self._panels[form])
            del self._weights[matrix.name]
        return self._panels[matrix]

    def _panels_shape(self, matrix: np.ndarray) -> tuple[int, ...]:
        depth, columns = np.atleast_2d(matrix).shape
        return panels_shape(depth, columns, host_target(), self._dtype)

    def _take_room(self, shape: tuple[int, ...]) -> np.ndarray:
        taken = self._free_room[: math.prod(shape)].reshape(shape)
        self._free_room = self._free_room[_room_for(shape) :]
        return taken


def _room_for(shape: tuple[int, ...]) -> int:
    """In reals, rounded up so that the next array starts on a cache line."""
    size = math.prod(shape)
    return size + -size % CACHE_LINE
