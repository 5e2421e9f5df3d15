"""The Triton backend. Each module has the functions of its namesake in `reference`, which documents their contracts.

A *program* is one instance of a kernel in its launch grid. Arguments in capitals are compile-time constants. No kernel
autotunes, and no two programs add floats to one place, so results repeat bit for bit: a sum across programs is written
as partial sums, which torch then adds. Offsets are 64-bit, since tensors can exceed 2³¹ elements. A function that has
other `launch_settings` takes them as `launch`.
"""
