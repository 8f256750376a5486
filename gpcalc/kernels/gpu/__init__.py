"""The GPU printer: descriptions become the source of Triton kernels.

`source.py` writes Triton and prints expressions, and `compiler.py` hands the text to Triton and launches it.
`building.py` has the threads on which Triton compiles. The other files each generate one operation.
"""
