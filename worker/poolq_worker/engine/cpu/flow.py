"""`Code` and `Variable`: the loops and branches of a kernel that is being emitted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from llvmlite import ir

from poolq_worker.engine.cpu.numba_internals import alloca_once
from poolq_worker.engine.cpu.values import Emitter, State, Value, joined


class Code(Emitter):
    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`."""
        counter = Variable(self.index(start))
        with self.as_long_as(lambda: counter.get()[0] < stop):
            (i,) = counter.get()
            yield i
            counter.set(i + step)

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition()`."""
        builder = self.builder
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().ir, body, done)
        builder.position_at_end(body)
        yield
        builder.branch(test).set_metadata("llvm.loop", self._as_written())
        builder.position_at_end(done)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        """`with code.when(condition):`"""
        return self.builder.if_then(condition.ir, likely)

    def either(self, condition: Value, likely: bool | None = None) -> Any:
        """`with code.either(condition) as (then, otherwise):`, and a `with` for each inside."""
        return self.builder.if_else(condition.ir, likely)

    def _as_written(self) -> Any:
        """Stops LLVM from unrolling or vectorising a loop, which only lengthens the compile."""
        module = self.builder.module
        hints = [
            module.add_metadata(["llvm.loop.unroll.disable"]),
            module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]),
        ]
        # A loop's metadata must start with itself. The name keeps llvmlite from sharing it.
        node = module.add_metadata([f"loop {len(module.metadata)}"])
        node.operands = (node, *hints)
        return node


class Variable:
    """Values that loops and branches change. LLVM keeps them in registers.

    It would carry a vector of, say, 24 lanes from block to block as 24 numbers. So such a vector is
    kept in pieces whose length is a power of two.
    """

    def __init__(self, *initial: Value) -> None:
        self._builder = initial[0].code.builder
        self._slots = [
            [
                replace(piece, ir=alloca_once(self._builder, piece.ir.type))
                for piece in _pieces(value)
            ]
            for value in initial
        ]
        self.set(*initial)

    def get(self) -> State:
        return tuple(
            joined([replace(slot, ir=self._builder.load(slot.ir)) for slot in slots])
            for slots in self._slots
        )

    def set(self, *values: Value) -> None:
        for value, slots in zip(values, self._slots, strict=True):
            for piece, slot in zip(_pieces(value), slots, strict=True):
                self._builder.store(piece.ir, slot.ir)


def _pieces(value: Value) -> list[Value]:
    lanes = value.lanes or 1
    size = lanes & -lanes
    return (
        [value]
        if size == lanes
        else [value.take(range(at, at + size)) for at in range(0, lanes, size)]
    )
