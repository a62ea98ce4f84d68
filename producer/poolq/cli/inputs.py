"""Turns the command line's inputs and output into jobs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import click

from poolq.cli.display.terminal import say
from poolq.cli.manifest import reader as manifest
from poolq.cli.options import as_text, given, level_count, settings_from, together, volume_options
from poolq.submit.key_patterns import by_key, is_pattern
from poolq.submit.output_names import are_apart, into_folder, onto_stack, without_clashes
from poolq_shared import formats
from poolq_shared.checks import whole_number
from poolq_shared.config.array_keys import ArrayKeys, array_keys
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import ParameterMismatch
from poolq_shared.formats.listing import Name, expand
from poolq_shared.jobs.arguments import Arguments, common_arguments, with_input
from poolq_shared.jobs.slice_order import AXIS_FIELD
from poolq_shared.limits import MAX_LEVELS
from poolq_shared.mapped import Alike
from poolq_shared.outputs import records
from poolq_shared.outputs.earlier_stacks import stacks_of_others
from poolq_shared.pooling.pooling import AUTO, Pooling
from poolq_shared.storage import outputs_of, real_of, store_of
from poolq_shared.storage.locations import Location, as_location, locate

# A manifest gives each row its own.
_ANY_POOLING = Pooling("max", AUTO)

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
        help="The array to read, in a file that holds several. With * or ?, a job for each.",
    ),
    *(
        click.option(
            f"--{name}-key",
            type=as_text,
            metavar="NAME",
            help=f"The array in each file that {what}.",
        )
        for name, what in {
            "mask": "is its mask",
            "regions": "has starts and stops to pool apart",
            "offsets": "has the R + 1 offsets of packed sequences",
            "id": "has the ids of its rows",
        }.items()
    ),
    click.option(
        "--stack", is_flag=True, help="Write one matrix or table, with a row for each input."
    ),
    click.option(
        "--concat", is_flag=True, help="As --stack, with many rows from each input's first axis."
    ),
    click.option("--anonymous", is_flag=True, help="Read public buckets with no credentials."),
    click.option(
        "--levels",
        type=level_count,
        default=0,
        metavar="N|auto",
        help="Write a pyramid: the source, and N levels below it, or until one fits a chunk.",
    ),
    volume_options,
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


def read_jobs(flags: dict[str, Any]) -> Sequence[Arguments]:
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
    if flags["levels"] != AUTO:
        whole_number("--levels", flags["levels"], 0, MAX_LEVELS)
    volume = VolumeOptions(**given(VolumeOptions, flags))
    keys = array_keys(**{name: flags[name] for name in ArrayKeys.__struct_fields__})
    flags["stack"] |= flags["concat"]
    if keys.id_key and not flags["stack"]:
        raise click.UsageError("--id-key goes with --stack or --concat.")
    like = common_arguments(
        pooling, flags["key"], flags["levels"], flags.get("overwrite", False), volume, keys
    )
    like = like._replace(
        mask=flags["mask"] and formats.load(flags["mask"]),
        indices=flags["indices"] and formats.load(flags["indices"], "indices"),
    )
    jobs: Sequence[Arguments]
    if listed:
        jobs = manifest.read(listed, flags, like)
    elif volume.as_volume or volume.in_place:
        jobs = [
            with_input(like, x)
            for x in ([named] if volume.as_volume else map(as_location, expand(named)))
        ]
    else:
        if len(named) == 1 and _stands_for_slices(named[0]):
            raise click.UsageError("A pattern with {t}, {c} or {z} goes with --as-volume.")
        rest = like[1:]
        names = expand(named, _earlier_stacks) if flags["stack"] else expand(named)
        jobs = Alike(lambda _, name: Arguments(name, *rest), names)
    has_patterns = any(is_pattern(job.key) for job in (jobs if listed else [like]))
    return list(by_key(jobs)) if has_patterns else jobs


def _stands_for_slices(place: Location) -> bool:
    has_fields = AXIS_FIELD.search(place.name) and not formats.is_zarr(place)
    return bool(has_fields) and not store_of(place).is_file(place)


def _earlier_stacks(names: Sequence[Name]) -> list[Name]:
    for name in (stacks := stacks_of_others(names)):
        say(f"{name} is left out, since poolq stacked it from the other inputs.")
    return stacks


def with_outputs(jobs: Sequence[Arguments], flags: dict[str, Any]) -> Sequence[Arguments]:
    """A folder or a pattern does not stand for what an earlier run of this command wrote."""
    if flags["in_place"] and (flags["out"] or flags["stack"]):
        raise click.UsageError("--in-place writes into its input, so not with -o or --stack.")
    placed = _placed(jobs, flags)
    has_files = any(flags[name] for name in ("mask", "indices", "manifest"))
    if len(jobs) > 1 and flags["out"] and not has_files:
        out, report = locate(flags["out"]).absolute(), flags["report"]
        if (not report or real_of(report) != real_of(out)) and are_apart(
            jobs, out, stack=flags["stack"]
        ):
            return placed
    placed = list(placed)
    written = {real_of(out) for out in {arguments.out for arguments in placed} if out}
    for name in ("mask", "indices", "manifest", "report"):
        if flags[name] is not None and real_of(flags[name]) in written:
            raise ParameterMismatch(
                f"{flags[name]} is --{name} and an output; choose another output"
            )
    if flags["in_place"] or flags["as_volume"]:
        return list(without_clashes(placed))
    named = set(map(locate, flags["inputs"]))
    # An input that is only its own output stays, and is refused.
    made = (
        written
        if flags["stack"]
        else {real_of(o.out) for o in placed if o.out and real_of(o.out) != real_of(o.x)}
    )

    def is_own(name: str | Location) -> bool:
        path = as_location(name)
        return path not in named and real_of(path) in made and records.recipe_of(path) is not None

    kept = (
        jobs if flags["manifest"] else [arguments for arguments in jobs if not is_own(arguments.x)]
    )
    if 0 < len(kept) < len(jobs):
        placed = _placed(kept, flags)
    return list(without_clashes(placed))


def _placed(jobs: Sequence[Arguments], flags: dict[str, Any]) -> Sequence[Arguments]:
    """`out` is a file if it ends like one, and otherwise a folder."""
    out, stack = flags["out"], flags["stack"]
    has_outputs = flags["manifest"] or flags["in_place"]
    lacking = [arguments for arguments in jobs if arguments.out is None] if has_outputs else jobs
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
        return cast(Sequence[Arguments], onto_stack(target, jobs, concat=flags["concat"]))
    if is_folder and not formats.is_zarr(target):
        return cast(Sequence[Arguments], into_folder(target, jobs))
    if len(lacking) > 1:
        other = "--as-volume, if they are slices" if lacking[0].levels else "--stack"
        raise ParameterMismatch(
            f"there are {len(lacking)} inputs, so -o must be a folder (end it with /), or one "
            f"file with {other}"
        )
    formats.format_for(target)
    return [arguments._replace(out=arguments.out or target) for arguments in jobs]
