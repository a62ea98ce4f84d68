"""Each private part of a library that poolq leans on is still there, and is called as before."""

import inspect
import pkgutil
import time
from types import SimpleNamespace

import pytest
from kombu.asynchronous.timer import Timer

from poolq_worker.celery_app import kombu_internals
from poolq_worker.celery_app.task import drop_cancelled_timers

PARAMETERS = {
    "numba.core.serialize:dumps": "obj",
    "numba.core.cgutils:alloca_once": "builder ty size",
    "numba.core.cgutils:get_or_insert_function": "module fnty name",
    "numba.core.compiler:CompileResult._reduce": "self",
    "numba.core.compiler:CompileResult._rebuild": "target_context libdata",
    "numba.core.compiler_lock:global_compiler_lock.acquire": "",
    "numba.core.codegen:CPUCodegen.magic_tuple": "self",
    "numba.core.registry:cpu_target.target_context.codegen": "",
    "numba.core.runtime:rtsys.initialize": "ctx",
    "billiard.semaphore_tracker:_semaphore_tracker.ensure_running": "",
    "billiard.semaphore_tracker:_semaphore_tracker._send": "cmd name",
    "billiard.pool:Pool.Process": "self args kwds",
    "celery.concurrency.prefork:TaskPool.Pool": "processes",
    "celery.worker.state:requests.keys": None,
}
OVERRIDES = [
    (kind, name)
    for kind in (kombu_internals.Channel, kombu_internals.Transport, kombu_internals.Connection)
    for name, value in vars(kind).items()
    if inspect.isfunction(value) and name not in ("_stop_waiting", "__annotate_func__")
]


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_library_still_has(name):
    found = pkgutil.resolve_name(name)
    assert callable(found)
    if expected := (PARAMETERS[name] or "").split():
        assert list(inspect.signature(found).parameters)[: len(expected)] == expected


@pytest.mark.parametrize(("kind", "name"), OVERRIDES, ids=[name for _, name in OVERRIDES])
def test_kombu_still_has_what_poolq_overrides(kind, name):
    theirs = inspect.signature(getattr(kind.__base__, name)).parameters
    inspect.signature(getattr(kind, name)).bind(
        *(each for each in theirs.values() if each.kind == each.POSITIONAL_OR_KEYWORD)
    )
    assert "self" in theirs


def test_cancelled_timers_are_dropped_and_live_ones_keep_their_time():
    timer = Timer()
    entries = [timer.call_after(3600 + n, time.time) for n in range(256)]
    before = [each.eta for each in timer.queue]
    for entry in entries[2:]:
        entry.cancel()
    drop_cancelled_timers(SimpleNamespace(timer=timer))
    assert [(each.eta, each.entry) for each in timer.queue] == [
        *zip(before[:2], entries[:2], strict=True)
    ]
