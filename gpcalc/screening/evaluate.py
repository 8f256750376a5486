"""The energies, forces and stresses of many structures."""

from collections.abc import Iterable, Iterator

from ase import Atoms

from gpcalc.calculator import GPCalculator
from gpcalc.errors import InputError, ModelError, WorkerError
from gpcalc.pool.jobs import batch, step
from gpcalc.pool.planner import Planner
from gpcalc.protocol.messages import ClosePair
from gpcalc.screening.stream import Stream


def evaluate(calc: GPCalculator, structures: Iterable[Atoms]) -> Iterator[Atoms]:
    """Compute the energy, forces and stress of many structures, far faster than a loop over small ones would.

    ```python
    for atoms in gpcalc.evaluate(calc, ase.io.iread("candidates.extxyz")):
        print(atoms.info.get("error") or atoms.get_potential_energy())
    ```

    Each rank takes many small structures as one graph. A structure of more than 500 atoms is split in space.

    Args:
        calc: Its pool does the work. Its own results stay as they are, and it may be used inside the loop.
        structures: Any iterable, which is read some thousand atoms ahead. They may differ in everything.

    Yields:
        A copy of each structure, in the same order. Its calculator holds `energy`, `free_energy`, `energies`,
        `forces`, any `stress`, and a committee's properties. One that fails has `info["error"]` and no calculator.

    Raises:
        InputError: If an argument is bad.
        ModelError: If the model cannot be loaded.
        WorkerError: If the pool cannot be started, or fails again and again.
    """
    return _evaluated(Stream(calc, structures))


def _evaluated(stream: Stream) -> Iterator[Atoms]:
    stream.begin()
    planner = Planner(stream.engine.settings)  # the large frames of a trajectory can then share their lists
    while frames := dict(stream.read(stream.limits.request_atoms)):
        outcomes = _small_outcomes(stream, frames)
        for index, frame in frames.items():
            outcome = outcomes.pop(index, None) or _large_outcome(stream, planner, frame)
            yield stream.finish(frame, outcome)
    stream.raise_any_error()


def _small_outcomes(stream: Stream, frames: dict[int, Atoms]) -> dict[int, batch.Outcome]:
    indices = [index for index, frame in frames.items() if stream.stays_whole(frame)]

    def on_close_pair(place: int, pair: ClosePair) -> None:
        stream.warn_once(indices[place], frames[indices[place]], pair)

    structures = [stream.structure_of(frames[index]) for index in indices]
    outcomes = batch.run(stream.engine, structures, stream.limits.graph_atoms, on_close_pair)
    return dict(zip(indices, outcomes, strict=True))


def _large_outcome(stream: Stream, planner: Planner, frame: Atoms) -> batch.Outcome:
    try:
        evaluation = step.run(stream.engine, planner, stream.structure_of(frame))
    except (InputError, ModelError) as error:
        return str(error)
    except WorkerError as failure:
        return stream.blame.error_for(failure)
    return evaluation.standard_results() | {"energies": evaluation.energies()}
