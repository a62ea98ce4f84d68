"""Pins a worker to its device and cores, checks its server, and runs Celery until it is stopped."""

import os
import secrets
import socket
import sys
import warnings
from contextlib import closing

from celery import signals
from celery.exceptions import SecurityWarning
from kombu import Queue
from msgspec.structs import replace

from poolq_shared.config.devices import CPU, parse_device
from poolq_shared.config.routing import queues_served
from poolq_shared.config.worker_settings import WorkerSettings, resolve_url
from poolq_shared.errors import PoolqError
from poolq_shared.host.cores import parse_cores, prefer_cores, slots_and_threads, usable_cores
from poolq_shared.host.memory import request_memory
from poolq_shared.host.selection import choose_device
from poolq_shared.ledger.connection import LedgerError, Server
from poolq_worker.celery_app.app import app
from poolq_worker.celery_app.celery_internals import QuickPool, keep_tidier_running
from poolq_worker.celery_app.heartbeat import Heartbeat
from poolq_worker.celery_app.settings import ledger_server, read_settings
from poolq_worker.run.logs import configure_logging, log


def main() -> int:
    try:
        settings = pin(read_settings())
        configure_logging(settings)
        _check_server()
    except PoolqError as error:
        print(error, file=sys.stderr)
        return 1
    os.environ.update(settings.to_environment())
    keep_tidier_running()
    return _serve(settings)


def _check_server() -> None:
    with closing(Server(resolve_url(None))) as server:  # No slot is to inherit its connection.
        info = server.info(patience=None)  # Waits for a server that is still starting.
        server.call("EXISTS", server.keys.state)  # An ACL may rule its keys out.
        channel = f"{server.keys.prefix}/{server.address.options['db']}.celery.pidbox"
        try:
            server.call("PSUBSCRIBE", channel)
        except LedgerError as error:
            raise LedgerError(f"{error.message}; a worker needs the channel {channel}") from None
    if int(info["maxmemory"]) and info["maxmemory_policy"] != "noeviction":
        log.warning(
            "Redis evicts keys (%s) and so could drop jobs; set maxmemory-policy to noeviction",
            info["maxmemory_policy"],
        )


def _serve(settings: WorkerSettings) -> int:
    heartbeat = Heartbeat(settings)
    # Celery warns of running as root because of pickled messages, which this worker refuses.
    warnings.filterwarnings("ignore", category=SecurityWarning)

    def ready(**_: object) -> None:
        heartbeat.start()
        log.info(
            "%s is ready: %d slots of %d threads, Redis at %s",
            settings.name,
            settings.nireq,
            settings.nthreads,
            ledger_server().address,
        )

    signals.worker_ready.connect(ready, weak=False)
    signals.worker_shutting_down.connect(lambda **_: heartbeat.leave(), weak=False)
    # Declaring a queue is a write, which a full Redis would refuse; popping needs none.
    keys, device = ledger_server().keys, parse_device(settings.device)
    names = map(keys.queue, queues_served(device))
    app.conf.task_queues = [
        Queue(name.removeprefix(keys.prefix), no_declare=True) for name in names
    ]
    worker = app.Worker(
        hostname=settings.name,
        concurrency=settings.nireq,
        pool_cls=QuickPool if device == CPU else None,
        quiet=True,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
    try:
        worker.start()
    finally:
        heartbeat.stop()
    return int(worker.exitcode or 0)


def pin(settings: WorkerSettings) -> WorkerSettings:
    """Sets the affinity mask that children inherit, and makes every automatic choice."""
    device = choose_device(settings.device, settings.match)
    cores = os.sched_getaffinity(0)
    if settings.cores:
        cores = parse_cores(settings.cores, cores)
    if settings.affinity != "none":
        cores = prefer_cores(cores, settings.affinity, settings.nireq * settings.nthreads)
    os.sched_setaffinity(0, cores)
    slots, threads = slots_and_threads(
        device.kind, usable_cores(), settings.nireq, settings.nthreads
    )
    name = f"{device}-{secrets.token_hex(3)}@{socket.gethostname()}"
    memory = request_memory(device, slots, settings.memory)
    return replace(
        settings, device=str(device), nireq=slots, nthreads=threads, memory=memory, name=name
    )
