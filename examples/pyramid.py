"""Makes a folder of TIFF slices from cell.png, and turns them into an OME-Zarr pyramid.

python examples/pyramid.py FOLDER
"""

import argparse
import shlex
from pathlib import Path

import numpy as np
import tifffile
import zarr
from PIL import Image

import poolq

DEPTH = 21
OPTIONS = poolq.VolumeOptions(as_volume=True, voxel_size=(0.4, 0.1, 0.1), unit="um")
FLAGS = "--as-volume --voxel-size 0.4,0.1,0.1 --unit um --levels auto"


def make_slices(folder: Path) -> None:
    """A stand-in for a microscope's stack: the cell fades away from the middle plane."""
    cell = np.asarray(Image.open(Path(__file__).with_name("cell.png")))
    folder.mkdir(parents=True)
    for z, brightness in enumerate(256 * np.exp(-(np.linspace(-2, 2, DEPTH) ** 2))):
        tifffile.imwrite(folder / f"z{z}.tif", (brightness * cell).astype(np.uint16))


def main(folder: Path) -> None:
    slices, out = folder / "slices", folder / "cell.ome.zarr"
    if not slices.exists():
        make_slices(slices)

    with poolq.local("CPU") as client:
        client.submit(slices, out=out, levels="auto", options=OPTIONS).result()

    print(f"Wrote {out}")
    for name, level in sorted(zarr.open_group(out, mode="r").arrays()):
        print(f"  level {name}: {level.shape}")
    print("The same in one command:")
    print(f"  poolq run {shlex.join([str(slices), '-o', str(out)])} {FLAGS}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    main(parser.parse_args().folder)
