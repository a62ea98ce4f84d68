"""HDF5: keys, links, and datasets that are not what they seem."""

import h5py
import numpy as np
import pytest

from poolq_shared import errors, formats
from poolq_shared.formats import hdf5


@pytest.fixture
def path(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(64))
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["group/x"] = np.ones(3)
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root["slide/features"] = np.arange(3)
        root["slide/alias"] = h5py.SoftLink("features")
        root["loop"] = h5py.SoftLink("/loop")
        root["linked"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/group")
        root["detour"] = h5py.SoftLink("/linked/x")
        root.create_dataset("outside", (8, 8), "u1", external=[(str(tmp_path / "bytes"), 0, 64)])
        layout = h5py.VirtualLayout((3,), "f8")
        layout[:] = h5py.VirtualSource(tmp_path / "other.h5", "group/x", (3,))
        root.create_virtual_dataset("virtual", layout)
        root.create_dataset("huge", (2**21, 2**21), "u1", chunks=(64, 32), fillvalue=7)
        root.create_dataset("unwritten", (2,), "i4", fillvalue=5)
    return tmp_path / "x.h5"


@pytest.mark.parametrize("key", ["slide/features", "/slide/features", "slide/alias"])
def test_a_key_is_found_without_walking_the_file(path, monkeypatch, key):
    monkeypatch.delattr(hdf5, "_names")
    assert formats.load(path, key).tolist() == [0, 1, 2]


@pytest.mark.parametrize("key", ["slide", "loop", "slide/features/x", "feature"])
def test_a_key_that_is_no_dataset_lists_those_that_are(path, key):
    with pytest.raises(errors.NotFound, match="slide/features"):
        formats.load(path, key)


@pytest.mark.parametrize("key", ["outside", "virtual", "linked/x", "detour"])
def test_no_other_file_is_read(path, key):
    with pytest.raises(errors.Unsupported, match="other files"):
        formats.load(path, key)


def test_what_was_never_written_reads_as_its_fill_value(path):
    assert formats.load(path, "unwritten").tolist() == [5, 5]
    with formats.open_path(path, "huge") as source:
        assert (source.shape, source.chunks) == ((2**21, 2**21), (64, 32))
        assert source.read(((2**20, 2**20 + 1), (0, 2))).tolist() == [[7, 7]]
