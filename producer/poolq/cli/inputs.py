"""Turns the command line's inputs and output into jobs."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from poolq.cli.manifest import reader as manifest
from poolq.cli.options import as_text, settings_from, together
from poolq.submit.output_names import into_folder, onto_stack, without_clashes
from poolq_shared import formats
from poolq_shared.errors import NotFound, ParameterMismatch
from poolq_shared.jobs.arguments import Arguments, common_arguments
from poolq_shared.limits import MAX_LEVELS
from poolq_shared.outputs import records
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.storage import is_zarr_folder, outputs_of, real_of, store_of
from poolq_shared.storage.locations import WEB_SCHEMES, Location, locate

# A manifest gives each row its own.
_ANY_POOLING = Pooling("max", 1)

input_options = together(
    click.argument("inputs", nargs=-1),
    click.option(
        "--manifest",
        type=locate,
        metavar="FILE",
        help="CSV or JSON Lines with a row for each input, and perhaps its output and settings.",
    ),
    click.option(
        "--key",
        type=as_text,
        metavar="NAME",
        help="The array to read, in a file that holds several.",
    ),
    click.option("--anonymous", is_flag=True, help="Read public buckets with no credentials."),
    click.option(
        "--levels",
        type=click.IntRange(0, MAX_LEVELS),
        default=0,
        metavar="N",
        help="Write an OME-Zarr pyramid: the source, and N levels below it.",
    ),
    click.option(
        "--mask", type=locate, metavar="FILE", help="An array that is 0 where to leave out."
    ),
    click.option(
        "--indices",
        type=locate,
        metavar="FILE",
        help="For backward: a .npy, or --save-index's .npz.",
    ),
)


def read_jobs(flags: dict[str, Any]) -> list[Arguments]:
    """A job for each input. Only a manifest's may have an output yet."""
    for name in ("manifest", "mask", "indices"):
        flags[name] = flags[name] and locate(flags[name], anonymous=flags["anonymous"])
    listed, named = (
        flags["manifest"],
        [locate(n, anonymous=flags["anonymous"]) for n in flags["inputs"]],
    )
    if bool(listed) == bool(named):
        raise click.UsageError("Give either INPUTS or --manifest.")
    pooling = _ANY_POOLING if listed else settings_from(flags)[0]
    like = common_arguments(pooling, flags["key"], flags["levels"], flags.get("overwrite", False))
    like = like._replace(
        mask=flags["mask"] and formats.load(flags["mask"]),
        indices=flags["indices"] and formats.load(flags["indices"], "indices"),
    )
    if listed:
        return manifest.read(listed, flags, like)
    return [like._replace(x=path) for path in expand(named)]


def expand(places: Iterable[Location]) -> list[Location]:
    """The files that names, folders and patterns stand for. A missing name fails as a job."""
    paths: list[Location] = []
    for place in places:
        store, found = store_of(place), [place]
        if _is_folder_of_inputs(place):
            found = [p for p in store.children(place) if formats.is_known(p) and p.name[0] != "."]
        elif glob.escape(str(place)) != str(place):
            found = store.glob(place)
        if not found:
            raise NotFound(f"{place} holds or matches no file that poolq reads")
        paths += sorted(found)
    return paths


def _is_folder_of_inputs(place: Location) -> bool:
    if formats.is_zarr(place):
        return False
    if isinstance(place, Path):
        return os.path.isdir(place) and not is_zarr_folder(place)
    is_named = formats.is_known(place) or glob.escape(place.key) != place.key
    if is_named or place.scheme in WEB_SCHEMES:
        return False
    return not store_of(place).is_file(place) and not is_zarr_folder(place)


def with_outputs(jobs: list[Arguments], flags: dict[str, Any]) -> list[Arguments]:
    """A folder or a pattern does not stand for what an earlier run of this command wrote."""
    placed = _placed(jobs, flags["out"], stack=flags["stack"])
    written = {real_of(out) for out in {arguments.out for arguments in placed} if out}
    for name in ("mask", "indices", "manifest", "report"):
        if flags[name] is not None and real_of(flags[name]) in written:
            raise ParameterMismatch(
                f"{flags[name]} is --{name} and an output; choose another output"
            )
    named = set(map(locate, flags["inputs"]))
    # An input that is only its own output stays, and is refused.
    made = (
        written
        if flags["stack"]
        else {real_of(o.out) for o in placed if o.out and real_of(o.out) != real_of(o.x)}
    )

    def is_own(path: Location) -> bool:
        return path not in named and real_of(path) in made and records.recipe_of(path) is not None

    kept = (
        jobs if flags["manifest"] else [arguments for arguments in jobs if not is_own(arguments.x)]
    )
    if 0 < len(kept) < len(jobs):
        placed = _placed(kept, flags["out"], stack=flags["stack"])
    return list(without_clashes(placed))


def _placed(jobs: list[Arguments], out: str | None, *, stack: bool) -> list[Arguments]:
    """`out` is a file if it ends like one, and otherwise a folder."""
    lacking = [arguments for arguments in jobs if arguments.out is None]
    if out is None:
        if lacking or stack:
            raise click.UsageError("Missing option '-o' / '--out'.")
        return jobs
    outputs_of(target := locate(out).absolute())
    is_folder = (
        out.endswith("/")
        or not target.suffix
        or (isinstance(target, Path) and os.path.isdir(target))
    )
    if stack:
        if len(lacking) < len(jobs):
            raise ParameterMismatch("--stack writes one file, so the manifest may name no outputs")
        return list(onto_stack(target, jobs))
    if is_folder and not formats.is_zarr(target):
        return list(into_folder(target, jobs))
    if len(lacking) > 1:
        raise ParameterMismatch(
            f"there are {len(lacking)} inputs, so -o must be a folder, or one file with --stack"
        )
    formats.format_for(target)
    return [arguments._replace(out=arguments.out or target) for arguments in jobs]
