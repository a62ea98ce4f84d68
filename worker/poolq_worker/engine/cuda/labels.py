"""The strategies for `mode`: kernels/votes.cu for small windows, and census.cu for any."""

import math

from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.cuda.recipe import Hardware, KernelCall, Recipe, build
from poolq_worker.engine.cuda.sizes import WARP, Divisor, divide_up, is_even, most_inside

_BLOCK = 256
# The largest window whose pairs are all compared.
_MAX_VOTES = 32
# The taps that a thread should have in flight, or count between two barriers.
_FLIGHT_TAPS = 16
_THREAD_TAPS = 4
# The largest table in shared memory, which leaves room for several blocks on a processor.
_SHARED_BYTES = 2**15
# The scratch that tables may always take. A large input may take tables for twice its elements.
_SCRATCH_BYTES = 2**28
# Blocks of `_BLOCK` threads that keep a processor busy.
_BUSY_BLOCKS = 8


def fits_votes(problem: Problem) -> bool:
    return math.prod(map(most_inside, problem.axes)) <= _MAX_VOTES


def votes(problem: Problem, target: Hardware) -> Recipe:
    d, h, w = map(most_inside, problem.axes)
    outputs, each = math.prod(problem.out_shape), min(4, divide_up(_FLIGHT_TAPS, d * h * w))
    constants: dict[str, int | str] = {
        "BLOCK": _BLOCK,
        "TAPS_D": d,
        "TAPS_H": h,
        "TAPS_W": w,
        "EACH": each,
        "EVEN": int(is_even(problem, counts_padding=False)),
        "SCALAR": int(problem.inner == 1),
    }
    step = KernelCall("votes", (divide_up(outputs, each * _BLOCK),), (_BLOCK,))
    return Recipe("cuda.votes", *build("votes.cu", problem, target, [outputs], constants), (step,))


def census(problem: Problem, target: Hardware) -> Recipe:
    d, h, w = map(most_inside, problem.axes)
    outputs, taps, itemsize = math.prod(problem.out_shape), d * h * w, problem.dtype.itemsize
    key_bits, tally_bits = max(32, 8 * itemsize), 32 if taps < 2**32 else 64
    # A table stays under two thirds full, so probes are short.
    slots = min(taps, 256**itemsize) * 3 // 2 + 2
    slot_bytes = max(key_bits, tally_bits) // 4
    table_bytes = slots * slot_bytes
    constants: dict[str, int | str] = {
        "BLOCK": _BLOCK,
        "KEY": f"uint{key_bits}",
        "TALLY": f"uint{tally_bits}",
    }
    fields: list[int | Divisor] = [outputs, taps, slots, Divisor(h), Divisor(w)]
    code = build("census.cu", problem, target, fields, constants)

    busy = _BUSY_BLOCKS * target.processors
    room = max(_SCRATCH_BYTES, 3 * math.prod(problem.in_shape) * slot_bytes) // table_bytes
    parts = min(busy // outputs, taps // (_FLIGHT_TAPS * _BLOCK))
    if parts > 1 and outputs <= room:
        split = (KernelCall(kernel, (outputs, parts), (_BLOCK,)) for kernel in ("clear", "count"))
        steps = (*split, KernelCall("elect", (outputs,), (_BLOCK,)))
        return Recipe("cuda.census_parts", *code, steps, outputs * table_bytes)
    threads = min(_BLOCK, 1 << max(WARP, taps // _THREAD_TAPS).bit_length() - 1)
    blocks = min(outputs, busy * _BLOCK // threads)
    if table_bytes <= _SHARED_BYTES:
        return Recipe(
            "cuda.census", *code, (KernelCall("census", (blocks,), (threads,), table_bytes),)
        )
    blocks = max(1, min(blocks, room))
    step = KernelCall("census", (blocks,), (threads,))
    return Recipe("cuda.census", *code, (step,), blocks * table_bytes)
