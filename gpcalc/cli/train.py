"""Fine-tune a SevenNet, MACE or Nequix model on energies, forces and stresses."""

import argparse
from pathlib import Path

from gpcalc.cli import options
from gpcalc.training.train import train

_PASSED_ON = (
    "energy_key",
    "forces_key",
    "stress_key",
    "format",
    "validation",
    "epochs",
    "batch_size",
    "learning_rate",
    "energy_weight",
    "forces_weight",
    "stress_weight",
    "seed",
    "overwrite",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc train`. They default to None, so that the defaults of `gpcalc.train` hold."""
    add = parser.add_argument
    add("data", type=Path, nargs="+", help="files that ASE reads, with labels in eV and Å")
    options.add_output(parser, "the new model: a .safetensors file, or for a SevenNet also the makers' .pth")
    add("--resume", action="store_true", help="do nothing if the output exists; a checkpoint is taken up in any case")
    add("--format", help="ASE's name of the files' format, where name and content do not tell")
    add("--energy-key", metavar="KEY", help="(default: REF_energy, dft_energy, energy or the like)")
    add("--forces-key", metavar="KEY", help="(default: likewise)")
    add("--stress-key", metavar="KEY", help="frames may lack it; one with 'virial' in it stands for virials")
    held_out = "the share of the frames that is held out, or a file of other frames (default: 0.1)"
    add("--validation", type=_share_or_file, metavar="SHARE_OR_FILE", help=held_out)
    add("--epochs", type=options.count_from_one, metavar="N", help="(default: 25)")
    add("--batch-size", type=options.count_from_one, metavar="FRAMES", help="(default: 4)")
    add("--learning-rate", type=options.positive, metavar="RATE", help="(default: by the model's family)")
    add("--energy-weight", type=options.not_negative, metavar="W", help="per eV/atom (default: 0.3)")
    add("--forces-weight", type=options.not_negative, metavar="W", help="per eV/Å (default: 1)")
    add("--stress-weight", type=options.not_negative, metavar="W", help="per eV/Å³ (default: 10)")
    add("--seed", type=options.count, help="decides the split and the order of the frames (default: 0)")
    options.add_calculator(parser)


def _share_or_file(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return Path(text)


def execute(args: argparse.Namespace) -> None:
    """Train, unless a job that is started again finds its work done."""
    if args.resume and not args.overwrite and args.output.is_file():
        print(f"{args.output} exists, so there is nothing to resume")
        return
    given = {name: getattr(args, name) for name in _PASSED_ON if getattr(args, name) is not None}
    calc = options.calculator(args)
    try:
        train(args.data, calc, args.output, **given)
    finally:
        calc.close()
