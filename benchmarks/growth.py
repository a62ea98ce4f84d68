"""Shows that cost grows no faster than the work: `python -m benchmarks.data_path growth`."""

import itertools
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.peers.plain_celery import max2
from tests.marks import MAX2
from tests.processes import Fleet


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def one_gigabyte() -> None:
    with Fleet(tcp=True) as fleet:
        worker = fleet.start("--nireq", 1)
        x = np.random.default_rng().random((16, 16, 1024, 1024), np.float32)
        y = fleet.client.submit(x, MAX2).result()
        pids = {"producer": psutil.Process().pid, "Redis": fleet.redis.process.pid}
        pids["worker"] = worker.children()[0].pid
        peaks = ", ".join(
            f"{name} {_peak_bytes(pid) / x.nbytes:.2f}x" for name, pid in pids.items()
        )
        assert all(np.array_equal(out, max2(part)) for out, part in zip(y, x, strict=True))
    print(f"A 1 GiB array through Redis; peak memory over its size: {peaks}")


def many_jobs() -> None:
    arrays = np.random.default_rng().random((1000, 1, 8, 16, 16), np.float32)
    expected = max2(arrays)
    with Fleet(tcp=True) as fleet:
        worker = fleet.start()
        fleet.client.map(list(arrays) * 40, MAX2).results()
        marks = []
        endless = itertools.islice(itertools.cycle(arrays[:, :, :1]), 1_000_000)
        for outcome in fleet.client.stream(endless, MAX2):
            assert outcome.output.tobytes() == expected[outcome.index % 1000, :, :1].tobytes()
            if outcome.index % 250_000 == 249_999:
                workers = sum(child.memory_info().rss for child in worker.children())
                own, server = (
                    psutil.Process().memory_info().rss,
                    fleet.redis.raw.info()["used_memory"],
                )
                marks.append("/".join(f"{size / 1e6:.0f}" for size in (own, server, workers)))
        print(f"A stream of a million 1 KB jobs; MB of producer/Redis/workers by quarter: {marks}")
        for count in (20_000, 200_000):
            started = time.perf_counter()
            outputs = fleet.client.map(list(arrays) * (count // 1000), MAX2).results()
            each = (time.perf_counter() - started) / count
            assert (np.reshape(outputs, (-1, *expected.shape)) == expected).all()
            print(f"A map of {count:,} 8 KB jobs: {each * 1e6:.0f} us a job")


def main() -> None:
    many_jobs()
    one_gigabyte()
