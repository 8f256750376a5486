"""Plot time and memory against atoms beside the makers' calculator, for SevenNet-0 on water and two cores."""

import argparse

import matplotlib.pyplot as plt

from benchmarks import memory, peer
from benchmarks.memory import Measurement
from benchmarks.structures import water

# Molecules along the side of the box. The makers' calculator would run out of memory at gpcalc's larger sizes.
_PEER_SIDES = (3, 4, 5, 6)
_OWN_SIDES = (3, 4, 6, 10, 20, 32)


def measure_peer(python: str, side: int) -> Measurement:
    atoms = water(side)
    with peer.PeerRun(python, "sevennet-0", atoms, warm_up=1) as run:
        seconds = run.time(steps=1)
        return Measurement(atoms=len(atoms), seconds=seconds, peak=run.peak_memory())


def measure_own(side: int) -> Measurement:
    steps = max(200 // side**2, 1)  # small boxes get more steps, since each is short
    return memory.measure(water, repeats=side, steps=steps)


def draw(series: dict[str, list[Measurement]], path: str) -> None:
    """Save a figure with a curve of each calculator's times on the left, and of its memory on the right."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for label, points in series.items():
        atoms = [point.atoms for point in points]
        left.loglog(atoms, [point.seconds for point in points], "o-", label=label)
        right.semilogx(atoms, [point.peak / 1e9 for point in points], "o-", label=label)
    left.set(xlabel="Atoms", ylabel="Seconds per step")
    right.set(xlabel="Atoms", ylabel="Peak memory, all processes (GB)", ylim=0)
    for axes in (left, right):
        axes.grid(alpha=0.3)
    left.legend(loc="lower right")
    figure.suptitle("SevenNet-0 on water, float32, two cores")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_argument(parser)
    parser.add_argument("--output", default="docs/time-and-memory.png")
    args = parser.parse_args()
    series = {
        "SevenNetCalculator": [measure_peer(args.peer, side) for side in _PEER_SIDES],
        "gpcalc": [measure_own(side) for side in _OWN_SIDES],
    }
    for label, points in series.items():
        print(label, [(point.atoms, round(point.seconds, 3), round(point.peak / 1e9, 2)) for point in points])
    draw(series, args.output)


if __name__ == "__main__":
    main()
