"""Where a progress bar is written."""

import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

SHOW_A_BAR = """
import ipykernel
from gpcalc.runtime.bars import progress_bar
progress_bar("Work", "step", total=3).close()
"""


def test_a_script_that_imports_jupyters_packages_still_logs_whole_lines():
    done = subprocess.run([sys.executable, "-c", SHOW_A_BAR], capture_output=True, check=True)
    assert done.stdout == b""
    assert done.stderr.startswith(b"Work: 0/3 [") and b"\r" not in done.stderr


@pytest.mark.slow
def test_a_notebook_gets_a_bar_on_standard_output():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SHOW_A_BAR)])
    NotebookClient(notebook, timeout=120).execute()
    outputs = notebook.cells[0].outputs
    assert {output.name for output in outputs} == {"stdout"}
    assert "\rWork:" in "".join(output.text for output in outputs)
