"""Store what a release offers and writes. Later releases must keep all of it working, so it is never made again.

python make_fixtures.py NEW_FOLDER   # with that release as `gpcalc`, and the makers' pythons set as for the tests
"""

import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ase.io
import surface
from ase.constraints import FixAtoms

HERE = Path(__file__).absolute().parent
CHECKPOINTS = {
    "mace": ("MACE", "mace.model"),
    "nequix": ("NEQUIX", "nequix.nqx"),
    "sevennet": ("SEVENN", "sevennet.pth"),
}
RUNS = {
    "nve": "start.extxyz --ensemble nve --temperature 500",
    "langevin": "fixed.extxyz --temperature 300 900",
    "bussi": "start.extxyz --temperature 300 900 --thermostat bussi",
    "nose-hoover": "start.extxyz --temperature 300 900 --thermostat nose-hoover",
    "npt": "start.extxyz --ensemble npt --temperature 300 900 --pressure 0 1",
    "npt-anisotropic": "start.extxyz --ensemble npt --temperature 300 --anisotropic",
}
COMMON = "-m sevennet.safetensors --dtype float64 --workers 1 --seed 7 --steps 4 --frame-interval 2 --log-interval 1"


def main(target):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def gpcalc(line):
            subprocess.run([sys.executable, "-m", "gpcalc", *line.split()], cwd=folder, check=True)

        for family, (package, checkpoint) in CHECKPOINTS.items():
            subprocess.run([os.environ[f"{package}_PYTHON"], HERE / "make_models.py", family, folder], check=True)
            gpcalc(f"models convert {checkpoint} -o {family}.safetensors")
            (folder / checkpoint).unlink()

        # This one is large, so it is stored compressed. Its results are those among the references.
        (folder / "uma.pt").write_bytes(lzma.decompress((HERE.parent / "references/uma/uma-1.2.pt.xz").read_bytes()))
        gpcalc("models convert uma.pt -o uma.safetensors")
        (folder / "uma.safetensors.xz").write_bytes(lzma.compress((folder / "uma.safetensors").read_bytes()))
        (folder / "uma.pt").unlink()
        (folder / "uma.safetensors").unlink()

        start = ase.io.read(folder / "sevennet.extxyz", 0)[:6]
        start.cell[0] /= 2
        start.write(folder / "start.extxyz")
        start.set_constraint(FixAtoms([0]))
        start.write(folder / "fixed.extxyz")
        for run, line in RUNS.items():
            gpcalc(f"md {line} {COMMON} -o {run}")
            shutil.copytree(folder / run, folder / "further")
            gpcalc("md -o further --resume --steps 8")
            (folder / "further" / "final.extxyz").rename(folder / f"{run}-at-step-8.extxyz")
            shutil.rmtree(folder / "further")

        parts = surface.whole()
        lines = (f"{json.dumps(part)}: {json.dumps(content)}" for part, content in parts.items())
        (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(".lock"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
