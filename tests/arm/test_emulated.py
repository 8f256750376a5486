"""The whole package on an emulated Arm, against the same calculations on the host.

GPCALC_ARM names the folder that .ci/install-arm has filled. Most of the time goes into compiling kernels under
emulation, so each layout runs in one precision. GPCALC_ARM_ALL=1 adds the other precision, and further layouts.
"""

import os
import pickle
import shutil
import subprocess
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from ase.io import read

from benchmarks.structures import heat, water
from examples.transformer import Transformer
from gpcalc.kernels.signature import Signature
from gpcalc.models.dispersion.tables import read_tables
from gpcalc.runtime.cache import cache_folder
from tests.arm import cases
from tests.arm.cases import Case, compute
from tests.helpers import CHECKOUT
from tests.oracles import BARS, REFERENCES, SHARED, needs, unpack

pytestmark = pytest.mark.slow

STUDENT = CHECKOUT / "tests" / "students" / "student.safetensors"
ELF_MACHINE_AARCH64 = 183
# A mask, and the bits under it, of NEON's multiply-add on 128 bits: by a vector, and by one lane of a vector.
FMLA = {
    "float32": [(0xFFE0FC00, 0x4E20CC00), (0xFFC0F400, 0x4F801000)],
    "float64": [(0xFFE0FC00, 0x4E60CC00), (0xFFE0F400, 0x4FC01000)],
}


class Arm:
    """One emulated Python for all tests, since it takes half a minute to start. Its cache of kernels begins empty."""

    def __init__(self, folder, cache):
        self.cache = cache
        self._command = [
            Path(folder).resolve() / "usr/bin/python",
            "-c",
            f"from {cases.__name__} import serve; serve()",
        ]
        self._process = None

    def compute(self, case):
        if self._process is None:
            environment = os.environ | {"GPCALC_CACHE": str(self.cache), "GPCALC_ISA": "", "PYTHONPATH": str(CHECKOUT)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, cwd=CHECKOUT, env=environment, **pipes)
        try:
            pickle.dump(case, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except BaseException:  # after a timeout, the next test must not get this one's answer
            self.close()
            raise
        assert not isinstance(answer, str), answer
        return answer

    def close(self):
        if self._process is not None:
            with self._process:
                self._process.kill()
            self._process = None

    def has_compiled(self, kernel, dtype):
        """Whether the ranks have made a kernel of this name whose machine code has NEON's arithmetic for `dtype`."""
        found = False
        for path in (self.cache / "kernels").iterdir():
            signature, _, elf = path.read_bytes()[32:].partition(b"\n")  # it follows a SHA-256
            assert elf[:4] == b"\x7fELF" and int.from_bytes(elf[18:20], "little") == ELF_MACHINE_AARCH64
            if Signature.from_json(signature).kernel == kernel:
                object_file = llvm.ObjectFileRef.from_data(elf)
                text = b"".join(section.data() or b"" for section in object_file.sections() if section.is_text())
                instructions = np.frombuffer(text, "<u4")
                found |= any(np.any(instructions & mask == bits) for mask, bits in FMLA[dtype])
        return found


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    if not os.environ.get("GPCALC_ARM"):
        pytest.skip("GPCALC_ARM does not name a folder that .ci/install-arm has filled")
    arm = Arm(os.environ["GPCALC_ARM"], tmp_path_factory.mktemp("arm-cache"))
    yield arm
    arm.close()


def assert_as_on_the_host(arm, case, kernel):
    found = arm.compute(case)
    expected = compute(case).values
    dtype = case.arguments["dtype"]
    assert found.values.keys() == expected.keys()
    for name, value in expected.items():
        bar = BARS[dtype][name] if dtype == "float32" else 1e-10
        error = np.max(abs(found.values[name] - value))
        print(f"{name}: {error:.1e} of {np.max(abs(value)):.1e}")
        assert error <= bar < np.max(abs(value)) / 20, name

    assert found.programs == {"qemu-aarch64-static"}
    assert arm.has_compiled(kernel, dtype)
    assert found.filled_mailbox_files == (4 if case.arguments["workers"] == 2 else 0)


def oxide(repeats=1):
    """Silica, with 12 atoms for each repeat."""
    atoms = read(REFERENCES / "sevennet" / "ragged.extxyz", 0).repeat((repeats, 1, 1))
    atoms.rattle(0.03, seed=1)
    atoms.info = {"charge": 0, "spin": 1}
    return atoms


# The set of references, the model's file, its head, a kernel that it must use, and the precisions in which CI runs it.
LAYOUTS = [
    ("sevennet", "ragged.pth", None, "convolution_reverse", ["float32"]),
    ("sevennet", "omni.pth", "mpa", "convolution_reverse", []),
    ("sevennet", "nano.pth", None, "convolution_reverse", []),
    ("mace", "mpa-0.model", None, "contraction_reverse", ["float64"]),
    ("mace", "mh-1.model", "omol", "contraction_reverse", ["float32"]),
    ("mace", "omol.model", None, "contraction_reverse", []),
    ("mace", "mixed.model", None, "contraction_reverse", []),  # it has no splines
    ("nequip", "oam-s.nequip.zip", None, "convolution_reverse", ["float64"]),
    ("nequip", "parity.nequip.zip", None, "convolution_reverse", []),
    ("nequix", "by-element.nqx", None, "convolution_reverse", []),
    ("trained", "nequix-mp-1.nqx", None, "norm_reverse", ["float32"]),  # no seeded model has a norm
    ("uma", "uma-1.2.pt", "omol", "program", ["float32"]),
    ("uma", "uma-m.pt", "omat", "program", []),
    ("uma", "esen.pt", "omat", "program", []),
]


@pytest.mark.parametrize(
    ("references", "file", "head", "kernel", "dtype"),
    [
        pytest.param(*layout, dtype, id=f"{layout[0]}-{layout[1]}-{dtype}")
        for *layout, in_ci in LAYOUTS
        for dtype in (BARS if os.environ.get("GPCALC_ARM_ALL") else in_ci)
    ],
)
def test_a_step_on_threads_and_on_two_ranks(arm, tmp_path, references, file, head, kernel, dtype):
    """The lone rank goes first. Two would both compile every kernel."""
    model = needs(SHARED / "models" / file) if references == "trained" else unpack(references, tmp_path) / file
    # A thread takes 24 atoms at once in some sweeps, but only 4 in UMA's, whose atoms cost the most.
    repeats = 1 if references == "uma" else 3
    for workers, threads, atoms in [(1, 3, oxide(repeats)), (2, 1, oxide())]:
        arguments = {"head": head, "dtype": dtype, "workers": workers, "threads": threads}
        assert_as_on_the_host(arm, Case(cases.one_step, model, atoms, arguments), kernel)


@pytest.mark.parametrize(
    ("job", "kernel"), [(cases.batch, "convolution"), (cases.loss_gradient, "contraction_weights")]
)
def test_batches_and_training(arm, tmp_path, job, kernel):
    atoms = read(unpack("mace", tmp_path) / "mp-0b.extxyz", 0)  # labelled by another model
    arguments = {"dtype": "float64", "workers": 1, "threads": 1}
    assert_as_on_the_host(arm, Case(job, tmp_path / "mpa-0.model", atoms, arguments), kernel)


def test_attention_and_dispersion(arm):
    read_tables.__wrapped__()  # making these tables would take the emulated rank another import of torch
    shutil.copytree(cache_folder("dispersion"), arm.cache / "dispersion")
    arguments = {"dispersion": "pbe", "dtype": "float64", "workers": 2, "threads": 1}
    torch.manual_seed(0)
    case = Case(cases.one_step, Transformer(elements=(8, 14)), oxide(), arguments)
    assert_as_on_the_host(arm, case, "attention_reverse")
    assert arm.has_compiled("pair_sum", "float64")


def test_dynamics_on_ranks_that_start_afresh(arm):
    arguments = {"dtype": "float64", "workers": 2, "threads": 2}
    case = Case(cases.dynamics, STUDENT, heat(water(2), 300), arguments, fresh_ranks=True)
    assert_as_on_the_host(arm, case, "convolution_reverse")
