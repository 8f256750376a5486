"""These fail when a release of ASE lays out its trajectories, or appends to them, in another way."""

import itertools
import os

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.io import ulm

from gpcalc import CheckpointedRun, InputError
from gpcalc.runs.ase_private import trajectory
from tests.runs.test_run import make

FRAMES = 45  # ASE moves the index after 1 frame and after 42


def append(path, step):
    with ase.io.Trajectory(path, "a") as writer:
        writer.write(Atoms("H", [(step, 0, 0)]))


def steps_in(path):
    return [atoms.positions[0, 0] for atoms in ase.io.read(path, ":")]


@pytest.fixture
def stages(tmp_path):
    """The bytes of a trajectory after each of its frames."""
    contents = []
    for step in range(FRAMES):
        append(tmp_path / "grown.traj", step)
        contents.append((tmp_path / "grown.traj").read_bytes())
    return contents


def test_the_head_points_to_the_index(tmp_path, stages):
    path = tmp_path / "a.traj"
    for frames, content in enumerate(stages, start=1):
        path.write_bytes(content)
        head = trajectory.read_head(path)
        index = trajectory.Index.of(head)
        assert index.used_end - index.start == 8 * frames
        assert not any(content[index.used_end : index.end])
        with path.open("rb") as file:
            assert trajectory.has_whole_frames(file, head, len(content))
    assert index.end == content.index(bytes(np.array([FRAMES - 2.0, 0, 0])))  # the next frame follows at once


def test_appending_changes_only_the_head_and_the_unused_part_of_the_index(stages):
    for before, after in itertools.pairwise(stages):
        index = trajectory.Index.of(before[: trajectory.HEAD_BYTES])
        assert after[trajectory.HEAD_BYTES : index.used_end] == before[trajectory.HEAD_BYTES : index.used_end]
        assert after[index.end : len(before)] == before[index.end :]


@pytest.mark.parametrize("kept", [1, 2, 41, 42, 43])
def test_an_earlier_head_and_size_bring_back_the_earlier_trajectory(tmp_path, stages, kept):
    path = tmp_path / "grown.traj"
    earlier = stages[kept - 1]
    trajectory.restore_head(path, earlier[: trajectory.HEAD_BYTES])
    os.truncate(path, len(earlier))
    assert steps_in(path) == [*range(kept)]
    append(path, kept)
    assert steps_in(path) == [*range(kept + 1)]


def test_a_head_that_is_right_is_not_written(tmp_path, stages):
    path = tmp_path / "grown.traj"
    os.utime(path, (0, 0))
    trajectory.restore_head(path, trajectory.read_head(path))
    assert path.stat().st_mtime == 0


def test_another_version_of_the_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ulm, "VERSION", 4)
    with pytest.raises(InputError, match="version 4 of its format"):
        CheckpointedRun(make(), tmp_path).run(1)
    CheckpointedRun(make(), tmp_path, resume=True, frame_interval=0).run(1)
