"""`Arguments`: one job, as the user gave it."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from poolq_shared import formats
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import as_host_array
from poolq_shared.checks import flag, whole_number
from poolq_shared.config.array_keys import NO_KEYS, ArrayKeys, require_key
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import NO_OPTIONS, VolumeOptions
from poolq_shared.errors import ParameterMismatch, invalid
from poolq_shared.outputs.target import TEXTS, Row, Target, stored_path
from poolq_shared.pooling.pooling import (
    AUTO,
    Pooling,
    for_own_masks,
    is_auto,
    require_pooling,
    require_poolings,
)
from poolq_shared.storage import outputs_of, real_of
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
    levels: int | Literal["auto"] = 0
    config: ModelConfig | None = None  # If it differs from its batch's.
    name: str | None = None  # Its id in a stack or a report, if the user gave one.
    row: Row | None = None  # Set if it is part of a stack, which `out` then is, if there is one.
    options: VolumeOptions = NO_OPTIONS
    siblings: tuple[Pooling, ...] = ()  # All its poolings, if they were given as a list.
    keys: ArrayKeys = NO_KEYS
    regions: Any = None
    offsets: Any = None
    columns: bytes = b""  # Its manifest's own cells, as JSON.

    def with_row(self, out: Location | None, row: Row) -> "Arguments":
        """A million inputs would notice `_replace`."""
        return tuple.__new__(Arguments, (*self[:2], out, *self[3:10], row, *self[11:]))

    @property
    def poolings(self) -> tuple[Pooling, ...]:
        return self.siblings or (self.pooling,)

    @property
    def matched_key(self) -> str | None:
        """Its key, if that is one match of a pattern."""
        return self.key if self.name is self.key else None

    @property
    def has_arrays(self) -> bool:
        """Whether any array comes with it that is not in its file."""
        return not self.mask is self.indices is self.regions is self.offsets is None

    @property
    def own_file(self) -> Location | None:
        """Its output, unless that is a stack, which it shares."""
        return self.out if self.row is None else None

    @property
    def is_to_one_file(self) -> bool:
        """Whether its output is no Zarr. A pyramid is then an OME-TIFF."""
        return self.out is not None and not self.options.in_place and not formats.is_zarr(self.out)


class SliceList(tuple[Location, ...]):
    """The files, folders or patterns of one volume, if there are several."""

    def __str__(self) -> str:
        return f"{self[0]} and {len(self) - 1:,} more"


def common_arguments(
    pooling: object,
    key: object,
    levels: object = 0,
    overwrite: object = False,
    options: object = None,
    keys: ArrayKeys = NO_KEYS,
    own_masks: bool = False,
) -> Arguments:
    """What the jobs of one call have in common, checked."""
    siblings = require_poolings(pooling)
    pooling = siblings[0] if siblings else pooling
    if not isinstance(options := NO_OPTIONS if options is None else options, VolumeOptions):
        raise invalid("options", options, 'VolumeOptions, such as VolumeOptions(codec="zstd")')
    count = levels_of(levels, options)
    chosen = Pooling("average", AUTO) if pooling is None and count else require_pooling(pooling)
    if options.factors and chosen.kernel != AUTO:
        raise ParameterMismatch("factors give each level its kernel; leave the kernel at auto")
    if own_masks or keys.mask_key:
        chosen, siblings = for_own_masks(chosen), tuple(map(for_own_masks, siblings))
    return Arguments(
        None,
        chosen,
        overwrite=flag("overwrite", overwrite),
        key=require_key("key", key),
        levels=count,
        options=options,
        siblings=siblings,
        keys=keys,
    )


def levels_of(levels: object, options: VolumeOptions) -> int | Literal["auto"]:
    """Factors imply levels, and so does working in place."""
    if is_auto(levels):
        return AUTO
    count, factors = whole_number("levels", levels, 0), len(options.factors or ())
    if count and factors and count != factors:
        raise ParameterMismatch(
            f"levels is {count}, but factors has {factors} kernels; leave levels out"
        )
    return count or factors or (AUTO if options.in_place else 0)


def with_input(like: Arguments, x: Any, anonymous: bool = False) -> Arguments:
    """A job that works in place is its own output."""
    if like.options.as_volume:
        names = list(x) if isinstance(x, list | tuple) else [x]
        if not names or not all(isinstance(name, PATHS) for name in names):
            raise invalid("x", x, "a folder, a pattern or a list of files, with as_volume")
        places = SliceList(locate(name, anonymous=anonymous) for name in names)
        return like._replace(x=places if len(places) > 1 else places[0])
    x = as_input(x, anonymous)
    if not like.options.in_place:
        return like._replace(x=x)
    if like.out is not None or (place := path_of(x)) is None:
        raise ParameterMismatch("in_place takes the path or URL of an OME-Zarr, and no output")
    outputs_of(place)
    return like._replace(
        x=x,
        out=dataclasses.replace(place, anonymous=False)
        if isinstance(place, Url)
        else Path(real_of(place)),
    )


def as_input(x: Any, anonymous: bool = False) -> Any:
    """A URL's text as a `Url`, and anything else as it is."""
    kind = type(x)
    if kind is np.ndarray or not isinstance(x, PATHS) or (kind in TEXTS and ":/" not in str(x)):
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
    return isinstance(x, (*PATHS, SliceList)) or hasattr(x, "read")


def is_pipe(x: Any) -> bool:
    """Whether it is a file that can be read only once."""
    if isinstance(x, str | os.PathLike):
        return not os.path.isfile(x) and not os.path.isdir(x) and os.path.lexists(x)
    return hasattr(x, "read") and not (hasattr(x, "seekable") and x.seekable())


def extras_of(arguments: Arguments) -> tuple[Array | None, Array | None]:
    """Its mask and its indices, each of which may be given as a file."""
    mask, indices = arguments.mask, arguments.indices
    if mask is not None:
        mask = formats.load(mask) if isinstance(mask, Location) else as_host_array(mask, "mask")
    if isinstance(indices, Location):
        indices = formats.load(indices, "indices")
    return mask, None if indices is None else as_host_array(indices, "indices")


def target_of(arguments: Arguments, **fields: Any) -> Target:
    options = (
        None
        if arguments.options is NO_OPTIONS or arguments.options == NO_OPTIONS
        else arguments.options
    )
    return Target(stored_path(arguments.out or b""), arguments.overwrite, options=options, **fields)
