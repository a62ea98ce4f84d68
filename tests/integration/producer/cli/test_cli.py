import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from poolq.direct import pool
from poolq_shared.pooling.pooling import Pooling
from tests.marks import assert_max2, plain
from tests.processes import POOLQ, ROOT, cli

RETINA = ROOT / "examples" / "retina.jpg"
SHRINK = ("--mode", "average", "--kernel", 4, "--ceil-mode")
MAX2_FLAGS = ("--mode", "max", "--kernel", 2)


def assert_shrunk(path):
    pooling = Pooling("average", 4, ceil_mode=True, layout="HWC")
    assert np.array_equal(Image.open(path), pool(np.asarray(Image.open(RETINA)), pooling))


def test_run_pools_a_picture_through_a_private_queue(tmp_path):
    done = cli("run", RETINA, "-o", "small.png", *SHRINK, "--json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["jobs"][0]["worker"]
    assert_shrunk(tmp_path / "small.png")


def test_run_goes_direct_without_redis_and_says_so(tmp_path):
    done = cli("run", RETINA, "-o", tmp_path / "small.png", *SHRINK, env=os.environ | {"PATH": ""})
    assert done.returncode == 0
    assert "runs direct" in done.stderr
    assert_shrunk(tmp_path / "small.png")


def test_submit_writes_a_folder_and_names_the_bad_file(served, tmp_path):
    for seed in range(20):
        np.save(tmp_path / f"{seed}.npy", plain(seed))
    (tmp_path / "[red]bad\x1b[2J.npy").write_bytes(b"junk")
    out = tmp_path / "out"
    done = cli("submit", f"{tmp_path}/*.npy", "-o", out, *MAX2_FLAGS, "--redis", served.url)
    assert (done.returncode, done.stdout) == (1, "20 of 21 jobs OK\n")
    assert "[ NETWORK_NOT_READ ]" in done.stderr
    assert r"[red]bad\x1b[2J.npy" in done.stderr
    assert_max2([np.load(out / f"{seed}.npy") for seed in range(20)], map(plain, range(20)))


def test_a_terminal_gets_a_progress_bar(served, tmp_path):
    np.save(tmp_path / "x.npy", plain())
    ours, theirs = os.openpty()
    command = [*POOLQ, "submit", "x.npy", "-o", "y.npy", "--mode=max", "--kernel=2"]
    environment = os.environ | {"POOLQ_REDIS_URL": served.url, "TERM": "xterm"}
    subprocess.run(command, stderr=theirs, cwd=tmp_path, env=environment, check=True)
    assert b"1/1" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("-o", "y.png", "--mode", "maxx", "--kernel", 2), "did you mean 'max'"),
        (("-o", "y.png", "--mode", "max", "--kernel", "2.5"), "whole numbers"),
        (("-o", "y.png", *MAX2_FLAGS, "-d", "TPU"), "no device called"),
        (("-o", "y.xyz", *MAX2_FLAGS), "use one of these endings"),
        ((RETINA, "-o", "out/", *MAX2_FLAGS), "would both be written"),
        (("-o", RETINA, *MAX2_FLAGS, "--overwrite"), "an input and an output"),
    ],
)
def test_wrong_usage_exits_2_with_no_traceback(tmp_path, flags, complaint):
    done = cli("run", RETINA, *flags, cwd=tmp_path)
    assert done.returncode == 2
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_unreachable_redis_is_named(tmp_path):
    done = cli("submit", RETINA, "-o", "y.png", *SHRINK, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("[ GENERAL_ERROR ] Redis at /nonexistent/redis.sock")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_printing_to_a_full_disk_names_the_cause(unbuffered):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*POOLQ, "devices"], stdout=full, stderr=subprocess.PIPE, text=True, env=environment
        )
    assert done.returncode == 1
    assert done.stderr == "The output cannot be written: No space left on device.\n"


def test_one_number_for_the_chunks_of_a_volume_gets_a_notice(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 4, 8), np.uint8))
    done = cli(
        "run", "--direct", "x.npy", "--levels", 1, "--chunks", 8, "-o", "y.ome.zarr", cwd=tmp_path
    )
    assert done.stderr == "--chunks 8 is for the last axis alone; for 3 axes, give 8,8,8.\n"
