"""The limits that this process's control groups set, in version 1 or 2."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path


def limits_of(
    controller: str, old_names: Sequence[str], new_name: str, root: Path = Path("/")
) -> Iterator[str]:
    """The text of a controller's files, in each group from this process's own to the top one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        names = old_names if controllers else [new_name]
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError):
                yield " ".join((mount / folder.relative_to("/") / n).read_text() for n in names)
