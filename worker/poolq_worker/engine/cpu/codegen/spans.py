"""`spans`: wide, global or adaptive windows over few channels. A vector runs along one window."""

from poolq_worker.engine.cpu.codegen.axes import Taps
from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow


def emit(kernel: Kernel, row: OutputRow) -> None:
    code, reducer, inner = kernel.code, kernel.reducer, kernel.spec.inner or 1
    lanes = (kernel.spec.lanes or kernel.lanes) * inner
    with code.loop(row.begin, row.end) as i:
        window = kernel.w.window(i, kernel.inner, reducer.inclusive)
        # The last vector, full or not, is folded apart, so that only it needs a mask.
        whole = i.like(0) if kernel.spec.lanes else (window.taps.count - 1) // kernel.lanes
        last = kernel.fold(row, window.offset + whole * lanes, lanes)
        state = kernel.keep(
            kernel.between(0, window.taps.count * inner - whole * lanes, lanes), last
        )
        if not kernel.spec.lanes:
            body = kernel.fold(row, window.offset, lanes, Taps(whole, code.constant(lanes)))
            state = reducer.step(body, state)

        half = lanes // 2
        while half >= inner:
            low, high = (tuple(v.take(range(at, at + half)) for v in state) for at in (0, half))
            state, half = reducer.step(low, high), half // 2
        kernel.finish(row, i * inner, state, row.divisor * window.divisor, inner)
