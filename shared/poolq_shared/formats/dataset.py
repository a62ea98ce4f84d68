"""`Dataset`: an OME-Zarr image, plate, well or collection, with every image that it holds."""

from collections.abc import Sequence
from posixpath import join
from typing import NamedTuple

from poolq_shared.formats import ome
from poolq_shared.formats.chunking import Chunking
from poolq_shared.formats.interface import ArraySpec, Source
from poolq_shared.formats.metadata import Json
from poolq_shared.pooling.plan import Plan
from poolq_shared.storage.interface import Tree


class DatasetImage(NamedTuple):
    """One entry of a group's `multiscales`."""

    group: str
    entry: Json
    paths: list[str]  # Of its levels within the group, finest first.
    source: Source  # Its finest level.
    chunking: Chunking  # Of that level, as it is stored.
    attributes: Json  # Of that level.
    is_label: bool

    @property
    def path(self) -> str:
        return join(self.group, self.paths[0])

    @property
    def labelled_group(self) -> str:
        """That of the image which it labels. Its own, if there is none."""
        owner, found, _ = f"/{self.group}".rpartition("/labels/")
        return owner.lstrip("/") if found else self.group


class Dataset(NamedTuple):
    """Its paths start at `root`."""

    folder: Tree
    root: str
    groups: dict[str, ome.Attributes]
    images: list[DatasetImage]  # An image comes before its labels.
    others: list[str]  # The files that belong to none of these.


class NewLevels(NamedTuple):
    image: DatasetImage
    plans: Sequence[Plan]  # Of each level but the first.
    specs: dict[str, ArraySpec]  # By path within the image's group, finest first.
