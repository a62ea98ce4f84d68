"""Whether another library's answer is poolq's."""

from typing import Any

import numpy as np

from benchmarks.cases import Case, Contender

# On standard normal data.
_TOLERANCES = {"float32": 1e-5, "float16": 4e-3}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


def check_peer(case: Case, peer: Contender, x: Any, outputs: tuple[Any, ...]) -> None:
    for theirs, ours in zip(
        as_tuple(peer.result()), map(case.channels_first, outputs), strict=True
    ):
        if case.mode == "mode":
            # Ties are broken differently, so its label need only be as frequent as poolq's.
            check(case, peer.name, _votes(case, x, theirs), _votes(case, x, ours))
        else:
            check(case, peer.name, theirs, ours, peer.slack)


def check(case: Case, other: str, theirs: Any, ours: Any, slack: int = 0) -> None:
    if theirs.shape != ours.shape:
        raise SystemExit(f"{case.name}: poolq gives {ours.shape} and {other} {theirs.shape}")
    if ours.dtype.kind == "f":
        error = abs(theirs.astype("float32") - ours.astype("float32")).max()
        allowed = _TOLERANCES[case.dtype]
    else:
        error, allowed = (np.maximum(theirs, ours) - np.minimum(theirs, ours)).max(), slack
    if not error <= allowed:
        raise SystemExit(f"{case.name}: poolq and {other} differ by {error}")


def _votes(case: Case, x: Any, labels: Any) -> Any:
    """How often each of `labels` occurs in its window."""
    x = case.channels_first(x)
    return sum(
        x[(..., *(slice(start, None, case.stride) for start in tap))] == labels
        for tap in np.ndindex((case.kernel,) * case.rank)
    )
