"""Each kind of meaning, through each pair of formats: it arrives, or a line says that it cannot."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays.units import in_unit
from poolq_shared.formats import note
from poolq_shared.formats.metadata import Channel, Geo, Kind, Metadata, as_json, axis_named
from tests.files import metadata_of, noise, run
from tests.processes import ROOT

SUFFIXES = (
    ".npy",
    ".npz",
    ".png",
    ".jpg",
    ".tif",
    ".ome.tif",
    ".h5",
    ".zarr",
    ".ome.zarr",
    ".safetensors",
)
GREY = noise(8, 12)


def plane(**fields):
    return Metadata("YX", (axis_named("y", **fields), axis_named("x", **fields)))


def size_of(metadata):
    return [round(in_unit(own.scale, own.unit, "micrometer"), 1) for own in metadata.scales]


# For each kind: an array, its metadata, what to look at, and what halving makes of that.
MEANINGS = {
    Kind.SIZE: (GREY, plane(unit="micrometer", scale=127), size_of, [254, 254]),
    Kind.ORIGIN: (
        GREY,
        plane(unit="millimeter", scale=2, offset=100),
        lambda found: [in_unit(own.offset, own.unit, "millimeter") for own in found.scales],
        [101, 101],
    ),
    Kind.GEO: (
        GREY,
        replace(plane(unit="meter", scale=30), geo=Geo((1, 1, 0, 1, 3072, 0, 1, 32633))),
        lambda found: found.geo,
        Geo((1, 1, 0, 1, 3072, 0, 1, 32633)),
    ),
    # A PNG's marker is read as transparency.
    Kind.NODATA: (
        GREY,
        Metadata("YX", nodata=7),
        lambda found: found.nodata == 7 or bool(found.alpha),
        True,
    ),
    Kind.ALPHA: (
        noise(8, 12, 4),
        Metadata("YXC", colours="rgb", alpha="straight"),
        lambda found: found.alpha,
        "straight",
    ),
    Kind.PALETTE: (
        GREY % 2,
        Metadata("YX", palette=b"abc\xffdef\xff"),
        lambda found: found.palette[:8],
        b"abc\xffdef\xff",
    ),
    Kind.CHANNELS: (
        GREY,
        Metadata("YX", channels=(Channel("G<F>P \xb5", "00FF00", (5, 90)),)),
        lambda found: found.channels,
        (Channel("G<F>P \xb5", "00FF00", (5, 90)),),
    ),
    Kind.PROFILE: (
        noise(8, 12, 3),
        Metadata("YXC", colours="rgb", icc=b"a profile"),
        lambda found: found.icc,
        b"a profile",
    ),
    Kind.ATTRIBUTES: (
        GREY,
        Metadata("YX", attributes=as_json({"Author": "A <&> 'B'"})),
        lambda found: found.all_attributes,
        {"Author": "A <&> 'B'"},
    ),
}


def table():
    """The kinds that docs/formats.md says each ending keeps."""
    text = (ROOT / "docs/formats.md").read_text().partition("## What each format keeps")[2]
    header, _, *rows = (
        line.strip("|").split("|")
        for line in text.partition("\n## ")[0].splitlines()
        if line.startswith("|")
    )
    kept = {suffix: set() for suffix in SUFFIXES}
    for row in rows:
        for names, cell in zip(header[1:], row[1:], strict=True):
            for suffix in (
                names.replace("`", "").replace(",", " ").split() if cell.strip() != "no" else ()
            ):
                kept[suffix].add(Kind(row[0].strip().lower()))
    return kept


KEPT = table()


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("kind", "first"), [(k, s) for k, s in itertools.product(Kind, SUFFIXES) if k in KEPT[s]]
)
def test_a_meaning_arrives_or_is_said_to_be_lost(kind, first, capsys):
    x, metadata, look, expected = MEANINGS[kind]
    formats.write_as(source := Path(f"x{first}"), source, [x], metadata)
    labels = kind == Kind.PALETTE
    if (kind, first) == (Kind.NODATA, ".png"):
        kind = Kind.ALPHA
    for second in SUFFIXES:
        if (kind, second) == (Kind.ALPHA, ".jpg"):
            continue  # It is refused.
        out = run(source, f"y{second}", mode="mode" if labels else "average")
        said = capsys.readouterr().err
        if kind in KEPT[second]:
            assert (look(metadata_of(out, labels=labels)), kind in said) == (expected, False), (
                second
            )
        else:
            assert (kind in said, said.count("\n")) == (True, 1), second


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("suffix", SUFFIXES[4:])
def test_attributes_of_any_shape_come_back(suffix):
    own = {
        "n": 3,
        "ok": True,
        "list": [1.5, 2],
        "tree": {"a": [None, "\u6797"]},
        "text": "a\nb=c\0",
        "": 1,
    }
    metadata = Metadata(
        "YX", attributes=as_json(own), group_attributes=as_json({"lab": {"room": 4}})
    )
    formats.write_as(source := Path("x.zarr"), source, [GREY], metadata)
    assert metadata_of(run(run(source, f"y{suffix}"), "z.zarr")).all_attributes == own | {
        "lab": {"room": 4}
    }


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_bare_array_gains_nothing(suffix, capsys):
    np.save("x.npy", GREY)
    found = metadata_of(run("x.npy", f"y{suffix}"))
    assert (found.kinds, capsys.readouterr().err) == (set(), "")


def test_a_stored_note_is_read_whole():
    text = (ROOT / "tests/data/note-format-1.json").read_text()
    found = note.with_note(Metadata(), (4, 6, 4), note.read_note(text))
    assert (found.scales[0].offset, found.icc, found.channels[0].window) == (3, b"profile", (5, 90))
    assert json.loads(note.note_of((4, 6, 4), found)[note.NAME]) == json.loads(text)
