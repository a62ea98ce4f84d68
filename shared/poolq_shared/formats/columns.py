"""A column of Parquet or Arrow as an array. Lists of unlike length are padded with zeros."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.errors import ParameterMismatch, Unsupported
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import NO_METADATA, Metadata

# The rows of each part of a file, and what reads one part.
Parts = tuple[Sequence[int], Callable[[int], Any]]
# A shard with no rows cannot tell how long they are. Any window fits in this.
_LENGTH_OF_NO_ROWS = 2**16


def source_of_column(name: str, kind: Any, parts: Parts) -> Source:
    """It holds one part at a time. Lists come with their lengths."""
    counts, read_part = parts
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            raise Unsupported(
                f"the tensors of the column {name!r} are permuted; save them in C order"
            )
        kind, read_part = _nested(pa.nulls(0, kind)).type, lambda n: _nested(parts[1](n))
    if pa.types.is_null(kind) and not sum(counts):  # pandas takes types from values.
        kind, counts = pa.list_(pa.list_(pa.uint8())), []
    read_part, sizes = functools.lru_cache(maxsize=1)(read_part), list[int]()
    while (kind := _plain(kind)).num_fields == 1 and not pa.types.is_struct(kind):
        sizes.append(getattr(kind, "list_size", -1))
        kind = kind.value_type
    dtype, lengths = _dtype_of(name, kind), np.full(sum(counts), sizes[0]) if sizes else None
    if -1 in sizes or len(sizes) > 1:
        sizes, lengths = _measured(name, sizes, map(read_part, range(len(counts))))
    firsts = [0, *itertools.accumulate(counts)]

    def read(box: Box) -> Array:
        (start, stop), *rest = box
        pieces = [
            _padded(name, read_part(n)[max(start - first, 0) : stop - first], sizes, dtype, rest)
            for n, (first, end) in enumerate(itertools.pairwise(firsts))
            if first < stop and start < end
        ]
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces) if pieces else np.empty(boxes.shape_of(box), dtype)

    metadata = Metadata("NWC") if len(sizes) == 2 else NO_METADATA
    return Source((firsts[-1], *sizes), dtype, read, metadata, lengths=lengths)


def source_of_index(schema: Any, key: str | None, rows: int) -> Source | None:
    """pandas saves an index of evenly spaced numbers as a note, and not as a column."""
    notes = schema.pandas_metadata if key and key not in schema.names else None
    for index in (notes or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] == key:
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == rows:
                column = pa.array(numbers, pa.int64())
                return source_of_column(str(key), column.type, ([rows], [column].__getitem__))
    return None


def _nested(tensors: Any) -> Any:
    """Arrow's own tensors, whose values lie flat, as lists of lists."""
    tensors = tensors.combine_chunks() if isinstance(tensors, pa.ChunkedArray) else tensors
    (outer, *inner), values = tensors.type.shape, tensors.storage.flatten()
    for size in reversed(inner):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    ends = np.cumsum(tensors.is_valid().to_numpy(zero_copy_only=False)) * outer
    return pa.LargeListArray.from_arrays(np.append(0, ends), values)


def _measured(name: str, stated: Sequence[int], parts: Iterable[Any]) -> tuple[list[int], Array]:
    """The longest list at each depth, and the length of each row. Only rows may differ."""
    lengths, seen = [np.zeros(0, int)], [set[int]() for _ in stated[1:]]
    for part in parts:
        outer, *inner = _unnested(part, len(stated))[0]
        lengths.append(outer)
        for sizes, level in zip(seen, inner, strict=True):
            sizes.update(np.unique(level).tolist())
            if len(sizes) > 1:
                raise ParameterMismatch(
                    f"the column {name!r} has inner lists of {min(sizes)} and of {max(sizes)}; "
                    "only a row's outermost list may vary, so drop any batch axis before it"
                )
    rows = np.concatenate(lengths)
    if rows.size and any(
        size < 0 and not sizes for sizes, size in zip(seen, stated[1:], strict=True)
    ):
        raise ParameterMismatch(f"no row of the column {name!r} has a vector, to tell their length")
    widths = [max([*sizes, size, 0]) for sizes, size in zip(seen, stated[1:], strict=True)]
    least = stated[0] if stated[0] > 0 else 1 if rows.size else _LENGTH_OF_NO_ROWS
    return [int(rows.max(initial=least)), *widths], rows


def _plain(kind: Any) -> Any:
    """Without an extension, such as Hugging Face's Array2D, or a dictionary. Dates are text."""
    kind = getattr(kind, "storage_type", kind)
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_decimal(kind):
        return pa.float64() if kind.scale else pa.int64()
    is_text = pa.types.is_string_view(kind) or pa.types.is_date(kind) or pa.types.is_timestamp(kind)
    return pa.large_string() if is_text else kind


def _dtype_of(name: str, kind: Any) -> DType:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return cast(DType, np.dtype(kind.to_pandas_dtype()))
    if "string" in str(kind) or "binary" in str(kind):
        return np.dtype(object)
    raise Unsupported(f"the column {name!r} holds {kind}, and not numbers or text")


def _unnested(column: Any, depth: int) -> tuple[list[Array], Any]:
    """The lengths of its lists, outermost first, and its values. A missing list is empty."""
    levels = []
    for _ in range(depth):
        column = column.cast(_plain(column.type))
        levels.append(pc.list_value_length(column).fill_null(0).to_numpy())
        column = pc.list_flatten(column)
    if column.type == pa.uuid():
        column = pa.array([each and str(each) for each in column.to_pylist()], pa.string())
    if pa.types.is_dictionary(column.type):  # Arrow cannot decode one of string views.
        column = column.cast(pa.dictionary(column.type.index_type, _plain(column.type)))
    return levels, column.cast(_plain(column.type))


def _padded(
    name: str, column: Any, sizes: Sequence[int], dtype: DType, box: Sequence[tuple[int, int]]
) -> Array:
    levels, values = _unnested(column, len(sizes))
    if values.null_count and dtype.kind != "f":
        raise ParameterMismatch(f"the column {name!r} has blanks; fill them")
    flat: Array = values.to_numpy(zero_copy_only=False)
    if not sizes:
        return flat
    (start, stop), *rest = box
    vectors = flat.reshape(levels[0].sum(), *sizes[1:])[(slice(None), *boxes.slices(tuple(rest)))]
    if (levels[0] == sizes[0]).all():
        return vectors.reshape(len(column), sizes[0], *vectors.shape[1:])[:, start:stop]
    out = np.zeros((len(column), stop - start, *vectors.shape[1:]), dtype)
    for row, own in zip(out, np.split(vectors, levels[0].cumsum()), strict=False):
        row[: len(own[start:stop])] = own[start:stop]
    return out
