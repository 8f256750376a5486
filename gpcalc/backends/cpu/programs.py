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
from gpcalc.runtime.alignment import CACHE_LINE, aligned, zeros_on_huge_pages


class CpuPrograms:
    """It follows `backends.base.TilePrograms`. A matrix is cut into panels when a program first needs it."""

    def __init__(self, weights: Mapping[str, Tensor], dtype: str) -> None:
        self._dtype = dtype
        self._weights = {name: values.detach().numpy() for name, values in weights.items()}
        self._kernels: dict[Program, Kernel] = {}
        self._panels: dict[Matrix, np.ndarray] = {}
        # Every chunk of rows reads all the panels, which on small pages would outrun the TLB.
        shapes = [values.shape for values in self._weights.values() if values.ndim == 2]
        room = sum(self._room_for(*shape) + self._room_for(*reversed(shape)) for shape in shapes)
        self._free_room = zeros_on_huge_pages(room, dtype)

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
            weights = {field.name: self._copy(self._weights[field.name]) for field in program.fields_in(WEIGHT_HOMES)}
            for stage in program.stages:
                if isinstance(stage, Formula):
                    continue
                if isinstance(stage, Blend):
                    weights[argument_name(stage.matrix)] = self._copy(self._matrix(stage.matrix))
                    continue
                weights[argument_name(stage.matrix)] = self._panels_of(stage.matrix)
                if stage.bias is not None:
                    weights[stage.bias] = self._copy(self._weights[stage.bias])
            self._kernels[program] = load_kernel(generate_program, self._dtype, program).bind(**weights)
        return self._kernels[program]

    def _copy(self, values: np.ndarray) -> np.ndarray:
        return aligned(values, self._dtype).reshape(values.shape)

    def _matrix(self, matrix: Matrix) -> np.ndarray:
        values = self._weights[matrix.name]
        return values.T if matrix.transposed else values

    def _room_for(self, depth: int, columns: int) -> int:
        """The reals that a matrix's panels take, rounded up so that the next ones start on a cache line."""
        size = math.prod(panels_shape(depth, columns, host_target(), self._dtype))
        return size + -size % CACHE_LINE

    def _panels_of(self, matrix: Matrix) -> np.ndarray:
        if matrix not in self._panels:
            values = self._matrix(matrix)
            depth, columns = values.shape
            shape = panels_shape(depth, columns, host_target(), self._dtype)
            self._panels[matrix] = self._free_room[: math.prod(shape)].reshape(shape)
            self._free_room = self._free_room[self._room_for(depth, columns) :]
            cut_into_panels(values, self._panels[matrix])
        return self._panels[matrix]
