"""TIFF files, through tifffile: stacks, tiled files, BigTIFF, ImageJ's and OME's."""

import json
import math
import re
import struct
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import tifffile

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats import tiff_colours, tiff_imagej, tiff_metadata, tiff_pages
from poolq_shared.formats.chunking import TIFF_TILE
from poolq_shared.formats.interface import ReadOptions, Source, choose_key, refuse_bfloat16
from poolq_shared.formats.metadata import Kind, Metadata
from poolq_shared.formats.views import upright
from poolq_shared.host.cores import usable_cores

# These kinds of file may name others as parts of themselves, which could lie outside `--allow`.
_ONE_FILE: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
# From here on, tags are their vendors' own, and an editor may leave them pointing nowhere.
_PRIVATE_TAGS = 32768
_OME_AXES = re.compile("[TCZ]*(YXS?|SYX)")
_COMPRESSIONS = {"zstd": "zstd", "gzip": "zlib"}
# Offsets have 32 bits. Tags take room too, and noise grows a little when it is compressed.
_MOST_CLASSIC_BYTES = 2**32 - 2**26


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    tiff = _open(file, options)
    _require_chain(file, tiff)
    if not tiff.series:
        raise NetworkNotRead("the file is truncated or damaged: it has no page")
    _require_stated_pages(tiff)
    if options.key is None and _is_page_by_page(tiff):
        tiff = _open(file, options, is_shaped=False, is_imagej=False)
    series = _chosen(tiff, options.key)
    page = series.keyframe
    source, axes = tiff_metadata.described(tiff_pages.open_series(file, series), tiff, series)
    source = tiff_colours.as_seen(source, axes, series, options)
    if "YX" not in axes or options.is_literal:
        return source
    plane = page.imagelength, page.imagewidth
    for each in tiff.series if options.key is None else ():
        if each.keyframe.is_mask and each is not series and each.shape == plane:
            source = tiff_colours.with_mask(source, axes, tiff_pages.open_series(file, each))
    # GDAL pays no heed to an orientation.
    orientation = None if source.metadata.geo else page.tags.valueof("Orientation")
    return upright(source, orientation, axes.index("YX"))


def _open(file: BinaryIO, options: ReadOptions, **kinds: Any) -> Any:
    file.seek(0)
    tiff = tifffile.TiffFile(file, name="input.tif", **_ONE_FILE, **kinds)
    options.on_close(tiff.close)
    return tiff


def _is_page_by_page(tiff: Any) -> bool:
    """Each call that appends a page describes it as an array of its own."""
    first = tiff.series[0]
    if first.kind == "imagej":
        return len(first) == 1 < len(tiff.pages) and first.size == first.keyframe.size
    alike = (
        each.size == first.keyframe.size and each.shape == first.shape and each.dtype == first.dtype
        for each in tiff.series
    )
    return first.kind == "shaped" and len(tiff.series) > 1 and all(alike)


def _chosen(tiff: Any, key: str | None) -> Any:
    """With no key, masks and thumbnails do not count, nor a slide's pictures of its label."""
    found = tiff.series
    names = [each.name for each in found]
    if not all(names) or len(set(names)) < len(names):
        names = [str(number) for number in range(len(names))]
    images = [each for each in found if not (each.keyframe.is_mask or each.keyframe.is_reduced)]
    is_slide = tiff.is_svs or [each for each in found if each.is_pyramidal] == found[:1]
    if len(found) == 1 or (key is None and is_slide):
        return found[0]
    return (
        images[0]
        if key is None and len(images) == 1
        else found[names.index(choose_key(key, names))]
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


def keeps(dtype: DType, shape: Shape, metadata: Metadata) -> Collection[Kind]:
    return set(Kind)


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    """Arrays after the first are the levels of a pyramid."""
    array, *levels = arrays
    axes, is_ome = _axes_of(array.shape, array.dtype, metadata), suffix.startswith(".ome")
    is_big = bool(levels) or array.nbytes > _MOST_CLASSIC_BYTES
    is_imagej = not (is_ome or is_big) and tiff_imagej.suits(
        axes, array.shape, array.dtype, metadata
    )
    described = (
        axes,
        array.shape,
        array.dtype,
        metadata,
        "ome" if is_ome else "imagej" if is_imagej else "shaped",
    )
    page = tiff_colours.fields_of(*described)
    codec, level = options.compression or ("none", 0)
    if codec != "none":
        page |= {"compression": _COMPRESSIONS[codec], "compressionargs": {"level": level}}
    if levels:
        page |= {"tile": (TIFF_TILE, TIFF_TILE), "maxworkers": usable_cores(), "buffersize": 2**25}
    try:
        with tifffile.TiffWriter(path, bigtiff=is_big, ome=is_ome, imagej=is_imagej) as writer:
            fields = tiff_metadata.fields_of(*described)
            writer.write(array, subifds=len(levels) or None, **fields, **page)
            for smaller in levels:
                writer.write(smaller, subfiletype=tifffile.FILETYPE.REDUCEDIMAGE, **page)
    except OSError as error:
        if error.errno is None:  # NumPy tells only how much it wrote. One more write tells why.
            with path.open("ab") as file:
                file.write(bytes(2**16))
        raise


def _axes_of(shape: Shape, dtype: DType, metadata: Metadata) -> str:
    """In tifffile's letters, where S is the samples of a pixel."""
    axes = metadata.letters(len(shape))
    if "S" in axes or dtype.kind == "b":
        return axes
    if axes.endswith("YXC") and shape[-1] > 1:
        return f"{axes[:-1]}S"
    is_pixel = metadata.colours or metadata.alpha
    return f"{axes[:-3]}SYX" if axes.endswith("CYX") and is_pixel and shape[-3] > 1 else axes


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
