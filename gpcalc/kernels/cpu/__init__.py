"""The CPU printer: descriptions become LLVM IR with explicit vectors, and then machine code.

`builder.py` writes IR, and `printer.py` prints expressions with it. `compiler.py` compiles and caches a kernel for
the instruction set in `target.py`, and `launch.py` binds arrays to it. `replay.py` generates the
kernel that calls the others, and `system.py` the code by which it waits. `receiver.py` and `channel_ranges.py` are
shared by the convolution's kernels. The other files each generate one operation.

A vector has several *lanes*, each of which holds one real. Most kernels give each lane one channel.
"""
