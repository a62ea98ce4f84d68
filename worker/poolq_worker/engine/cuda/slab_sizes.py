"""The tiles that a block of kernels/slabs.cu could make, and what each would cost."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis
from poolq_worker.engine.cuda.recipe import Hardware
from poolq_worker.engine.cuda.reducers import sliding_reducer
from poolq_worker.engine.cuda.sizes import WARP, divide_up

# Of a processor. They are in several blocks, so that some load while others compute.
THREADS = 1024
_RESIDENTS = (4, 2)
# The shared memory that the driver keeps for each block.
RESERVED_BYTES = 2**10
# The bytes of states that a thread slides along, in its registers.
_LINE_BYTES = 384
# Small planes share a block until they fill this much shared memory.
_ITEMS_BYTES = 32 * 2**10
# Memory moves in sectors, so a block takes at least this much of a pixel.
_SECTOR_BYTES = 32
# Each separate stretch that a block reads costs as much as this many more bytes.
_STRETCH_BYTES = 128
# Shared memory is taken from the cache that holds loads in flight. This much of it for each
# thread multiplies the cost by e.
_CROWDING_BYTES = 200
# The loads that a thread should have in flight, and how few of them double the cost.
_FLIGHT, _FEW_IN_FLIGHT = 16, 10
# The cost of having fewer, larger blocks on a processor.
_LARGE_BLOCK_COST = 1.3
_RUNS = (1, 2, 4, 8, 12, 16, 24, 32)


class Slab(NamedTuple):
    """A block's windows."""

    items: int
    d: int
    h: int
    w: int
    channels: int
    run: int  # The windows of a row that one thread makes.
    problem: Problem
    state_bytes: int
    spans: tuple[int, ...]  # What it reads of each axis.
    is_direct: bool  # Whether the pass across stores its own results.

    @property
    def counts(self) -> list[int]:
        """The tiles along each of the five axes."""
        return list(map(divide_up, self.problem.out_shape, self[:5]))

    @property
    def loaders(self) -> int:
        """The tasks of the first pass."""
        return self.items * self.spans[1] * self.spans[2] * self.channels

    @property
    def lines(self) -> int:
        return self.items * self.d * self.spans[1]

    @property
    def wide_pitch(self) -> int:
        return _pitch(self.spans[2], self.channels)

    @property
    def narrow_pitch(self) -> int:
        return 0 if self.is_direct else _pitch(self.w, self.channels)

    @property
    def shared_bytes(self) -> int:
        return self.lines * (self.wide_pitch + self.narrow_pitch) * self.state_bytes

    def block(self, target: Hardware) -> int:
        """Its threads, or 0 if a processor has too little room for it."""
        room = target.shared_bytes // (self.shared_bytes + RESERVED_BYTES)
        return next((THREADS // resident for resident in _RESIDENTS if resident <= room), 0)

    def batch(self, block: int) -> int:
        """The tasks of the first pass that a thread loads together."""
        return max(1, min(self.loaders // block, _FLIGHT // self.spans[0]))

    def cost(self, target: Hardware) -> float:
        """Only ranks the tiles of one problem. Its form was fitted to timings on an H100."""
        block, count = self.block(target), math.prod(self.counts)
        usual = THREADS // _RESIDENTS[0]
        cost = self._instructions(block) * (count + target.processors * usual / block)
        cost *= self._read() * count * (1 + _FEW_IN_FLIGHT / self._in_flight(block))
        cost *= math.exp(self.shared_bytes / block / _CROWDING_BYTES)
        return cost if block == usual else cost * _LARGE_BLOCK_COST

    def _in_flight(self, block: int) -> float:
        batches, rest = divmod(self.loaders, block * self.batch(block))
        return self.loaders * self.spans[0] / block / (batches + divide_up(rest, block))

    def _instructions(self, block: int) -> float:
        """About those of a block, with some of those that idle threads miss."""
        _, h, w = self.problem.axes
        columns, across = self.w * self.channels, _span(w, self.run)
        # A warp that spans several runs of a line may find them all in a few banks.
        step = self.run * w.stride * self.channels
        clashes = max(0, math.gcd(step, WARP) / (self.lines * self.channels) - 1)
        passes = [
            (self.loaders, 40 + 8 * self.spans[0] + 4 * self.d),
            (
                self.lines * columns // self.run,
                20 + (3 + 4 * clashes) * across + (4 + 4 * self.is_direct) * self.run,
            ),
        ]
        if not self.is_direct:
            planes = self.d if h == Axis() else 1
            tasks = self.items * self.d // planes * columns
            passes.append((tasks, 30 + planes * (3 * self.spans[1] + 6 * self.h)))
        busy = sum(work * (tasks + divide_up(tasks, block) * block) for tasks, work in passes)
        return busy / 2 + 100 * block

    def _read(self) -> float:
        """About the bytes that a block reads."""
        problem = self.problem
        d, h, w = (min(span, a.size) for span, a in zip(self.spans, problem.axes, strict=True))
        stretches = w if self.channels < problem.inner else self.w < problem.axes[2].out
        row = w * self.channels * problem.dtype.itemsize + stretches * _STRETCH_BYTES
        return self.items * d * h * row


def slabs_of(problem: Problem, target: Hardware) -> Iterator[Slab]:
    """Those that fit the registers and shared memory."""
    (d, h, w), inner = problem.axes, problem.inner
    size = sliding_reducer(problem).state_bytes
    sector = _SECTOR_BYTES // problem.dtype.itemsize
    widths = {min(inner, sector * n) for n in (1, 2, 4, 16)} if inner % sector == 0 else set()
    widths = widths or {_even(inner, sector * n) for n in (2, 4, 16)}

    def runs(axis: Axis) -> set[int]:
        even = {_even(axis.out, run) for run in _RUNS}
        return {run for run in even if _span(axis, run) * size <= _LINE_BYTES}

    for deep, tall, run, channels in product(runs(d), runs(h), runs(w), widths):
        is_direct = h == Axis() and channels * problem.out_dtype.itemsize % _SECTOR_BYTES == 0
        for share in {_even(divide_up(w.out, run), 2**n) for n in range(7)}:
            spans = tuple(map(_span, problem.axes, (deep, tall, share * run)))
            slab = Slab(1, deep, tall, share * run, channels, run, problem, size, spans, is_direct)
            if slab.block(target):
                room = _ITEMS_BYTES // slab.shared_bytes if slab.w >= w.out else 1
                most = max(1, min(room, problem.outer))
                several = (slab._replace(items=n) for n in {most, most // 2} if n)
                yield from (each for each in several if each.block(target))


def _span(axis: Axis, windows: int) -> int:
    return (windows - 1) * axis.stride + axis.kernel


def _even(size: int, part: int) -> int:
    return divide_up(size, divide_up(size, part))


def _pitch(pixels: int, channels: int) -> int:
    """Of a line in shared memory. Neighbouring lines use other banks."""
    if channels.bit_count() == 1:
        return (pixels | (channels < WARP)) * channels
    return pixels * channels + (channels - pixels * channels) % WARP
