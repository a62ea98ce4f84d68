"""TIFF files, through tifffile: stacks, tiled files, BigTIFF, ImageJ's and OME's."""

import json
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats import tiff_metadata, tiff_pages
from poolq_shared.formats.chunking import TIFF_TILE
from poolq_shared.formats.interface import ReadOptions, Source, choose_key, refuse_bfloat16
from poolq_shared.formats.metadata import UNNAMED, AxisScale, Metadata, in_zyx
from poolq_shared.host.cores import usable_cores

# These kinds of file may name others as parts of themselves, which could lie outside `--allow`.
_ONE_FILE: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
# From here on, tags are their vendors' own, and an editor may leave them pointing nowhere.
_PRIVATE_TAGS = 32768
_OME_AXES = re.compile("[TCZ]*YXS?")
_COMPRESSIONS = {"zstd": "zstd", "gzip": "zlib"}
# Offsets have 32 bits. Tags take room too, and noise grows a little when it is compressed.
_MOST_CLASSIC_BYTES = 2**32 - 2**26


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    tiff = tifffile.TiffFile(file, name="input.tif", **_ONE_FILE)
    options.on_close(tiff.close)
    _require_chain(file, tiff)
    names = [each.name for each in tiff.series]
    if not names:
        raise NetworkNotRead("the file is truncated or damaged: it has no page")
    if not all(names) or len(set(names)) < len(names):
        names = [str(number) for number in range(len(names))]
    # A whole-slide image comes with small pictures of its label and its glass.
    is_slide = tiff.is_svs or [each.is_pyramidal for each in tiff.series] == [
        True,
        *[False] * (len(names) - 1),
    ]
    is_plain = len(names) == 1 or (is_slide and options.key is None)
    series = tiff.series[0 if is_plain else names.index(choose_key(options.key, names))]
    _require_stated_pages(tiff)
    source = tiff_pages.open_series(file, series)._replace(
        metadata=tiff_metadata.metadata_of(tiff, series)
    )
    first = series.keyframe
    if first.photometric != tifffile.PHOTOMETRIC.PALETTE or first.colormap is None:
        return source
    colours = tiff_metadata.colours_of(first.colormap)
    if not options.labels:
        return _coloured(source, colours)
    palette = tiff_metadata.palette_of(colours)
    return source._replace(
        metadata=Metadata(source.metadata.layout, source.metadata.scales, palette)
    )


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    refuse_bfloat16(suffix, dtypes[0])
    if len(dtypes) > 1 or len(shape) < 2 or 0 in shape:
        raise Unsupported(
            f"a {suffix} file cannot hold {' and '.join(map(str, dtypes))} of shape {shape}; "
            "write it to .npz"
        )
    dtype, axes = dtypes[0], _axes_of(shape, dtypes[0], metadata)
    if suffix.startswith(".ome") and (
        dtype.name in ("int64", "uint64", "float16") or not _OME_AXES.fullmatch(axes)
    ):
        raise Unsupported(
            f"OME-TIFF cannot hold {dtype} in layout {metadata.layout}; write a plain .tif"
        )


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    """Arrays after the first are the levels of a pyramid."""
    array, *levels = arrays
    axes, is_ome = _axes_of(array.shape, array.dtype, metadata), suffix.startswith(".ome")
    fields = {} if UNNAMED in axes or not metadata.layout else {"axes": axes}
    if is_ome:
        fields |= tiff_metadata.ome_fields(axes, metadata)
    page: dict[str, Any] = {"photometric": "minisblack"}
    if axes.endswith("YXS"):
        page["planarconfig"] = "contig"
        if array.shape[-1] in (3, 4):
            page["photometric"] = "rgb"
    elif metadata.palette and array.dtype.name in ("uint8", "uint16"):
        colormap = tiff_metadata.colormap_of(metadata.palette, 256**array.itemsize)
        page = {"photometric": "palette", "colormap": colormap}
    codec, level = options.compression or ("none", 0)
    if codec != "none":
        page |= {"compression": _COMPRESSIONS[codec], "compressionargs": {"level": level}}
    if levels:
        page |= {"tile": (TIFF_TILE, TIFF_TILE), "maxworkers": usable_cores(), "buffersize": 2**25}
    is_big = bool(levels) or array.nbytes > _MOST_CLASSIC_BYTES
    try:
        with tifffile.TiffWriter(path, bigtiff=is_big, ome=is_ome) as writer:
            writer.write(array, metadata=fields, subifds=len(levels) or None, **page)
            for smaller in levels:
                writer.write(smaller, subfiletype=tifffile.FILETYPE.REDUCEDIMAGE, **page)
    except OSError as error:
        if error.errno is None:  # NumPy tells only how much it wrote. One more write tells why.
            with path.open("ab") as file:
                file.write(bytes(2**16))
        raise


def _axes_of(shape: Shape, dtype: DType, metadata: Metadata) -> str:
    """In tifffile's letters, where S is channels that lie together in each pixel."""
    axes = in_zyx(metadata.layout, len(shape))
    if axes.endswith("YXC") and "S" not in axes and shape[-1] > 1 and dtype.kind != "b":
        return f"{axes[:-1]}S"
    return axes


def _coloured(numbers: Source, colours: Array) -> Source:
    layout, scales = numbers.metadata.layout, numbers.metadata.scales
    letter = "S" if layout and "C" in layout else "C"
    own = AxisScale("c", "channel") if letter == "C" else AxisScale()
    return Source(
        (*numbers.shape, 3),
        colours.dtype,
        lambda box: np.take(colours[:, slice(*box[-1])], numbers.read(box[:-1]), axis=0),
        Metadata(layout and layout + letter, scales and (*scales, own)),
        numbers.chunks and (*numbers.chunks, 3),
    )


def _require_chain(file: BinaryIO, tiff: Any) -> None:
    """tifffile only logs a page or a tag beyond the file's end, and goes on without it."""
    kind, count = tiff.tiff, len(tiff.pages)
    if not count:
        return
    file.seek(tiff.pages.next_page_offset)
    if (link := file.read(kind.offsetsize)) != bytes(kind.offsetsize):
        following = struct.unpack(kind.offsetformat, link.ljust(kind.offsetsize, b"\xff"))[0]
        raise NetworkNotRead(
            f"the file is truncated or damaged: page {count} leads to byte {following:,}, "
            "where there is no further page"
        )
    for page in (tiff.pages.first, tiff.pages[count - 1].aspage()):
        file.seek(page.offset)
        (tags,) = struct.unpack(kind.tagnoformat, file.read(kind.tagnosize))
        for code, dtype in (
            struct.unpack_from(kind.tagformat1, file.read(kind.tagsize)) for _ in range(tags)
        ):
            if (
                code not in page.tags
                and dtype in tifffile.TIFF.DATA_FORMATS
                and code < _PRIVATE_TAGS
            ):
                raise NetworkNotRead(
                    f"the file is truncated or damaged: tag {code} lies outside it"
                )


def _require_stated_pages(tiff: Any) -> None:
    """Where pages are fewer than a description states, tifffile sets the description aside."""
    page, stated = tiff.pages.first, 0
    if tiff.is_imagej:
        stated = (tiff.imagej_metadata or {}).get("images", 1) * page.imagelength * page.imagewidth
    elif (page.shaped_description or "").startswith("{"):
        shape = tuple(json.loads(page.shaped_description).get("shape", ()))
        stated = math.prod(shape) if shape[-len(page.shape) :] == page.shape else 0
    if stated > (present := sum(series.size for series in tiff.series)):
        raise NetworkNotRead(
            f"the file is truncated: it states {stated:,} samples, and has {present:,}"
        )
