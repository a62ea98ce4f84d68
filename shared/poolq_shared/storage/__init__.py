"""The only code that touches users' files and buckets. `interface.py` has its verbs."""

from functools import cache
from importlib import import_module
from typing import cast

from poolq_shared.errors import NetworkNotRead, NotFound, Unsupported, missing_extra
from poolq_shared.storage.file_outputs import FileOutputs
from poolq_shared.storage.files import Files, FileTree
from poolq_shared.storage.interface import Outputs, Store, Tree, Version, changed
from poolq_shared.storage.locations import BUCKET_SCHEMES, WEB_SCHEMES, ZARR_ROOTS, Location, Url
from poolq_shared.storage.remote import RemoteStore, RemoteTree

_FILES, _FILE_OUTPUTS = Files(), FileOutputs()


def store_of(place: Location | str) -> Store:
    """Text stands for a path."""
    return cast(Store, remote_store(place)) if isinstance(place, Url) else _FILES


def remote_store(url: Url) -> RemoteStore:
    if url.scheme in WEB_SCHEMES:
        return cast(RemoteStore, _load("web", "Web"))
    if url.scheme in BUCKET_SCHEMES:
        return cast(RemoteStore, _load("buckets", "Buckets"))
    schemes = ", ".join(f"{each}://" for each in (*BUCKET_SCHEMES, *WEB_SCHEMES, "file"))
    raise Unsupported(
        f"{url}: poolq does not know {url.scheme}://; use a path, or one of {schemes}"
    )


def outputs_of(place: Location) -> Outputs:
    if not isinstance(place, Url):
        return _FILE_OUTPUTS
    remote_store(place)
    if place.scheme in WEB_SCHEMES:
        raise Unsupported(f"{place}: a web server can only be read; write to a path or a bucket")
    return cast(Outputs, _load("bucket_outputs", "BucketOutputs"))


def real_of(place: Location | str) -> str:
    return store_of(place).real(place)


def is_zarr_folder(place: Location) -> bool:
    """Whether this is a Zarr array or group, whatever its name."""
    return any(store_of(place).is_file(place / name) for name in ZARR_ROOTS)


def check_unchanged(place: Location | str, version: Version) -> None:
    """For a folder this looks at every file, so it is done once a job and not once a tile."""
    place = place.at(place.key) if isinstance(place, Url) else place
    try:
        is_same = version.matches(store_of(place).version(place))
    except PermissionError as error:
        raise NetworkNotRead(f"{place} cannot be read: {error.strerror}") from error
    except (OSError, NotFound):
        is_same = False
    if not is_same:
        raise changed(place)


def tree_at(place: Location) -> Tree:
    """A Zarr folder that may change while it is read. No link may lead out of it."""
    return (
        RemoteTree(remote_store(place), place)
        if isinstance(place, Url)
        else FileTree(place, [real_of(place)])
    )


@cache
def _load(module: str, name: str) -> object:
    try:
        return getattr(import_module(f"{__name__}.{module}"), name)()
    except ModuleNotFoundError as error:
        raise missing_extra("URLs", error.name, "cloud") from error
