"""Writes outputs in a bucket, which has no rename, no lock and no append.

An object appears whole, with its recipe as metadata. A Zarr folder's chunks go straight to their
keys, and its root's metadata is written last. Whoever holds the output's claim may write to it.
"""

import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path

from poolq_shared.host import threads
from poolq_shared.storage.bucket_claims import (
    Claim,
    claim_of,
    claim_place,
    close_claim,
    put_claim,
    settled_claim,
    work_of,
)
from poolq_shared.storage.bucket_objects import (
    BUCKETS,
    contents_of,
    contents_of_object,
    delete,
    few_objects,
    note_of,
    put,
    put_checked,
    recipe_in,
)
from poolq_shared.storage.bucket_work import BucketWork, remove_late_chunks, taken_over
from poolq_shared.storage.buckets import NOTE, Missing, request
from poolq_shared.storage.interface import Bytes, Existing, finished_meanwhile, require_free
from poolq_shared.storage.locations import ZARR_ROOTS, Location, Url, is_document
from poolq_shared.storage.remote import REQUESTS, Fetched

# A larger object goes up in parts, which takes no condition.
_LARGEST_PUT = 2**26
_MOST_PARTS = 9000


class BucketOutputs:
    threads = REQUESTS

    def sync(self, places: Iterable[Location]) -> None:
        """A store answers a put only once the object is safe."""

    def write(self, place: Url, data: Bytes, *, synced: bool = False) -> None:
        put(place, data)

    def locked(self, place: Url) -> AbstractContextManager[object]:
        return nullcontext()

    def move_folders(self, moves: Sequence[tuple[Url, Url]], is_whole: Callable[[], bool]) -> None:
        """The store copies each object itself."""
        found = iter(
            threads.gather(BUCKETS.objects, [each for move in moves for each in move], REQUESTS)
        )
        copies, strays = dict[str, Url](), list[Url]()
        for (source, place), news, olds in zip(moves, found, found, strict=False):
            copies |= {place.key + each.key[len(source.key) :]: each for each in news}
            strays += [each for each in olds if each.key not in copies]

        def copy(key: str) -> None:
            request(copies[key], lambda client: client.copy(copies[key].key, key))

        try:
            if is_whole():
                delete(strays)
                threads.each(copy, copies, REQUESTS)
        except Missing:
            if is_whole():
                raise

    def remove(self, place: Url) -> None:
        delete([place] if place.known else BUCKETS.objects(place) or [place])

    def existing(self, place: Url) -> Existing | None:
        if not _is_zarr(place):
            known = place.known
            if known is None or (known and known.note is None):
                known = BUCKETS.get(place, (0, 1))
            return _existing_object(place, known) if known else None
        return _existing_zarr(place, BUCKETS.objects(place))

    def draft(self, private: Url) -> Path:
        return Path(tempfile.gettempdir(), f"poolq-{secrets.token_hex(8)}")

    def publish(self, draft: Path, place: Url, recipe: str, overwrite: bool) -> None:
        if not draft.is_dir():
            self.upload(lambda: _pieces(draft), draft.stat().st_size, place, recipe, overwrite)
            return
        if (found := self.existing(place)) and found.recipe == recipe:
            return
        work = self._claim(
            place, Claim(recipe, secrets.token_hex(8), b"", _documents(draft)), overwrite
        )
        chunks = (
            path for path in draft.rglob("*") if path.is_file() and not is_document(path.name)
        )
        threads.each(
            lambda path: work.write(str(path.relative_to(draft)), path.read_bytes()),
            chunks,
            REQUESTS,
        )
        work.commit()

    def upload(
        self,
        content: Callable[[], Iterator[Bytes]],
        size: int,
        place: Url,
        recipe: str,
        overwrite: bool,
    ) -> None:
        """Publishes one object. `content` is called again if the upload has to start over."""

        def check(found: Fetched | None) -> None:
            require_free(place, found and _existing_object(place, found), overwrite)

        note = note_of(recipe, contents_of_object(place, size))
        if size <= _LARGEST_PUT:
            put_checked(place, cache(lambda: b"".join(content())), note, check)
            return
        check(BUCKETS.get(place, (0, 1)))
        options = {"chunk_size": max(2**23, size // _MOST_PARTS), "max_concurrency": 8}
        request(
            place,
            lambda client: client.put(
                place.key, _one_ahead(content()), attributes={NOTE: note}, **options
            ),
        )

    def find_work(self, place: Url, recipe: str) -> BucketWork | None:
        found = settled_claim(place, recipe)
        return BucketWork(place, found) if found and found.claim.can_resume(recipe) else None

    def begin_work(
        self,
        place: Url,
        recipe: str,
        overwrite: bool,
        blueprint: bytes,
        create: Callable[[Path], None],
    ) -> BucketWork:
        with tempfile.TemporaryDirectory() as name:
            if _is_zarr(place):
                create(Path(name))
            documents = _documents(Path(name, "draft"))
        return self._claim(
            place, Claim(recipe, secrets.token_hex(8), blueprint, documents), overwrite
        )

    def clear_work(self, place: Url, recipe: str) -> None:
        if not (listed := BUCKETS.objects(work_of(place))):
            return
        found = settled_claim(place, "")
        if found and found.claim.documents and found.claim.recipe != recipe:
            return  # That run may be removing the output, and has to be left to replace it.
        is_held = found and close_claim(place, found)
        delete([*_parts(place, listed), *([claim_place(place)] if is_held else [])])

    def _claim(self, place: Url, claim: Claim, overwrite: bool) -> BucketWork:
        stored = None
        while stored is None:
            other, listed, output = threads.together(
                lambda: settled_claim(place, claim.recipe),
                lambda: BUCKETS.objects(work_of(place)),
                lambda: few_objects(place) if claim.documents else None,
            )
            if other and claim.blueprint and other.claim.can_resume(claim.recipe):
                return BucketWork(place, other, listed, output)
            found = self.existing(place) if output is None else _existing_zarr(place, output)
            if found and found.recipe == claim.recipe:
                raise finished_meanwhile(place)
            require_free(place, found, overwrite)
            claim.ready = not (other or found or listed)  # There is nothing to clear.
            stored = put_claim(place, claim, other)
        if claim.ready:
            return BucketWork(place, stored, [])
        old = BUCKETS.objects(place) if claim.documents else []
        old += _parts(place, BUCKETS.objects(work_of(place)))
        if old:
            BucketWork(place, stored).require_claim()
            # The root goes first, so that no part of the old output looks finished.
            roots = [each for each in old if each.parent == place and each.name in ZARR_ROOTS]
            delete(roots)
            delete([each for each in old if each not in roots])
        claim.ready = True
        if (stored := put_claim(place, claim, stored)) is None:
            raise taken_over(place)
        return BucketWork(place, stored, [])


def _parts(place: Url, work: list[Url]) -> list[Url]:
    return [each for each in work if each.parent != work_of(place)]


def _existing_zarr(place: Url, files: list[Url]) -> Existing | None:
    """A listing may miss what a run writes meanwhile, so it takes two to call a folder foreign."""
    found = _judge_zarr(place, files)
    if found and found.recipe is None:
        return _judge_zarr(place, BUCKETS.objects(place), mends=True)
    return found


def _judge_zarr(place: Url, files: list[Url], *, mends: bool = False) -> Existing | None:
    if not files:
        return None
    for each in files:
        if each.parent == place and each.name in ZARR_ROOTS and (root := BUCKETS.get(each)):
            recipe = recipe_in(root.note or "", contents_of(place, files))
            if recipe is None and root.note and mends:
                recipe = remove_late_chunks(place, files, root.note)
            return Existing(recipe)
    return Existing("") if claim_of(place) else Existing(None, is_other_folder=True)


def _existing_object(place: Url, found: Fetched) -> Existing:
    return Existing(recipe_in(found.note or "", contents_of_object(place, found.version.size)))


def _is_zarr(place: Url) -> bool:
    return place.suffix.lower() == ".zarr"


def _documents(folder: Path) -> dict[str, bytes]:
    found = (path for path in folder.rglob("*") if is_document(path.name))
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, 2**23), b"")


def _one_ahead(pieces: Iterator[Bytes]) -> Iterator[Bytes]:
    """Makes the next piece on another thread. obstore cannot be called from within itself."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, pieces, None)
        while (piece := coming.result()) is not None:
            coming = thread.submit(next, pieces, None)
            yield piece
