"""The GPU printer: descriptions become the source of Triton kernels.

`source.py` writes Triton and prints expressions, and `compiler.py` hands the text to Triton and launches it. The other
files each generate one operation.
"""
