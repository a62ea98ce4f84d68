"""Turns the rows of a manifest into jobs. docs/manifests.md gives the rules."""

import dataclasses
import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from poolq.cli import options
from poolq.cli.display.terminal import say
from poolq.cli.manifest import columns, sheet
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import ParameterMismatch
from poolq_shared.jobs.arguments import Arguments, common_arguments, with_input
from poolq_shared.pooling.pooling import DEFAULT_P, MODES, SELECTIONS, Pooling
from poolq_shared.storage import outputs_of
from poolq_shared.storage.locations import Location, Url, as_url, below, locate

_SETTINGS = {"levels", *(field.name for kind in (Pooling, ModelConfig) for field in fields(kind))}
_SLIDING = ("kernel", "stride", "pad", "dilation", "ceil_mode")


def read(path: Location, flags: dict[str, Any], like: Arguments) -> list[Arguments]:
    """A job for each row. `flags` and `like` give what a row leaves blank.

    No input is opened, so a missing one fails later, and alone.
    """
    options.config_from(flags)  # A wrong flag is no row's fault.
    folder = path.absolute().parent if isinstance(path, Url) or os.path.isfile(path) else Path.cwd()
    jobs: list[Arguments] = []
    anonymous = bool(flags.get("anonymous"))
    unused: dict[str, None] = {}
    settled: dict[str, tuple[Pooling, ModelConfig]] = {}  # Many rows share a few settings.
    for row in sheet.rows(path):
        with sheet.at_line(path, row.names_line):
            found = columns.identify(row.names)
        unused |= {name: None for name, field in zip(row.names, found, strict=True) if not field}
        with sheet.at_line(path, row.line):
            values = {
                field: columns.parse(field, cell, semicolons=row.semicolons)
                for field, cell in zip(found, row.cells, strict=True)
                if field and cell not in (None, "")
            }
            if "input" not in values:
                raise ParameterMismatch("there is no input; name a file, or remove the row")
            settings = {name: value for name, value in values.items() if name in _SETTINGS}
            if (spelling := repr(settings)) not in settled:
                settled[spelling] = _settle(settings, flags)
            pooling, config = settled[spelling]
            own = common_arguments(
                pooling, None, values.get("levels", like.levels), options=like.options
            )
            job = with_input(like, _locate(folder, values["input"]), anonymous)
            jobs.append(
                job._replace(
                    out=_output(_locate(folder, values["output"]))
                    if "output" in values and not job.out
                    else job.out,
                    pooling=pooling,
                    config=config,
                    key=values.get("key", like.key),
                    levels=own.levels,
                    name=values.get("id"),
                    mask=locate(_locate(folder, values["mask"]), anonymous=anonymous)
                    if "mask" in values
                    else like.mask,
                    indices=_locate(folder, values["indices"])
                    if "indices" in values
                    else like.indices,
                )
            )
    if not jobs:
        raise ParameterMismatch(f"{path} lists no input; add a row for each file")
    if names := [name for name in unused if name and name not in columns.OUTCOMES]:
        say(f"{path}: these columns are not poolq's, and are ignored: {', '.join(names):.500}")
    return jobs


def _settle(row: dict[str, Any], flags: dict[str, Any]) -> tuple[Pooling, ModelConfig]:
    displaced = _displaced(row)
    settings = {name: value for name, value in flags.items() if name not in displaced} | row
    settings = options.with_pyramid_defaults(settings)
    if settings.get("mode") is None:
        raise ParameterMismatch(
            f"there is no mode; give --mode or a mode column, with one of {', '.join(MODES)}"
        )
    return (
        Pooling(**options.given(Pooling, settings)),
        ModelConfig(**options.given(ModelConfig, settings)),
    )


def _displaced(row: dict[str, Any]) -> list[str]:
    """The flags that cannot go with what this row chose."""
    names: list[str] = []
    if "kernel" in row:
        names += ["output_size"]
    if "output_size" in row:
        names += _SLIDING
    if "mode" in row:
        mode = str(row["mode"]).lower()
        names += [] if mode in DEFAULT_P else ["p"]
        names += [] if mode in SELECTIONS else ["save_index", "index_type", "index_mode"]
    return names


def _locate(folder: Location, name: str) -> Location:
    if (
        sys.getfilesystemencoding() == "ascii"
    ):  # The locale says nothing of names, so they are UTF-8.
        name = os.fsdecode(name.encode(errors="surrogateescape"))
    if isinstance(folder, Url) or as_url(name):
        return below(folder, name)
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises for ~draft.npy.)
    if "\\" in name and not name.startswith("/") and not os.path.lexists(path):
        return folder / name.replace("\\", "/")  # The manifest was written on Windows.
    return path


def _output(place: Location) -> Location:
    """It is written with credentials, even if its manifest was read without."""
    outputs_of(place)
    return dataclasses.replace(place, anonymous=False) if isinstance(place, Url) else place
