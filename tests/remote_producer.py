"""The producer of test_hosts.py: one batch, with a file for each line of its standard input.

Run as `python -m tests.remote_producer URL FOLDER`. It prints the outcomes as one line of JSON.
"""

import json
import signal
import sys
from pathlib import Path

import numpy as np

import poolq
from tests.marks import MAX2, SLEEP, marked, plain

VOLUME = "volume"


def input_for(index, order):
    """An order is VOLUME, for 4 MB, or the seconds that a small job takes."""
    return plain(index, (1000, 1000)) if order == VOLUME else marked(SLEEP, float(order), index)


def files(folder):
    for index, line in enumerate(sys.stdin):
        np.save(folder / f"{index}.npy", input_for(index, line.strip()))
        yield folder / f"{index}.npy"


def main(url, folder):
    unpacked = poolq.ModelConfig(performance="latency")  # Each job is sent as soon as it is read.
    with poolq.connect(url) as client:
        batch = client.map(files(folder), MAX2, unpacked, out=folder / "out")
        fields = ("index", "status", "message", "output", "worker", "attempts")
        outcomes = [{name: getattr(o, name) for name in fields} for o in batch.outcomes()]
    print(json.dumps(outcomes, default=str), flush=True)
    signal.pause()  # Its files last only as long as it does.


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
