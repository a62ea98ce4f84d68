"""A job's profile: where its time went, stage by stage."""

import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

import msgspec

STAGES = ("load", "upload", "pool", "download", "store")


class StageStatus(StrEnum):
    NOT_RUN = "NOT_RUN"
    OPTIMIZED_OUT = "OPTIMIZED_OUT"
    EXECUTED = "EXECUTED"


class Stage(msgspec.Struct, frozen=True, array_like=True):
    """One stage, named by `layer_type`. `exec_type` is the kernel or the route that did it.

    Jobs that were handled together each get an equal share of the time.
    """

    layer_type: str
    status: StageStatus = StageStatus.NOT_RUN
    exec_type: str = ""
    real_time_us: float = 0.0
    cpu_us: float = 0.0

    @property
    def execution_index(self) -> int:
        return STAGES.index(self.layer_type)

    def shared_by(self, jobs: int) -> "Stage":
        real, cpu = self.real_time_us / jobs, self.cpu_us / jobs
        return Stage(self.layer_type, self.status, self.exec_type, real, cpu)


class Profile(tuple[Stage, ...]):
    """The five stages in order. `profile["pool"]` finds one by name."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(STAGES.index(key) if isinstance(key, str) else key)


def profile_of(*stages: Stage) -> Profile:
    """A profile in which only these stages ran."""
    ran = {stage.layer_type: stage for stage in stages}
    return Profile(ran.get(name) or Stage(name) for name in STAGES)


class Stopwatch:
    """Times a stage on the host. Its CPU time is that of the whole process."""

    def __init__(self) -> None:
        self._real, self._cpu = time.perf_counter_ns(), time.process_time_ns()

    def stage(self, name: str, exec_type: str) -> Stage:
        real, cpu = time.perf_counter_ns() - self._real, time.process_time_ns() - self._cpu
        return Stage(name, StageStatus.EXECUTED, exec_type, real / 1000, cpu / 1000)


def totals(stages: Iterable[Stage]) -> list[Stage]:
    """One stage of each name, with the time of all. The first to name its kernel or route does."""
    sums: dict[str, Stage] = {}
    for stage in stages:
        if (so_far := sums.get(stage.layer_type)) is not None:
            stage = Stage(
                stage.layer_type,
                so_far.status if so_far.status == StageStatus.EXECUTED else stage.status,
                so_far.exec_type or stage.exec_type,
                so_far.real_time_us + stage.real_time_us,
                so_far.cpu_us + stage.cpu_us,
            )
        sums[stage.layer_type] = stage
    return list(sums.values())
