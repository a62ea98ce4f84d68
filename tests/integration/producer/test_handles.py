"""Clients, jobs and batches inside other programs."""

import copy
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

import poolq
from poolq_shared.ledger.recording import room_taken
from tests.marks import MAX2, assert_max2, plain


def test_handles_pickle_as_their_address_and_id(fleet):
    fleet.start("--nireq", 1)
    client = fleet.client
    job, batch = client.submit(plain(), MAX2), client.map([plain(1)] * 500, MAX2)
    assert max(len(pickle.dumps(each)) for each in (client, job, batch)) < 300
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        assert_max2([other.submit(poolq.Job.result, job).result()], [plain()])
        assert_max2(other.submit(poolq.Batch.results, batch).result(), [plain(1)] * 500)
        theirs = other.submit(operator.methodcaller("submit", plain(2), MAX2), client).result()
    assert_max2([theirs.result(60), copy.copy(theirs).result(60)], [plain(2)] * 2)


def assert_kept_until_a_reader_takes_it(client, x, room):
    job = client.submit(x, MAX2)
    outputs = [job.result(60, keep=True), client.job(job.id).result(60, keep=True)]
    client.submit(-x, MAX2).result(60)  # It must not reuse the memory of the first.
    assert_max2([*outputs, client.job(job.id).result(60, keep=True)], [x] * 3)
    assert room() > 0
    assert_max2([job.result()], [x])
    assert room() == 0
    with pytest.raises(poolq.NotAllocated):
        client.job(job.id).result(60)


@pytest.mark.parametrize("shape", [(8, 8), (2048, 1024)], ids=["whole", "tiled"])
def test_keep_leaves_the_output_for_a_second_reader(fleet, shape):
    fleet.start("--nireq", 1, "--memory", "1MB")
    assert_kept_until_a_reader_takes_it(
        fleet.client, plain(0, shape), lambda: room_taken(fleet.client._session.server)
    )


def test_keep_holds_on_to_shared_memory():
    with poolq.local("CPU", nireq=1) as client:
        assert_kept_until_a_reader_takes_it(
            client, plain(0, (2048, 1024)), lambda: room_taken(client._session.server)
        )


def test_progress_shows_in_a_notebook(fleet, tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    fleet.start("--nireq", 1)
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, kernel = start_new_kernel()
    cell = f"""
import poolq
batch = poolq.connect({fleet.url!r}).map([[1, 2]] * 7, poolq.Pooling("max", 2))
batch.wait(progress=True)
print((await batch)[0])
"""
    try:
        messages = []
        kernel.execute_interactive(cell, output_hook=messages.append, timeout=60)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    bars = [each["content"]["data"] for each in messages if "display_data" in each["msg_type"]]
    assert [bars[0]["text/plain"], bars[-1]["text/plain"]] == ["0/7 jobs", "7/7 jobs"]
    assert "<progress" in bars[-1]["text/html"]
    printed = [each["content"]["text"] for each in messages if each["msg_type"] == "stream"]
    assert "".join(printed) == "[2]\n"
