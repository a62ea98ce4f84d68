"""Saves and restores all that a batch leaves in Redis.

`python -m tests.ledger_sample` writes the sample of the current format. The sample of a released
format is never written again: it is the proof that later releases still read it.
"""

import json
import time

import numpy as np

from poolq_shared.config.model_config import ModelConfig
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.wire.messages import FORMAT
from tests.marks import BUG, FAULTY, SLEEP, marked, plain
from tests.processes import ROOT, Fleet, wait_until

POOLING = Pooling("max", (3, 2), stride=2, pad=((1, 0), 1), ceil_mode=True, save_index=True)
MASKED = Pooling("gem", output_size=1, p=2.5, layout="HW")
MASK = np.arange(8) % 3 > 0
LARGE = (np.arange(2**16).reshape(256, 256) % 26 + 65).astype(
    np.uint8
)  # For the sample's worker, this takes tiles.
INPUTS = [plain(0), marked(BUG), None, marked(SLEEP, 2), *(plain(seed) for seed in range(4, 8))]

_READ = {
    b"hash": ("HGETALL",),
    b"list": ("LRANGE", 0, -1),
    b"set": ("SMEMBERS",),
    b"zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    b"stream": ("XRANGE", "-", "+"),
}


def path_of(version):
    return ROOT / "tests" / "data" / f"ledger-format-{version}.json"


def _mapped(change, value):
    return [_mapped(change, each) for each in value] if isinstance(value, list) else change(value)


def dump(fleet):
    """The commands that would make each key again, with bytes as Latin-1."""
    call, commands = fleet.client._session.server.call, []
    for key in call("KEYS", "poolq:[a-z]*"):
        kind = call("TYPE", key)
        if kind not in _READ:
            continue
        reply = call(_READ[kind][0], key, *_READ[kind][1:])
        if kind == b"stream":
            commands += [[b"XADD", key, position, *fields] for position, fields in reply]
        else:
            write = {b"hash": b"HSET", b"list": b"RPUSH", b"set": b"SADD", b"zset": b"ZADD"}[kind]
            commands.append([write, key, *(reply[::-1] if kind == b"zset" else reply)])
    return _mapped(lambda value: value.decode("latin-1"), sorted(commands))


def restore(fleet, version):
    """Returns its ids."""
    load(fleet, sample := json.loads(path_of(version).read_text()))
    return sample["batch"], sample["job"], sample["tiled"]


def load(fleet, sample):
    """Its outputs are as far from expiry as they were."""
    raw = fleet.redis.raw
    for name, *arguments in sample["commands"]:
        raw.execute_command(name, *_mapped(lambda text: text.encode("latin-1"), arguments))
    for store in raw.zrange("poolq:expiries", 0, -1):
        raw.zincrby("poolq:expiries", int((time.time() - sample["time"]) * 1000), store)


def main():
    with Fleet() as fleet:
        config = ModelConfig(device="HETERO:GPU,CPU", max_async_requests=1, queue_timeout=600)
        batch = fleet.client.map(INPUTS, POOLING, config)
        assert batch[7].cancel()
        worker = fleet.start("--nireq", 1, "--lease", 1, "--memory", "128KiB", env=FAULTY)
        wait_until(lambda: batch[3].status().name == "RESULT_NOT_READY")
        tiled = fleet.client.submit(LARGE, MASKED)
        worker.kill()
        halved = ModelConfig(priority="low", precision="preferred_fp16")
        job = fleet.client.submit(plain(9), MASKED, halved, mask=MASK)
        sample = {
            "batch": batch.id,
            "job": job.id,
            "tiled": tiled.id,
            "time": time.time(),
            "commands": dump(fleet),
        }
    text = json.dumps(sample).replace('], ["', '],\n["').replace(worker.name, "CPU-000000@sample")
    path_of(FORMAT).write_text(text + "\n")


if __name__ == "__main__":
    main()
