"""Writes outputs in a bucket, which has no rename, no lock and no append.

An object appears whole, with its recipe as metadata. A Zarr folder's chunks go straight to their
keys, and its root's metadata is written last. Whoever holds the output's claim may write to it.
"""

import itertools
import re
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

import msgspec

from poolq_shared.errors import NotFound
from poolq_shared.host import threads
from poolq_shared.storage.buckets import NOTE, Buckets, Conflict, Missing, fetched, request
from poolq_shared.storage.interface import Bytes, Existing, Range, finished_meanwhile, require_free
from poolq_shared.storage.locations import ZARR_ROOTS, Location, Url, is_document, private
from poolq_shared.storage.remote import REQUESTS, Fetched, RemoteTree, digest_of

_FORMAT = 1
# A larger object goes up in parts, which takes no condition.
_LARGEST_PUT = 2**26
_MOST_PARTS = 9000
# How long a run waits for another of the same job to clear an old output, or to upload a small one.
_WAIT_SECONDS = 10

_buckets = Buckets()


class _Claim(msgspec.Struct):
    """Says which run makes an output. A stored format: a field may be added with a default."""

    recipe: str
    token: str
    blueprint: bytes
    documents: dict[str, bytes]  # The metadata of a Zarr output, by key.
    ready: bool = False  # Whether the old output is gone.


class BucketWork(RemoteTree):
    """As a `Tree`, it is the Zarr output. A tile's mark lists the chunks that it wrote."""

    def __init__(
        self,
        place: Url,
        claim: _Claim,
        listed: Iterable[Url] | None = None,
        output: list[Url] | None = None,
    ) -> None:
        """`listed` and `output` are the objects of the work and of the output, if known."""
        super().__init__(_buckets, place)
        self._claim, self.blueprint = claim, claim.blueprint
        self.folder = _work(place) / claim.token
        self._written: list[Url] = []
        self._marked = 0
        self._listed, self._output = listed, output

    def read(self, key: str, part: Range | None = None) -> Bytes | None:
        return self._claim.documents.get(key) if is_document(key) else super().read(key, part)

    def write(self, key: str, data: Bytes) -> None:
        """A run that has lost its claim can replace nothing that the next has written."""
        self._written.append(
            _replace(self.root / key, lambda: data, "", lambda found: self._require_claim())
        )

    def mark(self, name: str, data: bytes = b"") -> None:
        urls, self._marked = self._written[self._marked :], len(self._written)
        place = self.folder / name
        found = _put(place, data or "".join(f"{self._key_of(url)}\n" for url in urls).encode())
        if self._listed is not None:
            self._marks[place.parent.name].add(place.at(place.key, found))

    def marks(self, folder: str) -> list[str]:
        """Those that others make after the first call are not seen."""
        return [each.name for each in self._marks.get(folder, ())]

    def audit(self) -> None:
        if self._claim.documents and self._marks:
            self._sort_out()

    def twin(self) -> "BucketWork":
        return BucketWork(self.root, self._claim)

    def discard(self) -> None:
        own, found = threads.together(
            lambda: _buckets.objects(self.folder), lambda: _claim_of(self.root)
        )
        is_held = found and found[0].token == self._claim.token
        _delete([*own, _claim_place(self.root)] if is_held else own)

    def commit(self, check: Callable[[], None] = lambda: None) -> None:
        """Makes a Zarr output whole and ends the work, unless `check` raises."""
        _, sorted_out = threads.together(check, partial(self._sort_out, is_complete=True))
        if sorted_out is None:
            raise NotFound(f"some chunks of the unfinished {self.root} are gone; run it again")
        chunks, strays = sorted_out
        if strays or self._written or len(self._claim.documents) > 1:
            self._require_claim()
        _delete(strays)
        documents, before = dict(self._claim.documents), len(self._written)
        root = next(name for name in ZARR_ROOTS if name in documents)
        last = documents.pop(root)
        threads.each(lambda item: self.write(*item), documents.items(), REQUESTS)
        note = _note(self._claim.recipe, _contents(self.root, [*chunks, *self._written[before:]]))
        _replace(self.root / root, lambda: last, note, lambda found: self._require_claim())
        now, _ = threads.together(
            lambda: _claim_of(self.root),
            lambda: _delete([*itertools.chain(*self._marks.values()), self.folder / "batch"]),
        )
        if now and now[0].recipe != self._claim.recipe:
            if (found := _buckets.get(self.root / root)) and found.note == note:
                _delete([self.root / root])
            self._require_claim()
        if now and now[0].token == self._claim.token:
            _delete([_claim_place(self.root)])

    def _key_of(self, url: Url) -> str:
        return url.key[len(self.root.key) + 1 :]

    @cached_property
    def _marks(self) -> dict[str, set[Url]]:
        """By their folders."""
        self._listed = _buckets.objects(self.folder) if self._listed is None else self._listed
        marks = defaultdict(set)
        for each in self._listed:
            if each.parent.name.startswith("done-") and each.parent.parent == self.folder:
                marks[each.parent.name].add(each)
        return marks

    def _sort_out(self, is_complete: bool = False) -> tuple[list[Url], list[Url]] | None:
        """The chunks that tiles wrote, and the strays. None if it took back marks for lost ones."""
        marks = list(itertools.chain(*self._marks.values()))
        stated = sum(mark.known.version.size for mark in marks)
        for objects in (None if self._written else self._output, None):
            listed = _buckets.objects(self.root) if objects is None else objects
            present = {self._key_of(each): each for each in listed if not is_document(each.key)}
            if is_complete and marks and stated == sum(len(key) + 1 for key in present):
                return list(present.values()), []  # The lengths add up, so no mark need be read.
            if objects is None:
                break
        lists = threads.gather(_buckets.read, marks, REQUESTS)
        wanted, lost = set(map(self._key_of, self._written)), []
        for mark, data in zip(marks, lists, strict=True):
            # The mark of a piece of a window holds its result instead.
            keys = bytes(data).decode().split("\n")[:-1] if data and data[:2] != b"PK" else []
            wanted.update(keys)
            lost += [] if data is not None and present.keys() >= set(keys) else [mark]
        _delete(lost)
        for mark in lost:
            self._marks[mark.parent.name].remove(mark)
        if lost or not present.keys() >= wanted:
            return None
        return [present.pop(key) for key in wanted], list(present.values())

    def _require_claim(self) -> None:
        found = _settled_claim(self.root, self._claim)
        if found is None or found[0].token != self._claim.token:
            raise NotFound(f"another run has taken over the unfinished {self.root}")


class BucketOutputs:
    threads = REQUESTS

    def sync(self, places: Iterable[Location]) -> None:
        """A store answers a put only once the object is safe."""

    def write(self, place: Url, data: Bytes, *, synced: bool = False) -> None:
        _put(place, data)

    def locked(self, place: Url) -> AbstractContextManager[object]:
        return nullcontext()

    def move_folders(self, moves: Sequence[tuple[Url, Url]], is_whole: Callable[[], bool]) -> None:
        """The store copies each object itself."""
        found = iter(
            threads.gather(_buckets.objects, [each for move in moves for each in move], REQUESTS)
        )
        copies, strays = dict[str, Url](), list[Url]()
        for (source, place), news, olds in zip(moves, found, found, strict=False):
            copies |= {place.key + each.key[len(source.key) :]: each for each in news}
            strays += [each for each in olds if each.key not in copies]

        def copy(key: str) -> None:
            request(copies[key], lambda client: client.copy(copies[key].key, key))

        try:
            if is_whole():
                _delete(strays)
                threads.each(copy, copies, REQUESTS)
        except Missing:
            if is_whole():
                raise

    def remove(self, place: Url) -> None:
        _delete([place] if place.known else _buckets.objects(place) or [place])

    def existing(self, place: Url) -> Existing | None:
        if not _is_zarr(place):
            known = place.known
            if known is None or (known and known.note is None):
                known = _buckets.get(place, (0, 1))
            return Existing(_recipe_in(known.note or "", "")) if known else None
        return self._existing_zarr(place, _buckets.objects(place))

    def _existing_zarr(self, place: Url, files: list[Url]) -> Existing | None:
        if not files:
            return None
        for each in files:
            if each.parent == place and each.name in ZARR_ROOTS and (root := _buckets.get(each)):
                return Existing(_recipe_in(root.note or "", _contents(place, files)))
        return Existing("") if _claim_of(place) else Existing(None, is_other_folder=True)

    def draft(self, private: Url) -> Path:
        return Path(tempfile.gettempdir(), f"poolq-{secrets.token_hex(8)}")

    def publish(self, draft: Path, place: Url, recipe: str, overwrite: bool) -> None:
        if not draft.is_dir():
            self.upload(lambda: _pieces(draft), draft.stat().st_size, place, recipe, overwrite)
            return
        if (found := self.existing(place)) and found.recipe == recipe:
            return
        work = self._claim(
            place, _Claim(recipe, secrets.token_hex(8), b"", _documents(draft)), overwrite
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
            require_free(place, found and Existing(_recipe_in(found.note or "", "")), overwrite)

        note = _note(recipe, "")
        if size <= _LARGEST_PUT:
            _replace(place, cache(lambda: b"".join(content())), note, check)
            return
        check(_buckets.get(place, (0, 1)))
        options = {"chunk_size": max(2**23, size // _MOST_PARTS), "max_concurrency": 8}
        request(
            place,
            lambda client: client.put(
                place.key, _one_ahead(content()), attributes={NOTE: note}, **options
            ),
        )

    def find_work(self, place: Url, recipe: str) -> BucketWork | None:
        claim = found[0] if (found := _settled_claim(place, _Claim(recipe, "", b"", {}))) else None
        is_usable = claim is not None and claim.recipe == recipe and claim.ready and claim.blueprint
        return BucketWork(place, claim) if claim and is_usable else None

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
            place, _Claim(recipe, secrets.token_hex(8), blueprint, documents), overwrite
        )

    def _claim(self, place: Url, claim: _Claim, overwrite: bool) -> BucketWork:
        encode = msgspec.msgpack.encode
        while True:
            held, listed, output = threads.together(
                lambda: _settled_claim(place, claim),
                lambda: _buckets.objects(_work(place)),
                lambda: _few_objects(place) if claim.documents else None,
            )
            other, tags = held or (None, "create")
            if other is not None and other.token == claim.token:
                break
            if (
                other
                and other.recipe == claim.recipe
                and other.ready
                and other.blueprint
                and claim.blueprint
            ):
                return BucketWork(place, other, listed, output)
            found = self.existing(place) if output is None else self._existing_zarr(place, output)
            if found and found.recipe == claim.recipe:
                raise finished_meanwhile(place)
            require_free(place, found, overwrite)
            claim.ready = not (other or found or listed)  # There is nothing to clear.
            with suppress(Conflict):
                tags = _put(_claim_place(place), encode(claim), tags).tags
                break
        work = BucketWork(place, claim, [])
        if claim.ready:
            return work
        old = _buckets.objects(place) if claim.documents else []
        old += [each for each in _buckets.objects(_work(place)) if each.parent != _work(place)]
        if old:
            work._require_claim()
            # The root goes first, so that no part of the old output looks finished.
            roots = [each for each in old if each.parent == place and each.name in ZARR_ROOTS]
            _delete(roots)
            _delete([each for each in old if each not in roots])
        claim.ready = True
        try:
            _put(_claim_place(place), encode(claim), tags)
        except Conflict:
            work._require_claim()
        return work


def _work(place: Url) -> Url:
    return cast(Url, private(place, "work"))


def _claim_place(place: Url) -> Url:
    return _work(place) / f"claim-{_FORMAT}.msgpack"


def _claim_of(place: Url) -> tuple[_Claim, Any] | None:
    """The claim, and what a put that replaces it has to name."""
    if (found := _buckets.get(_claim_place(place))) is None:
        return None
    try:
        return msgspec.msgpack.decode(found.data, type=_Claim), found.tags
    except msgspec.DecodeError:
        return _Claim("", "", b"", {}), found.tags


def _settled_claim(place: Url, own: _Claim) -> tuple[_Claim, Any] | None:
    """Waits while another run of the same job is in a step that it does alone."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while (found := _claim_of(place)) and time.monotonic() < deadline:
        other = found[0]
        if (
            other.recipe != own.recipe
            or other.token == own.token
            or (other.ready and other.blueprint)
        ):
            break
        time.sleep(0.1)
    return found


def _is_zarr(place: Url) -> bool:
    return place.suffix.lower() == ".zarr"


def _few_objects(place: Url) -> list[Url] | None:
    """What a folder holds, if one request tells it all."""
    return found if len(found := _buckets.objects(place, None, 1000)) < 999 else None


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


def _contents(place: Url, files: Iterable[Url]) -> str:
    """A digest of a Zarr folder's objects, which tells whether someone has edited it."""
    rest = (each for each in files if each.parent != place or each.name not in ZARR_ROOTS)
    listed = sorted((each.key[len(place.key) :], each.known.version.touched_ns) for each in rest)
    return f"{digest_of(listed):x}"


def _note(recipe: str, contents: str) -> str:
    return f"{_FORMAT}-{recipe}-{contents}"


def _recipe_in(note: str, contents: str) -> str | None:
    match = re.fullmatch(rf"{_FORMAT}-(\w+)-{contents}", note)
    return match[1] if match else None


def _put(place: Url, data: Bytes, mode: Any = "overwrite", note: str = "") -> Fetched:
    options = {"mode": mode, "attributes": {NOTE: note} if note else None, "use_multipart": False}
    reply = request(place, lambda client: client.put(place.key, data, **options))
    return fetched(place, reply | {"size": len(data), "last_modified": datetime.now(UTC)})


def _replace(
    place: Url, content: Callable[[], Bytes], note: str, check: Callable[[Fetched | None], None]
) -> Url:
    """Puts an object. What is there already is replaced only in the version that passed `check`."""
    mode = "create"
    while True:
        with suppress(Conflict):
            return place.at(place.key, _put(place, content(), mode, note))
        found = _buckets.get(place, (0, 1))
        if found is not None and note and found.note == note:
            return place.at(place.key, found)
        check(found)
        mode = "create" if found is None else found.tags


def _delete(urls: Sequence[Url]) -> None:
    try:
        if urls:
            request(urls[0], lambda client: client.delete([each.key for each in urls]))
    except Missing:  # Azure gives up on the rest, if one is gone already.
        if len(urls) > 1:
            threads.each(lambda each: _delete([each]), urls, REQUESTS)
