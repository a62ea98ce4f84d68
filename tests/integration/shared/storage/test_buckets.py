"""What only buckets have: requests that fail, credentials, and workers that share no folder."""

import io
import multiprocessing
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from safetensors import numpy as safetensors

import poolq
from poolq_shared import formats
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from poolq_shared.storage.locations import is_allowed, locate
from tests import s3
from tests.marks import MAX2, assert_max2, from_npy, npy, plain
from tests.processes import POOLQ, cli, free_port, wait_until
from tests.s3 import download, upload

FLAGS = ("--mode=max", "--kernel=2")
VOLUME = np.random.default_rng(0).integers(0, 2**16, (64, 256, 256), np.uint16)


def two_workers(fleet, tmp_path):
    """Each has a home, a working folder and a temporary folder of its own, and allows none."""
    flags = ("--nireq", 1, "--memory", "4MB", "--lease", 1, "--allow", "s3://lab")
    return [fleet.start(*flags, env={"HOME": str(tmp_path / name)}) for name in "ab"]


def killed(fleet, bucket, tmp_path, command, has_begun):
    """Kills the command, its workers and their Redis's memory in mid-job."""
    workers = two_workers(fleet, tmp_path)
    bucket.proxy.delay = 0.03
    with subprocess.Popen([*POOLQ, *command]) as process:
        wait_until(has_begun)
        process.kill()
    for worker in workers:
        worker.kill()
    fleet.redis.raw.flushall()
    bucket.proxy.delay = 0
    two_workers(fleet, tmp_path)
    bucket.proxy.requests.clear()


def test_a_pyramid_goes_from_bucket_to_bucket_through_a_kill(fleet, bucket, tmp_path):
    zarr.create_array(tmp_path / "brain.zarr", data=VOLUME, chunks=(16, 128, 128))
    command = ("submit", upload(bucket, tmp_path / "brain.zarr"), "-o", bucket / "brain.ome.zarr")
    command += ("--mode", "average", "--kernel", "2,2,2", "--levels", "5", "--redis", fleet.url)

    def finished_tiles():
        """A tile marks its first level, and at the end its last."""
        return {n for n in bucket.names(".poolq/") if "/done-" in n and "/done-0/" not in n}

    killed(fleet, bucket, tmp_path, command, finished_tiles)
    assert not [name for name in bucket.names("brain.ome.zarr/") if name.endswith("zarr.json")]
    marked = finished_tiles()

    done = cli(*command)
    assert done.stdout == f"Wrote {bucket / 'brain.ome.zarr'}\n", done.stderr
    puts = [path for method, path in bucket.proxy.requests if method == "PUT"]
    assert not [path for path in puts if path.endswith(tuple(marked))]
    assert int(fleet.redis.raw.info()["total_net_input_bytes"]) < VOLUME.nbytes / 8
    group, level = zarr.open_group(download(bucket, "brain.ome.zarr")), VOLUME
    for number in range(6):
        np.testing.assert_array_equal(group[str(number)][...], level)
        level = poolq.pool(level, Pooling("average", (2, 2, 2), ceil_mode=True))
    assert "up to date" in cli(*command).stdout
    assert bucket.names(".poolq/") == []


def test_slides_become_embeddings_through_a_kill(fleet, bucket, tmp_path):
    slides = [abs(plain(seed, (3000 + seed, 64))) for seed in range(40)]
    for number, features in enumerate(slides):
        with h5py.File(file := io.BytesIO(), "w") as root:
            root["features"], root["coords"] = features, np.arange(3)
        bucket.put(f"slides/{number:02}.h5", file.getvalue())
    command = (
        "submit",
        bucket / "slides/*.h5",
        "--key",
        "features",
        "--layout",
        "WC",
        "--mode",
        "gem",
    )
    command += (
        "--output-size",
        "1",
        "--stack",
        "-o",
        bucket / "embeddings.npy",
        "--redis",
        fleet.url,
    )
    killed(fleet, bucket, tmp_path, (*command, "--nireq=1"), lambda: bucket.names(".poolq/"))
    assert "embeddings.npy" not in bucket.names()

    done = cli(*command)
    assert re.fullmatch(r"40 of 40 jobs OK \(\d+ up to date\)\n", done.stdout), done.stderr
    expected = [(each.astype(float) ** 3).mean(0) ** (1 / 3) for each in slides]
    np.testing.assert_allclose(from_npy(bucket.get("embeddings.npy")), expected, rtol=1e-5)
    reads = Counter(path for _, path in bucket.proxy.requests if path.endswith(".h5"))
    # A worker reads each once, and each command looks at the first ones for the shape of a row.
    assert max(count for path, count in reads.items() if "00.h5" not in path) <= 3


@pytest.mark.parametrize("name", ["x.npy", "x.safetensors", "x.h5", "x.tif", "x.zarr"])
def test_a_part_of_a_volume_costs_a_part_of_its_bytes(bucket, tmp_path, name):
    path = tmp_path / name
    if name == "x.h5":
        with h5py.File(path, "w") as root:
            root.create_dataset("x", data=VOLUME, chunks=(4, 64, 64), compression="gzip")
    elif name == "x.tif":
        tifffile.imwrite(path, VOLUME, tile=(64, 64), compression="zlib")
    elif name == "x.zarr":
        zarr.create_array(path, data=VOLUME, chunks=(4, 64, 64), shards=VOLUME.shape)
    else:
        np.save(path, VOLUME) if name == "x.npy" else safetensors.save_file({"x": VOLUME}, path)
    with formats.open_path(locate(upload(bucket, path))) as source:
        source.read(((0, 1), (0, 1), (0, 1)))
        bucket.proxy.bytes_down = 0
        np.testing.assert_array_equal(
            source.read(((8, 16), (64, 128), (0, 256))), VOLUME[8:16, 64:128]
        )
    assert bucket.proxy.bytes_down < 1.3 * VOLUME[8:16, 64:128].nbytes


@pytest.mark.parametrize(
    "fault",
    [(503, "SlowDown"), (429, "TooManyRequests"), (500, "InternalError"), "reset", "cut"],
    ids=str,
)
@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_passing_faults_are_retried(lab, bucket, tmp_path, fault, suffix):
    zarr.create_array(tmp_path / "x.zarr", data=VOLUME[:16], chunks=(4, 256, 256))
    source, chance = upload(bucket, tmp_path / "x.zarr"), random.Random(0)
    bucket.proxy.rule = lambda method, path: fault if chance.random() < 0.25 else None
    lab.client.submit(source, Pooling("max", (2, 2)), out=bucket / f"y{suffix}").result(120)
    path = download(bucket, f"y{suffix}")
    assert_max2([np.load(path) if suffix == ".npy" else zarr.open_array(path)[...]], [VOLUME[:16]])


def test_a_store_that_is_down_for_a_minute_fails_no_job(lab, bucket):
    for number in range(6):
        bucket.put(f"{number}.npy", npy(VOLUME[number : 16 if number % 2 else number + 1]))
    until = []

    def down_from_the_first_write(method, path):
        until[:] = until or [time.monotonic() + 60] * (method == "PUT")
        return "reset" if until and time.monotonic() < until[0] else None

    bucket.proxy.rule = down_from_the_first_write
    batch = lab.client.map(
        [bucket / f"{n}.npy" for n in range(6)], Pooling("max", (2, 2)), out=bucket / "out"
    )
    assert batch.wait(150) == StatusCode.OK
    assert time.monotonic() > until[0]
    assert_max2([from_npy(bucket.get("out/1.npy"))], [VOLUME[1:16]])


@pytest.mark.parametrize(
    ("url", "answer", "status", "cause"),
    [
        ("s3://nowhere/x.npy", None, "NOT_FOUND", "no such bucket"),
        ("s3://lab/none.npy", None, "NOT_FOUND", "no such key"),
        ("s3://lab/none.zarr", None, "NOT_FOUND", "no such key"),
        ("s3://lab/x.npy", (403, "AccessDenied"), "GENERAL_ERROR", "access is denied"),
        ("s3://lab/x.npy", (400, "ExpiredToken"), "GENERAL_ERROR", "have expired"),
        ("s3://lab/x.npy", (501, "NotImplemented"), "GENERAL_ERROR", "refused the request"),
        ("s3://lab/a/../x.npy", None, "PARAMETER_MISMATCH", "a key may hold no"),
        ("ftp://lab/x.npy", None, "NOT_IMPLEMENTED", "does not know ftp://"),
    ],
)
def test_a_lasting_fault_is_named_with_its_url(bucket, tmp_path, url, answer, status, cause):
    bucket.proxy.rule = lambda method, path: answer
    done = cli("run", "--direct", url, "-o", tmp_path / "y.npy", *FLAGS, timeout=20)
    assert done.returncode
    assert all(text in done.stderr for text in (status, url, cause)), done.stderr


def test_missing_credentials_are_named(bucket, tmp_path):
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    env["AWS_METADATA_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
    done = cli(
        "run", "--direct", bucket / "x.npy", "-o", tmp_path / "y.npy", *FLAGS, env=env, timeout=20
    )
    assert "there are no credentials" in done.stderr


@pytest.mark.skipif(not s3.WEED, reason="moto checks no signature")
def test_anonymous_reads_public_data_on_workers_whatever_their_credentials(fleet, bucket, tmp_path):
    (public := s3.Folder(bucket.server, bucket="open")).put("x.npy", npy(plain()))
    env = {"AWS_SECRET_ACCESS_KEY": "wrong"}
    fleet.start("--nireq", 1, "--allow", "s3://open", env=env)
    command = (
        "submit",
        public / "*.npy",
        "-o",
        tmp_path,
        *FLAGS,
        "--redis",
        fleet.url,
        "--profile",
    )
    assert "access is denied" in cli(*command, env=os.environ | env).stderr
    assert re.search(
        "load +EXECUTED +file", cli(*command, "--anonymous", env=os.environ | env).stdout
    )
    assert_max2([np.load(tmp_path / "x.npy")], [plain()])


@pytest.mark.parametrize("out", ["ftp://lab/y.npy", "s4://lab/out", "https://127.0.0.1/y.npy"])
def test_an_output_that_cannot_be_written_is_never_taken_for_a_folder(tmp_path, out):
    np.save(tmp_path / "x.npy", plain())
    done = cli("run", "--direct", "x.npy", "-o", out, *FLAGS, cwd=tmp_path)
    assert (done.returncode, "NOT_IMPLEMENTED" in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


def test_a_missing_extra_names_its_install_command(bucket, tmp_path):
    script = "import sys; sys.modules['obstore'] = None; from poolq.__main__ import main; main()"
    command = [sys.executable, "-c", script, "run", bucket / "x.npy", "-o", "y.npy", *FLAGS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert 'pip install ".[cloud]"' in done.stderr


def test_file_urls_and_urls_that_went_through_pathlib(lab, bucket, tmp_path):
    np.save(tmp_path / "a b.npy", plain())
    lab.client.submit((tmp_path / "a b.npy").as_uri(), MAX2, out=Path(bucket / "y.npy")).result(60)
    assert_max2([from_npy(bucket.get("y.npy"))], [plain()])


@pytest.mark.parametrize(
    ("url", "is_inside"),
    [
        ("s3://lab/data/x.npy", True),
        ("s3://lab/data", True),
        ("s3://lab/data2/x.npy", False),
        ("s3://lab/data/../secret.npy", False),
        ("s3://lab/data/%2e%2e/secret.npy", False),
        ("gs://lab/data/x.npy", False),
    ],
)
def test_allow_goes_by_whole_segments(url, is_inside):
    assert is_allowed(url, ["/", "s3://lab/data"]) == is_inside


def test_a_worker_fetches_only_what_it_allows_and_the_producer_streams_the_rest(fleet, bucket):
    for name in ("data/x.npy", "data2/x.npy"):
        bucket.put(name, npy(plain()))
    wide = fleet.start("--nireq", 1, "--allow", bucket.root, "--lease", 60)
    wide.kill()  # It stays listed.
    by_url = fleet.client.submit(bucket / "data2/x.npy", MAX2)
    bucket.proxy.requests.clear()
    narrow = fleet.start("--nireq", 1, "--allow", bucket / "data/")
    assert by_url.wait(60) == StatusCode.OUT_OF_BOUNDS
    assert bucket.proxy.requests == []
    for name, route in (("data/x.npy", "file"), ("data2/x.npy", "redis")):
        outcome = fleet.client.submit(bucket / name, MAX2).outcome(60)
        assert outcome.profile["load"].exec_type == route
        assert_max2([outcome.output], [plain()])
    assert s3.SECRET not in narrow.log


def test_a_large_output_is_streamed_into_one_upload(bucket, tmp_path):
    np.save(tmp_path / "x.npy", x := np.tile(VOLUME, (9, 1, 1)))
    command = (
        "run",
        "--direct",
        tmp_path / "x.npy",
        "-o",
        bucket / "y.npy",
        "--mode=max",
        "--kernel=1,1",
    )
    assert cli(*command).returncode == 0
    assert any("uploadId" in path for _, path in bucket.proxy.requests)
    np.testing.assert_array_equal(from_npy(bucket.get("y.npy")), x)
    assert "up to date" in cli(*command).stdout
    assert bucket.names() == ["y.npy"]


def test_a_forked_child_says_that_it_cannot_use_buckets(bucket):
    bucket.put("x.npy", npy(plain()))
    formats.load(locate(bucket / "x.npy"))
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(poolq.Unsupported, match="spawn"),
    ):
        pool.apply_async(formats.load, [locate(bucket / "x.npy")]).get(20)


def test_an_earlier_stack_in_a_bucket_is_no_row(bucket):
    for name in "ab":
        bucket.put(f"maps/{name}.npy", npy(plain()))
    flags = ("--direct", "--layout=WC", "--mode=max", "--output-size=1", "--stack", "-o")
    for name in "first", "second":
        assert not cli("run", bucket / "maps", *flags, bucket / f"maps/{name}.npy").returncode
        assert len(from_npy(bucket.get(f"maps/{name}.npy"))) == 2


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_a_copy_of_an_output_is_its_users(bucket, suffix):
    bucket.put("x.npy", npy(plain()))
    command = ("run", "--direct", bucket / "x.npy", "--kernel=2", "-o")
    assert not cli(*command, bucket / f"y{suffix}", "--mode=max").returncode
    for name in bucket.names("y"):
        key = f"{bucket.prefix}/{name}"
        copy = {"Key": f"{bucket.prefix}/kept/{name}", "CopySource": f"lab/{key}"}
        bucket.server.raw.copy_object(Bucket="lab", **copy)
    assert "--overwrite" in cli(*command, bucket / f"kept/y{suffix}", "--mode=min").stderr


def test_an_edit_that_keeps_the_metadata_is_noticed(bucket):
    bucket.put("x.npy", npy(plain()))
    command = ("run", "--direct", bucket / "x.npy", *FLAGS, "-o", bucket / "y.npy")
    assert not cli(*command).returncode
    raw, where = bucket.server.raw, {"Bucket": "lab", "Key": f"{bucket.prefix}/y.npy"}
    raw.put_object(**where, Body=b"junk", Metadata=raw.head_object(**where)["Metadata"])
    assert "--overwrite" in cli(*command).stderr


def test_a_key_that_cannot_be_listed_is_named(bucket):
    bucket.put("in/x.npy", npy(plain()))
    bucket.put("in/a\tb", b"")
    done = cli("run", "--direct", bucket / "in", *FLAGS, "-o", bucket / "out")
    assert "in/a\\tb' and a key may hold no" in done.stderr
