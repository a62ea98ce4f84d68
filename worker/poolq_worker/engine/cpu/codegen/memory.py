"""`Memory`: an array that kernels read and write in whole vectors.

No loop has a scalar tail. A vector runs on past the end of its row, and those lanes are ignored
or written again later. Only at the ends of the array do `read` and `write` go lane by lane.
"""

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from poolq_worker.engine.cpu.flow import Code, Variable
from poolq_worker.engine.cpu.numba_internals import alloca_once, get_or_insert_function
from poolq_worker.engine.cpu.values import Value, bits, llvm_type

_LINE_BYTES = 64
# LLVM's arguments for a read of data into the first-level cache.
_PREFETCH_KIND = (0, 3, 1)


@dataclass(frozen=True)
class Memory:
    code: Code
    pointer: Any
    dtype: str
    size: Value
    ahead: Value | None = None  # Each vector that is loaded asks for the one so many elements on.

    def part(self, start: Value, size: Value) -> "Memory":
        return Memory(self.code, self._address(start), self.dtype, size)

    def aligned(self) -> "Memory":
        """From its first cache line on, and shorter by one line."""
        size = bits(self.dtype) // 8
        address = Value(
            self.code, self.code.builder.ptrtoint(self.pointer, llvm_type("int64")), "int64"
        )
        return self.part((address * -1 & _LINE_BYTES - 1) // size, self.size - _LINE_BYTES // size)

    def load(self, at: Value | int, lanes: int | None = None) -> Value:
        """Unchecked: every lane must lie in the array."""
        if lanes and self.ahead is not None:
            self.prefetch(self.ahead + at, lanes)
        loaded = self.code.builder.load(self._address(at, lanes), align=bits(self.dtype) // 8)
        return Value(self.code, loaded, self.dtype)

    def store(self, at: Value | int, value: Value) -> None:
        """Unchecked: every lane must lie in the array."""
        address = self._address(at, value.lanes)
        self.code.builder.store(value.ir, address, align=bits(self.dtype) // 8)

    def prefetch(self, at: Value, lanes: int) -> None:
        """Asks for a vector, in the array or not."""
        builder, word = self.code.builder, llvm_type("int32")
        for lane in range(0, lanes, _LINE_BYTES * 8 // bits(self.dtype)):
            address = builder.bitcast(self._address(at + lane), llvm_type("uint8").as_pointer())
            signature = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
            function = get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
            builder.call(function, [address, *map(word, _PREFETCH_KIND)])

    def holds(self, first: Value, count: Value | int) -> Value:
        """Whether `count` elements from `first` on lie in it. In a loop it is one comparison."""
        return first.to("uint64") < (self.size + 1 - count).maximum(0).to("uint64")

    def read(self, at: Value, lanes: int) -> Value:
        """Lanes outside the array hold any value."""
        code, spare = self.code, stack_array(self.code, self.dtype, lanes)
        if self.ahead is not None:
            self.prefetch(self.ahead + at, lanes)
        source = Variable(Value(code, self._address(at), self.dtype))
        with code.when(~self.holds(at, lanes), likely=False):
            spare.store(0, code.constant(0, self.dtype, lanes))
            with code.loop(at.maximum(0), (at + lanes).minimum(self.size)) as i:
                spare.store(i - at, self.load(i))
            source.set(Value(code, spare._address(0), self.dtype))
        return replace(spare, pointer=source.get()[0].ir).load(0, lanes)

    def write(self, at: Value, value: Value) -> None:
        """Lanes past the end of the array are dropped."""
        lanes = value.lanes or 1
        with self.code.either(at <= self.size - lanes, likely=True) as (then, otherwise):
            with then:
                self.store(at, value)
            with otherwise:
                spare = stack_array(self.code, self.dtype, lanes)
                spare.store(0, value)
                with self.code.loop(at, self.size) as i:
                    self.store(i, spare.load(i - at))

    def clear(self, lanes: int) -> None:
        with self.code.loop(0, self.size, lanes) as at:
            self.write(at, self.code.constant(0, self.dtype, lanes))

    def _address(self, at: Value | int, lanes: int | None = None) -> Any:
        builder = self.code.builder
        elements = builder.bitcast(self.pointer, llvm_type(self.dtype).as_pointer())
        element = builder.gep(elements, [self.code.index(at).ir])
        return builder.bitcast(element, llvm_type(self.dtype, lanes).as_pointer())


def stack_array(code: Code, dtype: str, size: int) -> Memory:
    return Memory(
        code, alloca_once(code.builder, llvm_type(dtype), size=size), dtype, code.constant(size)
    )
