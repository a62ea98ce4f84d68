"""An unfinished output in a bucket: its chunks, and the marks of its tiles."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, partial

from poolq_shared.errors import NotFound
from poolq_shared.host import threads
from poolq_shared.storage.bucket_claims import (
    Stored,
    claim_of,
    claim_place,
    close_claim,
    settled_claim,
    work_of,
)
from poolq_shared.storage.bucket_objects import (
    BUCKETS,
    contents_of,
    delete,
    note_of,
    put,
    put_checked,
    recipe_in,
)
from poolq_shared.storage.interface import Bytes, Range
from poolq_shared.storage.locations import ZARR_ROOTS, Url, is_document
from poolq_shared.storage.remote import REQUESTS, RemoteTree, digest_of

# Late chunks are sought among so many of an output's newest objects.
_MOST_LATE = 4096


class BucketWork(RemoteTree):
    """As a `Tree`, it is the Zarr output. A tile's mark lists the chunks that it wrote."""

    def __init__(
        self,
        place: Url,
        stored: Stored,
        listed: Iterable[Url] | None = None,
        output: list[Url] | None = None,
    ) -> None:
        """`listed` and `output` are the objects of the work and of the output, if known."""
        super().__init__(BUCKETS, place)
        self._stored, self._claim, self.blueprint = stored, stored.claim, stored.claim.blueprint
        self.folder = work_of(place) / stored.claim.token
        self._read: set[str] = set()
        self._written: list[Url] = []
        self._marked = 0
        self._listed, self._output = listed, output

    def read(self, key: str, part: Range | None = None) -> Bytes | None:
        if is_document(key):
            return self._claim.documents.get(key)
        self._read.add(key)
        return super().read(key, part)

    def write(self, key: str, data: Bytes) -> None:
        """A run that has lost its claim can replace nothing that the next has written.

        Of two that share a claim, the first one's chunk stays, since it may have recorded the ETag.
        A chunk that was read first is being added to.
        """
        note = "" if key in self._read else _note_of_chunk(self._claim.token, self.root / key)
        self._written.append(
            put_checked(self.root / key, lambda: data, note, lambda found: self.require_claim())
        )

    def mark(self, name: str, data: bytes = b"") -> None:
        urls, self._marked = self._written[self._marked :], len(self._written)
        place = self.folder / name
        found = put(place, data or "".join(f"{self._key_of(url)}\n" for url in urls).encode())
        if self._listed is not None:
            self._marks[place.parent.name].add(place.at(place.key, found))

    def marks(self, folder: str) -> list[str]:
        """Those that others make after the first call are not seen."""
        return [each.name for each in self._marks.get(folder, ())]

    def audit(self) -> None:
        if self._claim.documents and self._marks:
            self._sort_out()

    def twin(self) -> "BucketWork":
        return BucketWork(self.root, self._stored)

    def discard(self) -> None:
        own, is_held = threads.together(
            lambda: BUCKETS.objects(self.folder), lambda: close_claim(self.root, self._stored)
        )
        delete([*own, claim_place(self.root)] if is_held else own)

    def commit(self, check: Callable[[], None] = lambda: None) -> None:
        """Makes a Zarr output whole and ends the work, unless `check` raises."""
        checks = [check]
        if self._written or len(self._claim.documents) > 1:
            checks.append(self.require_claim)
        sorted_out, *_ = threads.together(partial(self._sort_out, is_complete=True), *checks)
        if sorted_out is None:
            raise NotFound(f"some chunks of the unfinished {self.root} are gone; run it again")
        chunks, strays = sorted_out
        if strays:
            self.require_claim()
        delete(strays)
        documents, before = dict(self._claim.documents), len(self._written)
        root = next(name for name in ZARR_ROOTS if name in documents)
        last = documents.pop(root)
        threads.each(lambda item: self.write(*item), documents.items(), REQUESTS)
        note = note_of(
            self._claim.recipe, contents_of(self.root, [*chunks, *self._written[before:]])
        )
        _, own = threads.together(
            lambda: put_checked(
                self.root / root, lambda: last, note, lambda _: self.require_claim()
            ),
            lambda: BUCKETS.objects(self.folder),
        )
        is_held, _ = threads.together(
            lambda: close_claim(self.root, self._stored), lambda: delete(own)
        )
        if is_held:
            delete([claim_place(self.root)])
        elif (now := claim_of(self.root)) and now.claim.recipe != self._claim.recipe:
            if (found := BUCKETS.get(self.root / root)) and found.note == note:
                delete([self.root / root])
            self.require_claim()

    def _key_of(self, url: Url) -> str:
        return url.key[len(self.root.key) + 1 :]

    @cached_property
    def _marks(self) -> dict[str, set[Url]]:
        """By their folders."""
        self._listed = BUCKETS.objects(self.folder) if self._listed is None else self._listed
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
            listed = BUCKETS.objects(self.root) if objects is None else objects
            present = {self._key_of(each): each for each in listed if not is_document(each.key)}
            if is_complete and marks and stated == sum(len(key) + 1 for key in present):
                return list(present.values()), []  # The lengths add up, so no mark need be read.
            if objects is None:
                break
        lists = threads.gather(BUCKETS.read, marks, REQUESTS)
        wanted, lost = set(map(self._key_of, self._written)), []
        for mark, data in zip(marks, lists, strict=True):
            # The mark of a piece of a window holds its result instead.
            keys = bytes(data).decode().split("\n")[:-1] if data and data[:2] != b"PK" else []
            wanted.update(keys)
            lost += [] if data is not None and present.keys() >= set(keys) else [mark]
        delete(lost)
        for mark in lost:
            self._marks[mark.parent.name].remove(mark)
        if lost or not present.keys() >= wanted:
            return None
        return [present.pop(key) for key in wanted], list(present.values())

    def require_claim(self) -> None:
        found = settled_claim(self.root, self._claim.recipe, self._claim.token)
        if found is None or found.claim.token != self._claim.token:
            raise taken_over(self.root)


def remove_late_chunks(place: Url, files: list[Url], note: str) -> str | None:
    """Gives the recipe in a root's `note`, if one run's chunks were all that spoilt its output.

    A run that has lost its claim can still create chunks, even after the next run has finished.
    """
    newest = heapq.nlargest(_MOST_LATE, files, key=lambda each: each.known.version.modified_ns)
    heads = threads.gather(lambda each: BUCKETS.get(each, (0, 1)), newest, REQUESTS)
    by_token = defaultdict(set)
    for each, head in zip(newest, heads, strict=True):
        token = (head.note or "").partition("-")[0] if head else ""
        if head and head.note == _note_of_chunk(token, each):
            by_token[token].add(each)
    for late in by_token.values():
        if recipe := recipe_in(note, contents_of(place, set(files) - late)):
            delete([*late])
            return recipe
    return None


def _note_of_chunk(token: str, place: Url) -> str:
    """A copy that a user puts elsewhere keeps its note, and must not pass for poolq's."""
    return f"{token}-{digest_of(str(place)):x}"


def taken_over(place: Url) -> NotFound:
    return NotFound(f"another run has taken over the unfinished {place}")
