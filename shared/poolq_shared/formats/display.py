"""Display tables: the colours in which a viewer shows measured values."""

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.formats.metadata import Channel, Metadata

_STEPS = np.arange(256)[:, None]


def channel_shown_by(table: Array) -> Channel:
    """`table` has RGB in uint8 for each step."""
    rgb = table[np.linspace(0, len(table) - 1, 256).round().astype(int)]
    plain = Channel(colour=rgb[-1].tobytes().hex().upper())
    if np.abs(table_of(plain).astype(int) - rgb).max() <= 1:
        return plain
    return Channel(colour=plain.colour, table=rgb.tobytes())


def table_of(channel: Channel) -> Array:
    if len(channel.table) == 3 * 256:
        return np.frombuffer(channel.table, np.uint8).reshape(256, 3)
    brightest = np.frombuffer(bytes.fromhex(channel.colour or "FFFFFF"), np.uint8)
    return np.asarray((_STEPS * brightest / 255).round(), np.uint8)


def is_coloured(channel: Channel) -> bool:
    return bool(channel.table) or channel.colour not in ("", "FFFFFF")


def as_palette(rgb: Array) -> bytes:
    return np.pad(rgb, ((0, 0), (0, 1)), constant_values=255).tobytes()


INVERTED = channel_shown_by(table_of(Channel())[::-1])


def is_inverted(metadata: Metadata) -> bool:
    """Whether it is grey, with zero for white."""
    return [each.table for each in metadata.channels] == [INVERTED.table]
