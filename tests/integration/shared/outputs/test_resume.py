"""A second run does only what is missing, and harms no file that is not poolq's."""

import csv
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

import poolq
from poolq import direct_files
from poolq.submit.output_names import onto_stack
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.ledger import batches
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import MAX2, SLEEP, assert_max2, marked, max2, plain
from tests.processes import cli, wait_until

MEAN = Pooling("average", output_size=1, layout="WC")


def ran(batch):
    outcomes = list(batch.outcomes(timeout=60))
    return [outcome.index for outcome in outcomes if outcome.attempts and not outcome.status]


def save_slides(folder, count):
    for seed in range(count):
        np.save(folder / f"{seed}.npy", plain(seed, (5 + seed, 6)))
    return [folder / f"{seed}.npy" for seed in range(count)]


def assert_stack(path, paths):
    expected = [np.load(each).mean(axis=0) for each in paths]
    np.testing.assert_allclose(np.load(path), expected, atol=1e-6, strict=True)
    assert path.with_suffix(".ids.txt").read_text().splitlines() == list(map(str, paths))


def test_only_what_is_missing_or_changed_is_redone(small, folder):
    paths, out = [folder / f"{n}.npy" for n in range(4)], folder / "out"
    for seed, path in enumerate(paths):
        np.save(path, plain(seed))
    assert ran(small.client.map(paths, MAX2, out=out)) == [0, 1, 2, 3]
    (out / "0.npy").unlink()
    before = paths[2].stat()
    np.save(paths[2], plain(9))
    os.utime(paths[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    batch = small.client.map(paths, MAX2, out=out)
    assert ran(batch) == [0, 2]
    assert_max2(map(np.load, batch.results()), map(plain, (0, 1, 9, 3)))
    assert ran(small.client.map(paths, Pooling("min", 2), out=out)) == [0, 1, 2, 3]


def test_an_output_that_someone_edited_is_no_longer_poolqs(small, folder):
    np.save(folder / "x.npy", plain())
    out = small.client.submit(folder / "x.npy", MAX2, out=folder / "y.npy").result(60)
    np.save(out, np.arange(3))
    with pytest.raises(poolq.GeneralError, match="--overwrite"):
        small.client.submit(folder / "x.npy", MAX2, out=out)
    assert np.load(out).tolist() == [0, 1, 2]
    small.client.submit(folder / "x.npy", MAX2, out=out, overwrite=True).result(60)
    assert_max2([np.load(out)], [plain()])


def test_overwrite_replaces_a_zarr_but_no_other_folder(client, tmp_path):
    for seed in (0, 1):
        client.submit(plain(seed), MAX2, out=tmp_path / "y.zarr").result(60)
    assert_max2([client.submit(tmp_path / "y.zarr", MAX2).result(60)], [max2(plain(1))])
    (tmp_path / "photos.zarr").mkdir()
    (tmp_path / "photos.zarr" / "precious").touch()
    with pytest.raises(poolq.GeneralError, match="folder of other files"):
        client.submit(plain(), MAX2, out=tmp_path / "photos.zarr", overwrite=True)


def test_a_stack_keeps_input_order_and_gains_only_the_rows_that_it_lacks(small, folder):
    paths, out = save_slides(folder, 9), folder / "all.npy"
    paths[3].write_bytes(b"junk")
    np.save(paths[5], plain(0, (4, 7)))
    batch = small.client.map(paths, MEAN, out=out, stack=True)
    assert batch.wait(60) == StatusCode.NETWORK_NOT_READ
    assert "5.npy gives a row of float32 and shape (7,)" in batch[5].outcome().message
    assert batch[0].result() == out
    assert_stack(out, [path for path in paths if path.stem not in "35"])

    np.save(paths[3], plain(3, (9, 6)))
    assert ran(batch.retry_failed()) == [0]
    assert_stack(out, [path for path in paths if path.stem != "5"])

    np.save(paths[5], plain(5, (90_000, 6)))  # This one is pooled in tiles.
    assert ran(small.client.map(paths[::-1], MEAN, out=out, stack=True)) == [3]
    assert_stack(out, paths[::-1])


def test_a_stack_appears_only_when_it_is_complete_and_any_handle_writes_it(served, tmp_path):
    inputs, out = [plain(1), marked(SLEEP, 1), plain(2)], tmp_path / "all.npy"
    in_turn = poolq.ModelConfig(max_async_requests=1)
    batch = served.client.map(inputs, MAX2, in_turn, out=out, stack=True)
    wait_until(lambda: batch.wait(0) and list(tmp_path.glob(".poolq/*/*.saved-1")))
    assert (batch[0].status(), out.exists()) == (StatusCode.RESULT_NOT_READY, False)
    assert served.client.batch(batch.id).wait(60) == StatusCode.OK
    assert_max2(np.load(out), inputs)
    assert batch.results(60) == [out] * 3
    assert (tmp_path / "all.ids.txt").read_text() == "0\n1\n2\n"


@pytest.mark.parametrize("workers", ["share it", "may not open it", "see another", "cannot write"])
def test_workers_save_rows_where_they_share_the_stacks_folder(fleet, tmp_path, workers):
    (data := tmp_path / "data").mkdir()
    paths, out = save_slides(data, 60), tmp_path / "all.npy"
    paths[40].write_bytes(b"no array")
    worker = fleet.start("--lease", 60, "--allow", data if "open" in workers else tmp_path)
    worker.signal_all(signal.SIGSTOP)
    batch = fleet.client.map(paths, MEAN, out=out, stack=True)
    (invitation,) = tmp_path.glob(".poolq/*/*.invited")
    rows, aside = invitation.parent, tmp_path / "aside"
    if workers == "see another":
        invitation.unlink()
    if workers == "cannot write":  # A worker follows no link there.
        rows.symlink_to(rows.rename(aside))
    worker.signal_all(signal.SIGCONT)
    wait_until(lambda: batches.count(fleet.client._session.server, batch.id).finished == 60)
    is_shared = workers == "share it"
    assert bool(list(rows.glob("*.saved-1"))) == is_shared
    assert bool(fleet.redis.raw.keys("poolq:outputs:*")) != is_shared
    if workers == "cannot write":
        rows.unlink()
    assert [outcome.index for outcome in batch.outcomes(timeout=60) if outcome.status] == [40]
    assert_stack(out, paths[:40] + paths[41:])
    assert [each.suffix for each in rows.iterdir()] == [".listed-1"]


def test_a_rerun_finds_the_rows_that_workers_saved_for_a_lost_batch(fleet, tmp_path):
    paths, out = save_slides(tmp_path, 60), tmp_path / "all.npy"
    worker = fleet.start("--lease", 60, "--allow", tmp_path)
    worker.signal_all(signal.SIGSTOP)
    lost = fleet.client.map(paths, MEAN, out=out, stack=True)
    worker.signal_all(signal.SIGCONT)
    wait_until(lambda: batches.count(fleet.client._session.server, lost.id).finished == 60)
    assert ran(fleet.client.map(paths, MEAN, out=out, stack=True)) == []
    assert_stack(out, paths)


@pytest.mark.parametrize(("seconds", "kept"), [(600, 10), (0, 13)], ids=["quick", "slow"])
def test_an_interrupted_direct_stack_keeps_the_rows_that_it_saved(
    tmp_path, monkeypatch, seconds, kept
):
    paths, out = save_slides(tmp_path, 20), tmp_path / "all.npy"
    jobs = list(onto_stack(out, [Arguments(path, MEAN) for path in paths], concat=False))
    monkeypatch.setattr(direct_files, "_SAVE_BYTES", 5 * 6 * 4)  # Five rows.
    monkeypatch.setattr(direct_files, "_SAVE_SECONDS", seconds)
    interrupt = mock.Mock(side_effect=[None] * 13 + [KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        direct_files.run_direct(jobs, poolq.ModelConfig(), interrupt)
    outcomes = direct_files.run_direct(jobs, poolq.ModelConfig(), mock.Mock())
    assert [outcome.index for outcome in outcomes if outcome.message] == list(range(kept))
    assert_stack(out, paths)


def test_a_stack_replaces_neither_an_input_nor_a_strangers_list(client, tmp_path):
    paths = save_slides(tmp_path, 3)
    with pytest.raises(poolq.ParameterMismatch, match="an input and an output"):
        client.map(paths, MEAN, out=paths[2], stack=True, overwrite=True)
    (tmp_path / "all.ids.txt").write_text("precious")
    with pytest.raises(poolq.GeneralError, match=r"all\.ids\.txt exists"):
        client.map(paths, MEAN, out=tmp_path / "all.npy", stack=True)


@pytest.mark.parametrize("queued", [True, False])
def test_a_report_feeds_back_as_a_manifest(served, tmp_path, queued):
    for name in ("=a", "größe b"):
        with h5py.File(tmp_path / f"{name}.H5", "w") as slide:
            slide["features"], slide["coords"] = plain(len(name)), np.arange(3)
    (tmp_path / "jobs.csv").write_text(
        "Input;Id;Mode;priority\r\n=a.H5;first;;high\r\nlate.npy;;;\r\ngröße b.H5;;max;\r\n"
    )
    command = ("submit", "--redis", served.url) if queued else ("run", "--direct")
    flags = ("--key=features", "--layout=WC", "--mode=average", "--output-size=1")
    files = ("--stack", "-o", "all.npy", "--report", "report.csv")
    done = cli(*command, "--manifest", "jobs.csv", *flags, *files, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "2 of 3 jobs OK\n"), done.stderr
    with (tmp_path / "report.csv").open(encoding="utf-8-sig") as report:
        assert [row["status"] for row in csv.DictReader(report)] == ["OK", "NOT_FOUND", "OK"]

    np.save(tmp_path / "late.npy", plain(3))
    done = cli(*command, "--manifest", "report.csv", *files, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "3 of 3 jobs OK (2 up to date)\n"), done.stderr
    expected = [plain(2).mean(0), plain(3).mean(0), plain(7).max(0)]
    np.testing.assert_allclose(np.load(tmp_path / "all.npy"), expected, atol=1e-6)
    ids = (tmp_path / "all.ids.txt").read_text().splitlines()
    assert [Path(each).name for each in ids] == ["first", "late.npy", "größe b.H5"]


def test_floor_mode_says_once_what_it_drops(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", plain(0, (9, 8)))
    command = ("run", "a.npy", "b.npy", "-o", "out", "--mode=max", "--kernel=2", "--direct")
    (line,) = cli(*command, cwd=tmp_path).stderr.splitlines()
    assert "1 on axis" in line
    assert "--ceil-mode" in line
    assert cli(*command, "--ceil-mode", cwd=tmp_path).stderr == ""


def test_labels_keep_their_palette(small, folder):
    labels = np.random.default_rng(0).integers(0, 3, (900, 800), np.uint8)
    image = Image.fromarray(labels)
    image.putpalette([9, 0, 0, 0, 8, 0, 0, 0, 7])
    image.save(folder / "x.png")
    mode = Pooling("mode", 3)
    found = Image.open(small.client.submit(folder / "x.png", mode, out=folder / "y.png").result(60))
    assert found.getpalette()[:9] == [9, 0, 0, 0, 8, 0, 0, 0, 7]
    np.testing.assert_array_equal(found, poolq.pool(labels, mode))


def test_a_header_that_claims_terabytes_is_refused(client, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.create_dataset("huge", (2**21, 2**21), "u1", chunks=(64, 64))
    with pytest.raises(poolq.OutOfBounds, match=r"x\.h5"):
        client.submit(tmp_path / "x.h5", MAX2, out=tmp_path / "y.zarr")


def test_an_old_batch_and_a_stale_retry_leave_a_newer_stack_alone(client, tmp_path):
    paths, out = save_slides(tmp_path, 3), tmp_path / "all.npy"
    paths[1].rename(tmp_path / "aside")
    old, other = (client.map(paths, MEAN, out=out, stack=True) for _ in range(2))
    assert old.wait(60) == other.wait(60) == StatusCode.NOT_FOUND
    (tmp_path / "aside").rename(paths[1])
    assert old.retry_failed().wait(60) == StatusCode.OK
    assert client.batch(old.id).wait(60) == StatusCode.NOT_FOUND
    with pytest.raises(poolq.GeneralError, match="has changed"):
        other.retry_failed().results(60)
    assert_stack(out, paths)


def test_a_cancelled_stack_is_not_written(fleet, tmp_path):
    paths, out = save_slides(tmp_path, 3), tmp_path / "all.npy"
    worker = fleet.start("--nireq", 1)
    fleet.client.map(paths, MEAN, out=out, stack=True).results(60)
    worker.kill()
    paths[1].touch()
    batch = fleet.client.map(paths, MEAN, out=out, stack=True)
    assert batch.cancel() == 1
    assert {outcome.status for outcome in batch.outcomes()} == {StatusCode.INFER_CANCELLED}
    assert_stack(out, paths)


def test_a_restored_chunk_changes_a_zarr_input(client, tmp_path):
    for seed in (0, 1):
        zarr.create_array(
            tmp_path / f"{seed}.zarr", data=plain(seed), chunks=(4, 8), compressors=None
        )
    client.submit(tmp_path / "1.zarr", MAX2, out=tmp_path / "y.npy").result(60)
    shutil.copy2(tmp_path / "0.zarr/c/0/0", tmp_path / "1.zarr/c/0/0")
    out = client.submit(tmp_path / "1.zarr", MAX2, out=tmp_path / "y.npy").result(60)
    assert_max2([np.load(out)], [np.concatenate([plain(0)[:4], plain(1)[4:]])])


def test_a_pattern_that_matches_its_own_output_runs_again(tmp_path):
    save_slides(tmp_path, 2)
    flags = ("--mode=average", "--output-size=1", "--layout=WC", "--stack", "--direct")
    first, second = (cli("run", "*.npy", "-o", "all.npy", *flags, cwd=tmp_path) for _ in range(2))
    assert (first.stdout, second.stdout) == ("2 of 2 jobs OK\n", "2 of 2 jobs OK (2 up to date)\n")
