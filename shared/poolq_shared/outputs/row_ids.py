"""The ids of a stack's rows: numbers or text from a file, or else made of its name."""

import zlib
from collections.abc import Sequence

import msgspec
import numpy as np

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import OutOfBounds, ParameterMismatch
from poolq_shared.limits import MAX_IDS_BYTES

Id = int | str
_decode = msgspec.msgpack.Decoder(list[Id]).decode


def packed(ids: Array, count: int, shape: Shape, parts: Array | None = None) -> bytes:
    """`count` rows come of an input of this `shape`. With `parts`, each id stands for so many."""
    count = count if parts is None else len(parts)
    if ids.size != count or (count and sum(size != 1 for size in ids.shape) > 1):
        rows = (
            "one row; give one id, or for a row from each along its first axis, use concat "
            "(--concat)"
            if count == 1
            else f"{count} rows; give one id for each"
        )
        raise ParameterMismatch(
            f"ids of shape {ids.shape} do not fit an input of shape {shape}, which gives {rows}"
        )
    values = [
        each.decode(errors="backslashreplace") if isinstance(each, bytes) else each
        for each in ids.reshape(-1).tolist()
    ]
    if not set(map(type, values)) <= {int, str}:
        raise ParameterMismatch(
            f"ids must be integers or text, but these of shape {ids.shape}, for an input of shape "
            f"{shape}, are {ids.dtype}"
        )
    if ids.dtype == np.uint64 and ids.max(initial=0) >= 2**63:  # A table has int64.
        values = list(map(str, values))
    if parts is not None:
        values = [f"{id}#{n}" for id, many in zip(values, parts, strict=True) for n in range(many)]
    if len(data := zlib.compress(msgspec.msgpack.encode(values), 1)) > MAX_IDS_BYTES:
        raise OutOfBounds(
            f"its {count:,} ids take over {MAX_IDS_BYTES:,} bytes compressed; split it"
        )
    return data


def ids_of(name: bytes, count: int | None, ids: bytes) -> Sequence[Id]:
    """`count` is None for an input that is one row."""
    if ids:
        return _decode(zlib.decompress(ids))
    text = name.decode(errors="surrogateescape")
    return [text] if count is None else [f"{text}#{number}" for number in range(count)]


def as_lines(ids: Sequence[bytes]) -> bytes:
    if b"\n" in (joined := b"".join(ids)) or b"\r" in joined:
        ids = [id.replace(b"\n", b"\\n").replace(b"\r", b"\\r") for id in ids]
    return b"\n".join([*ids, b""])


def as_text(name: bytes | str) -> str:
    """With any bytes that are no UTF-8 spelt out."""
    data = name.encode(errors="surrogateescape") if isinstance(name, str) else name
    return data.decode(errors="backslashreplace")
