"""Reading checkpoint files without running any code from them, and gpcalc's own converted format.

torch_file.py  files of dicts and tensors, such as SevenNet's, through torch's restricted unpickler
inert.py       files of pickled objects, such as MACE's and UMA's, as `Record`s
record.py      the `Record`, which stands for an object whose class is never imported
converted.py   what `gpcalc models convert` writes
"""
