"""Compare attention and the feed-forward layer with plain torch: a forward and a backward pass on one thread."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor

from benchmarks.dynamics import alternate, ratio
from benchmarks.memory import in_fresh_process
from benchmarks.structures import water
from gpcalc.nn import FeedForward, attend
from gpcalc.parallel import Groups, build_graph
from gpcalc.runtime.meter import peak_memory

Passes = Callable[[], None]  # runs a layer forward and backward
Builder = Callable[..., Passes]  # `attention` or `feed_forward`


def attention(plain: bool, dtype: torch.dtype, heads: int = 8, width: int = 16) -> Passes:
    """Prepare attention on 3,000 atoms of water, with a bias and an envelope."""
    atoms = water(10)
    kernels = "plain" if plain else "fused"
    graph = build_graph(Groups(), atoms.numbers, atoms.positions, 5.0, cell=atoms.cell, pbc=True, kernels=kernels)
    edges = len(graph.vectors)
    query = torch.randn(len(atoms), heads, width, dtype=dtype, requires_grad=True)
    key = torch.randn(len(atoms), heads, width, dtype=dtype, requires_grad=True)
    value = torch.randn(len(atoms), heads, width, dtype=dtype, requires_grad=True)
    bias = torch.rand(edges, heads, requires_grad=True)
    envelope = torch.rand(edges, requires_grad=True)

    def passes() -> None:
        attend(query, key, value, graph, bias=bias, envelope=envelope).sum().backward()

    return passes


def feed_forward(plain: bool, dtype: torch.dtype, rows: int = 50_000, width: int = 128, hidden: int = 512) -> Passes:
    """Prepare a SwiGLU layer. Its plain form has the same weights, and computes all rows at once."""
    layer = FeedForward(width, hidden).to(dtype)
    inputs = torch.randn(rows, width, dtype=dtype, requires_grad=True)

    def untiled(all_rows: Tensor) -> Tensor:
        gates, values = layer.up(all_rows).chunk(2, dim=1)
        return layer.down(torch.nn.functional.silu(gates) * values)

    forward = untiled if plain else layer

    def passes() -> None:
        forward(inputs).sum().backward()

    return passes


def seconds(passes: Passes) -> float:
    started = time.perf_counter()
    passes()
    return time.perf_counter() - started


def rise_in_peak(build: Builder, plain: bool, dtype: torch.dtype) -> int:
    """Return the bytes by which the passes raise this process's peak. Call it in a fresh process."""
    torch.set_num_threads(1)
    passes = build(plain, dtype)
    peak_before = peak_memory()
    passes()
    return peak_memory() - peak_before


def compare(build: Builder, dtype_name: str, rounds: int) -> None:
    """Print the time and the memory of one layer in both forms."""
    dtype = getattr(torch, dtype_name)
    plain_passes = build(plain=True, dtype=dtype)
    own_passes = build(plain=False, dtype=dtype)
    plain_passes()  # the first call of each is not timed
    own_passes()
    plain_times, own_times = alternate(rounds, partial(seconds, plain_passes), partial(seconds, own_passes))
    plain_bytes = in_fresh_process(rise_in_peak, build, plain=True, dtype=dtype)
    own_bytes = in_fresh_process(rise_in_peak, build, plain=False, dtype=dtype)
    print(
        f"{build.__name__}, {dtype_name}: plain {1e3 * median(plain_times):.0f} ms and {plain_bytes / 1e6:.0f} MB, "
        f"gpcalc {1e3 * median(own_times):.0f} ms and {own_bytes / 1e6:.0f} MB: {ratio(plain_times, own_times)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for build in (attention, feed_forward):
        compare(build, args.dtype, args.rounds)


if __name__ == "__main__":
    main()
