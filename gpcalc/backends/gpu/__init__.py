"""The GPU's back end: Triton kernels, and torch's products for shared linear maps. No replay waits for the device.

`backend.py` gathers the other files. Only `selfcheck.py` has no twin in `cpu/`.
"""
