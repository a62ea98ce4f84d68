"""Draws the README's picture: retina.jpg, and three poolings of it, enlarged to the same size.

python examples/before_after.py docs/before-after.jpg
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import poolq

SIDE, KERNEL = 220, 32


def main(out: Path) -> None:
    image = np.asarray(Image.open(Path(__file__).with_name("retina.jpg")))
    panels = {"before": Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.LANCZOS)}
    for mode in ("average", "max", "min"):
        pooled = poolq.pool(image, poolq.Pooling(mode, KERNEL, ceil_mode=True, layout="HWC"))
        panel = Image.fromarray(pooled).resize((SIDE, SIDE), Image.Resampling.NEAREST)
        panels[f"{mode} {KERNEL}"] = panel
    strip = Image.new("RGB", (SIDE * len(panels), SIDE))
    for number, (title, panel) in enumerate(panels.items()):
        strip.paste(panel, (SIDE * number, 0))
        ImageDraw.Draw(strip).text((SIDE * number + 3, 2), title, font_size=12)
    strip.save(out, quality=92)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
