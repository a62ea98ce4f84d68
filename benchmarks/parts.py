"""The command line and the folders of a benchmark whose parts write files."""

import argparse
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path


def parse_flags(
    parser: argparse.ArgumentParser, parts: Collection[str], room: str
) -> argparse.Namespace:
    """Adds `parts`, `--folder` and `--scale`. `room` says how much disk the folder needs."""
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts)}; by default, all")
    parser.add_argument("--folder", type=Path, help=f"where the files go; {room}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the data's size")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(parts):
        parser.error(f"there is no part called {min(unknown)}; choose from {', '.join(parts)}")
    if flags.folder:
        flags.folder.mkdir(parents=True, exist_ok=True)
    flags.parts = flags.parts or list(parts)
    return flags


@contextmanager
def scratch(folder: Path | None) -> Iterator[Path]:
    """A new folder. poolq would skip an output that it had already written."""
    with tempfile.TemporaryDirectory(prefix="files-", dir=folder) as name:
        yield Path(name)
