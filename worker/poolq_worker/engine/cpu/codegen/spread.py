"""`spread`: the backward of sums and averages. A unit of work is one row of the input's gradient.

The gradient's rows whose windows cover it are summed into `shares`, which is then spread along W.
"""

from poolq_worker.engine.cpu.codegen.kernel import Kernel
from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.spec import SLACK
from poolq_worker.engine.cpu.values import Value


def emit(kernel: Kernel, begin: Value, end: Value) -> None:
    code, d, h, w, inner = kernel.code, kernel.d, kernel.h, kernel.w, kernel.inner
    reducer, lanes, scratch = kernel.reducer, kernel.lanes, kernel.arrays["scratch"]
    width, pitch = w.out * inner, w.size * inner
    scratch.clear(lanes)
    room = width + SLACK
    shares, divisors = scratch.part(code.constant(0), room), scratch.part(room, room)
    line = scratch.part(room * 2, scratch.size - room * 2)
    if reducer.counts:
        with code.loop(0, w.out) as i, code.loop(0, inner) as channel:
            divisor = w.window(i, inner, reducer.inclusive).divisor
            divisors.store(i * inner + channel, divisor.to(reducer.accumulator))

    with code.loop(begin, end) as row:
        plane = row // h.size
        item = plane // d.size
        with code.loop(0, width, lanes) as at:
            shares.store(at, *kernel.start(lanes))
        with d.covering(plane - item * d.size) as i, h.covering(row - plane * h.size) as j:
            deep, tall = (axis.window(n, inner, reducer.inclusive) for axis, n in ((d, i), (h, j)))
            divisor = (deep.divisor * tall.divisor).to(reducer.accumulator)
            source = ((item * d.out + i) * h.out + j) * width
            with code.loop(0, width, lanes) as at:
                (share,) = reducer.load(kernel.x.read(source + at, lanes))
                if reducer.counts:
                    share /= divisors.load(at, lanes) * divisor
                shares.store(at, shares.load(at, lanes) + share)

        # Vectors may spill into later rows, but not into another thread's.
        y = kernel.y.part(row * pitch, (end - row) * pitch)
        (_by_windows if kernel.spec.inner is None else _by_taps)(kernel, shares, line, y)


def _by_taps(kernel: Kernel, shares: Memory, line: Memory, y: Memory) -> None:
    """Puts each share at its window's last tap, with zeros between, and sums a sliding window."""
    code, w, inner, lanes = kernel.code, kernel.w, kernel.spec.inner or 1, kernel.lanes
    axis = kernel.spec.axes[2]
    gaps = [tap * (axis.dilation or 1) * inner for tap in range(axis.kernel or 1)]
    if axis.stride == 1:
        with code.loop(0, w.out * inner, lanes) as at:
            inside = kernel.between(0, w.out * inner - at, lanes)
            line.store(at + gaps[-1], inside.where(shares.load(at, lanes), 0))
    else:
        with code.loop(0, w.out) as i:
            line.store(i * w.stride * inner + gaps[-1], shares.load(i * inner, inner))
    with code.loop(0, w.size * inner, lanes) as at:
        first, *others = (line.load(at + w.before * inner + gap, lanes) for gap in gaps)
        _write(kernel, y, at, sum(others, first))


def _by_windows(kernel: Kernel, shares: Memory, line: Memory, y: Memory) -> None:
    """Adds each share to every tap of its window, a vector of channels at a time."""
    code, w, inner = kernel.code, kernel.w, kernel.inner
    lanes = min(kernel.lanes, kernel.spec.lanes or 1)
    with code.loop(0, w.out) as i, code.loop(0, inner, lanes) as channel:
        window, inside = w.window(i, inner, False), kernel.between(0, inner - channel, lanes)
        share = inside.where(shares.load(i * inner + channel, lanes), 0)
        with code.loop(0, window.taps.count) as tap:
            at = window.offset + tap * window.taps.step + channel
            line.store(at, line.load(at, lanes) + share)
    with code.loop(0, w.size * inner, kernel.lanes) as at:
        _write(kernel, y, at, line.load(at, kernel.lanes))
        line.store(at, *kernel.start(kernel.lanes))


def _write(kernel: Kernel, y: Memory, at: Value, total: Value) -> None:
    kernel.watch((total,), kernel.between(0, kernel.w.size * kernel.inner - at, kernel.lanes))
    y.write(at, kernel.reducer.stored(total))
