"""Checks the arguments of a client's calls, and turns them into jobs."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from operator import length_hint
from typing import Any, cast

from poolq.submit.key_patterns import by_key, is_pattern
from poolq_shared.checks import flag
from poolq_shared.config.array_keys import array_keys
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.errors import ParameterMismatch, invalid
from poolq_shared.jobs.arguments import Arguments, as_input, common_arguments, path_of, with_input
from poolq_shared.mapped import Alike, mapped
from poolq_shared.storage import outputs_of
from poolq_shared.storage.locations import Location, locate

_DEFAULT_CONFIG = ModelConfig()


def one_job(
    x: Any,
    pooling: object,
    *,
    indices: Any = None,
    mask: Any = None,
    out: object = None,
    key: object = None,
    levels: object = 0,
    options: object = None,
    overwrite: object = False,
    anonymous: bool = False,
    regions: Any = None,
    offsets: Any = None,
    mask_key: str | None = None,
    regions_key: str | None = None,
    offsets_key: str | None = None,
) -> Arguments:
    keys = array_keys(mask_key=mask_key, regions_key=regions_key, offsets_key=offsets_key)
    like = common_arguments(pooling, key, levels, overwrite, options, keys)
    return with_input(like._replace(out=out_path(out)), x, flag("anonymous", anonymous))._replace(
        mask=_extra(mask, anonymous),
        indices=_extra(indices, anonymous),
        regions=regions,
        offsets=offsets,
    )


def streamed_jobs(
    inputs: Iterable[Any],
    pooling: object,
    *,
    key: str | None = None,
    anonymous: bool = False,
    mask_key: str | None = None,
    regions_key: str | None = None,
    offsets_key: str | None = None,
) -> Iterable[Arguments]:
    keys = array_keys(mask_key=mask_key, regions_key=regions_key, offsets_key=offsets_key)
    jobs = jobs_like(
        inputs, common_arguments(pooling, key, keys=keys), flag("anonymous", anonymous)
    )
    return by_key(jobs) if is_pattern(key) else jobs


def count_of(inputs: object) -> int:
    """How many inputs there are, or 0 if they do not say."""
    is_scalar = isinstance(inputs, str | bytes) or getattr(inputs, "ndim", 1) == 0
    if is_scalar or not isinstance(inputs, Iterable):
        raise invalid("inputs", inputs, "an iterable of arrays or paths, such as sorted(glob(...))")
    return length_hint(inputs)


def require_config(config: object) -> ModelConfig:
    if config is not None and not isinstance(config, ModelConfig):
        raise invalid("config", config, 'a ModelConfig, such as ModelConfig(device="CPU")')
    return config or _DEFAULT_CONFIG


def require_id(id: object) -> str:
    if not isinstance(id, str):
        raise invalid("id", id, "the text of a Job.id or Batch.id")
    return id


def jobs_like(inputs: Iterable[Any], like: Arguments, anonymous: bool) -> Iterable[Arguments]:
    if like.options != NO_OPTIONS:
        return mapped(lambda _, x: with_input(like, x, anonymous), inputs)
    rest = like[1:]  # A batch of small arrays would notice `_replace`.
    kind = Alike if isinstance(inputs, Sequence) else mapped
    return kind(lambda _, x: Arguments(as_input(x, anonymous), *rest), cast(Any, inputs))


def with_masks(jobs: Iterable[Arguments], masks: Any, anonymous: bool) -> Iterable[Arguments]:
    def paired() -> Iterator[Arguments]:
        for job, mask in itertools.zip_longest(jobs, masks, fillvalue=...):
            if job is ... or mask is ...:
                raise ParameterMismatch("masks must have one mask, or None, for each input")
            yield job._replace(mask=_extra(mask, anonymous))

    if isinstance(masks, str | bytes) or not isinstance(masks, Iterable):
        raise invalid("masks", masks, "a list with a mask for each input")
    return list(paired()) if isinstance(jobs, Sequence) and isinstance(masks, Sized) else paired()


def _extra(array: Any, anonymous: bool) -> Any:
    return locate(array, anonymous=anonymous) if isinstance(array, str | os.PathLike) else array


def out_path(out: object) -> Location | None:
    path = path_of(as_input(out))
    if (path is None and out is not None) or "\0" in str(path):
        raise invalid("out", out, "a path or a URL")
    if path is not None:
        outputs_of(path)
    return path
