"""Random problems, to find the cliffs between the table's cases."""

import math
import random

from benchmarks.cases import Case

_SIDES = {1: (1_000, 200_000), 2: (14, 700), 3: (10, 100)}
_KERNELS = {1: range(2, 32), 2: range(2, 32), 3: range(2, 8)}


def random_cases(seed: int, count: int, elements: int, taps: int) -> list[Case]:
    """Each has at most `elements` in its input, and `taps` in all of its windows together."""
    rng, cases = random.Random(seed), []
    for index in range(count):
        # Drawn once for each case, or those that fit the limits most easily would crowd the rest.
        rank = (2, 1, 2, 3)[index % 4]
        kernel = rng.choice(rng.choice([(2, 3), _KERNELS[rank]]))
        stride, pad = rng.choice([1, 2, kernel]), rng.choice([0, (kernel - 1) // 2])
        mode = rng.choice(["max", "max", "average", "average_inclusive"])
        channels, axes = rng.choice([1, 3, 3, 21, 21, 64, 96]), "DHW"[-rank:]
        room = min(elements, int(taps * (stride / kernel) ** rank)) // channels
        single = rng.random() < 1 / 3
        sizes = _sizes(rng, rank, kernel, room, fill=single)
        batch = 1 if single else max(1, room // math.prod(sizes))
        layout, shape = rng.choice(
            [(f"NC{axes}", (batch, channels, *sizes)), (f"N{axes}C", (batch, *sizes, channels))]
        )
        name = f"{mode} {kernel}/{stride}, pad {pad}, {layout}"
        cases.append(Case(name, layout, shape, mode, kernel, stride, pad))
    return cases


def _sizes(rng: random.Random, rank: int, kernel: int, room: int, fill: bool) -> list[int]:
    """A batch of one fills its room in part, so as to time more than the cost of a call."""
    low, high = map(math.log, _SIDES[rank])
    sizes = [math.exp(rng.uniform(low, high)) for _ in range(rank)]
    scale = (room / (4 if fill else 1) / math.prod(sizes)) ** (1 / rank)
    return [max(kernel, int(n * (scale if fill else min(1, scale)))) for n in sizes]
