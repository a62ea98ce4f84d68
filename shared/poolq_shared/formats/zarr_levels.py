"""Gives the images of a `Dataset` new levels: in a copy of it, or in place."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from posixpath import dirname, join
from typing import Any

from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.formats import ome
from poolq_shared.formats.dataset import Dataset, NewLevels
from poolq_shared.formats.interface import ArraySpec
from poolq_shared.formats.metadata import Json
from poolq_shared.formats.pooled_metadata import pooled_metadata
from poolq_shared.formats.zarr_documents import (
    Documents,
    as_text,
    group_documents,
    image_documents,
    level_attributes,
    plain_group,
    without_nan,
)
from poolq_shared.formats.zarr_tree import DIMENSIONS, document, node_at
from poolq_shared.host import threads
from poolq_shared.storage.interface import Tree
from poolq_shared.storage.locations import is_document


def level_paths(dataset: Dataset, counts: Sequence[int], *, in_place: bool) -> list[list[str]]:
    """The paths of each image's levels. In place, those that it has keep theirs."""
    taken = {*dataset.groups}
    if in_place:
        taken |= {join(image.group, path) for image in dataset.images for path in image.paths}
    finest, found = {image.path for image in dataset.images}, []
    for image, count in zip(dataset.images, counts, strict=True):
        if in_place:
            paths = [
                image.paths[0],
                *(p for p in image.paths[1:] if join(image.group, p) not in finest),
            ][:count]
            finest.update(join(image.group, path) for path in paths)
        else:
            paths = []
        first = image.paths[0] if in_place or join(image.group, "0") in taken else "0"
        for level in range(len(paths), count):
            # s0 is followed by s1, and scale0/image by scale1/image.
            name, replaced = re.subn(r"(?<!\d)0(?!\d)(?=\D*$)", str(level), first)
            name = name if replaced or not level else f"{first}_{level}"
            names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
            paths.append(next(each for each in names if join(image.group, each) not in taken))
            taken.add(join(image.group, paths[-1]))
        found.append(paths)
    return found


def copy_documents(
    dataset: Dataset, images: Sequence[NewLevels], options: VolumeOptions
) -> Documents:
    documents: Documents = {}
    entries: dict[str, list[Json]] = defaultdict(list)
    for image, plans, specs in images:
        like = image.entry | ome.method_of(plans)
        entry, arrays = image_documents(image.group, specs, like, options)
        documents |= arrays
        entries[image.group].append(entry)
        for path in _groups_between(image.group, specs):
            documents |= group_documents(path, ome.Attributes({}, {}), options)
    for path, attributes in dataset.groups.items():
        fields = attributes.ome | ({"multiscales": entries[path]} if path in entries else {})
        documents |= group_documents(path, attributes._replace(ome=fields), options)
    keys = [key for key in dataset.others if is_document(key)]
    texts = threads.gather(
        dataset.folder.read, [join(dataset.root, key) for key in keys], dataset.folder.threads
    )
    return {key: bytes(text or b"") for key, text in zip(keys, texts, strict=True)} | documents


def in_place_documents(
    dataset: Dataset, images: Sequence[NewLevels], *, rescaled: bool
) -> Documents:
    """Of a Zarr that holds only the new levels. Its root says how they join the dataset."""
    documents: Documents = {}
    changes: dict[str, Json] = defaultdict(lambda: {"multiscales": [], "old": [], "new": []})
    finest = {image.path for image in dataset.images}
    for image, plans, specs in images:
        group, paths = join(dataset.root, image.group).rstrip("/"), list(specs)[1:]
        entry = image.entry | ome.method_of(plans)
        if rescaled:
            entry = ome.multiscale(
                {path: spec.metadata.scales for path, spec in specs.items()}, entry
            )
        else:
            first = ome.levels(image.entry, placed=False)[image.paths[0]]
            _, *below = itertools.accumulate(plans, pooled_metadata, initial=first)
            scales = {path: each.scales for path, each in zip(paths, below, strict=True)}
            entry["datasets"] = [entry["datasets"][0], *ome.datasets(scales)]
        change = changes[group]
        change["multiscales"].append(entry)
        change["old"] += [path for path in image.paths if join(image.group, path) not in finest]
        change["new"] += paths
        for name in ("zarr.json", ".zarray") if paths else ():
            if (like := document(dataset.folder, join(group, image.paths[0], name))) is not None:
                for path in paths:
                    documents |= _like(like, image.attributes, join(group, path), specs[path])
                break
    return documents | plain_group("", {"changes": changes}, 3)


def _like(like: Json, attributes: Json, path: str, spec: ArraySpec) -> Documents:
    names = {name: value for name, value in attributes.items() if name == DIMENSIONS}
    names |= without_nan(level_attributes(spec, range(len(spec.shape))))
    like = like | {"shape": list(spec.shape)}
    if like["zarr_format"] == 2:
        return {join(path, ".zarray"): as_text(like), join(path, ".zattrs"): as_text(names)}
    return {join(path, "zarr.json"): as_text(like | {"attributes": names})}


def _groups_between(group: str, paths: Iterable[str]) -> set[str]:
    return {
        join(group, above)
        for path in paths
        for above in itertools.accumulate(path.split("/")[:-1], join)
    }


def listing_documents(
    folder: Tree, changes: dict[str, Json], *, with_levels: bool
) -> list[Documents]:
    """What to write, stage by stage, for a dataset to list only level 0, or its new levels too."""

    def of_group(group: str) -> Documents:
        change, found = changes[group], document(folder, join(group, "zarr.json"))
        stored = found["attributes"] if found else document(folder, join(group, ".zattrs"))
        entries = change["multiscales"]
        holder = stored["ome"] if "multiscales" in stored.get("ome", ()) else stored
        holder["multiscales"] = (
            entries
            if with_levels
            else [each | {"datasets": each["datasets"][:1]} for each in entries]
        )
        documents = {join(group, "zarr.json" if found else ".zattrs"): as_text(found or stored)}
        for path in _groups_between(group, change["new"] if with_levels else ()):
            if node_at(folder, path) is None:
                documents |= plain_group(path, {}, 3 if found else 2)
        for path in change["new"] if with_levels else ():
            for key in (
                join(group, path, name)
                for name in (["zarr.json"] if found else [".zarray", ".zattrs"])
            ):
                arrays[key] = document(folder, key)
        return documents

    arrays: dict[str, Json] = {}
    documents = {
        k: v
        for each in threads.gather(of_group, list(changes), folder.threads)
        for k, v in each.items()
    }
    gone = {
        join(group, path)
        for group, change in changes.items()
        for path in change["old"] + change["new"]
    }
    news = arrays | {key: json.loads(text) for key, text in documents.items()}
    above = {
        each for group in changes for each in ["", *itertools.accumulate(group.split("/"), join)]
    }
    copies = threads.gather(
        lambda group: _consolidated(folder, group, news, gone, changes), [*above], folder.threads
    )
    documents |= {key: text for each in copies for key, text in each.items()}
    # Whatever names an array does so only while the copies of the metadata know it.
    stages = sorted({_stage_of(key) for key in documents}, reverse=with_levels)
    return [
        {key: text for key, text in documents.items() if _stage_of(key) == stage}
        for stage in stages
    ]


def _stage_of(key: str) -> tuple[int, bool]:
    return key.count("/"), key.endswith(".zmetadata")


def _consolidated(
    folder: Tree, group: str, news: dict[str, Json], gone: set[str], images: Iterable[str]
) -> Documents:
    """The copy that a group may keep of the metadata below it, brought up to date."""
    prefix = f"{group}/".lstrip("/")
    own = {key[len(prefix) :]: value for key, value in news.items() if key.startswith(prefix)}
    key = f"{prefix}zarr.json"
    if found := own.pop("zarr.json", None) or document(folder, key):
        holder = found.get("consolidated_metadata")
        own = {dirname(name): _without_copies(value) for name, value in own.items()}
    else:
        holder = found = document(folder, key := f"{prefix}.zmetadata")
    if not holder:
        return {}
    # Part of an image that is newer than the copy would make zarr refuse all of it.
    known = {(prefix + name).removesuffix("/.zgroup") for name in holder["metadata"]} | {group}
    newer = tuple(f"{each}/" for each in images if each.startswith(prefix) and each not in known)
    own = {name: value for name, value in own.items() if not f"{prefix}{name}/".startswith(newer)}
    kept = {
        k: v
        for k, v in holder["metadata"].items()
        if gone.isdisjoint((prefix + k, dirname(prefix + k)))
    } | own
    # zarr finds a group's children only if they lie together.
    holder["metadata"] = dict(
        sorted(kept.items(), key=lambda item: (item[0].count("/"), item[0].split("/")))
    )
    return {key: as_text(found)}


def _without_copies(node: Any) -> Json:
    return {name: value for name, value in node.items() if name != "consolidated_metadata"}
