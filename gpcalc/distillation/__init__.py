"""Distillation: make a small model for one system, from labels that a large one gives it. It runs in the driver.

distil.py       `distil`, the public function. Start here.
task.py         its arguments
rounds.py       the loop over its stages
timetable.py    the stages, and how the minutes are shared between them
checkpoint.py   what a run needs to go on after a kill
cells.py        the small cells that stand for a large structure
carving.py      how one of them is cut out, and mended where its faces meet
sampling.py     dynamics in those cells, and the teacher's labels for what it visits
schooling.py    a new student, and its training
examination.py  what is measured of the finished student
report.py       that in words
results.py      the files that it ends with
"""
