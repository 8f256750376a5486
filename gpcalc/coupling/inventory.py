"""Ask LAMMPS what it holds. Its library gives only the ids of fixes and computes, so the styles come from `info`."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpcalc.coupling import syntax

_ACCELERATOR = re.compile(r"/(omp|opt|intel|gpu|kk(/device|/host)?)$")


@dataclass(frozen=True)
class Inventory:
    """The style of each fix and compute by its id, in LAMMPS's order, and the styles within a hybrid pair style."""

    fixes: dict[str, str]
    computes: dict[str, str]
    hybrid_parts: list[str]

    @classmethod
    def take(cls, send: Callable[[str], None]) -> "Inventory":
        """Take it with `send`, which gives LAMMPS a line."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "info")
            send(syntax.join(["info", "system", "fixes", "computes", "out", "overwrite", str(path)]))
            text = path.read_text(errors="replace")
        parts = " ".join(re.findall(r"(?m)^Hybrid sub-styles:(.*)", text))
        return cls(_styles(text, "Fix"), _styles(text, "Compute"), [plain_style(part) for part in parts.split()])


def plain_style(style: str) -> str:
    """Return a style's name without the suffix of an accelerator."""
    return _ACCELERATOR.sub("", style)


def _styles(text: str, kind: str) -> dict[str, str]:
    rows = re.findall(rf"(?m)^{kind}\[ *\d+\]: *(\S+), *style = (\S+),", text)
    return {name: plain_style(style) for name, style in rows}
