"""The share of one core's measured multiply-add peak that the generated kernels reach."""

import argparse
import time
from statistics import median

import numpy as np
import torch

from benchmarks.dynamics import Run
from benchmarks.structures import water
from gpcalc import GPCalculator
from gpcalc.catalogue.source import resolve_model
from gpcalc.kernels.cpu.builder import Variable
from gpcalc.kernels.cpu.compiler import load_kernel, vector_lanes
from gpcalc.kernels.cpu.target import host_target
from gpcalc.models.load import load_model

CHAINS = 12  # enough to hide the latency of a multiply-add
SPLINE_ORDER = 4


def generate_peak(code, _):
    """Independent chains of multiply-adds, which touch no memory."""
    memory = code.array("memory", code.lanes)
    factor = memory.load(0, code.lanes)
    sums = [Variable(factor * chain) for chain in range(CHAINS)]
    with code.loop(0, code.count):
        for running in sums:
            running.set(code.fma(running.get(), factor, factor))
    for running in sums:
        memory.add(0, running.get())


def peak_rate(count=20_000_000):
    """Multiply-adds per second."""
    lanes = vector_lanes("float32")
    kernel = load_kernel(generate_peak, "float32").bind(memory=np.full(lanes, 0.5, np.float32))
    started = time.perf_counter()
    kernel(0, count)
    return count * CHAINS * lanes / (time.perf_counter() - started)


def multiply_adds(name):
    """Those that the formulation needs, forward and reverse: per edge in the kernels, per atom in dense layers."""
    per_edge = per_atom = 0
    for index, block in enumerate(load_model(resolve_model(name), torch.float32).blocks):
        spec = block.convolution
        for path in spec.paths:
            coupled = spec.coupling(path) != 0
            features, _, outputs = coupled.shape
            forward = SPLINE_ORDER + coupled.any(axis=1).sum() + min(features, outputs)
            angular = 2 * coupled.any(axis=2).sum() + features if path.degree else 0
            reverse = 2 * (SPLINE_ORDER - 1) + angular + features * (2 if index else 1) + 1
            per_edge += spec.channels(path) * (forward + reverse)
        linears = [(block.after, 2)]  # with how often each runs in a step
        if index > 0:  # in the first block the other two are tables
            linears += [(block.skip, 2), (block.before, 3)]
        for linear, uses in linears:
            sizes = [linear.spec.inputs[source].irrep.size for source, _ in linear.spec.block_pairs]
            per_atom += uses * sum(size * matrix.numel() for size, matrix in zip(sizes, linear.matrices, strict=True))
    return per_edge, per_atom


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name in ("sevennet-0", "sevennet-l3i5"):
        per_edge, per_atom = multiply_adds(name)
        rows = []
        with GPCalculator(name, workers=1, threads=1) as calc:
            run = Run(water(6), calc)
            for _ in range(30):
                (before,) = calc.report().ranks
                peak = peak_rate()
                step = run.time(1)
                (after,) = calc.report().ranks
                kernels = after.seconds["kernels"] - before.seconds["kernels"]
                dense = after.seconds["dense"] - before.seconds["dense"]
                kernel_rate = per_edge * after.edges / kernels
                dense_rate = per_atom * after.owned / dense
                rows.append((peak, kernel_rate / peak, dense_rate / peak, kernels / step, dense / step))
        peak, kernels_of_peak, dense_of_peak, kernels_of_step, dense_of_step = map(median, zip(*rows, strict=True))
        print(
            f"{name}: {per_edge:,} multiply-adds per edge, {per_atom:,} per atom; peak {peak / 1e9:.0f} G/s on "
            f"{host_target().name}; convolution {kernels_of_peak:.0%} of it, dense layers {dense_of_peak:.0%}; "
            f"they take {kernels_of_step:.0%} and {dense_of_step:.0%} of a step"
        )
