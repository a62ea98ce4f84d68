"""`shuffle`: small windows over few channels. A vector holds the results of many windows.

The input under them is loaded once, folded down its rows, and folded across by shuffles, without
leaving the registers.
"""

from poolq_worker.engine.cpu.codegen.across import Across, Combine
from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.flow import Variable
from poolq_worker.engine.cpu.values import State, Value


def emit(kernel: Kernel, row: OutputRow) -> None:
    code, w, reducer, lanes = kernel.code, kernel.w, kernel.reducer, kernel.lanes
    axis, inner = kernel.spec.axes[2], kernel.spec.inner or 1
    taps, stride, dilation = axis.kernel or 1, axis.stride or 1, axis.dilation or 1
    shuffler = Across(inner, lanes)
    # Where windows overlap much, more of them take few more registers of input.
    is_dense = (stride == 1 or taps > 2 * stride) and not kernel.spec.lanes
    results = code.per_line if is_dense else 1
    windows, reach, span = shuffler.packing((taps - 1) * dilation + 1, stride, results)
    starts = range(0, windows * inner, lanes)

    def across(step: Combine, registers: list[State]) -> list[State]:
        return shuffler.fold(step, registers, windows, taps, stride, dilation)

    def between(low: Value, high: Value) -> list[Value]:
        return [kernel.between(low - at, high - at, lanes) for at in range(0, span, lanes)]

    with code.loop(row.begin, row.end, windows) as i:
        at = (i * stride - w.before) * inner
        low, high = code.constant(0) - at, w.size * inner - at
        held = [Variable(*state) for state in shuffler.registers(kernel.fold(row, at, span))]
        counts = Variable(*(code.constant(taps, reducer.counter, lanes) for _ in starts))
        with code.when(((low > 0) | (high < reach)) & axis.clipped):
            counted = inside = between(low, high)
            if reducer.inclusive:
                counted = between(code.constant(0), high + w.after * inner)
            for register, mask in zip(held, inside, strict=True):
                register.set(*kernel.keep(mask, register.get()))
            if not reducer.inclusive or stride > 1:  # At stride 1, no tap overhangs the padding.
                one = code.constant(1, reducer.counter, lanes)
                ones: list[State] = [(mask.where(one, 0),) for mask in counted]
                counts.set(*(sums[0] for sums in across(lambda a, b: (a[0] + b[0],), ones)))
        states = across(reducer.step, [register.get() for register in held])
        for start, state, count in zip(starts, states, counts.get(), strict=True):
            divisor = count * row.divisor.to(reducer.counter)
            kernel.finish(row, i * inner + start, state, divisor, windows * inner - start)
