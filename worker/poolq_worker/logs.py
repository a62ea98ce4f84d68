"""The worker's log, on standard error."""

import logging

from poolq_shared.launch import WorkerSettings

log = logging.getLogger("poolq")


def configure_logging(settings: WorkerSettings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    log.setLevel(logging.WARNING if settings.quiet else logging.INFO)
