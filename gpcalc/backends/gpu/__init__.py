"""The GPU's back end: Triton kernels, and torch for the dense work. No action waits for the device.

`backend.py` gathers the other files. Only `selfcheck.py` has no twin in `cpu/`.
"""
