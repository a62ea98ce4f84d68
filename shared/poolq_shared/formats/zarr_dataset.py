"""Finds the images of an OME-Zarr dataset."""

import itertools
from contextlib import suppress
from posixpath import dirname, join
from typing import Any, cast

from poolq_shared.errors import NetworkNotRead, NotFound, Unsupported
from poolq_shared.formats import ome
from poolq_shared.formats.chunking import Chunking
from poolq_shared.formats.dataset import Dataset, DatasetImage
from poolq_shared.formats.metadata import Json
from poolq_shared.formats.zarr_arrays import array_at, open_array
from poolq_shared.formats.zarr_tree import Node, node_at, only_array
from poolq_shared.host import threads
from poolq_shared.storage.interface import Names, Tree
from poolq_shared.storage.locations import HIDDEN, ZARR_ROOTS

_ROOTS = {"multiscales", "plate", "well", "bioformats2raw.layout"}
_GROUP_FILES = {"zarr.json", ".zgroup", ".zattrs", ".zmetadata"}


def read_dataset(folder: Tree, key: str | None) -> Dataset | None:
    """None if the key names a lone array. It raises for a damaged image."""
    root = (key or "").strip("/")
    node = node_at(folder, root)
    if node and not node.is_array and not root and _ROOTS.isdisjoint(node.attributes.ome):
        node = node_at(folder, root := only_array(folder))
    if node is None or _ROOTS.isdisjoint(node.attributes.ome):
        return None
    nodes, files = _walk(folder, root)
    described = [path for path, node in nodes.items() if node.attributes.ome]
    groups = {
        path: nodes.get(path, Node(False)).attributes
        for path in sorted({above for path in described for above in _path_to(path)})
    }
    entries = [(path, entry) for path in groups for entry in nodes.get(path, Node(False)).images]
    if not entries:
        raise NotFound("the dataset holds no image")
    images = threads.gather(
        lambda pair: _image(folder, root, groups, *pair), entries, folder.threads
    )
    between = {
        above
        for image in images
        for path in image.paths
        for above in _path_to(join(image.group, path))
    }
    own = {join(path, name) for path in between.union(groups) for name in _GROUP_FILES}
    return Dataset(folder, root, groups, images, [name for name in files if name not in own])


def _path_to(path: str) -> list[str]:
    """It and the groups above it."""
    return ["", *itertools.accumulate(path.split("/") if path else (), join)]


def _walk(folder: Tree, root: str) -> tuple[dict[str, Node], list[str]]:
    """The groups and the files below `root`, but for those in the levels of images."""

    def visit(path: str) -> tuple[Node | None, Names]:
        names = Names([], [])
        with suppress(Unsupported):  # A web server lists nothing.
            names = folder.names(join(root, path))
        is_node = not any(names) or not set(ZARR_ROOTS).isdisjoint(names.files)
        return node_at(folder, join(root, path)) if is_node else None, names

    nodes, files, seen, paths = dict[str, Node](), list[str](), {""}, [""]
    while paths:
        below = []
        for path, (node, names) in zip(
            paths, threads.gather(visit, paths, folder.threads), strict=True
        ):
            if node is not None:
                nodes[path] = node
                seen.update(join(path, level) for level in node.levels)
                if not any(names):
                    names = _stated_names(folder, join(root, path), node.attributes.ome)
            files += [join(path, name) for name in names.files]
            below += [join(path, name) for name in names.folders if name != HIDDEN]
        paths = sorted(set(below) - seen)
        seen.update(paths)
    return nodes, files


def _stated_names(folder: Tree, path: str, fields: Json) -> Names:
    """What a group says that it holds."""
    parts = [*fields.get("plate", {}).get("wells", ()), *fields.get("well", {}).get("images", ())]
    stated = [*(part["path"] for part in parts), *fields.get("labels", ())]
    stated += ["labels"] * ("multiscales" in fields)
    files = []
    if "bioformats2raw.layout" in fields:
        numbers = map(str, itertools.count())
        stated += [
            "OME",
            *itertools.takewhile(lambda name: node_at(folder, join(path, name)), numbers),
        ]
        files = [name for name in ["OME/METADATA.ome.xml"] if folder.read(join(path, name))]
    return Names([above for name in stated for above in _path_to(name.strip("/"))[1:]], files)


def _image(
    folder: Tree, root: str, groups: dict[str, ome.Attributes], group: str, entry: Json
) -> DatasetImage:
    if not (levels := ome.described_levels(groups[group], entry)):
        raise NetworkNotRead(f"the OME-Zarr metadata of {group or 'its root'} lists no level")
    path, metadata = next(iter(levels.items()))
    source = open_array(folder, name := join(root, group, path), metadata)
    array = array_at(folder, name)
    # zarr itself writes what poolq cannot, and needs a whole shard at once.
    chunking = (
        Chunking(array.chunks, array.shards)
        if source.stored
        else Chunking(array.shards or array.chunks)
    )
    above = join(str(folder.root).partition(".zarr/")[2], root, dirname(group))
    is_label = "image-label" in groups[group].ome or "labels" in above.split("/")
    return DatasetImage(
        group, entry, list(levels), source, chunking, dict(cast(Any, array.attrs)), is_label
    )
