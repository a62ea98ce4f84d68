"""`PartialObjects`: the arrays of an unfinished output in a bucket, which many processes fill."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, BinaryIO, cast

import numpy as np

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import NotFound
from poolq_shared.formats import catalog, npy, raw
from poolq_shared.formats.interface import ArraySpec, Source, WritableArray
from poolq_shared.host import threads
from poolq_shared.outputs.partial_output import filled_here
from poolq_shared.outputs.target import Target
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.storage.interface import Bytes, Tree, Work
from poolq_shared.storage.locations import Url


class PartialObjects:
    """Zarr is filled in place. Any other format has an object for each tile until the end."""

    def __init__(self, work: Any, target: Target, specs: Sequence[ArraySpec]) -> None:
        self._work, self._target, self._specs = work, target, specs
        self._format = formats.format_for(target.file)

    def open(
        self, array: int | str, like: Source | None = None
    ) -> AbstractContextManager[WritableArray]:
        if self._format.is_folder:
            return cast(
                AbstractContextManager[WritableArray],
                catalog.load(self._format).open_writable(self._work, array, like),
            )
        return self.open_scratch(str(array), self._specs[int(array)])

    def open_folder(self) -> AbstractContextManager[Tree]:
        return nullcontext(self._work)

    def open_scratch(self, name: str, spec: ArraySpec) -> AbstractContextManager[WritableArray]:
        return nullcontext(_Parts(self._work, self._work.folder / f"parts-{name}", spec))

    def publish(self, specs: Sequence[ArraySpec]) -> None:
        """Makes one object of the parts."""
        target = self._target
        if self._format is catalog.NPY:
            header = npy.header_of(specs[0].shape, specs[0].dtype)

            def content() -> Iterator[Bytes]:
                yield header
                yield from (raw.bytes_of(array) for _, array in self._slabs(0))

            size = len(header) + math.prod(specs[0].shape) * specs[0].dtype.itemsize
            cast(Any, outputs_of(target.file)).upload(
                content, size, target.file, target.recipe, target.overwrite
            )
        else:  # Its library needs a file that can seek.
            with filled_here(target, specs, self._work.folder) as staged:
                for number in range(len(specs)):
                    with staged.open(number) as writable:
                        for box, array in self._slabs(number):
                            writable.write(box, array)

    def _slabs(self, number: int) -> Iterator[tuple[Box, Array]]:
        spec = self._specs[number]
        with self.open(number) as parts:
            for box in raw.slabs(spec.shape, spec.dtype.itemsize):
                yield box, parts.read(box)


class _Parts:
    """Each object holds the bytes of one box, which is its name."""

    def __init__(self, work: Work, folder: Url, spec: ArraySpec) -> None:
        self._work, self._folder, self._spec = work, folder, spec

    def write(self, box: Box, array: Array) -> None:
        if not array.size:
            return
        name = "_".join(f"{start}-{stop}" for start, stop in box)
        data = raw.bytes_of(array.astype(self._spec.dtype, casting="safe", copy=False))
        outputs_of(self._folder).write(self._folder / name, data)

    def read(self, box: Box) -> Array:
        out, store = np.empty(boxes.shape_of(box), self._spec.dtype), store_of(self._folder)
        touched = [
            (url, held)
            for url, held in self._parts
            if min(boxes.shape_of(boxes.overlap(held, box))) > 0
        ]
        if (
            sum(math.prod(boxes.shape_of(boxes.overlap(held, box))) for _, held in touched)
            != out.size
        ):
            self._work.discard()
            raise NotFound(f"some parts in {self._folder} are gone; run the job again")

        def read_part(part: tuple[Url, Box]) -> None:
            url, held = part
            common = boxes.overlap(held, box)
            inner = tuple((s.start, s.stop) for s in boxes.slices(common, held))
            file = cast(BinaryIO, store.open(url, url.known.version, None, False))
            out[boxes.slices(common, box)] = raw.read_box(
                file, 0, boxes.shape_of(held), out.dtype, inner
            )

        threads.each(read_part, touched, store.threads)
        return out

    @cached_property
    def _parts(self) -> list[tuple[Url, Box]]:
        def box_in(name: str) -> Box:
            return tuple((int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", name))

        return [(url, box_in(url.name)) for url in store_of(self._folder).children(self._folder)]
