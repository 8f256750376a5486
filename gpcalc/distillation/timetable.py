"""The stages of a distillation, and how its minutes are shared between them."""

import time
from typing import NamedTuple, Self

from tqdm import tqdm

from gpcalc.runtime.bars import progress_bar

SEED = "The teacher's own dynamics"
TRAIN = "Training"
SAMPLE = "Sampling"
EXAMINE = "Examining"

_MINUTES_PER_ROUND = 2
_MOST_ROUNDS = 10
_SHORT_RUN = 500  # seconds; in a longer one, the first and the last stage hardly grow
_RESERVE = 4.0  # seconds at the end, to draw the picture and to write the files


class Stage(NamedTuple):
    kind: str
    weight: float  # its share of the time; in a short run, in per cent


def rounds_for(minutes: float) -> int:
    """Each round starts a pool for the new weights, so a short run has few."""
    return min(max(round(minutes / _MINUTES_PER_ROUND), 1), _MOST_ROUNDS)


class Timetable:
    """A stage gets its share of the time that is left, so one that runs late costs all the others a little.

    Args:
        seconds: For the whole run.
        started: When the run would have started by `time.monotonic`, had it never been stopped.
        rounds: Of sampling.
        place: The number of the stage to go on with, plus the share of it that is done.
    """

    _bar: tqdm

    def __init__(self, seconds: float, started: float, rounds: int, place: float) -> None:
        one_round = [Stage(TRAIN, 24 / rounds), Stage(SAMPLE, 18 / rounds)]
        ends = min(_SHORT_RUN / seconds, 1)
        self._stages = [Stage(SEED, 5 * ends), *one_round * rounds, Stage(TRAIN, 27), Stage(EXAMINE, 26 * ends)]
        self._seconds = seconds
        self._started = started
        self._index = int(place)
        self._begin(done=place % 1)

    def __enter__(self) -> Self:
        self._bar = progress_bar("Distilling", "s", total=round(self._seconds), initial=round(self.elapsed()))
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    @property
    def kind(self) -> str:
        return self._stages[self._index].kind

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def seconds_left(self) -> float:
        """Return those of this stage."""
        return self._deadline - time.monotonic()

    def place(self) -> float:
        """Return what a later timetable needs to go on from here."""
        share = min((time.monotonic() - self._stage_started) / (self._deadline - self._stage_started), 0.999)
        return self._index + self._done_before + share * (1 - self._done_before)

    def share_of_training(self) -> float:
        """Return how much of all training is done. This stage must be one of training."""
        weights = [stage.weight if stage.kind == TRAIN else 0 for stage in self._stages]
        return (sum(weights[: self._index]) + self.place() % 1 * weights[self._index]) / sum(weights)

    def next_stage(self) -> None:
        self._index += 1
        self._begin(done=0.0)

    def show(self, news: str) -> None:
        """Bring the bar up to date."""
        stage = f"stage {self._index + 1} of {len(self._stages)}: {self.kind.lower()}"
        self._bar.set_postfix_str(f"{stage}, {news}", refresh=False)
        self._bar.update(max(min(round(self.elapsed()), self._bar.total) - self._bar.n, 0))

    def _begin(self, done: float) -> None:
        own = (1 - done) * self._stages[self._index].weight
        later = sum(stage.weight for stage in self._stages[self._index + 1 :])
        left = max(self._seconds - _RESERVE - self.elapsed(), 0.01)
        self._done_before = done
        self._stage_started = time.monotonic()
        self._deadline = self._stage_started + max(left * own / (own + later), 1e-3)
