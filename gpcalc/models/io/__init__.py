"""Reading checkpoint files without running any code from them, and gpcalc's own converted format.

torch_file.py  files of dicts and tensors, such as SevenNet's, through torch's restricted unpickler
inert.py       files of pickled objects, such as MACE's, as the `Record`s of `catalogue/record.py`
converted.py   what `gpcalc models convert` writes
"""
