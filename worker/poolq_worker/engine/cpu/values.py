"""`Value`: a number or a vector in a kernel that is being emitted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from poolq_shared.arrays.dtypes import DTYPES
from poolq_worker.engine.cpu.numba_internals import get_or_insert_function

_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}


def bits(dtype: str) -> int:
    return 1 if dtype == "bool" else 8 * DTYPES[dtype].itemsize


def llvm_type(dtype: str, lanes: int | None = None) -> Any:
    element = _FLOATS[dtype] if dtype in _FLOATS else ir.IntType(bits(dtype))
    return element if lanes is None else ir.VectorType(element, lanes)


class Emitter:
    """Where instructions go, what their processor can do, and constants."""

    def __init__(self, builder: Any, triple: str, features: str) -> None:
        flags = features.split(",")
        self.builder = builder
        self.is_arm = triple.startswith(("aarch64", "arm64"))
        self.is_x86 = triple.startswith("x86_64")
        # Elsewhere LLVM would call conversion routines that numba does not link.
        self.converts_float16 = self.is_arm or {"+f16c", "+avx"}.issubset(flags)
        # Two 16-byte registers do the work of one where there are no wider ones.
        self.vector_bits = 512 if "+avx512bw" in flags else 256
        # The registers in a cache line. A loop's own instructions outweigh the work on fewer.
        self.per_line = 512 // self.vector_bits

    def constant(self, number: float, dtype: str = "int64", lanes: int | None = None) -> Value:
        if lanes is not None:
            return self.vector([number] * lanes, dtype)
        exact = float(number) if "float" in dtype else int(number)
        return Value(self, llvm_type(dtype)(exact), dtype)

    def vector(self, numbers: Sequence[float], dtype: str) -> Value:
        elements = [self.constant(number, dtype).ir for number in numbers]
        return Value(self, ir.Constant(llvm_type(dtype, len(numbers)), elements), dtype)

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)


@dataclass(frozen=True, eq=False)
class Value:
    """Integers wrap. The right operand may be a Python number; a scalar spreads to a vector."""

    code: Emitter
    ir: Any
    dtype: str

    @property
    def lanes(self) -> int | None:
        return getattr(self.ir.type, "count", None)

    def like(self, other: Value | float) -> Value:
        """`other` with as many lanes as this value, and its type if it had none."""
        if not isinstance(other, Value):
            return self.code.constant(other, self.dtype, self.lanes)
        if other.lanes is not None or self.lanes is None:
            return other
        nothing = ir.Constant(llvm_type(other.dtype, 1), ir.Undefined)
        one = self.code.builder.insert_element(nothing, other.ir, ir.IntType(32)(0))
        return Value(self.code, one, other.dtype).take([0] * self.lanes)

    def take(self, lanes: Sequence[int | None], more: Value | None = None) -> Value:
        """The given lanes of this vector followed by `more`. None leaves a lane undefined."""
        index, second = ir.IntType(32), (more or self).ir
        picks = [index(ir.Undefined if lane is None else lane) for lane in lanes]
        order = ir.VectorType(index, len(picks))
        # llvmlite's constructor refuses undefined lanes, which LLVM allows.
        taken = self.code.builder.shuffle_vector(self.ir, second, order([0] * len(picks)))
        taken.operands = (self.ir, second, order(picks))
        return self._same(taken)

    def to(self, dtype: str) -> Value:
        """The same number in another type."""
        grows = bits(dtype) > bits(self.dtype)
        if dtype == self.dtype or (
            bits(dtype) == bits(self.dtype) and "int" in dtype and self._int
        ):
            return Value(self.code, self.ir, dtype)
        if dtype in _FLOATS:
            name = self._pick("fpext" if grows else "fptrunc", "sitofp", "uitofp")
        else:
            name = self._pick("fptosi", *(("sext", "zext") if grows else ("trunc", "trunc")))
        converted = getattr(self.code.builder, name)(self.ir, llvm_type(dtype, self.lanes))
        return Value(self.code, converted, dtype)

    def view(self, dtype: str) -> Value:
        """The same bits as another type."""
        cast = self.code.builder.bitcast(self.ir, llvm_type(dtype, self.lanes))
        return Value(self.code, cast, dtype)

    def where(self, yes: Value, no: Value | float) -> Value:
        return yes._same(self.code.builder.select(self.ir, yes.ir, yes.like(no).ir))

    def any(self) -> Value:
        whole = ir.IntType(self.lanes)
        mask = self.code.builder.bitcast(self.ir, whole)
        return self._same(self.code.builder.icmp_unsigned("!=", mask, whole(0)))

    def maximum(self, other: Value | float) -> Value:
        """The greater, or NaN if either is."""
        if self.dtype in _FLOATS and self.code.is_arm:
            return self._call("maximum", self.like(other))
        greater = (self > other).where(self, other)
        # x86's instruction gives its second operand if either is NaN, which leaves one to check.
        return greater if self._int else self.is_nan().where(self.like(math.nan), greater)

    def minimum(self, other: Value | float) -> Value:
        """The lesser, or NaN if either is."""
        lesser = (self < other).where(self, other)
        return lesser if self._int else self.is_nan().where(self.like(math.nan), lesser)

    def rint(self) -> Value:
        return self._call("rint")

    def sqrt(self) -> Value:
        return self._call("sqrt")

    def times_plus(self, factor: Value, term: Value | float) -> Value:
        """Fused where the processor can."""
        return self._call("fmuladd", factor, self.like(term))

    def quotient(self, other: Value | int) -> Value:
        """Rounds toward zero."""
        return self._apply("sdiv", other)

    def equals(self, other: Value | float) -> Value:
        return self._compare("==", other)

    def scalar(self) -> Value:
        """The first lane."""
        return self._same(self.code.builder.extract_element(self.ir, ir.IntType(32)(0)))

    def is_nan(self) -> Value:
        return Value(self.code, self.code.builder.fcmp_unordered("uno", self.ir, self.ir), "bool")

    def is_finite(self) -> Value:
        return abs(self) < math.inf

    def __abs__(self) -> Value:
        return self._call("fabs")

    def __add__(self, other: Value | float) -> Value:
        return self._apply(self._pick("fadd", "add", "add"), other)

    def __sub__(self, other: Value | float) -> Value:
        return self._apply(self._pick("fsub", "sub", "sub"), other)

    def __mul__(self, other: Value | float) -> Value:
        return self._apply(self._pick("fmul", "mul", "mul"), other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("fdiv", other)

    def __floordiv__(self, other: Value | int) -> Value:
        """For operands that are not negative."""
        return self._apply("udiv", other)

    def __and__(self, other: Value | int) -> Value:
        return self._apply("and_", other)

    def __or__(self, other: Value | int) -> Value:
        return self._apply("or_", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._apply("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: int) -> Value:
        return self._apply("shl", other)

    def __rshift__(self, other: int) -> Value:
        return self._apply("ashr" if self.dtype.startswith("int") else "lshr", other)

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def __le__(self, other: Value | float) -> Value:
        return self._compare("<=", other)

    def __ge__(self, other: Value | float) -> Value:
        return self._compare(">=", other)

    @property
    def _int(self) -> bool:
        return self.dtype not in _FLOATS

    def _same(self, result: Any) -> Value:
        return Value(self.code, result, self.dtype)

    def _pick(self, floating: str, signed: str, unsigned: str) -> str:
        if not self._int:
            return floating
        return signed if self.dtype.startswith("int") else unsigned

    def _apply(self, name: str, other: Value | float) -> Value:
        other = self.like(other)
        return self._same(getattr(self.code.builder, name)(other.like(self).ir, other.ir))

    def _compare(self, relation: str, other: Value | float) -> Value:
        name = self._pick("fcmp_ordered", "icmp_signed", "icmp_unsigned")
        other = self.like(other)
        result = getattr(self.code.builder, name)(relation, other.like(self).ir, other.ir)
        return Value(self.code, result, "bool")

    def _call(self, intrinsic: str, *others: Value) -> Value:
        """Calls one of LLVM's intrinsics on vectors of floats."""
        operands = [value.ir for value in (self, *others)]
        signature = ir.FunctionType(self.ir.type, [self.ir.type] * len(operands))
        name = f"llvm.{intrinsic}.v{self.lanes}f{bits(self.dtype)}"
        function = get_or_insert_function(self.code.builder.module, signature, name)
        return self._same(self.code.builder.call(function, operands))


State = tuple[Value, ...]


def joined(pieces: Sequence[Value]) -> Value:
    """The lanes of equally long vectors, one after the other."""
    whole, size = pieces[0], pieces[0].lanes or 1
    for count, piece in enumerate(pieces[1:], 1):
        wide = piece.take([*range(size), *[None] * (size * (count - 1))])
        whole = whole.take(range(size * (count + 1)), wide)
    return whole
