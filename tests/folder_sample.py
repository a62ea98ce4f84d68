"""Saves and restores what poolq keeps beside outputs: a finished one, a tiled one and a stack.

`python -m tests.folder_sample` writes the sample of the latest version. As with the ledger's, that
of a released version is never written again.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

from poolq_shared.arrays.boxes import slices
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.row_list import Listed, RowList
from poolq_shared.outputs.stack import Stack
from poolq_shared.outputs.target import Row, Target
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict
from poolq_shared.tiling.blueprint import Blueprint, Image, Output
from poolq_shared.tiling.tiles import Grid
from tests.processes import ROOT

VERSIONS = [1, 2]
VALUES = np.arange(12, dtype=np.int16).reshape(3, 4)


def path_of(version):
    return ROOT / "tests" / "data" / f"folder-format-{version}.json"


def target(path, recipe, row=None):
    return Target(bytes(path), recipe=recipe, row=row)


def row(folder, position):
    return target(folder / "stack.npy", f"c{position}", Row(position, b"row %d" % position, (4,)))


def restore(version, folder):
    for name, (text, changed) in json.loads(path_of(version).read_text()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode("latin-1"))
        os.utime(folder / name, ns=(changed, changed))


def fill(folder):
    records.write(target(folder / "done.npy", "a"), [VALUES])

    output = Output(pooling_to_dict(Pooling("max", 2)), Grid((1, 4), (1, 4)))
    blueprint = Blueprint([Image((6, 8), "int16", [output])]).encode()
    assembly = DiskAssembly.begin(target(folder / "tiled.npy", "b"), blueprint)
    for tile in assembly.pending()[:-1]:
        assembly.put(tile, [VALUES[slices(tile.box)]])

    rows = [(row(folder, position), values) for position, values in enumerate(VALUES)]
    stack = Stack.of(rows[0][0])
    stack.rows.save(rows[::2])
    stack.finish(rows[0][0], RowList(Listed.of(each) for each, _ in rows[::2]), 3)
    stack.rows.save(rows[1:2])


def main():
    with tempfile.TemporaryDirectory() as name:
        fill(Path(name))
        files = {
            str(path.relative_to(name)): [
                path.read_bytes().decode("latin-1"),
                path.stat().st_mtime_ns,
            ]
            for path in sorted(Path(name).rglob("*"))
            if path.is_file()
        }
    path_of(VERSIONS[-1]).write_text(json.dumps(files, indent=0) + "\n")


if __name__ == "__main__":
    main()
