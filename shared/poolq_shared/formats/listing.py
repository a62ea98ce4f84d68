"""The files that names, folders and patterns stand for."""

import glob
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from poolq_shared.errors import NetworkNotRead, NotFound
from poolq_shared.formats import catalog
from poolq_shared.formats.opening import named
from poolq_shared.storage import is_zarr_folder, store_of
from poolq_shared.storage.files import closed_folders, names_in, names_matching
from poolq_shared.storage.locations import WEB_SCHEMES, Location, Url

Name = str | Url
# Where Spark and Hadoop leave the files of tasks that did not finish.
_UNCOMMITTED = "/_temporary/"
# What Hugging Face's `map` and `filter` leave beside a saved dataset.
_MAPPED_COPY = re.compile(r"(?<![^/])cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow\Z")


def expand(
    places: Iterable[Location], but: Callable[[Sequence[Name]], Collection[Name]] = lambda _: ()
) -> list[Name]:
    """Paths come as text. A name that is missing stays, and fails when it is opened.

    `but` picks those to leave out, where a folder or a pattern gives several.
    """
    names: list[Name] = []
    for place in places:
        found: list[Any] = [place if isinstance(place, Url) else str(place)]
        if is_folder := _is_folder_of_inputs(place):
            found = _inputs_among(_children(place))
        elif glob.escape(str(place)) != str(place):
            found = (
                names_matching(place) if isinstance(place, Path) else store_of(place).glob(place)
            )
            if _UNCOMMITTED not in f"/{place}":
                found = [name for name in found if _UNCOMMITTED not in f"/{name}"]
            for folder in closed_folders(place):
                if not found:
                    raise NetworkNotRead(f"{folder} cannot be read: Permission denied")
                warnings.warn(f"{folder} is left out: Permission denied", stacklevel=1)
        if not found:
            advice = "; in a pattern, write [[] for a bracket" * ("[" in str(place))
            if is_folder:
                advice = f"; for any in subfolders, give a pattern, such as '{place}/*/*'"
            raise NotFound(f"{place} holds or matches no file that poolq reads{advice}")
        if len(found) > 1 and (left_out := but(found)):
            found = [name for name in found if name not in left_out]
        # Folder by folder, as paths are sorted.
        found.sort(key=lambda name: str(name).replace("/", "\0"))
        names += found
    return names


def _children(folder: Location) -> Sequence[Location | str]:
    try:
        return names_in(folder) if isinstance(folder, Path) else store_of(folder).children(folder)
    except OSError as error:
        raise named(folder, error) from error


def _inputs_among(children: Sequence[Location | str]) -> list[Location | str]:
    """Tables beside arrays or pictures are more likely their labels, or were made from them.

    And a vendor's files are more likely what they were made from.
    """
    shown = [each for each in children if str(each).rpartition("/")[2][0] != "."]
    known = list(filter(catalog.is_known, shown))
    others = list(filter(catalog.is_vendors, shown)) if len(known) < len(shown) else []
    found = [each for each in known if not catalog.is_table(each)]
    found = found or [each for each in known if not _MAPPED_COPY.search(str(each))]
    if found and others:
        warnings.warn(
            f"files such as {min(others)} are left out for their ending, {len(others):,} in all; "
            "a pattern takes them",
            stacklevel=1,
        )
    return found or others


def _is_folder_of_inputs(place: Location) -> bool:
    if catalog.is_zarr(place):
        return False
    if isinstance(place, Path):
        return os.path.isdir(place) and not is_zarr_folder(place)
    if place.scheme in WEB_SCHEMES or "*" in place.key:
        return False
    if catalog.is_known(place):  # Spark names a folder of parts as a file.
        store = store_of(place)
        return catalog.is_table(place) and not store.is_file(place) and bool(store.children(place))
    if glob.escape(place.key) != place.key and not store_of(place).children(place):
        return False
    return not store_of(place).is_file(place) and not is_zarr_folder(place)
