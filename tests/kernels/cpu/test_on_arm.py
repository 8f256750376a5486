"""The whole package on an emulated Arm, against the same calculations on the host.

GPCALC_ARM names the folder that .ci/install-arm has filled. Most of the time goes into compiling kernels under
emulation, so each layout runs in one precision. GPCALC_ARM_ALL=1 adds what CI has no time for.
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
from tests.helpers import CHECKOUT
from tests.kernels.cpu import arm_cases as cases
from tests.kernels.cpu.arm_cases import Case, compute
from tests.oracles import BARS, REFERENCES, SHARED, needs, unpack

pytestmark = pytest.mark.slow

EVERYTHING = bool(os.environ.get("GPCALC_ARM_ALL"))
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

    def kernels(self):
        return set(self.cache.glob("kernels/*"))


def neon_kernels(paths, dtype):
    """The names of the cached kernels whose machine code has NEON's arithmetic for `dtype`. All must be for Arm."""
    names = set()
    for path in paths:
        signature, _, elf = path.read_bytes()[32:].partition(b"\n")  # it follows a SHA-256
        assert elf[:4] == b"\x7fELF" and int.from_bytes(elf[18:20], "little") == ELF_MACHINE_AARCH64
        object_file = llvm.ObjectFileRef.from_data(elf)
        text = b"".join(section.data() or b"" for section in object_file.sections() if section.is_text())
        instructions = np.frombuffer(text, "<u4")
        if any(np.any(instructions & mask == bits) for mask, bits in FMLA[dtype]):
            names.add(Signature.from_json(signature).kernel)
    return names


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    if not os.environ.get("GPCALC_ARM"):
        pytest.skip("GPCALC_ARM does not name a folder that .ci/install-arm has filled")
    arm = Arm(os.environ["GPCALC_ARM"], tmp_path_factory.mktemp("arm-cache"))
    yield arm
    arm.close()


def assert_as_on_the_host(arm, case, float64_bar=1e-10):
    """Return the names of the NEON kernels that the case has had compiled."""
    earlier_kernels = arm.kernels()
    found = arm.compute(case)
    expected = compute(case).values
    dtype = case.arguments["dtype"]
    assert found.values.keys() == expected.keys()
    for name, value in expected.items():
        bar = BARS[dtype][name] if dtype == "float32" else float64_bar
        error = np.max(abs(found.values[name] - value))
        print(f"{name}: {error:.1e} of {np.max(abs(value)):.1e}")
        assert error <= bar < np.max(abs(value)) / 20, name

    assert found.programs == {"qemu-aarch64-static"}
    assert found.filled_mailbox_files == (4 if case.arguments["workers"] == 2 else 0)
    return neon_kernels(arm.kernels() - earlier_kernels, dtype)


def oxide(repeats=1):
    """Silica, with 12 atoms for each repeat."""
    atoms = read(REFERENCES / "sevennet" / "ragged.extxyz", 0).repeat((repeats, 1, 1))
    atoms.rattle(0.03, seed=1)
    atoms.info = {"charge": 0, "spin": 1}
    return atoms


# The set of references, the model's file, its head, a kernel that it must use, and the precision in which CI runs it.
LAYOUTS = [
    ("sevennet", "ragged.pth", None, "convolution_reverse", "float32"),
    ("mace", "mpa-0.model", None, "contraction_reverse", "float64"),
    ("mace", "mh-1.model", "omol", "contraction_reverse", "float32"),
    ("nequip", "oam-s.nequip.zip", None, "convolution_reverse", "float64"),
    ("nequix", "by-element.nqx", None, "convolution_reverse", "float32"),
    ("uma", "uma-1.2.pt", "omol", "program", "float32"),
]
STEPS = [(*layout, dtype) for *layout, in_ci in LAYOUTS for dtype in BARS if dtype == in_ci or EVERYTHING]
if EVERYTHING:
    STEPS.append(("trained", "nequix-mp-1.nqx", None, "norm_reverse", "float32"))  # no seeded model has a norm


@pytest.mark.parametrize(
    ("references", "file", "head", "kernel", "dtype"),
    STEPS,
    ids=[f"{references}-{file}-{dtype}" for references, file, *_, dtype in STEPS],
)
def test_a_step_on_threads_and_on_two_ranks(arm, tmp_path, references, file, head, kernel, dtype):
    """The lone rank goes first. Two would both compile every kernel."""
    if EVERYTHING:  # MH-1 would otherwise find its contraction compiled, by MPA-0 in the same precision
        for path in arm.kernels():
            path.unlink()
    model = needs(SHARED / "models" / file) if references == "trained" else unpack(references, tmp_path) / file
    # A thread takes 24 atoms at once in some sweeps, but only 4 in UMA's, whose atoms cost the most.
    atoms = oxide(repeats=1 if references == "uma" else 3)
    on_threads = Case(cases.one_step, model, atoms, {"head": head, "dtype": dtype, "workers": 1, "threads": 3})
    on_ranks = Case(cases.one_step, model, oxide(), {"head": head, "dtype": dtype, "workers": 2, "threads": 1})
    assert kernel in assert_as_on_the_host(arm, on_threads)
    assert_as_on_the_host(arm, on_ranks)


def test_attention_and_dispersion(arm):
    read_tables.__wrapped__()  # making these tables would take the emulated rank another import of torch
    shutil.copytree(cache_folder("dispersion"), arm.cache / "dispersion")
    torch.manual_seed(0)
    arguments = {"dispersion": "pbe", "dtype": "float64", "workers": 2, "threads": 1}
    case = Case(cases.one_step, Transformer(elements=(8, 14)), oxide(), arguments)
    assert {"attention", "attention_reverse", "pair_sum"} <= assert_as_on_the_host(arm, case)


def test_dynamics_on_a_rank_that_starts_afresh(arm):
    arguments = {"dtype": "float64", "workers": 1, "threads": 2}
    case = Case(cases.dynamics, STUDENT, heat(water(2), 300), arguments, fresh_ranks=True)
    assert "convolution_reverse" in assert_as_on_the_host(arm, case)


if EVERYTHING:  # and not a skip, which CI counts as a failure

    def test_a_batch_and_the_gradient_for_training(arm, tmp_path):
        atoms = read(unpack("mace", tmp_path) / "mp-0b.extxyz", 0)  # labelled by another model
        case = Case(cases.batch, tmp_path / "mpa-0.model", atoms, {"dtype": "float64", "workers": 1, "threads": 1})
        assert_as_on_the_host(arm, case)
        # The gradient comes from differences over 1e-5 Å, so it has five digits fewer than the forces.
        kernels = assert_as_on_the_host(arm, case._replace(job=cases.loss_gradient), float64_bar=1e-8)
        assert {"convolution_weights", "contraction_weights"} <= kernels
