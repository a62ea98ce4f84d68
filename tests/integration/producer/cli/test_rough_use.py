"""Ctrl-C at any moment, odd locales, full disks, and settings that could get lost."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import tifffile

import poolq
from tests.marks import MAX2, assert_max2, max2, plain
from tests.processes import POOLQ, POWERLESS, cli, wait_until

FLAGS = ("--mode=max", "--kernel=2")
ASCII = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.parametrize("command", ["submit", "worker"])
@pytest.mark.parametrize("moment", ["numpy", "hiredis", "work"])
def test_ctrl_c_held_down_prints_no_traceback(fleet, tmp_path, command, moment):
    np.save(tmp_path / "x.npy", plain())
    rest = ("x.npy", "-o", "y.npy", *FLAGS) if command == "submit" else ("--nireq=1",)
    process = subprocess.Popen(
        [*POOLQ, command, "--redis", fleet.url, *rest],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    if moment == "work":
        wait_until(lambda: fleet.redis.keys("poolq:batch:*") or fleet.client.workers())
    else:  # It is loading that library.
        wait_until(
            lambda: any(moment in each.path for each in psutil.Process(process.pid).memory_maps())
        )
    while process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
        time.sleep(0.003)
    assert "Traceback" not in process.communicate()[1]
    # Python ends by the signal, which a shell shows as 130, if it came within an import's `exec`.
    is_by_signal = moment != "work" and process.returncode == -signal.SIGINT
    assert is_by_signal or process.returncode in ((130,) if command == "submit" else (0, 130))
    assert not fleet.redis.keys("poolq:batch:*:open")


def test_ctrl_c_that_lands_in_a_finalizer_still_stops_the_command():
    program = """
import signal, time, weakref
from poolq import __main__, cli

def work():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
    time.sleep(20)

signal.signal(signal.SIGINT, signal.SIG_DFL)
cli.main = work
__main__.main()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


def test_a_run_needs_no_standard_streams(tmp_path):
    np.save(tmp_path / "x.npy", plain())
    command = [*POOLQ, "run", "x.npy", "-o", "y.npy", "-d", "CPU", *FLAGS]
    subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "-", *command], cwd=tmp_path, check=True)
    assert_max2([np.load(tmp_path / "y.npy")], [plain()])


def test_a_worker_outlives_billiards_helper_and_then_a_slot(fleet):
    worker = fleet.start("--nireq", 1)
    family = psutil.Process(worker.pid).children()
    (helper,) = (each for each in family if "billiard.semaphore" in " ".join(each.cmdline()))
    helper.kill()
    worker.children()[0].kill()
    assert_max2([fleet.client.submit(plain(), MAX2).result(40)], [plain()])
    assert worker.process.poll() is None


def test_accents_in_ids_names_and_keys_need_no_locale(tmp_path):
    np.savez(tmp_path / "größe.npz", é=plain(), other=plain(1))
    (tmp_path / "jobs.csv").write_text("input,id\ngröße.npz,café\n")
    files = ("--stack", "-o", "all.npy", "--report", "report.jsonl", "--key", "é")
    done = cli("run", "--direct", "--manifest", "jobs.csv", *FLAGS, *files, cwd=tmp_path, env=ASCII)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "all.ids.txt").read_text() == "café\n"
    assert json.loads((tmp_path / "report.jsonl").read_text())["id"] == "café"
    assert_max2(np.load(tmp_path / "all.npy"), [plain()])


@pytest.mark.parametrize("suffix", [".tif", ".npy", ".h5", ".zarr", ".safetensors", ".npz"])
def test_a_full_disk_says_so_and_where_the_partial_work_is(tmp_path, suffix):
    np.save(tmp_path / "x.npy", plain(0, (1000, 1000)))
    (tmp_path / "disk").mkdir()
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=200k none disk && exec "$@"',
        "-",
    ]
    if subprocess.run([*mount, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*mount, *POOLQ, "run", "--direct", "x.npy", "-o", f"disk/y{suffix}", *FLAGS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert os.strerror(errno.ENOSPC) in done.stderr
    assert "disk/.poolq holds any partial work" in done.stderr


@pytest.mark.parametrize(
    ("closed", "words", "code", "said"),
    [
        ("in/b", "in/b", 2, "in/b cannot be read: Permission denied"),
        ("in/b", "in/b/*.npy", 2, "in/b cannot be read: Permission denied"),
        ("in/b", "in/*/0.npy --stack", 0, "in/b is left out: Permission denied"),
        ("in/b", "in/**/*.npy --stack", 0, "in/b is left out: Permission denied"),
        ("in/b", "in/{c}/{z}.npy --as-volume", 1, "in/b may hold slices, and cannot be read"),
        ("in/b", "in/{t}/{z}.npy --as-volume", 1, "matches no file"),
        (".poolq", "in/a/0.npy", 1, ".poolq, where poolq keeps its records"),
    ],
)
def test_a_folder_that_is_closed_to_the_user_is_named(tmp_path, closed, words, code, said):
    for name in ("in/a", "in/b", ".poolq"):
        (tmp_path / name).mkdir(parents=True)
        np.save(tmp_path / name / "0.npy", plain())
    (tmp_path / closed).chmod(0)
    command = [*POWERLESS, *POOLQ, "run", "--direct", *words.split(), "-o", "y.npy", *FLAGS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / closed).chmod(0o700)
    assert (done.returncode, done.stderr.count(said)) == (code, 1), done.stderr


def test_a_folder_of_a_vendors_files_is_read_and_one_with_others_says_what_is_left(tmp_path):
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a.btf", plain(), bigtiff=True)
    assert cli("run", "--direct", "in", "-o", "out/", *FLAGS, cwd=tmp_path).stderr == ""
    assert_max2([np.load(tmp_path / "out/a.btf.npy")], [plain()])
    np.save(tmp_path / "in/b.npy", plain())
    done = cli("run", "--direct", "in", "-o", "out/", *FLAGS, cwd=tmp_path)
    assert "in/a.btf are left out for their ending, 1 in all" in done.stderr


def test_a_flag_given_twice_says_which_value_counts(tmp_path):
    np.save(tmp_path / "x.npy", plain())
    flags = ("--kernel", 4, "--mode=max", "--kernel=2", "--mode=max", "-o", "a.npy", "-ob.npy")
    done = cli("run", "--direct", "x.npy", *flags, cwd=tmp_path)
    assert done.stderr.splitlines() == [
        "-o is given 2 times; the last, b.npy, is used.",
        "--kernel is given 2 times; the last, 2, is used.",
    ]
    assert_max2([np.load(tmp_path / "b.npy")], [plain()])


def test_a_manifests_mask_is_honoured_and_other_flags_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", plain())
    np.save(tmp_path / "m.npy", mask := plain(1) > -1)
    (tmp_path / "jobs.csv").write_text("input,output,Mask\nx.npy,a.npy,m.npy\nx.npy,b.npy,\n")
    command = ("run", "--direct", *FLAGS, "--manifest")
    assert cli(*command, "jobs.csv", "--report", "report.csv", cwd=tmp_path).returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), poolq.pool(plain(), MAX2, mask=mask))
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), max2(plain()))
    assert "2 up to date" in cli(*command, "report.csv", cwd=tmp_path).stdout
    (tmp_path / "jobs.csv").write_text("input,output,overwrite\nx.npy,c.npy,no\n")
    done = cli(*command, "jobs.csv", cwd=tmp_path)
    assert (done.returncode, "give --overwrite" in done.stderr) == (2, True)


def test_a_masked_job_that_failed_at_submission_is_retried_with_its_mask(served, tmp_path):
    np.save(tmp_path / "m.npy", mask := plain(1) > -1)
    flags = ("--mask", "m.npy", "-o", "y.npy", *FLAGS, "--json", "--redis", served.url)
    batch = json.loads(cli("submit", "x.npy", *flags, cwd=tmp_path).stdout)["batch"]
    np.save(tmp_path / "x.npy", plain())
    assert cli("retry", batch, "--redis", served.url).returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), poolq.pool(plain(), MAX2, mask=mask))


def test_a_wait_that_times_out_still_prints_json(fleet):
    batch = fleet.client.map([plain()] * 2, MAX2)
    done = cli("wait", batch.id, "--timeout", 0, "--json", "--redis", fleet.url)
    counts = {"size": 2, "ok": 0, "failed": 0, "cancelled": 0}
    assert json.loads(done.stdout) == {"batch": batch.id, **counts, "jobs": [], "timed_out": True}
    assert done.returncode == 1
