"""Finds the array that a key names among the groups of a Zarr folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from posixpath import join
from typing import Any, NamedTuple

from poolq_shared.errors import NetworkNotRead, NotFound
from poolq_shared.formats import ome
from poolq_shared.formats.interface import choose_key
from poolq_shared.formats.metadata import Metadata
from poolq_shared.storage.interface import Tree


class Node(NamedTuple):
    is_array: bool
    attributes: ome.Attributes = ome.Attributes({}, {})  # Of a group.

    @property
    def images(self) -> list[ome.Json]:
        return list(self.attributes.ome.get("multiscales", ()))

    @property
    def levels(self) -> dict[str, Metadata]:
        """By path: those of its first image, finest first, and then those of the others."""
        found: dict[str, Metadata] = {}
        for image in self.images:
            found |= {k: v for k, v in ome.levels(image).items() if k not in found}
        return found


def find(folder: Tree, key: str | None) -> tuple[str, Metadata | None]:
    """The array's path, and its metadata if it is a level of an OME-Zarr image."""
    root = node_at(folder, "")
    if root and root.is_array:
        return "", None
    path = (key or "").strip("/")
    if not path and not (root and root.levels):
        path = choose_key(None, list(arrays_below(folder, "")))
    node = node_at(folder, path)
    if node and node.levels:
        finest, metadata = next(iter(node.levels.items()))
        return join(path, finest), metadata
    for parent in Path(path).parents:
        group = "/".join(parent.parts)
        image, name = node_at(folder, group), path[len(group) :].lstrip("/")
        levels = list(image.levels.items()) if image else []
        for level, metadata in levels:
            if level == name:
                return path, metadata
        if node is None and name.isdecimal() and int(name) < len(levels):
            level, metadata = levels[int(name)]
            return join(group, level), metadata
    if node and node.is_array:
        return path, None
    names = root.levels if root and root.levels else arrays_below(folder, "")
    listed = ", ".join(names) or "no array"
    raise NotFound(f"there is no array called {key!r}; the folder holds {listed}")


def arrays_below(folder: Tree, path: str) -> Iterator[str]:
    """Every array below a group. An image's levels count as one."""
    for name in folder.names(path).folders:
        node = node_at(folder, child := join(path, name))
        if node and (node.is_array or node.levels):
            yield child
        elif node:
            yield from arrays_below(folder, child)


def node_at(folder: Tree, path: str) -> Node | None:
    if (described := document(folder, join(path, "zarr.json"))) is not None:
        if described.get("node_type") == "array":
            return Node(True)
        return Node(False, ome.parse(described.get("attributes") or {}))
    if document(folder, join(path, ".zarray")) is not None:
        return Node(True)
    if document(folder, join(path, ".zgroup")) is not None:
        return Node(False, ome.parse(document(folder, join(path, ".zattrs")) or {}))
    return None


def document(folder: Tree, key: str) -> Any:
    text = folder.read(key)
    try:
        return None if text is None else json.loads(bytes(text))
    except ValueError as error:
        raise NetworkNotRead(f"{key} is damaged: {error}") from error
