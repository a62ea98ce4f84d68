"""Runs a command's orders in this process, with no queue."""

import sys
from collections.abc import Sequence

from msgspec.structs import replace

from poolq.cli.display.notices import FloorNotice
from poolq.direct import pool_tile_here
from poolq.outcome import Outcome
from poolq.progress import progress_bar
from poolq.submit.routes import blueprint_for, direct_route
from poolq_shared.arrays import boxes
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import PoolqError, naming
from poolq_shared.host.memory import request_memory
from poolq_shared.host.selection import local_devices
from poolq_shared.jobs.arguments import Order
from poolq_shared.jobs.prepare import Checked, opened
from poolq_shared.jobs.recipe import UP_TO_DATE, is_done, target_of
from poolq_shared.outputs import records as outputs
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.stack import Stack
from poolq_shared.profile import Stage, Stopwatch, profile_of, totals
from poolq_shared.status import StatusCode
from poolq_shared.tiling.tiles import Tile
from poolq_shared.wire.messages import Target


def run_direct(orders: Sequence[Order], config: ModelConfig) -> list[Outcome]:
    first, notice = orders[0], FloorNotice()
    stack = Stack(first.out, overwrite=first.overwrite) if first.row and first.out else None
    if stack is not None:
        stack.check_free()
    outcomes, targets = [], []
    with progress_bar(len(orders), shown=sys.stderr.isatty()) as advance:
        for index, order in enumerate(orders):
            try:
                with opened(order) as job:
                    notice(job)
                    target, outcome = _run(job, order.config or config, stack)
                targets.append(target)
                outcomes.append(replace(outcome, index=index))
            except PoolqError as error:
                outcomes.append(Outcome(index, error.status, naming(error, order.x).message))
            advance(index + 1, "")
    if stack is not None and targets:
        stack.finish(targets)
    return outcomes


def _run(job: Checked, config: ModelConfig, stack: Stack | None) -> tuple[Target, Outcome]:
    target = target_of(job, config, stack.admit(job) if stack else None)
    assert target is not None
    if (stack.holds if stack else is_done)(target):
        return target, Outcome(0, StatusCode.OK, UP_TO_DATE, target.file)
    route = direct_route(job, request_memory(local_devices(config)[0], 1))
    if route.memory and stack is None:
        stages = _in_tiles(job, config, DiskAssembly.begin(target, blueprint_for(job, route)))
    else:
        whole = job.plans[0]
        arrays, pooled = pool_tile_here(
            whole, Tile(boxes.whole(whole.output_shape)), job.supply, config
        )
        watch = Stopwatch()
        if stack is not None:
            stack.rows.save([(target, arrays[0])])
        else:
            outputs.write(target, arrays)
        stages = [*pooled, watch.stage("store", "file")]
    profile = profile_of(*totals([Stage("load", exec_type="file"), *stages]))
    return target, Outcome(0, StatusCode.OK, output=target.file, profile=profile)


def _in_tiles(job: Checked, config: ModelConfig, assembly: DiskAssembly) -> list[Stage]:
    stages: list[Stage] = []
    while pending := assembly.pending():
        for tile in pending:
            supply = assembly.supply(tile.step) if tile.step else job.supply
            arrays, pooled = pool_tile_here(assembly.steps[tile.step].plan, tile, supply, config)
            watch = Stopwatch()
            assembly.put(tile, arrays)
            stages = totals([*stages, *pooled, watch.stage("store", "file")])
    assembly.publish()
    return stages
