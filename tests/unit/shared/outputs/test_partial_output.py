"""An attempt that is stale alters no finished output."""

from contextlib import nullcontext

import numpy as np
import pytest

from poolq_shared import formats
from poolq_shared.formats.interface import ArraySpec
from poolq_shared.formats.metadata import Metadata
from poolq_shared.outputs import partial_output, records
from poolq_shared.outputs.target import Target
from poolq_shared.storage.locations import private

PLANE = ArraySpec((2, 3), np.dtype("i4"), (1, 3), Metadata("HW"))
ALL = ((0, 2), (0, 3))


@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".h5"])
def test_a_writer_that_wakes_after_the_output_is_published(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(partial_output, "_WRITER_SECONDS", 0)
    target = Target(bytes(tmp_path / f"y{suffix}"), metadata=PLANE.metadata)
    (folder := private(target.file, "work")).mkdir(parents=True)
    work = partial_output.PartialOutput(folder, target)
    work.create([PLANE])
    ending = pytest.raises(FileNotFoundError) if suffix == ".zarr" else nullcontext()
    with ending, work.open(0) as frozen:
        frozen.write(ALL, np.ones((2, 3), "i4"))
        work.publish([PLANE])
        frozen.write(ALL, np.full((2, 3), 2, "i4"))
    assert formats.load(target.file).tolist() == [[1, 1, 1]] * 2
    assert records.is_current(target)
