"""Names the files that a batch's outputs go to."""

import os
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from poolq_shared import formats
from poolq_shared.arrays.dtypes import FRACTIONAL
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.errors import ParameterMismatch
from poolq_shared.jobs.arguments import PATHS, Arguments, SliceList, name_of, path_of
from poolq_shared.mapped import Alike, mapped
from poolq_shared.outputs.stack import check_stack
from poolq_shared.outputs.target import Row, stored_path
from poolq_shared.storage.locations import Location, Url, locate
from poolq_shared.storage.paths import real_path, real_path_by_folder


def placed(
    jobs: Iterable[Arguments], out: Location | None, *, stack: bool, concat: bool
) -> Iterable[Arguments]:
    """Gives each job its output or its row. In a sequence, a clash is found at once."""
    found = onto_stack(out, jobs, concat=concat) if stack or out is None else into_folder(out, jobs)
    if out is None or (stack and isinstance(out, Path) and not os.path.lexists(out)):
        return found
    if not isinstance(jobs, Sequence):
        return without_clashes(found)
    if jobs and not are_apart(jobs, out, stack=stack):
        deque(without_clashes(found), 0)
    return found


def into_folder(folder: Location, jobs: Iterable[Arguments]) -> Iterable[Arguments]:
    """Gives each job an output, if it has none."""
    return mapped(
        lambda at, job: job if job.out else job._replace(out=folder / name_for(at, job)), jobs
    )


def onto_stack(
    stack: Location | None, jobs: Iterable[Arguments], *, concat: bool
) -> Iterable[Arguments]:
    """Gives each job a row. Its id is its name, or its path as given, or its index."""
    if stack is not None:
        check_stack(stack)
    is_table = stack is not None and formats.is_table(stack)

    def with_row(index: int, job: Arguments) -> Arguments:
        source = stored_path(job.x if isinstance(job.x, PATHS) else str(index))
        id = stored_path(job.name.encode(errors="surrogateescape")) if job.name else source
        if is_table:
            row = Row(
                index, id, concat=concat, source=source if job.name else b"", columns=job.columns
            )
        else:
            row = Row(index, id, concat=concat)
        return job.with_row(stack, row)

    return Alike(with_row, jobs) if isinstance(jobs, Alike) else mapped(with_row, jobs)


def without_clashes(jobs: Iterable[Arguments]) -> Iterable[Arguments]:
    """Passes jobs on, and raises at one that would write over another's input or output."""
    outputs: dict[str, object] = {}
    inputs: set[str] = set()
    # Nothing runs until all are checked, so each folder is resolved only once.
    real_folder = cache(real_path)

    def resolve(place: Location | str) -> str:
        if isinstance(place, Url):
            return f"{place}?{place.query}"
        return real_path_by_folder(place, real_folder)

    for index, arguments in enumerate(jobs):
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


def name_for(index: int, arguments: Arguments) -> str:
    """A file keeps its name if its format holds the result, and an array is called by its index."""
    x, pooling = arguments.x, arguments.pooling
    if arguments.options.as_volume:  # It is called after its folder.
        first = locate(x[0] if isinstance(x, SliceList) else x).absolute()
        name = (first.parent if formats.is_known(first) else first).name
    elif type(x) is not str or (name := x.rpartition("/")[2]) in ("", "."):
        name = (x if isinstance(x, Path) else path_of(x) or Path(f"{index}.npy")).name
    suffix = formats.suffix_of(name) if formats.is_known(name) else ""
    stem = name[: len(name) - len(suffix)]
    if key := arguments.matched_key:
        stem = f"{stem}.{key.replace('/', '.')}"
    if arguments.levels:
        return f"{stem}.ome.zarr"
    if arguments.options.as_volume and not pooling.save_index:
        return f"{stem}.zarr"
    if (pooling.save_index and pooling.input_shape is None) or (
        arguments.siblings and suffix not in (".h5", ".hdf5", ".safetensors")
    ):
        return f"{stem}.npz"
    is_wide = (
        pooling.mode == "sum" or pooling.mode in FRACTIONAL or pooling.normalize or pooling.dtype
    )
    if not suffix or formats.is_table(name) or (is_wide and formats.is_picture(name)):
        return f"{stem}.npy"
    return stem + name[len(name) - len(suffix) :]


def are_apart(jobs: Sequence[Arguments], out: Location, *, stack: bool) -> bool:
    """A quick proof that jobs with no outputs of their own cannot clash in `out`."""
    if not isinstance(out, Path) or jobs[0].options != NO_OPTIONS:
        return False
    if not stack and len({hash(name_for(*each)) for each in enumerate(jobs)}) < len(jobs):
        return False
    if not stack and os.path.isdir(out) and any(each.is_symlink() for each in os.scandir(out)):
        return False
    if not os.path.lexists(out):  # Then no input that exists lies in it.
        return True
    real, real_folder = real_path(out), cache(real_path)
    for job in jobs:
        for name in (each for each in (job.x, job.mask) if isinstance(each, str | os.PathLike)):
            place = real_path_by_folder(name, real_folder)
            if place == real or os.path.dirname(place) == real:
                return False
    return True


def _both(path: Location | str) -> ParameterMismatch:
    return ParameterMismatch(f"{path} is an input and an output; choose another output")
