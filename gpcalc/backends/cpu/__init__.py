"""The CPU back end: LLVM kernels, run by a rank's threads on tiles that fit the cache."""
