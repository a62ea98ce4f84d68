"""A job's output file: whether it is up to date or may be replaced, and writing it whole."""

import errno
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from poolq_shared import formats
from poolq_shared.arrays.dtypes import Array
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.errors import GeneralError, PoolqError
from poolq_shared.host import threads
from poolq_shared.outputs import in_place
from poolq_shared.outputs.target import Target
from poolq_shared.storage import outputs_of
from poolq_shared.storage.interface import Existing, Outputs, require_free
from poolq_shared.storage.locations import HIDDEN, Location, private
from poolq_shared.storage.paths import remove

UP_TO_DATE = "the output was up to date"


def existing(place: Location) -> Existing | None:
    with writing(place):
        return outputs_of(place).existing(place)


def recipe_of(place: Location) -> str | None:
    """The digest of what poolq made this output from. None if it is missing, or not poolq's."""
    return found.recipe if (found := existing(place)) else None


def is_current(target: Target) -> bool:
    if target.is_in_place:
        with writing(target.file):
            return in_place.is_current(target)
    return recipe_of(target.file) == target.recipe


def is_done(target: Target) -> bool:
    """Whether the output is up to date. If so, this clears what a kill may have left behind."""
    if target.is_in_place:
        with writing(target.file):
            in_place.finish(target)
    if done := is_current(target):
        clear_work(target.staged)
    return done


def clear_work(target: Target) -> None:
    outputs_of(target.file).clear_work(target.file, target.recipe)


def check_free(place: Location, *, overwrite: bool) -> str | None:
    """Raises unless poolq may write here. Returns the recipe of what is there."""
    require_free(place, found := existing(place), overwrite)
    return found.recipe if found else None


def write(target: Target, arrays: Sequence[Array]) -> None:
    publish(write_draft(target, arrays), target)


def write_draft(target: Target, arrays: Sequence[Array], name: Location | None = None) -> Path:
    """Writes what is to become the output, on this host. `name` lies in its hidden folder."""
    with writing(target.file):
        draft = outputs_of(target.file).draft(
            name or private(target.file, f"{secrets.token_hex(8)}.partial")
        )
        try:
            formats.write_as(
                draft, target.file, arrays, target.metadata, target.options or NO_OPTIONS
            )
        except BaseException:
            remove(draft)
            raise
    return draft


def publish(draft: Path, target: Target, *, keep: bool = False) -> None:
    """`keep` leaves the draft in place if this fails."""
    for error in publish_all({0: (draft, target)}, keep=keep).values():
        raise error


def publish_all(
    drafts: Mapping[int, tuple[Path, Target]], *, keep: bool = False
) -> dict[int, PoolqError]:
    """Makes drafts their outputs, safe from a power cut. Returns the errors by number."""
    errors: dict[int, PoolqError] = {}
    groups: dict[Outputs, dict[int, tuple[Path, Target]]] = defaultdict(dict)
    for number, (draft, target) in drafts.items():
        groups[outputs_of(target.file)][number] = draft, target

    def publish_one(number: int) -> None:
        draft, target = drafts[number]
        try:
            with unless_done(target), writing(target.file):
                outputs_of(target.file).publish(draft, target.file, target.recipe, target.overwrite)
                if target.has_old_work:
                    clear_work(target)
        except PoolqError as error:
            errors[number] = error

    for outputs, group in groups.items():
        places = [target.file for _, target in group.values()]
        try:
            with writing(places[0]):
                outputs.sync(draft for draft, _ in group.values() if os.path.lexists(draft))
                threads.each(publish_one, group, outputs.threads)
                outputs.sync({place.parent for place in places})
        except PoolqError as error:
            errors |= dict.fromkeys(group, error)
        finally:
            for draft, _ in () if keep else group.values():
                remove(draft)
    return errors


@contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
        if any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT)):
            reason += (
                f"; the disk is full. {path.parent / HIDDEN} holds any partial work: free some "
                "space and run the same command to carry on, or delete that folder"
            )
        if error.errno == errno.EACCES and HIDDEN in str(error.filename):
            reason += f", in {path.parent / HIDDEN}, where poolq keeps its records"
        raise GeneralError(f"{path} cannot be written: {reason}") from error


@contextmanager
def unless_done(target: Target) -> Iterator[None]:
    """Another run of the same job may publish the output, and remove the work, at any moment."""
    try:
        yield
    except PoolqError:
        if not is_done(target):
            raise
