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
from poolq_shared.storage.paths import real_path

# A manifest gives each row its own.
_ANY_POOLING = Pooling("max", 1)

input_options = together(
    click.argument("inputs", nargs=-1),
    click.option(
        "--manifest",
        type=Path,
        metavar="FILE",
        help="CSV or JSON Lines with a row for each input, and perhaps its output and settings.",
    ),
    click.option(
        "--key",
        type=as_text,
        metavar="NAME",
        help="The array to read, in a file that holds several.",
    ),
    click.option(
        "--levels",
        type=click.IntRange(0, MAX_LEVELS),
        default=0,
        metavar="N",
        help="Write an OME-Zarr pyramid: the source, and N levels below it.",
    ),
    click.option(
        "--mask", type=Path, metavar="FILE", help="An array that is 0 where to leave out."
    ),
    click.option(
        "--indices", type=Path, metavar="FILE", help="For backward: a .npy, or --save-index's .npz."
    ),
)


def read_jobs(flags: dict[str, Any]) -> list[Arguments]:
    """A job for each input. Only a manifest's may have an output yet."""
    listed, named = flags["manifest"], flags["inputs"]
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


def expand(names: Iterable[str]) -> list[Path]:
    """The files that names, folders and patterns stand for. A missing name fails as a job."""
    paths: list[Path] = []
    for argument in names:
        path = Path(argument)
        is_folder = os.path.isdir(path)
        if is_folder and not formats.is_zarr(path) and not formats.is_zarr_folder(path):
            found = [p for p in path.iterdir() if formats.is_known(p) and p.name[0] != "."]
        elif os.path.lexists(path) or glob.escape(argument) == argument:
            found = [path]
        else:
            found = [Path(name) for name in glob.glob(argument, recursive=True)]  # noqa: PTH207
        if not found:
            raise NotFound(f"{argument} holds or matches no file that poolq reads")
        paths += sorted(found)
    return paths


def with_outputs(jobs: list[Arguments], flags: dict[str, Any]) -> list[Arguments]:
    """A folder or a pattern does not stand for what an earlier run of this command wrote."""
    placed = _placed(jobs, flags["out"], stack=flags["stack"])
    written = {real_path(out) for out in {arguments.out for arguments in placed} if out}
    for name in ("mask", "indices", "manifest", "report"):
        if flags[name] is not None and real_path(flags[name]) in written:
            raise ParameterMismatch(
                f"{flags[name]} is --{name} and an output; choose another output"
            )
    named = set(map(Path, flags["inputs"]))
    # An input that is only its own output stays, and is refused.
    made = (
        written
        if flags["stack"]
        else {real_path(o.out) for o in placed if o.out and real_path(o.out) != real_path(o.x)}
    )

    def is_own(path: Path) -> bool:
        return path not in named and real_path(path) in made and records.recipe_of(path) is not None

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
    target = Path(out).absolute()
    is_folder = out.endswith(os.sep) or os.path.isdir(target) or not target.suffix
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
