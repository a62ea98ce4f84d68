"""`Assembly`: an output that is put together from tiles, in any order."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.tiling.blueprint import Step
from poolq_shared.tiling.merging import Partial, merge
from poolq_shared.tiling.tiles import Tile, TileSource, tiles_of


class Assembly(ABC):
    """Putting a tile twice does no harm, so whoever finds one missing may make it."""

    def __init__(self, steps: list[Step], box: Box | None = None) -> None:
        self.steps = steps
        self._box = box

    def put(self, tile: Tile, arrays: Sequence[Array]) -> None:
        if tile.piece is not None:
            self._keep_partial(tile, arrays)
        elif tile.deeper:
            for step, array in enumerate(arrays, tile.step):
                self.put(Tile(boxes.whole(array.shape), step=step), [array])
        else:
            self._write(tile.step, tile.box, arrays)
            self._mark(tile)

    def pending(self, most: int | None = None) -> list[Tile]:
        """Missing tiles of the first step that lacks any. None are left once it is complete."""
        for number, step in enumerate(self.steps):
            done = self._done(number)
            missing = (tile for tile in self._tiles(number) if tile.number not in done)
            if first := list(itertools.islice(missing, most)):
                return first
            if step.grid.taps:
                for box, pieces in itertools.groupby(self._tiles(number), lambda tile: tile.box):
                    partials = list(map(self._partial, pieces))
                    self._write(number, box, merge(step.plan, box, partials))
        return []

    def left(self, step: int) -> int:
        """How many tiles are missing, if the steps before this one are complete."""
        return sum(each.tile_count for each in self.steps[step:]) - len(self._done(step))

    def level_before(self, step: int) -> TileSource:
        """The input of a pyramid's level."""
        return TileSource(self.steps[step].shape, lambda box: self._read(step - 1, box))

    def _tiles(self, number: int) -> Iterator[Tile]:
        plan, _, grid = self.steps[number]
        return tiles_of(plan, grid, self._box or boxes.whole(plan.output_shape), number)

    @abstractmethod
    def _write(self, step: int, box: Box, arrays: Sequence[Array]) -> None: ...

    @abstractmethod
    def _read(self, step: int, box: Box) -> Array: ...

    @abstractmethod
    def _mark(self, tile: Tile) -> None: ...

    @abstractmethod
    def _done(self, step: int) -> Collection[int]: ...

    @abstractmethod
    def _keep_partial(self, tile: Tile, partial: Partial) -> None:
        """Also marks the tile as done."""

    @abstractmethod
    def _partial(self, tile: Tile) -> Partial: ...


class MemoryAssembly(Assembly):
    """Holds the output of one step, or one box of it, in `arrays`."""

    def __init__(self, step: Step, box: Box | None = None) -> None:
        super().__init__([step], box)
        shape = boxes.shape_of(box) if box else step.plan.output_shape
        self.arrays: list[Array] = [np.empty(shape, dtype) for dtype in step.plan.output_dtypes]
        self._finished: dict[int, Partial] = {}

    def _write(self, step: int, box: Box, arrays: Sequence[Array]) -> None:
        for target, array in zip(self.arrays, arrays, strict=True):
            target[boxes.slices(box, self._box)] = array

    def _read(self, step: int, box: Box) -> Array:
        return self.arrays[0][boxes.slices(box, self._box)]

    def _mark(self, tile: Tile) -> None:
        self._finished[tile.number] = ()

    def _done(self, step: int) -> Collection[int]:
        return self._finished

    def _keep_partial(self, tile: Tile, partial: Partial) -> None:
        self._finished[tile.number] = partial

    def _partial(self, tile: Tile) -> Partial:
        return self._finished[tile.number]
