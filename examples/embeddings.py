"""Cuts retina.jpg into HDF5 "slides" of patch features, and pools each into one row of a matrix.

python examples/embeddings.py FOLDER
"""

import argparse
import shlex
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import poolq

SLIDES, PATCH = 8, 16


def make_slides(folder: Path) -> None:
    """A slide is a band of the image. Each keeps its lit patches, so their numbers differ."""
    image = np.asarray(Image.open(Path(__file__).with_name("retina.jpg")), np.float32) / 255
    side = len(image) // PATCH
    patches = image[: side * PATCH, : side * PATCH].reshape(side, PATCH, side, PATCH, 3)
    # A stand-in for a network's features: each colour's mean and spread.
    grid = np.concatenate([patches.mean(axis=(1, 3)), patches.std(axis=(1, 3))], axis=-1)
    folder.mkdir(parents=True)
    for number, band in enumerate(np.array_split(grid, SLIDES)):
        lit = band[..., 0] > 0.1
        with h5py.File(folder / f"slide-{number}.h5", "w") as slide:
            slide["features"], slide["coords"] = band[lit], np.argwhere(lit) * PATCH


def main(folder: Path) -> None:
    slides, out = folder / "slides", folder / "embeddings.npy"
    if not slides.exists():
        make_slides(slides)

    with poolq.local("CPU") as client:
        # W, the patches, is pooled; C, the features, is kept.
        gem = poolq.Pooling("gem", output_size=1, layout="WC")
        client.map(sorted(slides.glob("*.h5")), gem, key="features", out=out, stack=True).results()

    print(f"Wrote {out}")
    ids = out.with_suffix(".ids.txt").read_text().splitlines()
    for name, row in zip(ids, np.load(out), strict=True):
        print(f"  {name}: {row.round(3)}")
    files = shlex.join([str(slides / "*.h5"), "-o", str(out)])
    print("The same in one command:")
    print(f"  poolq run {files} --key features --layout WC --mode gem --output-size 1 --stack")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    main(parser.parse_args().folder)
