"""Makes a volume from cell.png, and pools it into an OME-Zarr pyramid.

python examples/pyramid.py FOLDER
"""

import argparse
import shlex
from pathlib import Path

import numpy as np
import zarr
from PIL import Image

import poolq

DEPTH, LEVELS = 21, 3


def make_volume(path: Path) -> None:
    """A stand-in for a microscope's stack: the cell fades away from the middle plane."""
    cell = np.asarray(Image.open(Path(__file__).with_name("cell.png")))
    brightness = 256 * np.exp(-(np.linspace(-2, 2, DEPTH) ** 2))
    volume = (brightness[:, None, None] * cell).astype(np.uint16)
    zarr.create_array(path, data=volume, chunks=(8, 256, 256), dimension_names=("z", "y", "x"))


def main(folder: Path) -> None:
    source, out = folder / "cell.zarr", folder / "cell.ome.zarr"
    if not source.exists():
        make_volume(source)

    with poolq.local("CPU") as client:
        mean = poolq.Pooling("average", kernel=(2, 2, 2))
        client.submit(source, mean, out=out, levels=LEVELS).result()

    print(f"Wrote {out}")
    for level in range(LEVELS + 1):
        print(f"  level {level}: {zarr.open_array(out / str(level), mode='r').shape}")
    files = shlex.join([str(source), "-o", str(out)])
    print("The same in one command:")
    print(f"  poolq run {files} --mode average --kernel 2,2,2 --levels {LEVELS}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    main(parser.parse_args().folder)
