"""The whole pooling contract passes through the queue and the command line."""

import numpy as np
import pytest

import poolq
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import plain
from tests.oracle import assert_backward_matches, assert_matches
from tests.processes import cli


@pytest.mark.parametrize(
    "pooling",
    [
        Pooling("min", 2, skip_nan=True),
        Pooling("sum", (3, 2), pad=((1, 0), 1)),
        Pooling("lp", 2, p=3),
        Pooling("gem", output_size=1),
        Pooling("mode", output_size=(3, 2), nodata=2),
        Pooling("max", 2, save_index=True, index_mode="tensor", index_type="uint16"),
        Pooling("min", 3, save_index=True, index_mode="mask", index_type="uint8", layout="HCNW"),
    ],
    ids=repr,
)
def test_packed_jobs_follow_the_rules(client, pooling):
    inputs = [(plain(seed, (3, 1, 2 + seed % 2, 6)) * 2).astype(np.int16) for seed in range(96)]
    inputs = [np.concatenate([x, x[:, :, :1]], axis=2) for x in inputs]
    for y, x in zip(client.map(inputs, pooling).results(60), inputs, strict=True):
        assert_matches(y, x, pooling)


def test_a_mask_travels_with_its_job(client):
    x, mask = plain(0, (2, 9, 4)), np.arange(18).reshape(2, 9, 1) % 3
    pooling = Pooling("average", output_size=1, layout="NWC")
    assert_matches(client.submit(x, pooling, mask=mask).result(60), x, pooling, mask)


def test_indices_come_back_and_drive_backward(client):
    x, pooling = plain(0, (1, 2, 9, 9)), Pooling("max", 3, stride=2, save_index=True)
    y, indices = client.submit(x, pooling).result(60)
    backward = pooling.backward(x.shape)
    assert_backward_matches(
        client.submit(y, backward, indices=indices).result(60), y, backward, indices
    )
    assert client.submit(y, backward, indices=indices + 40).wait(60) == StatusCode.OUT_OF_BOUNDS


def test_frames_are_converted_in_packs(client):
    frames = np.random.default_rng(0).integers(0, 256, (64, 6, 4), np.uint8)
    pooling = Pooling("average", 2, color="NV12")
    assert np.array_equal(client.map(frames, pooling).results(60), poolq.pool(frames, pooling))


def test_indices_need_a_file_that_holds_two_arrays(fleet, tmp_path):
    with pytest.raises(poolq.Unsupported, match=r"\.npz"):
        fleet.client.submit(plain(), Pooling("max", 2, save_index=True), out=tmp_path / "y.npy")


@pytest.mark.parametrize("direct", [False, True])
def test_the_command_line_runs_forward_backward_and_masked(served, tmp_path, direct):
    def run(*arguments):
        command = ("run", "--direct") if direct else ("submit", "--redis", served.url)
        done = cli(*command, *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    x, mask = plain(0, (6, 7)), plain(1, (7,)) > 0
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "mask.npy", mask)
    windows = ("--mode", "max", "--kernel", "2,3", "--pad", "1:0,0:2", "--index-mode", "mask")
    pooling = Pooling("max", (2, 3), pad=((1, 0), (0, 2)), index_mode="mask", save_index=True)

    run("x.npy", "-o", "y/", *windows, "--save-index")
    y, indices = np.load(tmp_path / "y" / "x.npz").values()
    assert_matches((y, indices), x, pooling)

    run(
        "y/x.npz",
        "--key=output",
        "--indices=y/x.npz",
        "-o",
        "dx.npy",
        *windows,
        "--input-shape=6,7",
    )
    assert_backward_matches(np.load(tmp_path / "dx.npy"), y, pooling.backward((6, 7)), indices)

    run(
        "x.npy",
        "-o",
        "g.npy",
        "--mode=gem",
        "--p=4",
        "--output-size=2",
        "--mask=mask.npy",
        "--nodata=-1",
    )
    assert_matches(
        np.load(tmp_path / "g.npy"), x, Pooling("gem", output_size=2, p=4, nodata=-1), mask
    )


def test_the_profile_has_five_stages_and_names_the_kernel(client):
    outcome = client.submit(plain(0, (4, 3, 64, 64)), Pooling("lp", 2)).outcome(60)
    profile, on_gpu = outcome.profile, outcome.device != "CPU"
    assert [stage.layer_type for stage in profile] == [
        "load",
        "upload",
        "pool",
        "download",
        "store",
    ]
    assert [stage.execution_index for stage in profile] == list(range(5))
    assert profile["pool"].exec_type.startswith("cuda." if on_gpu else ("numpy", "numba."))
    for stage in profile:
        ran = on_gpu or stage.layer_type not in ("upload", "download")
        assert stage.status == ("EXECUTED" if ran else "OPTIMIZED_OUT")
        assert (stage.real_time_us > 0) == ran
    failed = client.map([None], Pooling("lp", 2))[0].outcome(60)
    assert {stage.status for stage in failed.profile} == {"NOT_RUN"}
