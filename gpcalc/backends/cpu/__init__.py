"""The CPU's back end: kernels that LLVM compiles, run on tiles that fit the cache by a team of threads.

`backend.py` gathers the other files. Only `private_sums.py` has no twin in `gpu/`, where atomic additions do its job.
"""
