"""Compile every Triton kernel of some models for sm_80 and sm_90, with no GPU, and list registers and spills."""

import argparse
import re
import subprocess
import tempfile
import time
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpcalc.catalogue.source import resolve_model
from gpcalc.kernels.gpu import geometry
from gpcalc.kernels.gpu.attention import generate_attention, generate_attention_reverse
from gpcalc.kernels.gpu.compiler import Kernel
from gpcalc.kernels.gpu.contraction import generate_contraction, generate_contraction_reverse
from gpcalc.kernels.gpu.convolution import generate_convolution, generate_convolution_reverse, generate_records
from gpcalc.kernels.gpu.gate import generate_gate, generate_gate_reverse
from gpcalc.kernels.gpu.linear import generate_linear
from gpcalc.kernels.gpu.multiply import generate_multiply, generate_multiply_reverse
from gpcalc.kernels.gpu.norm import generate_norm, generate_norm_reverse
from gpcalc.kernels.gpu.pairs import generate_pair_sum
from gpcalc.kernels.gpu.program import generate_formula
from gpcalc.kernels.gpu.repulsion import generate_repel
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.ops.escn import atoms, edges
from gpcalc.kernels.programs.reverse import reverse_of
from gpcalc.kernels.programs.stages import Formula, Home
from gpcalc.models.dispersion import sweeps
from gpcalc.models.load import load_model
from gpcalc.models.uma.network import Uma
from gpcalc.nn.equivariant.contraction import Contraction
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.interaction import Interaction
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.norm import Norm

ARCHITECTURES = (80, 90)
ORDERS = {"float32": 4, "float64": 6}  # of the splines, unless many elements force a higher one


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


def usage(kernel, architecture):
    """The most that any of its pieces takes."""
    for piece in kernel.pieces:
        piece.start_compiling(GPUTarget("cuda", architecture, 32))
    return Usage(*map(max, zip(*(_usage(piece.compiled) for piece in kernel.pieces), strict=True)))


def _usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        found = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(command, text=True)))
    return Usage(int(found["REG"]), int(found["STACK"]) + int(found["LOCAL"]), compiled.metadata.shared)


def kernels_of(model, dtype, order=None):
    """(name, kernel) for each distinct kernel, as a GPU gets it."""
    order = order or ORDERS[dtype]
    wanted = {}
    for block in (layer for layer in model.modules() if isinstance(layer, Interaction)):
        if block.residual is not None:
            wanted[generate_multiply, block.after.input_width] = "multiply"
            wanted[generate_multiply_reverse, block.after.input_width] = "multiply reverse"
        spec = block.convolution
        wanted[generate_convolution, spec, order] = "convolution"
        wanted[generate_convolution_reverse, spec, order, not isinstance(block.entry, torch.nn.Embedding)] = (
            "convolution reverse"
        )
        for reverse in (False, True):
            wanted[generate_records, spec.max_degree, order, reverse] = "edge records"
    of_escn = escn_kernels(model.stack().spec, dtype) if isinstance(model, Uma) else []
    return _kernels(wanted, dtype) + node_kernels(model.modules(), dtype) + of_escn


def node_kernels(layers, dtype):
    wanted = {}
    for layer in layers:
        if isinstance(layer, Contraction):
            wanted[generate_contraction, layer.spec] = "contraction"
            wanted[generate_contraction_reverse, layer.spec] = "contraction reverse"
        elif isinstance(layer, Gate):
            wanted[generate_gate, layer.spec] = "gate"
            wanted[generate_gate_reverse, layer.spec] = "gate reverse"
        elif isinstance(layer, Norm):
            wanted[generate_norm, layer.input_width] = "norm"
            wanted[generate_norm_reverse, layer.input_width] = "norm reverse"
        elif isinstance(layer, Linear) and layer.slots is not None:
            for accumulate in (False, True):
                wanted[generate_linear, layer.spec, accumulate] = "linear by element"
    return _kernels(wanted, dtype)


def escn_kernels(spec, dtype):
    """The formulas of a block's edges, as the last block of UMA runs them, and of its atoms."""
    messages = edges.messages(spec, tabulated=False).keeping(edges.WORTH_KEEPING, Home.TILE)
    programs = [messages, reverse_of(messages, summed=("vectors", "sender_features", "receiver_features"))]
    programs += [atoms.update(spec), reverse_of(atoms.update(spec), filled=("features",))]
    wanted = {}
    for program in programs:
        for number, stage in enumerate(program.stages):
            if isinstance(stage, Formula):
                wanted[generate_formula, program, number] = f"{program.name} {number}"
    return _kernels(wanted, dtype)


def other_kernels(dtype):
    spec = AttentionSpec(heads=8, key_width=16, value_width=16)
    wanted = {
        (generate_attention, spec): "attention",
        (generate_attention_reverse, spec): "attention reverse",
        (geometry.generate_count_edges,): "count edges",
        (geometry.generate_fill_edges,): "fill edges",
        (geometry.generate_spread,): "spread",
        (generate_repel, 5): "repel",
    }
    if dtype == "float64":
        sums = [sweeps.coordination_sum(21.0), sweeps.attraction_sum(21.0, 2.0), sweeps.coordination_force_sum(21.0)]
        wanted |= {(generate_pair_sum, spec): "dispersion" for spec in sums}
        wanted |= {(geometry.generate_unwrap,): "unwrap", (geometry.generate_place_sites,): "place sites"}
    return _kernels(wanted, dtype)


def _kernels(wanted, dtype):
    return [(name, Kernel(generator, dtype, description, False)) for (generator, *description), name in wanted.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="with none, attention, dispersion and the chores")
    parser.add_argument("--head")
    parser.add_argument("--dtype", nargs="+", default=list(ORDERS))
    parser.add_argument("--architecture", nargs="+", type=int, default=ARCHITECTURES)
    args = parser.parse_args()
    for name in args.models or [None]:
        for dtype in args.dtype:
            found = (
                kernels_of(load_model(resolve_model(name), torch.float32, args.head), dtype)
                if name
                else other_kernels(dtype)
            )
            for kind, kernel in found:
                started = time.process_time()
                usages = [f"sm_{number}: {usage(kernel, number)}" for number in args.architecture]
                print(
                    name or "",
                    dtype,
                    kind,
                    f"{len(kernel.pieces)} pieces",
                    *usages,
                    f"{time.process_time() - started:.0f} s",
                    flush=True,
                )
