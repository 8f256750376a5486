import argparse

import pytest

from gpcalc.cli import options
from gpcalc.cli.main import main
from gpcalc.cli.structures import read_frame, read_frames
from tests.dynamics.systems import fluid
from tests.toy_models import Toy


@pytest.fixture
def gpcalc(tmp_path, monkeypatch, capsys):
    """The command, in this process and in an empty folder. It returns its output, and keeps its errors as `said`."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        main(line.split())
        printed, run.said = capsys.readouterr()
        return printed

    return run


@pytest.fixture
def refusal(gpcalc, capsys):
    def run(line):
        with pytest.raises(SystemExit) as caught:
            gpcalc(line)
        message = caught.value.code if isinstance(caught.value.code, str) else capsys.readouterr().err.strip()
        assert caught.value.code and 1 <= len(message.splitlines()) <= 2
        return message

    return run


@pytest.fixture
def shared_pool(pooled, monkeypatch):
    """Commands use one SevenNet-0 pool, which stays open."""

    def calculator(*_, **__):
        calc = pooled(workers=1, dtype="float64")
        calc.close = lambda: None
        return calc

    monkeypatch.setattr(options, "calculator", calculator)
    return calculator()


@pytest.fixture
def toy(pooled, monkeypatch, gpcalc):
    """Commands run the toy model, whichever they name, on a pool that stays open. in.traj is a small fluid at rest."""

    def calculator(args):
        calc = pooled(Toy, workers=1, dtype="float64")
        calc.close = lambda: None
        calc.parameters |= {"model": args.model, "model_sha256": args.model}
        return calc

    monkeypatch.setattr(options, "calculator", calculator)
    monkeypatch.setattr("gpcalc.cli.other_run.resolve_model", lambda name: argparse.Namespace(sha256=name))
    fluid(None, counts=(3, 2, 2), kelvin=0).write("in.traj")
    return pooled(Toy, workers=1, dtype="float64")


@pytest.fixture
def read(tmp_path):
    def frames(name, content, one=False, **given):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        args = dict.fromkeys(["format", "elements", "charge", "spin", "frame"]) | given
        return (read_frame if one else lambda a: list(read_frames(a)))(argparse.Namespace(file=tmp_path / name, **args))

    return frames
