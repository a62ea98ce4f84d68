"""OME-TIFF's sizes, positions, channels and annotations."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.units import UNITS, in_unit, unit_named
from poolq_shared.formats import note
from poolq_shared.formats.attributes import even_step
from poolq_shared.formats.metadata import SPATIAL, Channel, Json, Metadata, axis_named
from poolq_shared.formats.tiff_fields import Stated

_SIZES = {"T": "TimeIncrement", **{letter: f"PhysicalSize{letter}" for letter in SPATIAL}}
_POSITIONS = {"T": "DeltaT", **{letter: f"Position{letter}" for letter in SPATIAL}}
_OF_A_CHANNEL = re.compile(
    "((Emission|Excitation)Wavelength|PinholeSize)(Unit)?|Fluor|NDFilter|AcquisitionMode"
    "|ContrastMethod|IlluminationType"
)
# That of an image in many files lists them all, and is asked for several times.
_parsed = lru_cache(maxsize=1)(ElementTree.fromstring)


class Part(NamedTuple):
    """What one file holds of an image that lies in several."""

    image: ElementTree.Element
    letter: str  # The axis that its pages run along, if they are all of one axis in order.
    channel: int
    other_files: int


def part_of(tiff: Any) -> Part | None:
    if not tiff.is_ome or len(tiff.series) > 1 or tiff.series[0].kind == "ome":
        return None
    root = _parsed(tiff.ome_metadata)
    for image in root.findall("{*}Image"):
        pixels, files = image.findall("{*}Pixels")[0], defaultdict(list)
        for block in pixels.findall("{*}TiffData"):
            files[block.findtext("{*}UUID", root.get("UUID"))].append(block.attrib)
        if len(files) > 1 and (own := files.get(root.get("UUID"))):
            letter = _axis_of_pages(pixels.attrib, own, len(tiff.pages))
            return Part(image, letter, int(own[0].get("FirstC", 0)), len(files) - 1)
    return None


def _axis_of_pages(pixels: Json, blocks: list[dict[str, str]], pages: int) -> str:
    letters = [each for each in pixels["DimensionOrder"][2:] if int(pixels[f"Size{each}"]) > 1]
    for letter in letters[: 1 if len(blocks) == 1 else None]:
        is_in_order = all(
            each.get(f"First{letter}", "0") == each.get("IFD", "0") for each in blocks
        )
        if is_in_order and int(pixels[f"Size{letter}"]) == pages:
            return str(letter)
    return ""


def read(tiff: Any, series: Any, stated: Stated) -> None:
    root = _parsed(tiff.ome_metadata)
    if (part := part_of(tiff)) is not None:
        image = part.image
    elif series.kind == "ome" and len(images := root.findall("{*}Image")) == len(tiff.series):
        image = images[[each is series for each in tiff.series].index(True)]
    else:
        return
    used = {each.get("ID") for each in image.findall("{*}AnnotationRef")}
    for annotation in root.findall("{*}StructuredAnnotations/{*}MapAnnotation"):
        if annotation.get("ID") in used:
            stated.attributes |= {
                m.get("K", ""): m.text or "" for m in annotation.iterfind(".//{*}M")
            }
    if description := image.findtext("{*}Description"):
        stated.attributes["Description"] = description
    name = image.get("Name", "")
    stated.name = "" if name == "Image0" else name  # tifffile's own.
    channels = [_channel(each) for each in image.findall("{*}Pixels/{*}Channel")]
    if part is not None and part.letter != "C":
        channels = channels[part.channel : part.channel + 1]
    stated.channels = channels if any(each != Channel() for each in channels) else []
    planes = [each.attrib for each in image.findall("{*}Pixels/{*}Plane")]
    for letter in _SIZES:
        _read_axis(letter, image.findall("{*}Pixels")[0].attrib, planes, stated)


def fields_of(axes: str, shape: Shape, metadata: Metadata, noted: Json) -> Json:
    """tifffile's names for them. It has no size without a unit."""
    fields: Json = {"Name": metadata.name} if metadata.name.isprintable() and metadata.name else {}
    pages = [at for at, letter in enumerate(axes) if letter in "TCZ"]
    numbers = np.indices([shape[at] for at in pages]).reshape(len(pages), -1) if pages else None
    planes: Json = {}
    for letter, own in metadata.by_letter(len(shape)).items():
        if letter not in _SIZES or own.unit not in UNITS:
            continue
        size, position, symbol = _SIZES[letter], _POSITIONS[letter], UNITS[own.unit][0]
        fields |= {size: abs(own.scale), f"{size}Unit": symbol}
        if own.offset or own.scale < 0:
            steps = np.zeros(1 if numbers is None else numbers.shape[1])
            if numbers is not None and letter in "TZ" and letter in axes:
                steps = numbers[pages.index(axes.index(letter))]
            planes[position] = (own.offset + own.scale * steps).tolist()
            planes[f"{position}Unit"] = [symbol] * len(steps)
    texts = note.in_texts(metadata.all_attributes)
    texts = {
        k: v for k, v in texts.items() if _is_for_xml(k) and _is_for_xml(v) and k != "Namespace"
    }
    fields |= {"Description": texts.pop("Description")} if "Description" in texts else {}
    if "C" in axes or "S" not in axes:
        fields["Channel"] = [_fields_of(each) for each in metadata.channels]
    return {
        k: v for k, v in (fields | {"Plane": planes, "MapAnnotation": texts | noted}).items() if v
    }


def _read_axis(letter: str, pixels: Json, planes: list[dict[str, str]], stated: Stated) -> None:
    """Where the size is not stated, evenly spaced planes give it."""
    size, position = _SIZES[letter], _POSITIONS[letter]
    usual = "s" if letter == "T" else "um"
    others = {"TheZ", "TheT", "TheC"} - {f"The{letter}"}
    line = [p for p in planes if position in p and all(int(p[other]) == 0 for other in others)]
    line.sort(key=lambda plane: int(plane.get(f"The{letter}", 0)))
    places = np.array([float(plane[position]) for plane in line])
    own = unit_named(line[0].get(f"{position}Unit", "s" if letter == "T" else "")) if line else ""
    step = even_step(places)
    if len(line) == 1 and size not in pixels:
        stated.positions.append(axis_named(letter.lower(), unit=own, scale=0, offset=places.item()))
    if step is None and len(set(places)) > 1 and size not in pixels:
        stated.dropped.append(f"uneven coordinates of {letter.lower()}")
    if size in pixels:
        unit, scale = unit_named(pixels.get(f"{size}Unit", usual)), float(pixels[size])
        scale = -scale if line and places[-1] < places[0] else scale
    elif step:
        unit, scale = own, step
    elif places[:1].any():
        unit, scale = "", 1.0
    else:
        return
    stated.place(letter, unit, scale, in_unit(float(places[0]), own, unit) if line else 0.0)


def _channel(element: ElementTree.Element) -> Channel:
    """Its colour is RGBA in a signed integer."""
    colour = element.get("Color")
    fields = tuple(each for each in element.attrib.items() if _OF_A_CHANNEL.fullmatch(each[0]))
    rgb = f"{int(colour) % 2**32 >> 8:06X}" if colour else ""
    return Channel(element.get("Name", ""), rgb, fields=fields)


def _fields_of(channel: Channel) -> Json:
    fields: Json = {"Name": channel.name} if channel.name and _is_for_xml(channel.name) else {}
    fields |= {k: v for k, v in channel.fields if _OF_A_CHANNEL.fullmatch(k) and _is_for_xml(v)}
    if channel.colour and not channel.table:
        fields["Color"] = int.from_bytes(bytes.fromhex(f"{channel.colour}FF"), signed=True)
    return fields


def _is_for_xml(text: str) -> bool:
    return text.replace("\n", "").replace("\t", "").isprintable()
