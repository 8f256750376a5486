"""A student with random weights."""

import json

import numpy as np

from gpcalc.students.design import Design, Layer
from gpcalc.students.file import Student

CORES = [[1, 1, 0.9], [1, 8, 0.75], [8, 8, 2.0]]


def seeded_student(size=1.0):
    design = Design((1, 8), 4.0, 8, (Layer(2, 2, 1, 3), Layer(1, 1, 0, 3)), 6, (16,), 8)
    weights = np.concatenate(list(design.first_weights(np.random.default_rng(0)).values()), axis=None)
    return Student(design, 30.0, CORES, np.array([-3.0, -7.0]), size * weights)


def write_student(path, size=1.0, **record):
    path.write_bytes(seeded_student(size).to_bytes(details={"distillation": json.dumps(record)}))
    return path
