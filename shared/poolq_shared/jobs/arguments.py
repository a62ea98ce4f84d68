"""`Arguments`: one job, as the user gave it."""

import os
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from poolq_shared import formats
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import as_host_array
from poolq_shared.checks import flag, whole_number
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import OutOfBounds, invalid
from poolq_shared.limits import MAX_KEY_LENGTH
from poolq_shared.outputs.target import Row
from poolq_shared.pooling.pooling import Pooling, require_pooling
from poolq_shared.storage.locations import Location, Url, as_url, locate

PATHS = (str, Path, Url, os.PathLike)  # The last is slow to test for.


class Arguments(NamedTuple):
    x: Any
    pooling: Pooling
    out: Location | None = None
    overwrite: bool = False
    mask: Any = None
    indices: Any = None
    key: str | None = None
    levels: int = 0
    config: ModelConfig | None = None  # If it differs from its batch's.
    name: str | None = None  # Its id in a stack or a report, if the user gave one.
    row: Row | None = None  # Set if `out` is a stack.

    @property
    def own_file(self) -> Location | None:
        """Its output, unless that is a stack, which it shares."""
        return self.out if self.row is None else None


def common_arguments(
    pooling: object, key: object, levels: object = 0, overwrite: object = False
) -> Arguments:
    """What the jobs of one call have in common, checked."""
    if key is not None and not isinstance(key, str):
        raise invalid("key", key, "the name of an array in the file")
    if len(key or "") > MAX_KEY_LENGTH:
        raise OutOfBounds(f"key may have {MAX_KEY_LENGTH:,} characters at most")
    arguments = Arguments(
        None, require_pooling(pooling), overwrite=flag("overwrite", overwrite), key=key
    )
    return (
        arguments._replace(levels=whole_number("levels", levels, 0)) if levels != 0 else arguments
    )


def as_input(x: Any, anonymous: bool = False) -> Any:
    """A URL's text as a `Url`, and anything else as it is."""
    if type(x) is np.ndarray or not isinstance(x, PATHS):
        return x
    if isinstance(x, Url):
        return locate(x, anonymous=anonymous)
    return as_url(os.fsdecode(x), anonymous=anonymous) or x


def path_of(x: object) -> Location | None:
    return Path(name) if isinstance(name := name_of(x), str) else name


def name_of(x: object) -> str | Url | None:
    """The absolute path or the URL of an input that has one."""
    if isinstance(x, Url):
        return x
    if not isinstance(x, PATHS):
        return None
    name = os.fsdecode(cast(str, x))
    return name if name.startswith("/") else os.path.join(os.getcwd(), name)


def is_file(x: object) -> bool:
    return isinstance(x, PATHS) or hasattr(x, "read")


def extras_of(arguments: Arguments) -> tuple[Array | None, Array | None]:
    """Its mask and its indices, each of which may be given as a file."""
    mask, indices = arguments.mask, arguments.indices
    if mask is not None:
        mask = formats.load(mask) if isinstance(mask, Location) else as_host_array(mask, "mask")
    if isinstance(indices, Location):
        indices = formats.load(indices, "indices")
    return mask, None if indices is None else as_host_array(indices, "indices")
