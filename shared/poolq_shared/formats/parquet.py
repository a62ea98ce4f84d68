"""Parquet: a column is read as an array, and a stack is written as a table."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.errors import Unsupported
from poolq_shared.formats.columns import source_of_column, source_of_index
from poolq_shared.formats.interface import ReadOptions, Source, choose_key
from poolq_shared.formats.metadata import Metadata

EMBEDDING = "embedding"
_WHOLE = re.compile("0|-?[1-9][0-9]{0,17}")


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    table = pq.ParquetFile(file)
    if index := source_of_index(table.schema_arrow, options.key, table.metadata.num_rows):
        return index
    name = choose_key(options.key, table.schema_arrow.names)
    counts = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
    return source_of_column(
        name,
        table.schema_arrow.field(name).type,
        (counts, lambda n: table.read_row_group(n, [name], use_threads=False)[name]),
    )


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    raise Unsupported(
        f"a {suffix} file is a table of rows; add stack (--stack) or concat (--concat)"
    )


def check_rows(shape: Shape, dtype: DType) -> None:
    if dtype.kind == "V":
        raise Unsupported("Parquet has no bfloat16; leave dtype out, or write .safetensors")
    if 0 in shape:
        raise Unsupported("a table cannot hold rows of no numbers")


def write_table(
    path: Path,
    matrix: Source,
    step: int,
    id_type: type,
    labels: Iterator[tuple[Any, int]],
    columns: Mapping[str, Sequence[Any]],
) -> None:
    """Writes `step` rows at a time. Each has an id, and the number of its entry in `columns`."""
    own, (count, width) = (
        pa.table({name: _column(each) for name, each in columns.items()}),
        matrix.shape,
    )
    vector = pa.list_(pa.from_numpy_dtype(matrix.dtype), width)
    schema = pa.schema(
        [("id", pa.int64() if id_type is int else pa.string()), (EMBEDDING, vector), *own.schema]
    )
    # Vectors neither repeat nor compress, and trying takes longer than writing them.
    others = [name for name in schema.names if name != EMBEDDING]
    with pq.ParquetWriter(
        path,
        schema,
        use_dictionary=others,
        write_statistics=others,
        compression=dict.fromkeys(others, "snappy"),
    ) as writer:
        for start in range(0, count, step):
            block = matrix.read(((start, min(start + step, count)), (0, width)))
            ids, inputs = zip(*itertools.islice(labels, len(block)), strict=True)
            vectors = pa.FixedSizeListArray.from_arrays(block.reshape(-1), width)
            arrays = [
                pa.array(map(id_type, ids), schema[0].type),
                vectors,
                *own.take(list(inputs)).columns,
            ]
            writer.write_table(pa.table(arrays, schema=schema))


def _column(cells: Sequence[Any]) -> Any:
    """Text is taken for numbers only if nothing is lost, as it would be of 007 or 1.10."""
    filled = [cell for cell in cells if cell is not None]
    for kind, fits in (int, _WHOLE.fullmatch), (float, _is_exact_float):
        if filled and all(isinstance(cell, str) and fits(cell) for cell in filled):
            return pa.array([cell and kind(cell) for cell in cells])
    try:
        column = pa.array(cells)
        pq.ParquetWriter(pa.MockOutputStream(), pa.schema([("", column.type)])).close()
    except (
        pa.ArrowException,
        OverflowError,
    ):  # They are of several kinds, or hold an empty object.
        return pa.array([c if c is None or isinstance(c, str) else json.dumps(c) for c in cells])
    return column


def _is_exact_float(text: str) -> bool:
    is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?", text)
    return bool(is_number) and repr(float(text)) in (text, f"{text}.0")
