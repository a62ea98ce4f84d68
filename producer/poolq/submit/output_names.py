"""Names the files that a batch's outputs go to."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from poolq_shared import formats
from poolq_shared.errors import ParameterMismatch
from poolq_shared.jobs.arguments import PATHS, Arguments, SliceList, name_of, path_of
from poolq_shared.outputs.stack import check_stack
from poolq_shared.outputs.target import Row, stored_path
from poolq_shared.storage.locations import Location, Url, locate
from poolq_shared.storage.paths import real_path, real_path_by_folder

# These modes give a type that no picture holds.
_WIDENING = ("sum", "lp", "gem")


def into_folder(folder: Location, jobs: Iterable[Arguments]) -> Iterable[Arguments]:
    """Gives each job an output, if it has none."""
    for index, arguments in enumerate(jobs):
        yield (
            arguments
            if arguments.out
            else arguments._replace(out=folder / _name_for(index, arguments))
        )


def onto_stack(stack: Location, jobs: Iterable[Arguments]) -> Iterable[Arguments]:
    """Gives each job a row. Its id is its name, or its path as given, or its index."""
    check_stack(stack)
    for index, arguments in enumerate(jobs):
        name = arguments.x if isinstance(arguments.x, PATHS) else str(index)
        given = arguments.name and arguments.name.encode(errors="surrogateescape")
        yield arguments._replace(out=stack, row=Row(index, stored_path(given or name)))


def without_clashes(jobs: Iterable[Arguments]) -> Iterable[Arguments]:
    """Passes jobs on, and raises at one that would write over another's input or output."""
    outputs: dict[str, object] = {}
    inputs: set[str] = set()
    is_new_stack = False
    # Nothing runs until all are checked, so each folder is resolved only once.
    real_folder = cache(real_path)

    def resolve(place: Location | str) -> str:
        if isinstance(place, Url):
            return f"{place}?{place.query}"
        return real_path_by_folder(place, real_folder)

    for index, arguments in enumerate(jobs):
        if arguments.row is not None and arguments.out is not None and not index:
            is_new_stack = isinstance(arguments.out, Path) and not os.path.lexists(arguments.out)
        if is_new_stack:  # Its one output is no file yet, and so no input.
            yield arguments
            continue
        source = None if arguments.options.in_place else name_of(arguments.x)
        for extra in (arguments.mask, arguments.indices):
            inputs.update([resolve(extra)] if isinstance(extra, Location) else [])
        if source is not None:
            inputs.add(real_source := resolve(source))
            if real_source in outputs:
                raise _both(source)
        if arguments.out is not None and (arguments.row is None or not outputs):
            real, name = resolve(arguments.out), source or f"input {index}"
            if real in outputs:
                raise ParameterMismatch(
                    f"{outputs[real]} and {name} would both be written to {arguments.out}; "
                    "rename one, or give them different outputs"
                )
            if real in inputs:
                raise _both(arguments.out)
            outputs[real] = name
        yield arguments


def _name_for(index: int, arguments: Arguments) -> str:
    """A file keeps its name if its format holds the result, and an array is called by its index."""
    path = (
        arguments.x
        if isinstance(arguments.x, Path)
        else path_of(arguments.x) or Path(f"{index}.npy")
    )
    if arguments.options.as_volume:  # It is called after its folder.
        first = locate(
            arguments.x[0] if isinstance(arguments.x, SliceList) else arguments.x
        ).absolute()
        path = first.parent if formats.is_known(first) else first
    suffix = formats.suffix_of(path) if formats.is_known(path) else ""
    stem, pooling = path.name[: len(path.name) - len(suffix)], arguments.pooling
    if arguments.levels:
        return f"{stem}.ome.zarr"
    if arguments.options.as_volume and not pooling.save_index:
        return f"{stem}.zarr"
    if pooling.save_index and pooling.input_shape is None:
        return f"{stem}.npz"
    if not suffix or (pooling.mode in _WIDENING and formats.is_picture(path)):
        return f"{stem}.npy"
    return path.name


def _both(path: Location | str) -> ParameterMismatch:
    return ParameterMismatch(f"{path} is an input and an output; choose another output")
