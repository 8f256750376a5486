"""The two pages that walk through the code say what the code does."""

import contextlib
import io
import re

import pytest

from tests.helpers import CHECKOUT

FILE_ROW = re.compile(r"^\| \[`[^`]+`\]\(\.\./(gpcalc/[^)]+)\) \|(.*)$", re.MULTILINE)


def test_the_path_of_a_position_names_each_file_once_and_only_what_is_in_it():
    rows = FILE_ROW.findall((CHECKOUT / "docs" / "architecture.md").read_text())
    files = [file for file, _ in rows]
    assert files[0] == "gpcalc/calculator.py" and files[-1] == "gpcalc/kernels/cpu/replay.py"
    assert len(set(files)) == len(files)
    for file, text in rows:
        source = (CHECKOUT / file).read_text()
        assert [name for name in re.findall(r"`(\w+)`", text) if not re.search(rf"\b{name}\b", source)] == [], file


@pytest.fixture(scope="module")
def one_block():
    """(language, text, what the Python before it printed) for each listing of output, and the page's variables."""
    page = (CHECKOUT / "docs" / "one-block.md").read_text()
    variables, listings, printed = {}, [], None
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(text, variables)
            printed = output.getvalue()
        elif printed is not None or language == "llvm":
            listings.append((language, text, printed))
            printed = None
    return listings, variables


def test_one_block_shows_what_its_code_prints(one_block):
    listings = [(text, printed) for language, text, printed in one_block[0] if language == "text"]
    assert len(listings) == 4
    for text, printed in listings:
        assert re.fullmatch(re.escape(text).replace(re.escape("    ...\n"), ".*"), printed, re.DOTALL)


def test_one_block_shows_the_generated_code(one_block):
    listings, variables = one_block
    (shown_ir,) = (text for language, text, _ in listings if language == "llvm")
    unnumbered = [re.sub(r"%v\d+", "%v", text) for text in (shown_ir, variables["code"].text())]
    assert all(part in unnumbered[1] for part in unnumbered[0].split("...\n"))

    def vector_instructions(assembly):
        """In order, without what another version of LLVM may choose differently."""
        return " ".join(re.findall(r"^\s*(vfmadd|vmul|vbroadcast|vmov)", assembly, re.MULTILINE))

    ((shown, printed),) = ((text, printed) for language, text, printed in listings if language == "asm")
    assert vector_instructions(shown) in map(vector_instructions, re.split(r"\n\.LBB|\n\tj", printed))
