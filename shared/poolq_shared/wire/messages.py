"""What producers and workers store for each other, as MessagePack.

These are stored formats: a later release must read all that an earlier one wrote. A field may be
added with a default; any other change needs a new `FORMAT`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.config.array_keys import NO_KEYS, ArrayKeys
from poolq_shared.errors import NetworkNotRead, NotAllocated, OutOfBounds, PoolqError, Unsupported
from poolq_shared.host.shared_memory import Place
from poolq_shared.limits import MAX_LEVELS, MAX_REQUEST_BYTES
from poolq_shared.outputs.row_list import Listed
from poolq_shared.outputs.target import Hex, Target, recipe_by_name
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict, require_poolings
from poolq_shared.profile import Stage
from poolq_shared.status import StatusCode
from poolq_shared.storage.interface import Stamp, Version
from poolq_shared.storage.locations import Location, locate
from poolq_shared.tiling.blueprint import Blueprint, decode_blueprint
from poolq_shared.tiling.tiles import Tile
from poolq_shared.wire.tensors import Tensor

FORMAT = 2


class NewerFormat(Unsupported):
    """A later release wrote it."""


class Tiling(msgspec.Struct, frozen=True):
    """Makes a job a tiled one. Its tiles are the jobs of another batch."""

    blueprint: msgspec.Raw  # A result returns it as it came, which its producer can read.
    batch: Hex
    gate: str
    # Whether its producer has recorded the tiles, and its collector assembles them. Otherwise the
    # workers do both.
    fed: bool

    def decoded(self) -> Blueprint:
        try:
            return decode_blueprint(bytes(self.blueprint))
        except msgspec.DecodeError as error:
            raise NetworkNotRead(f"the request cannot be read: {error}") from error


# A file's path as given, which is its id; its absolute path; its real one; and its `Version`.
Follower = tuple[bytes, bytes, bytes, tuple[int, int, int, int]]


class Followers(msgspec.Struct, array_like=True):
    """The next rows of a stack, whose jobs differ from their leader's only in their files.

    One producer names the files for a whole fleet, so it leaves the rest of their specs to workers.
    """

    settings: bytes  # The share of each recipe that they have in common.
    files: list[Follower]


class JobSpec(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    index: int
    x: Tensor | None = None  # None: the producer has not read the input, or could not.
    mask: Tensor | None = None
    indices: Tensor | None = None
    source: bytes = b""  # The file that the input came from.
    key: str | None = None
    stamp: Stamp | None = None  # If set, the worker reads `source`, and `x` does not travel.
    anonymous: bool = False  # Whether `source` is read with no credentials.
    history: tuple[int, int] | None = None  # The rest of the `Version` that `stamp` starts.
    target: Target | None = None
    output_at: Place | None = None  # Room for the outputs of the first attempt.
    levels: int | Literal["auto"] = 0
    tiling: Tiling | None = None  # If set, nothing travels with the job itself.
    tile: Tile | None = None  # Set if it is a tile, whose arrays then hold only its span.
    # The shape of the input that it is a tile of.
    full_shape: Shape = msgspec.field(default=(), name="whole")
    deeper: tuple[dict[str, Any], ...] = ()  # The poolings of the tile's further levels.
    poolings: bytes = b""  # All of them, if they were given as a list. The request has the first.
    regions: Tensor | None = None
    keys: ArrayKeys = NO_KEYS  # What they name travels too, unless only the worker opens the job.
    followers: Followers | None = None  # `decode_request` makes jobs of them.

    @property
    def place(self) -> Location:
        return locate(self.source, anonymous=self.anonymous)

    @property
    def version(self) -> Version:
        assert self.stamp is not None
        return Version(*self.stamp, *(self.history or ()))

    def tensors(self) -> list[Tensor]:
        """The inputs that travel, in the order in which they are stored."""
        return [tensor for tensor in self._travelling() if tensor is not None]

    def inputs(self, arrays: Sequence[Array]) -> Inputs:
        """Names the arrays that `tensors` describes. Any regions are the last of them."""
        if len(arrays) == 1 and self.mask is self.indices is self.regions is None:
            return Inputs(arrays[0])
        rest = iter(arrays)
        return Inputs._make(tensor and next(rest) for tensor in self._travelling()[:3])

    def _travelling(self) -> tuple[Tensor | None, ...]:
        return None if self.stamp or self.tiling else self.x, self.mask, self.indices, self.regions


class Request(msgspec.Struct, forbid_unknown_fields=True):
    """The jobs of one Celery message, which itself holds only the request's id."""

    format: int
    pooling: dict[str, Any]
    config: dict[str, Any]
    jobs: list[JobSpec]


class Result(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    index: int
    status: StatusCode
    message: str = ""
    tensors: tuple[Tensor, ...] = ()
    target: Target | None = None
    profile: int | None = None  # A position in its report's `profiles`.
    tile: Tile | None = None
    tiling: Tiling | None = None  # Set if the output is still to be assembled from tiles.
    is_list: bool = False  # Whether its tensors are those of a list of poolings.

    @property
    def file_target(self) -> Target | None:
        """None for a row of a stack that is returned."""
        return self.target if self.target is not None and self.target.path else None


class Saved(msgspec.Struct, array_like=True):
    """Rows that lie in their stack's folder. A producer collects them from a whole fleet.

    So their results are stored with no target, and `decode_report` gives each the first one's.
    """

    target: Target
    listed: list[Listed]


class Report(msgspec.Struct, array_like=True):
    """The results that one step of the ledger records. Its scripts write this form too."""

    results: list[Result]
    profiles: list[list[Stage]] = []
    saved: Saved | None = None

    @property
    def listed(self) -> list[Listed]:
        """The rows of its OK jobs, if they are those of a stack."""
        shared, listed = (self.saved.target, self.saved.listed) if self.saved else (None, [])
        targets = (r.target for r in self.results) if len(listed) < len(self.results) else ()
        return listed + [Listed.of(each) for each in targets if each and each is not shared]


class Worker(msgspec.Struct, frozen=True):
    """A live worker. `busy` of its `slots` were running a request at its last heartbeat."""

    name: str
    device: str
    pid: int
    slots: int
    busy: int
    allow: tuple[str, ...] = ()  # The folders whose files it may open.
    memory: int = 0  # The bytes that one request may take there.


class _Header(msgspec.Struct):
    format: int


encode = msgspec.msgpack.Encoder().encode
_decode_header = msgspec.msgpack.Decoder(_Header).decode
_decode_request = msgspec.msgpack.Decoder(Request).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode


def encode_poolings(poolings: Sequence[Pooling]) -> bytes:
    return encode([pooling_to_dict(each) for each in poolings]) if poolings else b""


@lru_cache(maxsize=256)
def decode_poolings(data: bytes) -> tuple[Pooling, ...]:
    try:
        return (
            require_poolings([Pooling(**each) for each in msgspec.msgpack.decode(data)])
            if data
            else ()
        )
    except (msgspec.DecodeError, TypeError) as error:
        raise NetworkNotRead(f"the request cannot be read: {error}") from error


def failure(index: int, error: PoolqError) -> Result:
    return Result(index, error.status, error.message)


def check_format(version: int) -> None:
    if version > FORMAT:
        raise NewerFormat(
            f"the record has format version {version}, and this poolq reads up to {FORMAT}; "
            "upgrade it"
        )


def decode_request(data: bytes | None) -> Request:
    if data is None:
        raise NotAllocated("the job's input is gone from Redis; submit it again")
    if len(data) > MAX_REQUEST_BYTES:
        raise OutOfBounds(
            f"the request has {len(data):,} bytes; the limit is {MAX_REQUEST_BYTES:,}"
        )
    try:
        check_format(_decode_header(data).format)
        request = _decode_request(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise NetworkNotRead(f"the request cannot be read: {error}") from error
    for spec in request.jobs if request.format == 1 else ():  # Its levels share one pooling.
        spec.deeper = (request.pooling,) * min(spec.tile.deeper if spec.tile else 0, MAX_LEVELS)
    request.jobs = [job for spec in request.jobs for job in _with_followers(spec)]
    return request


def _with_followers(leader: JobSpec) -> Iterator[JobSpec]:
    followers, leader.followers = leader.followers, None
    yield leader
    if followers is None:
        return
    if (target := leader.target) is None or (row := target.row) is None:
        raise NetworkNotRead("the request cannot be read: only a row has followers")
    for step, (id, source, real, version) in enumerate(followers.files, 1):
        recipe = recipe_by_name(followers.settings, real, version, leader.key)
        yield replace(
            leader,
            index=leader.index + step,
            source=source,
            stamp=version[:2],
            history=version[2:],
            target=replace(
                target, recipe=recipe, row=replace(row, position=row.position + step, id=id)
            ),
        )


def encode_report(report: Report) -> bytes:
    results, saved = [], None
    for result in report.results:
        if (target := result.target) and target.row and not (result.tensors or result.tiling):
            saved = saved or Saved(target, [])
            saved.listed.append(Listed.of(target))
            results.append(replace(result, target=None))
        else:
            results.append(result)
    return encode(Report(results, report.profiles, saved))


def decode_report(data: bytes) -> Report:
    try:
        report = _decode_report(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise NetworkNotRead(f"an outcome in Redis cannot be read: {error}") from error
    if saved := report.saved:
        for result in report.results:
            if result.target is None and not result.status:
                result.target = saved.target
    return report


def tally_of(report: Report) -> str:
    """What a report adds to the fleet's counters: each name, then its increment."""
    tally = Counter[str]()
    kinds = Counter([(result.status, result.profile) for result in report.results])
    for (status, profile), jobs in kinds.items():
        tally[f"outcomes:{status.value}"] += jobs
        for stage in () if profile is None else report.profiles[profile]:
            tally[f"microseconds:{stage.layer_type}"] += round(stage.real_time_us * jobs)
    return " ".join(f"{name} {count}" for name, count in tally.items() if count)
