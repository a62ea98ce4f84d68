"""Arrow's files and streams, as Feather and Hugging Face `datasets` save them."""

from collections.abc import Sequence
from typing import BinaryIO

import pyarrow as pa

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.errors import Unsupported
from poolq_shared.formats import raw
from poolq_shared.formats.columns import source_of_column, source_of_index
from poolq_shared.formats.interface import ReadOptions, Source, choose_key
from poolq_shared.formats.metadata import Metadata


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    descriptor = raw.descriptor_of(file)
    # Its columns are used where they lie.
    data = file if descriptor is None else pa.memory_map(f"/proc/self/fd/{descriptor}")
    is_stream = file.read(1) != b"A"
    file.seek(0)
    table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(data).read_all()
    if index := source_of_index(table.schema, options.key, len(table)):
        return index
    name = choose_key(options.key, table.schema.names)
    column = table[name]
    return source_of_column(name, column.type, (list(map(len, column.chunks)), column.chunk))


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    raise Unsupported(f"poolq only reads {suffix} files; write a table to .parquet")
