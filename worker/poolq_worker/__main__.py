"""`python -m poolq_worker`: the process behind `poolq worker` and `poolq.local()`."""

import gc
import os
import signal
import sys
import threading


def _stop_at(signals: set[signal.Signals]) -> None:
    """They mean SIGTERM. They stay blocked elsewhere, so they reach no import and no child."""
    signal.sigwait(signals)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # Celery has not started yet.
        os._exit(130)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, stops := {signal.SIGINT, signal.SIGHUP})
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # As under nohup.
        stops.remove(signal.SIGHUP)
    threading.Thread(target=_stop_at, args=[stops], daemon=True).start()

    gc.disable()  # What is loaded stays, so looking through it only slows the start.
    from poolq_worker.celery_app.startup import main

    gc.freeze()
    gc.enable()
    sys.exit(main())
