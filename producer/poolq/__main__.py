"""The `poolq` command's start, which takes care of Ctrl-C before it loads anything."""

import gc
import os
import signal
import sys
import threading
import time

# A key that is held down repeats, which must not break off the tidying up after its first press.
_QUIET_SECONDS = 10
# New objects between garbage collections. The usual few hundred make a tenth of a start.
_COLLECT_AFTER = 100_000


def _open_closed_streams() -> None:
    """Or the next file that is opened would take the number of one, and get what is printed."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, "r+"))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)


def main() -> None:
    _open_closed_streams()
    is_heeded = signal.getsignal(signal.SIGINT) != signal.SIG_IGN
    presses, main_thread = list[float](), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not presses or time.monotonic() - presses[-1] > _QUIET_SECONDS:
            presses.append(time.monotonic())
            raise KeyboardInterrupt

    def press_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an error that is raised within a finalizer."""
        if lost.exc_type is KeyboardInterrupt:
            presses.clear()
            threading.Timer(0.01, signal.pthread_kill, [main_thread, signal.SIGINT]).start()
        else:
            sys.__unraisablehook__(lost)

    sys.unraisablehook = press_again
    if is_heeded:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    gc.set_threshold(_COLLECT_AFTER)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start one for each core.
    from poolq import cli

    try:
        if is_heeded:
            signal.signal(signal.SIGINT, interrupt)
        cli.main()
    except BaseException:  # A library may turn an interruption into any error.
        if presses:
            sys.exit(130)
        raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        gc.freeze()  # Python would otherwise look through all of it once more as it exits.


if __name__ == "__main__":
    main()
