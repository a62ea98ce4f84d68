"""Layouts: which axes of a tensor are pooled, and which are carried."""

import re

from poolq_shared.errors import ParameterMismatch, Unsupported, invalid

_POOLED = {"D": 0, "H": 1, "W": 2, "Z": 0, "Y": 1, "X": 2}
_BY_RANK = {1: "W", 2: "HW", 4: "NCHW", 5: "NCDHW"}


def parse_layout(layout: object) -> str | None:
    """The layout's letters, or None where it leaves the choice open."""
    if layout is None:
        return None
    if not isinstance(layout, str) or not re.fullmatch(r"[A-Za-z]+|(?i:NHWC4)", layout):
        raise invalid("layout", layout, "one letter for each axis, such as NCHW or HWC")
    letters = layout.upper().removesuffix("4")
    if letters == "ANY":
        return None
    if letters == "BLOCKED":
        raise Unsupported("layout BLOCKED is not supported; reorder the tensor to NCHW or NHWC")
    roles = [_POOLED[letter] for letter in letters if letter in _POOLED]
    if not roles:
        raise ParameterMismatch(
            f"layout {letters:.40} has nothing to pool; call the pooled axes D, H, W or Z, Y, X"
        )
    if len(set(letters)) < len(letters) or len(set(roles)) < len(roles):
        raise invalid("layout", layout, "letters that name each axis once")
    return letters


def default_layout(rank: int) -> str:
    """The layout that a single number for `kernel` or `output_size` implies."""
    if rank in _BY_RANK:
        return _BY_RANK[rank]
    if rank == 3:
        raise ParameterMismatch(
            "an input of rank 3 is ambiguous; set layout to CHW, HWC, DHW or NCW"
        )
    raise ParameterMismatch(
        f"an input of rank {rank} has no default layout; "
        "set layout, with one letter for each axis and D, H, W for the pooled ones"
    )


def pooled_axes(layout: str | None, shape: tuple[int, ...], count: int | None) -> tuple[int, ...]:
    """The positions of the pooled axes. `count` is the length of a tuple kernel or size."""
    rank = len(shape)
    if layout is None and count is not None:
        if count > rank:
            raise ParameterMismatch(
                f"kernel or output_size has {count} numbers, but shape {shape} has {rank} axes"
            )
        return tuple(range(rank - count, rank))
    layout = layout or default_layout(rank)
    if len(layout) != rank:
        raise ParameterMismatch(
            f"layout {layout} names {len(layout)} axes, but shape {shape} has {rank}"
        )
    return tuple(position for position, letter in enumerate(layout) if letter in _POOLED)
