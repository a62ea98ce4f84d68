"""Checks and times the contenders of one case."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import monotonic
from types import ModuleType
from typing import Any

import poolq
from benchmarks.cases import Case, Contender
from benchmarks.checks import as_tuple, check, check_peer
from poolq_worker.engine import background

# A slow contender sits out the rounds that remain once it has used this much.
_BUDGET_MS = 120


def measure(
    device: ModuleType, peers: list[ModuleType], case: Case, rounds: int
) -> dict[str, float]:
    """Each contender's time in milliseconds, once all have given the same result."""
    x, pooling, indices, mask = device.random_input(case), case.pooling, None, None
    source = x
    if case.backward:
        y = poolq.pool(x, pooling)
        if case.mode == "max":
            pooling = case.indexed
            _, indices = poolq.pool(x, pooling)
        source, pooling = device.random_gradient(y), pooling.backward(x.shape)
        rivals = _rivals(peers, "backward_contenders", case, x, y, source)
    elif case.masked:
        mask = device.random_mask(case)
        rivals = _rivals(peers, "masked_contenders", case, x, mask)
    else:
        rivals = _rivals(peers, "contenders", case, x)
    run = partial(poolq.pool, source, pooling, indices=indices, mask=mask, num_threads=1)
    warm_up(run)
    outputs, expected = as_tuple(run()), device.reference(pooling, source, indices, mask)
    check(case, "the NumPy back end", expected, outputs[0][: len(expected)])
    for rival in rivals:
        check_peer(case, rival, x, outputs)
    floor = device.floor([a for a in (source, indices, mask) if a is not None], *outputs)
    contenders = [Contender("poolq", run, None), *rivals, Contender("floor", floor, None)]
    medians = take_turns(device.milliseconds, [each.run for each in contenders], rounds)
    times: dict[str, float] = {}
    for contender, time in zip(contenders, medians, strict=True):
        times[contender.name] = min(time, times.get(contender.name, time))
    return times


def warm_up(run: Callable[[], Any]) -> None:
    """Calls it as a program would that keeps coming back, until it has earned its kernels."""
    for _ in range(8):
        calls, deadline = 0, monotonic() + 0.2
        while calls < 12 or monotonic() < deadline:
            run()
            calls += 1
        background.settle()


def take_turns(
    clock: Callable[[Any], float], runs: list[Any], rounds: int, budget_ms: float = _BUDGET_MS
) -> list[float]:
    """The median time of each run. They alternate, so that drift in the machine touches all."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, samples, strict=True):
            if sum(times) < budget_ms:
                times.append(clock(run))
    return [median(times) for times in samples]


def _rivals(peers: list[ModuleType], kind: str, *arguments: Any) -> list[Contender]:
    able = [getattr(peer, kind) for peer in peers if hasattr(peer, kind)]
    return [each for contenders in able for each in contenders(*arguments)]
