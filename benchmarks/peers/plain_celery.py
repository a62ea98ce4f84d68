"""What people write without poolq: a Celery task for each array, and NumPy for the pooling."""

import base64
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from celery import Celery

from benchmarks.peers.plain_numpy import tuned_gem

_URL = "PLAIN_CELERY_URL"
SERIALIZERS = ("pickle", "json")
POOLS = ("prefork", "threads")


def max2(x: np.ndarray) -> np.ndarray:
    """Four strided views, which is several times faster than reshaping and reducing."""
    upper = np.maximum(x[..., ::2, ::2], x[..., ::2, 1::2])
    return np.maximum(upper, np.maximum(x[..., 1::2, ::2], x[..., 1::2, 1::2]), out=upper)


def _to_json(x: np.ndarray) -> list[Any]:
    return [base64.b64encode(x).decode(), x.shape, x.dtype.str]


def _from_json(data: list[Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(data[0]), data[2]).reshape(data[1])


def _make_app(url: str, serializer: str, queue: str) -> Celery:
    made = Celery("plain", broker=url, backend=url, set_as_current=False)
    made.conf.update(
        task_serializer=serializer,
        result_serializer=serializer,
        accept_content=[serializer],
        task_default_queue=queue,
        worker_enable_remote_control=False,
    )

    def pool(x: Any) -> Any:
        return max2(x) if serializer == "pickle" else _to_json(max2(_from_json(x)))

    def gem(path: str) -> Any:
        return tuned_gem(path) if serializer == "pickle" else _to_json(tuned_gem(path))

    made.task(pool, name="pool", shared=False)
    made.task(gem, name="gem", shared=False)
    return made


if _URL in os.environ:
    app = _make_app(*os.environ[_URL].split())


@contextmanager
def plain_celery(url: str, serializer: str, pool: str, slots: int) -> Iterator[Any]:
    """Starts a worker, and gives a function that pools a list of arrays on it."""
    settings = (url, serializer, f"{serializer}-{pool}")
    task = _make_app(*settings).tasks["pool"]
    encode, decode = (_to_json, _from_json) if serializer == "json" else (np.asarray,) * 2

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        pending = [task.apply_async([encode(x)], argsrepr="()") for x in arrays]
        outputs = [decode(result.get(timeout=600)) for result in pending]
        if arrays[0].nbytes > 2**20:  # Or they would stay in Redis for a day.
            for result in pending:
                result.forget()
        return outputs

    with _worker(settings, pool, slots):
        yield run


@contextmanager
def plain_celery_gem(url: str, serializer: str, pool: str, slots: int) -> Iterator[Any]:
    """Starts a worker that opens the files itself, and gives a function that stacks their GeM."""
    settings = (url, serializer, f"gem-{serializer}-{pool}")
    task = _make_app(*settings).tasks["gem"]
    decode = _from_json if serializer == "json" else np.asarray

    def run(paths: list[Path], out: Path) -> None:
        pending = [task.delay(str(path)) for path in paths]
        np.save(out, [decode(result.get(timeout=600)) for result in pending])

    with _worker(settings, pool, slots):
        yield run


@contextmanager
def _worker(settings: tuple[str, str, str], pool: str, slots: int) -> Iterator[None]:
    flags = f"-A {__name__}:app worker -P {pool} -c {slots} --without-gossip --without-mingle"
    with subprocess.Popen(
        [sys.executable, "-m", "celery", *flags.split(), "--without-heartbeat"],
        env=os.environ | {_URL: " ".join(settings), "C_FORCE_ROOT": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as worker:
        try:
            yield
        finally:
            worker.terminate()
