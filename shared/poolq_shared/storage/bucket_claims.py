"""The claim on an output in a bucket, which stands in for a lock."""

import secrets
import time
from typing import Any, NamedTuple, cast

import msgspec

from poolq_shared.storage.bucket_objects import BUCKETS, FORMAT, put
from poolq_shared.storage.buckets import Conflict, Missing
from poolq_shared.storage.locations import Url, private

# How long a run waits for another to clear an old output, to upload a small one, or to leave.
_WAIT_SECONDS = 10


class Claim(msgspec.Struct):
    """Says which run makes an output. A stored format: a field may be added with a default."""

    recipe: str
    token: str
    blueprint: bytes
    documents: dict[str, bytes]  # The metadata of a Zarr output, by key.
    ready: bool = False  # Whether the old output is gone.
    closed: bool = False  # Whether its run is about to delete it.

    def can_resume(self, recipe: str) -> bool:
        return self.recipe == recipe and self.ready and bool(self.blueprint)


class Stored(NamedTuple):
    claim: Claim
    tags: Any  # What a put that replaces it has to name.


def work_of(place: Url) -> Url:
    return cast(Url, private(place, "work"))


def claim_place(place: Url) -> Url:
    return work_of(place) / f"claim-{FORMAT}.msgpack"


def claim_of(place: Url) -> Stored | None:
    if (found := BUCKETS.get(claim_place(place))) is None:
        return None
    try:
        return Stored(msgspec.msgpack.decode(found.data, type=Claim), found.tags)
    except msgspec.DecodeError:
        return Stored(Claim("", "", b"", {}), found.tags)


def settled_claim(place: Url, recipe: str, token: str = "") -> Stored | None:
    """Waits while another run leaves, or one of the same job is in a step that it does alone."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while (found := claim_of(place)) and time.monotonic() < deadline:
        other = found.claim
        is_busy = other.recipe == recipe and other.token != token and not other.can_resume(recipe)
        if not (is_busy or other.closed):
            break
        time.sleep(0.1)
    return found


def put_claim(place: Url, claim: Claim, old: Stored | None) -> Stored | None:
    """None if `old` is no longer what lies there."""
    try:
        mode = old.tags if old else "create"
        return Stored(claim, put(claim_place(place), msgspec.msgpack.encode(claim), mode).tags)
    except (Conflict, Missing):
        found = claim_of(place)  # A put that was sent twice meets itself.
        return found if found and found.claim == claim else None


def close_claim(place: Url, old: Stored) -> bool:
    """Whether the claim may now be deleted.

    A delete takes no condition, so without this it could remove the claim of the next run.
    """
    closed = Claim(old.claim.recipe, secrets.token_hex(8), b"", {}, closed=True)
    return put_claim(place, closed, old) is not None
