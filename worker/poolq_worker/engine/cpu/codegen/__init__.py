"""Emits kernels as LLVM IR. Python runs while a kernel is compiled, never while it pools.

So a Python `for` or `if` unrolls or specialises, while `code.loop` and `code.when` become the
kernel's own loops and branches. The IR is generic: LLVM fits its vectors to the processor.
"""
