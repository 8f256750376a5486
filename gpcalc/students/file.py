"""A student's file. It is a converted model of the family "student", whose contents have these keys:

    design      the fields of `Design`
    neighbours  a sum of messages is divided by the root of this
    cores       for each pair of atomic numbers, the distance in Å below which the two repel each other
    shifts      each element's reference energy, in eV
    weights     by the names that `Design.shapes` gives

The metadata `distillation` is JSON, which docs/architecture.md describes.
"""

from typing import NamedTuple

import numpy as np
import safetensors.numpy

from gpcalc.catalogue.converted import contents_in_place, converted_header, encode_contents, metadata_of
from gpcalc.catalogue.source import ModelSource, naming
from gpcalc.errors import InputError
from gpcalc.students.design import Design

FAMILY = "student"


class Student(NamedTuple):
    """The contents of the file, with the weights as one flat array."""

    design: Design
    neighbours: float
    cores: list[list[float]]
    shifts: np.ndarray
    weights: np.ndarray

    def to_bytes(self, origin: str = "", details: dict[str, str] | None = None) -> bytes:
        """Return the file. `origin` names the teacher in the catalogue, so that its licence is shown."""
        shapes = self.design.shapes()
        ends = np.cumsum([np.prod(shape) for shape in shapes.values()])
        parts = zip(shapes.items(), np.split(self.weights.astype(np.float32), ends[:-1]), strict=True)
        weights = {name: part.reshape(shape) for (name, shape), part in parts}
        contents = self._asdict() | {"design": self.design._asdict(), "weights": weights}
        tree, arrays = encode_contents(contents, np.ndarray)
        return safetensors.numpy.save(arrays, metadata_of(FAMILY, tree, origin, details))

    @classmethod
    def read(cls, source: ModelSource) -> "Student":
        """Undo `to_bytes`.

        Raises:
            InputError: If the model is no student.
            ModelError: If its file is damaged.
        """
        if source.is_module or converted_header(source.content).get("family") != FAMILY:
            raise InputError(f"{source.name} is no student: `gpcalc distil` did not make it")
        with naming(source.name):
            contents = contents_in_place(source.content)
        design = Design.from_plain(contents["design"])
        weights = np.concatenate([contents["weights"][name] for name in design.shapes()], axis=None)
        return cls(design, contents["neighbours"], contents["cores"], contents["shifts"].copy(), weights)
