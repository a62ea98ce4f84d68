"""What an earlier release left in Redis or beside its outputs still opens whole."""

import numpy as np
import pytest

import poolq
from poolq_shared.arrays.boxes import slices
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.stack import Stack
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import FORMAT
from tests import folder_sample
from tests import ledger_sample as sample
from tests.marks import plain
from tests.oracle import assert_matches
from tests.processes import Fleet


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_finished_failed_running_held_and_queued_jobs_all_carry_on(version):
    with Fleet() as fleet:
        batch_id, job_id, tiled_id = sample.restore(fleet, version)
        fleet.start("--nireq", 1, "--lease", 1)
        batch = fleet.client.batch(batch_id)
        outcomes = list(batch.outcomes(timeout=60))
        assert [outcome.status.name for outcome in outcomes] == [
            *("OK", "UNEXPECTED", "PARAMETER_MISMATCH", "OK", "OK", "OK", "OK", "INFER_CANCELLED")
        ]
        assert (outcomes[0].worker, outcomes[3].attempts) == ("CPU-000000@sample", 2)
        assert outcomes[0].profile["pool"].exec_type == "numpy"
        for outcome, x in zip(outcomes, sample.INPUTS, strict=True):
            if outcome.status == StatusCode.OK:
                assert_matches((outcome.output, outcome.indices), x, sample.POOLING)
        assert_matches(batch.retry_failed()[0].result(60), sample.INPUTS[1], sample.POOLING)
        expected = poolq.pool(plain(9), sample.MASKED, mask=sample.MASK)
        np.testing.assert_allclose(fleet.client.job(job_id).result(60), expected, rtol=2e-3)
        expected = poolq.pool(sample.LARGE, sample.MASKED)
        np.testing.assert_allclose(fleet.client.job(tiled_id).result(60), expected, rtol=1e-5)


def test_a_batch_of_a_newer_format_is_not_implemented(fleet):
    fleet.redis.raw.hset("poolq:batch:0123456789abcdef", mapping={"format": FORMAT + 1, "size": 1})
    with pytest.raises(poolq.Unsupported, match="upgrade"):
        fleet.client.batch("0123456789abcdef").results()
    fleet.redis.raw.flushall()


@pytest.mark.parametrize("version", folder_sample.VERSIONS)
def test_outputs_stay_poolqs_and_unfinished_ones_carry_on(version, tmp_path):
    folder_sample.restore(version, tmp_path)
    assert records.is_current(folder_sample.target(tmp_path / "done.npy", "a"))

    assembly = DiskAssembly.find(folder_sample.target(tmp_path / "tiled.npy", "b"))
    (last,) = assembly.pending()
    assembly.put(last, [folder_sample.VALUES[slices(last.box)]])
    assembly.publish()
    np.testing.assert_array_equal(np.load(tmp_path / "tiled.npy"), folder_sample.VALUES)

    rows = [folder_sample.row(tmp_path, position) for position in range(3)]
    Stack.of(rows[0]).finish(rows)
    np.testing.assert_array_equal(np.load(tmp_path / "stack.npy"), folder_sample.VALUES)
