"""The files that names, folders and patterns stand for."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from poolq_shared.errors import NotFound
from poolq_shared.formats import catalog
from poolq_shared.storage import is_zarr_folder, store_of
from poolq_shared.storage.locations import WEB_SCHEMES, Location


def expand(places: Iterable[Location]) -> list[Location]:
    """A name that is missing stays, and fails when it is opened."""
    paths: list[Location] = []
    for place in places:
        store, found = store_of(place), [place]
        if _is_folder_of_inputs(place):
            found = [p for p in store.children(place) if catalog.is_known(p) and p.name[0] != "."]
        elif glob.escape(str(place)) != str(place):
            found = store.glob(place)
        if not found:
            raise NotFound(f"{place} holds or matches no file that poolq reads")
        paths += sorted(found)
    return paths


def _is_folder_of_inputs(place: Location) -> bool:
    if catalog.is_zarr(place):
        return False
    if isinstance(place, Path):
        return os.path.isdir(place) and not is_zarr_folder(place)
    is_named = catalog.is_known(place) or glob.escape(place.key) != place.key
    if is_named or place.scheme in WEB_SCHEMES:
        return False
    return not store_of(place).is_file(place) and not is_zarr_folder(place)
