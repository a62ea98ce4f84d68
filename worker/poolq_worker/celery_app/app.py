"""The Celery app. Celery dispatches requests; the ledger decides what becomes of them."""

import os
import warnings

from celery import Celery, signals
from celery.app.amqp import AMQP

from poolq_worker.celery_app.kombu_internals import Connection

# Celery prefers these to any setting, and here they are meant for another app.
for name in (
    "BROKER_URL",
    "BROKER_READ_URL",
    "BROKER_WRITE_URL",
    "RESULT_BACKEND",
    "CONFIG_MODULE",
    "LOADER",
):
    os.environ.pop(f"CELERY_{name}", None)


class _Messaging(AMQP):  # type: ignore[misc]
    Connection = Connection


app = Celery("poolq", amqp=_Messaging, include=["poolq_worker.celery_app.task"])
app.conf.update(
    # The transport takes the address from poolq's own URL, so Celery never holds the password.
    broker_url="redis://poolq",
    broker_transport="poolq_worker.celery_app.kombu_internals:Transport",
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    broker_transport_options={
        # No visibility timeout: the ledger's leases redeliver sooner, and never a running request.
        "ack_emulation": False,
        # Each priority has its own queues, which a worker lists from high to low.
        "queue_order_strategy": "priority",
        "priority_steps": [0],
    },
    accept_content=["json"],
    task_acks_late=True,
    task_ignore_result=True,
    # Prefork survives a segfault, and spawn means that neither CUDA nor a thread's lock is forked.
    worker_pool="prefork",
    worker_pool_start_method="spawn",
    worker_prefetch_multiplier=1,
    worker_enable_prefetch_count_reduction=False,
    worker_cancel_long_running_tasks_on_connection_loss=False,
    worker_disable_rate_limits=True,
    worker_lost_wait=1,
    # A spawned child imports everything anew, which is slow on a busy host.
    worker_proc_alive_timeout=120,
    worker_redirect_stdouts=False,
)


def _silence_notice(**_: object) -> None:
    """At each lost connection, Celery would log seven lines on a setting that is chosen above."""
    warnings.filterwarnings("ignore", message=r"\s*In Celery 5\.1 we introduced")


# Celery's own setup puts a filter in front of any earlier one.
signals.celeryd_after_setup.connect(_silence_notice)
