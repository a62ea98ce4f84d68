"""Loaded by workers that have this folder on their path. It makes marked inputs misbehave.

The mark is the input's first two elements: a code from tests/marks.py, and seconds or bytes.
"""

import ctypes
import os
import signal
import sys
import threading
import time

meeting = threading.Barrier(2)


def misbehave(code, seconds, size):
    if code == -9001:
        time.sleep(seconds)
    elif code == -9002:
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))  # PyDLL keeps the GIL.
    elif code == -9003:
        ctypes.string_at(0)
    elif code == -9004:
        raise MemoryError("marked to run out of memory")
    elif code == -9005:
        raise ZeroDivisionError("marked as a bug")
    elif code == -9006:
        meeting.wait(seconds)
    elif code == -9007:
        import cupy

        cupy.RawKernel('extern "C" __global__ void k(int* p) { *p = 1; }', "k")((1,), (1,), (8,))
    elif code == -9008 and size > seconds:
        raise MemoryError("marked to need small tiles")


def install():
    from poolq_worker.engine import arrays

    operands_of = arrays.Operands

    def checking(x, *rest, **named):
        if x.dtype == "float32" and x.size >= 2:
            rows = x.reshape(len(x), -1)
            for code, seconds in rows[rows[:, 0] < -9000][:, :2].tolist():
                misbehave(code, seconds, x.nbytes)
        return operands_of(x, *rest, **named)

    arrays.Operands = checking


def die_after_a_tile_of(step):
    """The whole worker dies, once it has finished one tile of this step of a tiled job."""
    from poolq_shared.tiling.assembly import Assembly

    mark = Assembly.mark_levels

    def dying(self, tile):
        mark(self, tile)
        if tile.step == step:
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    Assembly.mark_levels = dying


def start_slot():
    install()
    if "DIE_AFTER_A_TILE_OF" in os.environ:
        die_after_a_tile_of(int(os.environ["DIE_AFTER_A_TILE_OF"]))


if any("spawn_main" in argument for argument in sys.orig_argv):
    start_slot()
elif "poolq_worker" in sys.orig_argv:
    os.register_at_fork(after_in_child=start_slot)
