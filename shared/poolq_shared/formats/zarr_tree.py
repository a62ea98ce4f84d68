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


class _Node(NamedTuple):
    is_array: bool
    levels: dict[str, Metadata]  # By path, finest first, if the node is an OME-Zarr image.


def find(folder: Tree, key: str | None) -> tuple[str, Metadata | None]:
    """The array's path, and its metadata if it is a level of an OME-Zarr image."""
    root = _node(folder, "")
    if root and root.is_array:
        return "", None
    path = (key or "").strip("/")
    if not path and not (root and root.levels):
        path = choose_key(None, list(_arrays(folder, "")))
    node = _node(folder, path)
    if node and node.levels:
        finest, metadata = next(iter(node.levels.items()))
        return join(path, finest), metadata
    for parent in Path(path).parents:
        group = "/".join(parent.parts)
        image, name = _node(folder, group), path[len(group) :].lstrip("/")
        levels = list(image.levels.items()) if image else []
        for level, metadata in levels:
            if level == name:
                return path, metadata
        if node is None and name.isdecimal() and int(name) < len(levels):
            level, metadata = levels[int(name)]
            return join(group, level), metadata
    if node and node.is_array:
        return path, None
    names = root.levels if root and root.levels else _arrays(folder, "")
    listed = ", ".join(names) or "no array"
    raise NotFound(f"there is no array called {key!r}; the folder holds {listed}")


def _arrays(folder: Tree, path: str) -> Iterator[str]:
    """Every array below a group. An image's levels count as one."""
    for name in folder.folders(path):
        node = _node(folder, child := join(path, name))
        if node and (node.is_array or node.levels):
            yield child
        elif node:
            yield from _arrays(folder, child)


def _node(folder: Tree, path: str) -> _Node | None:
    def document(name: str) -> Any:
        text = folder.read(join(path, name))
        try:
            return None if text is None else json.loads(bytes(text))
        except ValueError as error:
            raise NetworkNotRead(f"{join(path, name)} is damaged: {error}") from error

    if (described := document("zarr.json")) is not None:
        is_array = described.get("node_type") == "array"
        return _Node(is_array, {} if is_array else ome.levels(described.get("attributes") or {}))
    if document(".zarray") is not None:
        return _Node(True, {})
    if document(".zgroup") is not None:
        return _Node(False, ome.levels(document(".zattrs") or {}))
    return None
