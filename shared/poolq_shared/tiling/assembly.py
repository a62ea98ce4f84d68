"""`Assembly`: an output that is put together from tiles, in any order."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.host import threads
from poolq_shared.pooling.plan import Plan
from poolq_shared.tiling.blueprint import Step
from poolq_shared.tiling.levels import shares
from poolq_shared.tiling.merging import Partial, merge
from poolq_shared.tiling.tiles import Tile, TileSource, tiles_of


class Assembly(ABC):
    """Putting a tile twice does no harm, so whoever finds one missing may make it."""

    levels_at_once = 1

    def __init__(self, steps: list[Step], box: Box | None = None) -> None:
        self.steps = steps
        self._box = box

    def plans_of(self, tile: Tile) -> list[Plan]:
        return [step.plan for step in self.steps[tile.step : tile.step + tile.deeper + 1]]

    def put(self, tile: Tile, arrays: Sequence[Array]) -> None:
        """`arrays` are the tile's output and perhaps its indices; or its share of each level."""
        if tile.piece is not None:
            self._keep_partial(tile, arrays)
            return
        levels = [[array] for array in arrays] if tile.deeper else [arrays]
        parts = zip(itertools.count(tile.step), shares(self.plans_of(tile), tile.box), levels)
        threads.each(lambda part: self._write(*part), parts, self.levels_at_once)
        self.mark_levels(tile)

    def mark_levels(self, tile: Tile) -> None:
        for step in range(tile.step, tile.step + tile.deeper + 1):
            if step == tile.step + tile.deeper or not self.steps[step].output.follows:
                self.mark(step, tile.number)

    def pending(self, most: int | None = None) -> list[Tile]:
        """The missing tiles of each image's first round that lacks any. At the end, none."""
        return list(itertools.islice(self._pending(), most))

    def left(self) -> int:
        """How many tiles are missing, in all rounds."""
        rounds = ((at, step) for at, step in enumerate(self.steps) if not step.output.follows)
        return sum(step.tile_count - len(self._done_in_round(at)) for at, step in rounds)

    def level_before(self, step: int) -> TileSource:
        """The input of a pyramid's level."""
        return TileSource(self.steps[step].shape, lambda box: self._read(step - 1, box))

    def _pending(self) -> Iterator[Tile]:
        is_waiting = False
        for at, step in enumerate(self.steps):
            is_waiting &= step.image is None
            if is_waiting or step.output.follows:
                continue
            done = self._done_in_round(at)
            for tile in self._tiles(at):
                if tile.number not in done:
                    is_waiting = True
                    yield tile
            if step.grid.taps and not is_waiting:
                for box, pieces in itertools.groupby(self._tiles(at), lambda tile: tile.box):
                    self._write(at, box, merge(step.plan, box, list(map(self._partial, pieces))))

    def _done_in_round(self, at: int) -> set[int]:
        """A tile marks its first output and its last, which two processes may write."""
        return set.intersection(
            *(set(self._done(step)) for step in {at, at + self.steps[at].deeper})
        )

    def _tiles(self, at: int) -> Iterator[Tile]:
        step = self.steps[at]
        return tiles_of(
            step.plan, step.grid, self._box or boxes.whole(step.plan.output_shape), at, step.deeper
        )

    @abstractmethod
    def _write(self, step: int, box: Box, arrays: Sequence[Array]) -> None: ...

    @abstractmethod
    def _read(self, step: int, box: Box) -> Array: ...

    @abstractmethod
    def mark(self, step: int, number: int) -> None: ...

    @abstractmethod
    def _done(self, step: int) -> Collection[int]: ...

    @abstractmethod
    def _keep_partial(self, tile: Tile, partial: Partial) -> None:
        """Also marks the tile as done."""

    @abstractmethod
    def _partial(self, tile: Tile) -> Partial: ...


class MemoryAssembly(Assembly):
    """Holds the output of one step, or one box of it, in `arrays`."""

    def __init__(self, step: Step, box: Box | None = None, out: Array | None = None) -> None:
        super().__init__([step], box)
        shape = boxes.shape_of(box) if box else step.plan.output_shape
        self.arrays: list[Array] = [] if out is None else [out]
        self.arrays += (np.empty(shape, t) for t in step.plan.output_dtypes[out is not None :])
        self._finished: dict[int, dict[int, Partial]] = defaultdict(dict)

    def _write(self, step: int, box: Box, arrays: Sequence[Array]) -> None:
        for target, array in zip(self.arrays, arrays, strict=True):
            target[boxes.slices(box, self._box)] = array

    def _read(self, step: int, box: Box) -> Array:
        return self.arrays[0][boxes.slices(box, self._box)]

    def mark(self, step: int, number: int) -> None:
        self._finished[step][number] = ()

    def _done(self, step: int) -> Collection[int]:
        return self._finished[step]

    def _keep_partial(self, tile: Tile, partial: Partial) -> None:
        self._finished[tile.step][tile.number] = partial

    def _partial(self, tile: Tile) -> Partial:
        return self._finished[tile.step][tile.number]
