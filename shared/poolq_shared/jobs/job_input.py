"""A job's input: an array, a file, the slices of a volume, or all the images of a dataset."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from posixpath import join
from typing import NamedTuple

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array, native
from poolq_shared.errors import ParameterMismatch, PoolqError, Unsupported
from poolq_shared.formats import slice_volume
from poolq_shared.formats.dataset import Dataset
from poolq_shared.formats.held import source_of_array
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import Kind, Metadata
from poolq_shared.host import threads
from poolq_shared.host.cores import usable_cores
from poolq_shared.jobs import voxels
from poolq_shared.jobs.arguments import PATHS, Arguments, SliceList, is_file
from poolq_shared.jobs.input_files import File, find
from poolq_shared.jobs.prepared import own_memory
from poolq_shared.jobs.slice_order import order_of
from poolq_shared.outputs import in_place
from poolq_shared.storage import store_of
from poolq_shared.storage.locations import Location, Url, locate


class JobInput(NamedTuple):
    opened: AbstractContextManager[Source]  # For a dataset, its first image.
    file: File | None = None
    dataset: Dataset | None = None
    sources: Mapping[str, Source] = {}  # A dataset's images, by key.
    slice_axes: int = 0
    open_key: Callable[..., AbstractContextManager[Source]] | None = None  # Of another array.

    def load(self, name: str, key: str) -> tuple[Array, Array | None]:
        """The array that the setting `name` names in the same file, and its rows' `lengths`."""
        if self.open_key is None:
            raise ParameterMismatch(
                f"{name} names an array in a file, and this input is not one file"
            )
        with self.open_key(key, needs_key=True) as source:
            return source.read(boxes.whole(source.shape)), source.lengths


def find_input(arguments: Arguments) -> JobInput:
    x, key = arguments.x, arguments.key
    if arguments.options.as_volume:
        return _of_slices(arguments)
    if not isinstance(x, PATHS):
        if not is_file(x):
            return JobInput(nullcontext(source_of_array(x)))
        open_key = partial(
            formats.open_file, x, labels=arguments.pooling.mode == "mode", memory=own_memory()
        )
        return JobInput(open_key(key), open_key=open_key)
    name = x if isinstance(x, Url) else os.fsdecode(x)
    file = find(name)
    if (
        file
        and arguments.levels
        and (dataset := formats.open_dataset(file.place, key, file.version))
    ):
        return _of_dataset(arguments, file, dataset)
    if arguments.options.in_place:
        raise Unsupported(
            f"{name}: in_place needs an OME-Zarr image, plate or collection; give an output instead"
        )
    other = file and partial(formats.open_path, file.place, version=file.version)
    return JobInput(_open(arguments, file or name), file, open_key=other)


def _open(
    arguments: Arguments, file: File | str | Url, *, often: bool = False
) -> AbstractContextManager[Source]:
    place, version = (file.place, file.version) if isinstance(file, File) else (file, None)
    return formats.open_path(
        place,
        arguments.key,
        labels=arguments.pooling.mode == "mode",
        version=version,
        memory=own_memory(),
        often=often,
    )


def _of_dataset(arguments: Arguments, file: File, dataset: Dataset) -> JobInput:
    keys = [join(dataset.root, image.path) for image in dataset.images]
    sources = [formats.guarded(file.place, image.source, own_memory()) for image in dataset.images]
    if arguments.options.in_place:  # The rest of it is about to change.
        if stated := {each.version for each in dataset.groups.values()} & {"0.1", "0.2", "0.3"}:
            raise Unsupported(
                f"{file.place}: poolq writes no OME-Zarr {min(stated)}, so not in place; give an "
                "output"
            )
        in_place.require_no_copy_above(locate(file.real or file.place))
        parts = _find_all([locate(file.place) / key for key in keys])
        file = File.of_parts(file.place, parts)
        sources = [
            _open(arguments, part).__enter__() for part in parts
        ]  # A folder has nothing to close.
        sources = [
            source._replace(metadata=image.source.metadata)
            for source, image in zip(sources, dataset.images, strict=True)
        ]
    return JobInput(nullcontext(sources[0]), file, dataset, dict(zip(keys, sources, strict=True)))


def _of_slices(arguments: Arguments) -> JobInput:
    """Reads every header, so that an odd slice is found before anything is written."""
    names = arguments.x if isinstance(arguments.x, SliceList) else [locate(arguments.x)]
    places, axes, words = order_of(names, arguments.out)
    parts, at_once = _find_all(places), store_of(places[0]).threads
    with _open(arguments, parts[0]) as first:
        shape, dtype = (*axes.values(), *first.shape), native(first.dtype)

    def check(part: File) -> Metadata:
        with _open(arguments, part) as each:
            if (each.shape, native(each.dtype)) != (first.shape, dtype):
                raise ParameterMismatch(
                    f"{part.place} is {native(each.dtype)} of shape {each.shape}, but "
                    f"{parts[0].place} is {dtype} of shape {first.shape}; the slices of a volume "
                    "must be alike"
                )
            own, usual = each.metadata, first.metadata
            for kind, name in (Kind.NODATA, "nodata"), (Kind.PALETTE, "palette"):
                is_overruled = kind == Kind.NODATA and arguments.pooling.nodata is not None
                if repr(getattr(own, name)) != repr(getattr(usual, name)) and not is_overruled:
                    raise ParameterMismatch(
                        f"{part.place} has another {kind} than {parts[0].place}; the slices of a "
                        "volume must be alike"
                    )
            if voxels.sizes_differ(own, usual) and not arguments.options.voxel_size:
                raise ParameterMismatch(
                    f"{part.place} has another {Kind.SIZE} than {parts[0].place}; the slices of a "
                    "volume must be alike, unless voxel_size (--voxel-size) overrules them"
                )
            return voxels.as_slice(each)

    slices = [voxels.as_slice(first), *threads.gather(check, parts[1:], at_once)]
    try:
        metadata = voxels.of_slices(axes, first, slices, words)
    except PoolqError as error:
        raise formats.named(parts[0].place, error) from error
    source = slice_volume.joined(
        shape,
        dtype,
        len(axes),
        lambda n: _open(arguments, parts[n], often=True),
        max(at_once, usable_cores()),
    )
    source = source._replace(
        metadata=metadata, chunks=first.chunks and ((1,) * len(axes) + first.chunks)
    )
    name = names[0] if isinstance(names[0], Url) else os.fsdecode(names[0])
    return JobInput(nullcontext(source), File.of_parts(name, parts), slice_axes=len(axes))


def _find_all(places: Sequence[Location]) -> list[File]:
    def find_one(place: Location) -> File:
        if (file := find(place if isinstance(place, Url) else os.fsdecode(place))) is None:
            raise Unsupported(f"{place} is a pipe, which can be read only once")
        # Thousands of first blocks would fill memory.
        return file._replace(place=place.at(place.key)) if isinstance(place, Url) else file

    return threads.gather(find_one, places, store_of(places[0]).threads)
