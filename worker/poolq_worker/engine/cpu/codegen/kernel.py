"""`Kernel`: what every strategy shares. It walks output rows, folds taps and writes results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_

from poolq_worker.engine.cpu.codegen.axes import Axis, Taps, Window
from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.flow import Code, Variable
from poolq_worker.engine.cpu.reducers.base import Reducer
from poolq_worker.engine.cpu.spec import AXIS_FIELDS, OVERFLOWED, Spec
from poolq_worker.engine.cpu.values import State, Value, bits

# How much of the input is asked for before it is read; or if pixels are wide, up to how many.
_AHEAD_BYTES, _AHEAD_PIXELS = 8192, 16

Read = Callable[[Value], State]
Get = Callable[[Memory, Value, int], Value]


@dataclass(frozen=True)
class OutputRow:
    """Windows `begin` to `end` of one output row, and the input rows that lie under it."""

    begin: Value
    end: Value
    source: Value  # The position of the first input row.
    taps: tuple[Taps, ...]  # From there to the others.
    divisor: Value  # The share of D and H in each window's count.
    target: Value  # The position of the output row.
    windows: tuple[Window, ...]  # Along D and H.
    stage: tuple[Memory, ...] = ()  # If given, it holds the states of the rows, already folded.


class Kernel:
    def __init__(self, code: Code, spec: Spec, arrays: dict[str, Memory]) -> None:
        self.code, self.spec, self.mode, self.arrays = code, spec, spec.mode, arrays
        self.x, self.y, sizes = arrays["x"], arrays["y"], arrays["sizes"]
        self.lanes = code.vector_bits // bits(spec.mode.accumulator)
        self.inner = sizes.load(1) if spec.inner is None else code.constant(spec.inner)
        self.status = Variable(code.constant(0))
        table = code.constant(2 + 3 * len(AXIS_FIELDS))
        axes = []
        for i, axis in enumerate(spec.axes):
            axes.append(Axis(axis, sizes, 2 + i * len(AXIS_FIELDS), table))
            table = axes[-1].table_end
        self.d, self.h, self.w = axes

    @property
    def reducer(self) -> Reducer:
        assert isinstance(self.mode, Reducer)
        return self.mode

    @contextmanager
    def rows(self, begin: Value, end: Value) -> Iterator[OutputRow]:
        """Loops over the rows of output pixels `begin` to `end`, and keeps writes below `end`."""
        code, d, h, w, inclusive = self.code, self.d, self.h, self.w, self.mode.inclusive
        self.y = replace(self.y, size=end * self.inner)
        if not self.spec.staged:  # Staged rows were mostly read for the output row before.
            self.x = replace(self.x, ahead=self._ahead())
        row_pitch = w.size * self.inner
        plane_pitch = h.size * row_pitch
        first, last = begin // w.out, (end - 1) // w.out
        with code.loop(first // h.out, last // h.out + 1) as plane:
            item, top = plane // d.out, plane * h.out
            deep = d.window(plane - item * d.out, plane_pitch, inclusive)
            with code.loop(first.maximum(top), (last + 1).minimum(top + h.out)) as row:
                tall, left = h.window(row - top, row_pitch, inclusive), row * w.out
                source = item * d.size * plane_pitch + deep.offset + tall.offset
                yield OutputRow(
                    begin=(begin - left).maximum(0),
                    end=(end - left).minimum(w.out),
                    source=source,
                    taps=(deep.taps, tall.taps),
                    divisor=deep.divisor * tall.divisor,
                    target=left * self.inner,
                    windows=(deep, tall),
                )

    def _ahead(self) -> Value:
        """From an element to one that is read soon, but not by the same windows.

        They read their planes and rows in turns, which a processor does not see as a stream.
        """
        deep, down, across = ((a.size // a.out).maximum(1) for a in (self.d, self.h, self.w))
        whole = self.code.constant(_AHEAD_BYTES * 8 // bits(self.x.dtype))
        row, share = self.w.size * self.inner, whole // deep
        plane = self.h.size * row
        behind = (deep * plane).maximum(whole)
        below = (down * row).maximum(share)
        beside = (across.minimum(_AHEAD_PIXELS) * self.inner).maximum(share // down)
        is_shallow = (deep > 1) & (plane < whole * 2)
        return is_shallow.where(behind, (row < share).where(below, beside))

    def scratch_arrays(self, count: int) -> tuple[Memory, ...]:
        """Scratch memory, in equal shares."""
        scratch = self.arrays["scratch"]
        size = scratch.size // count
        return tuple(scratch.part(size * i, size) for i in range(count))

    def staged(self, row: OutputRow) -> OutputRow:
        """Folds a row's input rows into scratch memory, for windows that would each do so again."""
        stage = self.scratch_arrays(len(self.reducer.start()))
        with self.code.loop(0, self.w.size * self.inner, 2 * self.lanes) as at:
            for memory, value in zip(stage, self.fold(row, at, 2 * self.lanes), strict=True):
                memory.write(at, value)
        return replace(row, source=self.code.constant(0), taps=(), stage=stage)

    def fold(self, row: OutputRow, at: Value, lanes: int, *across: Taps) -> State:
        """Folds the vectors that start `at` elements into each input row, and `across` from it."""
        first = row.source + at
        levels = [taps for taps in (*row.taps, *across) if taps.most != 1]
        sources = row.stage or (self.x,)

        def fetch(get: Get, position: Value) -> State:
            vectors = tuple(get(memory, position, lanes) for memory in sources)
            if row.stage:
                return vectors
            state, kept = self.reducer.load(*vectors), self.kept(vectors[0], position, get)
            return state if kept is None else tuple(map(kept.where, state, self.reducer.left_out()))

        checked, unchecked = partial(fetch, Memory.read), partial(fetch, Memory.load)
        if not levels:
            return checked(first)
        reach = sum((taps.step * (taps.count - 1) for taps in levels), self.code.constant(lanes))
        easy = sources[0].holds(first, reach)
        unroll = all(taps.most for taps in levels)
        if unroll and not self.reducer.ignores_repeats:
            easy = reduce(and_, (taps.count.equals(taps.most or 0) for taps in levels), easy)

        state = Variable(*self.start(lanes))
        with self.code.either(easy, likely=True) as (then, otherwise):
            with then:
                fold = self._fold_unrolled if unroll else partial(self._fold_looped, lanes)
                state.set(*fold(unchecked, first, levels))
            with otherwise:
                state.set(*self._fold_looped(lanes, checked, first, levels))
        return state.get()

    def kept(self, elements: Value, at: Value, get: Get = Memory.read) -> Value | None:
        """Which of the elements that `get` took from `at` are not left out. None means all."""
        omit, lanes = self.spec.omit, elements.lanes or 1
        if omit is None:
            return None
        numbers, kept = self.mode.number(elements), self.code.constant(1, "bool", lanes)
        if omit.skip_nan:
            kept &= ~numbers.is_nan()
        if omit.nodata is not None:
            kept &= ~numbers.equals(omit.nodata)
        if omit.mask == "element":
            kept &= get(self.arrays["mask"], at, lanes) > 0
        elif omit.mask == "pixel":
            # A vector starts at a pixel if `inner` is a constant, and else stays within one.
            pixels = [lane // (self.spec.inner or lanes) for lane in range(lanes)]
            mask = self.arrays["mask"].read(at.quotient(self.inner), pixels[-1] + 1)
            kept &= mask.take(pixels) > 0
        return kept

    def _fold_unrolled(self, read: Read, at: Value, levels: Sequence[Taps]) -> State:
        """A tap that a clipped window lacks reads its last one again, if repeats do no harm."""
        places = [at]
        for taps in levels:
            numbers: list[Value | int] = [*range(taps.most or 0)]
            if self.reducer.ignores_repeats:
                numbers = [(taps.count - 1).minimum(i) for i in numbers]
            places = [position + taps.step * i for position in places for i in numbers]
        return reduce(self.reducer.step, map(read, places))

    def _fold_looped(self, lanes: int, read: Read, at: Value, levels: Sequence[Taps]) -> State:
        state = Variable(*self.start(lanes))
        with ExitStack() as loops:
            for taps in levels:
                tap = loops.enter_context(self.code.loop(0, taps.count))
                at += tap * taps.step
            state.set(*self.reducer.step(state.get(), read(at)))
        return state.get()

    def start(self, lanes: int) -> State:
        accumulator = self.reducer.accumulator
        return tuple(
            self.code.constant(value, accumulator, lanes) for value in self.reducer.start()
        )

    def between(self, low: Value | int, high: Value, lanes: int) -> Value:
        """A mask of the lanes from `low` up to `high`."""
        dtype = f"int{min(max(bits(self.mode.accumulator), 16), 32)}"
        low, high = (self.code.index(n).maximum(0).minimum(lanes).to(dtype) for n in (low, high))
        lane = self.code.vector(range(lanes), dtype)
        return (lane >= low) & (lane < high)

    def keep(self, mask: Value, state: State) -> State:
        """Empties the lanes outside `mask`."""
        return tuple(map(mask.where, state, self.reducer.start()))

    def finish(self, row: OutputRow, at: Value, state: State, count: Value, live: int) -> None:
        """Writes results `at` elements into the output row. Lanes from `live` on are undefined.

        Spare lanes spill over later results, so a strategy must write in ascending order.
        """
        self.watch(state, self.code.vector([i < live for i in range(state[0].lanes or 0)], "bool"))
        self.y.write(row.target + at, self.reducer.finish(state, count))

    def watch(self, state: State, defined: Value) -> None:
        """Reports it if any defined lane has overflowed."""
        overflowed = self.reducer.overflowed(state)
        if overflowed is not None:
            with self.code.when(overflowed.any(), likely=False):
                self.report(OVERFLOWED, defined.where(overflowed, 0).any())

    def report(self, flag: int, condition: Value) -> None:
        (status,) = self.status.get()
        self.status.set(condition.where(status | flag, status))
