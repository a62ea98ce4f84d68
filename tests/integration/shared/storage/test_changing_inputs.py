"""An input that changes in mid-job gives the right output or an error, on every route."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import zarr

import poolq
from poolq_shared.storage.files import FileTree, version_of
from tests.marks import MAX2, SLEEP, max2, plain
from tests.processes import cli, wait_until

ROUTES = ["direct", "streamed", "by path", "read by path"]
FLAGS = ("--mode=max", "--kernel=2,2")
# The command, on a host with so little memory that it cuts a small volume, and with slow tiles.
SLOW = """
import os, pathlib, runpy, time
ask, touch = os.sysconf, pathlib.Path.touch
os.sysconf = lambda name: 500 if name == "SC_PHYS_PAGES" else ask(name)
pathlib.Path.touch = lambda self: (touch(self), time.sleep(0.03))
runpy.run_module("poolq", run_name="__main__")
"""


class Job:
    """A volume in Zarr or .npy, and the command that pools it in tiles by one route."""

    def __init__(self, fleet, outside, route, suffix):
        inside = fleet.data / outside.name
        self.x = (inside if "path" in route else outside) / "in" / f"x{suffix}"
        self.out = (inside if route == "by path" else outside) / "y.npy"
        self.x.parent.mkdir(parents=True)
        self.values = plain(0, (24, 200, 200)) + 9
        if route != "direct":
            self.values[:, 0, :2] = SLEEP, 0.02
        if suffix == ".zarr":
            zarr.create_array(self.x, data=self.values, chunks=(1, 200, 200))
        else:
            np.save(self.x, self.values)
        how = ("run", "--direct") if route == "direct" else ("submit", "--redis", fleet.url)
        self.command = [sys.executable, "-c", SLOW, *how, self.x, "-o", self.out, *FLAGS]

    def start(self, tiles=2):
        """Returns once that many more tiles are done, or the command is."""
        before = self.marks()
        process = subprocess.Popen(
            self.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda: len(self.marks() - before) >= tiles or process.poll() is not None)
        return process

    def marks(self):
        return {
            f"{top}/{name}"
            for top, _, names in os.walk(self.out.parent / ".poolq")
            for name in names
            if "done-" in top
        }

    def edit(self):
        """Changes every plane, and leaves a .npy its size and its time."""
        self.values[:, 1:] += 1
        if self.x.suffix == ".zarr":
            zarr.open_array(self.x)[...] = self.values
            return
        before = self.x.stat()
        with self.x.open("r+b") as file:
            np.save(file, self.values)
        os.utime(self.x, ns=(before.st_atime_ns, before.st_mtime_ns))

    def assert_rerun_is_right(self):
        done = subprocess.run(self.command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        np.testing.assert_array_equal(np.load(self.out), max2(self.values))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("through", ["its folder", "a link"])
def test_tiles_read_while_chunks_were_away_are_never_reused(small, tmp_path, route, through):
    job = Job(small, tmp_path, route, ".zarr")
    moved = chunks = job.x / "c"
    if through == "a link":  # Moving a folder above its target leaves no trace, as a mount does.
        (moved := job.x.parent / "mount").mkdir()
        chunks.symlink_to(chunks.rename(moved / "c"))
    process = job.start()
    moved.rename(job.x.parent / "away")
    process.communicate()
    (job.x.parent / "away").rename(moved)
    if not process.returncode:  # It had read everything by then.
        np.testing.assert_array_equal(np.load(job.out), max2(job.values))
    job.assert_rerun_is_right()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_an_edit_in_mid_job_never_gives_a_mixture(small, tmp_path, route, suffix):
    job = Job(small, tmp_path, route, suffix)
    first, process = max2(job.values), job.start(1)
    job.edit()
    _, errors = process.communicate()
    if process.returncode:
        assert "has changed" in errors
        assert not job.out.exists()
    else:  # Where tiles come back through Redis, all may have been read before one is marked.
        assert route in ("streamed", "read by path")
        np.testing.assert_array_equal(np.load(job.out), first)
    job.assert_rerun_is_right()


@pytest.mark.parametrize("route", ROUTES)
def test_random_kills_edits_and_removals_end_in_the_right_output_or_an_error(
    small, tmp_path, route
):
    chance = random.Random(route)
    job = Job(small, tmp_path, route, chance.choice([".zarr", ".zarr", ".npy"]))
    for _ in range(5):
        job.out.unlink(missing_ok=True)
        right, process = [max2(job.values)], job.start(chance.randrange(5))
        for event in chance.sample(["kill", "edit", "remove", "remove"], 2):
            if event == "kill":
                process.kill()
            elif event == "edit":
                job.edit()
                right.append(max2(job.values))
            else:
                part = chance.choice(
                    [job.x, job.x.parent, *sorted(job.x.glob("c")), *sorted(job.x.glob("c/2?"))]
                )
                away = part.rename(job.x.parent.parent / "away")
                time.sleep(chance.uniform(0, 0.2))
                away.rename(part)
        _, errors = process.communicate()
        assert "Traceback" not in errors
        if not process.returncode:
            assert any(np.array_equal(np.load(job.out), each) for each in right)
        for batch in small.redis.raw.zrange("poolq:batches:open", 0, -1):
            small.client.batch(batch.decode()).cancel()
    job.assert_rerun_is_right()


def test_an_empty_mount_point_is_not_taken_for_blank_chunks(tmp_path):
    for name in ("empty", "disk"):
        (tmp_path / name / "c").mkdir(parents=True)
    (tmp_path / "disk/c/0").write_bytes(b"data")
    (tmp_path / "mount").symlink_to("disk")
    (root := tmp_path / "x.zarr").mkdir()
    (root / "c").symlink_to(tmp_path / "mount/c")
    watch = FileTree(root, None, version_of(root))
    assert watch.read("c/1") is None
    (tmp_path / "mount").unlink()
    (tmp_path / "mount").symlink_to("empty")
    with pytest.raises(poolq.NotFound, match="has changed"):
        watch.read("c/0")


def test_chunks_behind_a_link_count_as_the_input(client, tmp_path):
    array = zarr.create_array(tmp_path / "x.zarr", data=plain(0), chunks=(4, 8))
    (tmp_path / "x.zarr/c").symlink_to((tmp_path / "x.zarr/c").rename(tmp_path / "chunks"))
    for seed in (1, 2):
        array[...] = plain(seed)
        out = client.submit(tmp_path / "x.zarr", MAX2, out=tmp_path / "y.npy").result(60)
        np.testing.assert_array_equal(np.load(out), max2(plain(seed)))


@pytest.mark.parametrize("route", ["direct", "streamed"])
def test_an_input_that_is_cut_short_in_mid_job_is_named_at_once(small, tmp_path, route):
    job = Job(small, tmp_path, route, ".npy")
    np.save(job.x, np.ones((30, 1000, 1000), "float32"))
    process = job.start(1)
    os.truncate(job.x, 1000)
    _, errors = process.communicate(timeout=25)
    if route == "streamed" and not process.returncode:  # It had sent every tile by then.
        assert (np.load(job.out) == 1).all()
        return
    assert process.returncode == 1
    assert "x.npy" in errors
    assert "Redis" not in errors


@pytest.mark.parametrize("mask", [None, np.ones((1, 800), bool)], ids=["plain", "masked"])
def test_a_memory_map_that_is_cut_short_is_not_blamed_on_redis(fleet, tmp_path, mask):
    np.save(tmp_path / "x.npy", plain(0, (800, 800)))
    mapped = np.load(tmp_path / "x.npy", "r")
    os.truncate(tmp_path / "x.npy", 1000)
    try:
        fleet.client.submit(mapped, MAX2, mask=mask)
    except poolq.PoolqError as error:  # A traceback would show the array, and so end this process.
        said = str(error)
    assert "cut short" in said


def test_two_identical_direct_runs_at_once_both_succeed(small, tmp_path):
    job = Job(small, tmp_path, "direct", ".npy")
    slow = job.start(1)
    slow.send_signal(signal.SIGSTOP)
    job.assert_rerun_is_right()
    slow.send_signal(signal.SIGCONT)
    assert (slow.communicate()[1], slow.returncode) == ("", 0)
    np.testing.assert_array_equal(np.load(job.out), max2(job.values))


@pytest.mark.parametrize("queued", [True, False])
def test_a_run_with_failures_does_not_shrink_a_stack(served, tmp_path, queued):
    for seed in range(3):
        np.save(tmp_path / f"{seed}.npy", plain(seed))
    how = ("submit", "--redis", served.url) if queued else ("run", "--direct")
    command = (*how, "0.npy", "1.npy", "2.npy", *FLAGS, "--stack", "-o", "all.npy")
    assert cli(*command, cwd=tmp_path).returncode == 0
    (tmp_path / "away").mkdir()
    for name in ("1.npy", "2.npy"):
        shutil.move(tmp_path / name, tmp_path / "away")
    done = cli(*command, cwd=tmp_path)
    assert (done.returncode, len(np.load(tmp_path / "all.npy"))) == (1, 3)
    assert "would lose 2 rows" in done.stderr
    assert cli(*command, "--overwrite", cwd=tmp_path).returncode == 1
    assert len(np.load(tmp_path / "all.npy")) == 1


def test_a_pipe_in_a_folder_fails_alone_and_one_that_is_written_to_is_read(tmp_path):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/a.npy", plain())
    os.mkfifo(tmp_path / "in/b.npy")
    done = cli("run", "in", "-o", "out", *FLAGS, cwd=tmp_path, timeout=60)
    assert (done.returncode, done.stdout) == (1, "1 of 2 jobs OK\n")
    assert "b.npy: it is a pipe" in done.stderr
    with subprocess.Popen("cat in/a.npy > in/b.npy", shell=True, cwd=tmp_path):
        assert cli("run", "in", "-o", "out", *FLAGS, "--direct", cwd=tmp_path).returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out/b.npy"), max2(plain()))


@pytest.mark.parametrize("planted", ["*.jsonl", "*.work/*/0.npy", "*.work/*/done-0"])
def test_a_link_in_the_hidden_folder_leads_no_write_outside(small, tmp_path, planted):
    job = Job(small, tmp_path, "by path", ".npy")
    job.values[:, 0, 1] = 0.1  # The command has time to cancel it, unless the host is busy.
    for _ in range(5):
        np.save(job.x, job.values)
        process = job.start(1)
        process.send_signal(signal.SIGINT)
        process.communicate()
        wait_until(lambda: not small.redis.raw.zcard("poolq:leases"))
        if not job.out.exists():
            break
        job.out.unlink()
        shutil.rmtree(job.out.parent / ".poolq")
    (link,) = (job.out.parent / ".poolq").glob(planted)
    link.symlink_to(victim := shutil.move(link, tmp_path / "victim"))
    before = victim.stat().st_mtime_ns
    subprocess.run(job.command, capture_output=True)
    assert victim.stat().st_mtime_ns == before
