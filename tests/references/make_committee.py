"""What mace-torch's calculator gives for the committee of the MACE tutorial, in float64.

python make_committee.py FOLDER TUTORIAL_FOLDER   # committee.json. Run it with the python of an environment with mace.
"""

import json
import sys
from pathlib import Path

import numpy as np
from frames import small_water
from mace.calculators import MACECalculator

NAMES = [f"{name}{part}" for name in ("energy", "forces", "stress") for part in ("", "_comm", "_var")]


def main(folder, tutorial):
    paths = [str(tutorial / f"mace02_com{number}_swa.model") for number in (1, 2, 3)]
    calc = MACECalculator(model_paths=paths, device="cpu", default_dtype="float64")
    atoms = small_water()
    atoms.numbers[0] = 6
    calc.calculate(atoms)
    values = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array}
    values |= {name: calc.results[name] for name in NAMES}
    text = json.dumps({name: np.asarray(value).tolist() for name, value in values.items()})
    (folder / "committee.json").write_text(text + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
