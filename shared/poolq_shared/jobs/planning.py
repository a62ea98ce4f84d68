"""Plans a job from its input's header, and checks that its output can hold the result."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from posixpath import join

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array, is_half, native
from poolq_shared.config.array_keys import NO_KEYS
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import OutOfBounds, ParameterMismatch, PoolqError, Unsupported
from poolq_shared.formats.chunking import asked_chunking
from poolq_shared.formats.dataset import Dataset
from poolq_shared.formats.interface import Source
from poolq_shared.jobs.arguments import Arguments, extras_of
from poolq_shared.jobs.companions import mask_of, row_of, table_for
from poolq_shared.jobs.input_files import File
from poolq_shared.jobs.job_input import JobInput
from poolq_shared.jobs.meaning import hinted_layout, with_meaning
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.jobs.pyramid import Pyramid, for_labels, for_pyramid, plan_label, plan_pyramid
from poolq_shared.jobs.voxels import auto_kernel, guessed_layout, with_element_size, with_voxel_size
from poolq_shared.limits import (
    MAX_FILE_BYTES,
    MAX_TENSOR_BYTES,
    MAX_TINY_CHUNKS,
    MIN_STORED_SHARE,
    TINY_CHUNK,
)
from poolq_shared.pooling.layout import pooled_axes
from poolq_shared.pooling.plan import plan, plan_for
from poolq_shared.pooling.pooling import AUTO, Pooling
from poolq_shared.pooling.regions import output_shape, regions_of
from poolq_shared.tiling.sizing import chunks_for

# Where OME-Zarr keeps them.
_LEVEL_OF_LABELS = re.compile(r"\.zarr/(.+/)?labels/[^/]+/[^/]", re.IGNORECASE)


def plan_job(
    arguments: Arguments, config: ModelConfig, source: Source, found: JobInput
) -> PreparedJob:
    mask, indices = extras_of(arguments)
    if arguments.levels:
        job = _plan_levels(arguments, config, source, found, indices)
    else:
        job = _plan_poolings(arguments, config, source, found, mask, indices)
    if indices is not None:
        job.indices = indices.astype(native(indices.dtype), copy=False)
    job.dataset, job.sources, job.slice_axes = found.dataset, found.sources, found.slice_axes
    job.row = row_of(job, found)
    return job


def _plan_levels(
    arguments: Arguments,
    config: ModelConfig,
    source: Source,
    found: JobInput,
    indices: Array | None,
) -> PreparedJob:
    if arguments.mask is not None or arguments.row is not None or arguments.keys.mask_key:
        raise ParameterMismatch("levels does not combine with mask or stack")
    if (
        arguments.siblings
        or arguments.keys != NO_KEYS
        or not arguments.regions is arguments.offsets is None
    ):
        raise ParameterMismatch("levels does not combine with a list of poolings, regions or ids")
    pooling = for_pyramid(arguments.pooling)
    if found.dataset is None:
        if source.folder and _LEVEL_OF_LABELS.search(
            join(str(source.folder.root), (arguments.key or "").lstrip("/"))
        ):
            pooling = for_labels(pooling, is_alone=True)
        pooling, source = _with_axes(arguments, pooling, source)
        pyramids = [plan_pyramid(arguments, pooling, source)]
    else:
        pyramids = _plan_dataset(arguments, pooling, found.dataset, found.sources)
    for each in pyramids:
        _check_chunks(each.source, found.file)
        plan_for(each.plans[0].pooling, each.source, None, indices, _most_bytes(found.file))
    first = pyramids[0]
    return PreparedJob(
        arguments, config, pooling, first.plans, first.source, found.file, pyramids=pyramids
    )


def _plan_poolings(
    arguments: Arguments,
    config: ModelConfig,
    source: Source,
    found: JobInput,
    given: Array | None,
    indices: Array | None,
) -> PreparedJob:
    _check_chunks(source, found.file)
    read = [_as_read(arguments, each, source) for each in arguments.poolings]
    (pooling, source), most = read[0], _most_bytes(found.file)
    mask = mask_of(arguments, given, source, found, plan(pooling, source.shape, source.dtype, most))
    plans = [plan_for(each, source, mask, indices, most) for each, _ in read]
    job = PreparedJob(arguments, config, pooling, plans[:1], source, found.file, mask)
    job.mask_shape = None if given is None or pooling.mask_layout else given.shape
    job.table, job.regions_by_row = table_for(job, found, plans)
    if arguments.siblings or job.table is not None or pooling.skip_first:
        if arguments.options.as_volume:
            raise Unsupported(
                "as_volume does not combine with a list of poolings, regions or skip_first"
            )
        job.siblings, job.regions = (
            plans,
            None if job.table is None else regions_of(job.table, plans),
        )
    return job


def _as_read(arguments: Arguments, pooling: Pooling, source: Source) -> tuple[Pooling, Source]:
    pooling, source = _with_axes(arguments, pooling, source)
    if pooling.kernel == AUTO:
        axes = pooled_axes(pooling.layout, source.shape, None)
        pooling = replace(pooling, kernel=auto_kernel(source.shape, source.metadata, axes))
    is_table = arguments.row and arguments.out and formats.is_table(arguments.out)
    if is_table and not pooling.dtype and not pooling.save_index and is_half(native(source.dtype)):
        pooling = replace(pooling, dtype="float32")
    return pooling, source


def _with_axes(arguments: Arguments, pooling: Pooling, source: Source) -> tuple[Pooling, Source]:
    """Gives the pooling what the file says, and the source what the user does."""
    options, layout = arguments.options, pooling.layout or source.metadata.layout
    layout = layout or hinted_layout(source.metadata, pooling)
    is_rescaled = bool(options.voxel_size or options.unit)
    if layout is None and (is_rescaled or pooling.kernel == AUTO):
        counts = (options.voxel_size, pooling.kernel, *(options.factors or ()))
        layout = guessed_layout(
            source.shape,
            next((len(n) for n in counts if isinstance(n, tuple) and len(n) > 1), None),
        )
    if source.metadata.attributes or source.metadata.group_attributes:
        source = source._replace(
            metadata=with_element_size(source.metadata, layout, len(source.shape))
        )
    if is_rescaled and layout is not None:
        source = source._replace(metadata=with_voxel_size(source.metadata, layout, options))
    return with_meaning(
        pooling if layout == pooling.layout else replace(pooling, layout=layout), source
    )


def _plan_dataset(
    arguments: Arguments, pooling: Pooling, dataset: Dataset, sources: Mapping[str, Source]
) -> list[Pyramid]:
    pyramids: list[Pyramid] = []
    by_group: dict[str, Pyramid] = {}
    for image in dataset.images:
        source, owner = (
            sources[join(dataset.root, image.path)],
            by_group.get(image.labelled_group) if image.labelled_group != image.group else None,
        )
        try:
            if image.is_label:
                pyramids.append(
                    plan_label(arguments, _as_label(arguments, source, owner), image, owner)
                )
            else:
                pyramids.append(
                    plan_pyramid(arguments, *_with_axes(arguments, pooling, source), image)
                )
        except PoolqError as error:
            raise formats.named(image.group, error) if image.group else error from None
        by_group.setdefault(image.group, pyramids[-1])
    return pyramids


def _as_label(arguments: Arguments, source: Source, owner: Pyramid | None) -> Source:
    """With the user's voxel size. Labels may be coarser than their image, and stay so."""
    options, pooling = (
        arguments.options,
        replace(arguments.pooling, layout=None, nodata=None, alpha_channel=None),
    )
    if owner is not None and owner.image is not None and options.voxel_size:
        old, new = (each.metadata.scales for each in (owner.image.source, owner.source))
        ratios = {a.name: b.scale / a.scale for a, b in zip(old, new, strict=True) if a.scale}
        sizes = [
            own.scale * ratios.get(own.name, 1)
            for own in source.metadata.scales
            if own.kind == "space"
        ]
        arguments = arguments._replace(options=replace(options, voxel_size=sizes))
    return _with_axes(arguments, pooling, source)[1]


def _most_bytes(file: File | None) -> int:
    """Only a file may be larger than memory, and not one that holds next to nothing."""
    stored = int(file.version.size / MIN_STORED_SHARE) if file else 0
    # Rounded, so that files of different sizes share their plans.
    return min(max(1 << stored.bit_length(), MAX_TENSOR_BYTES), MAX_FILE_BYTES)


def _check_chunks(source: Source, file: File | None) -> None:
    """Each chunk costs time, stored or not, so a few bytes of header could ask for hours."""
    if file is None or source.chunks is None or 0 in source.shape:
        return
    count, size = boxes.count(source.shape, source.chunks), math.prod(source.chunks)
    if count > max(MAX_TINY_CHUNKS, file.version.size) and size < TINY_CHUNK:
        raise OutOfBounds(
            f"it states {count:,} chunks of {source.chunks} in {file.version.size:,} bytes; "
            "save it with larger chunks"
        )


def check_format(job: PreparedJob) -> None:
    """Raises unless the job's output fits where it goes."""
    first, out, options = job.plans[0], job.arguments.own_file, job.arguments.options
    if job.arguments.row is not None and job.arguments.out is not None:
        if options.chunks or options.shards or options.ome_version:
            raise ParameterMismatch(f"{options.encoding[0]} does not combine with stack")
        formats.check_options(job.arguments.out, options)
    elif out is None and (job.pyramids or options.encoding):
        name = "levels" if job.pyramids else options.encoding[0]
        raise ParameterMismatch(f"{name} needs out, a name that ends in .ome.zarr")
    if (out is None or job.siblings) and job.output_bytes > MAX_TENSOR_BYTES:
        advice = "is made in memory; split the input" if job.siblings else "needs a file; give out"
        raise OutOfBounds(f"its output of {job.output_bytes:,} bytes {advice}")
    if out is None or options.in_place:
        return
    entry, suffix = formats.format_for(out), formats.suffix_of(out)
    if job.pyramids and entry.is_folder:
        suffix = ".ome.zarr"
    elif job.pyramids and not suffix.startswith(".ome."):
        raise Unsupported(
            f"{out}: levels are written as OME-Zarr or OME-TIFF; end the name with .ome.zarr or "
            ".ome.tif"
        )
    elif len(job.pyramids) > 1:
        raise Unsupported(
            f"it holds {len(job.pyramids)} images, and an OME-TIFF gets one; name a level 0 by key "
            "(--key), or write .ome.zarr"
        )
    formats.check_options(out, options)
    if options.ome_version and suffix != ".ome.zarr":
        raise Unsupported(f"{out}: ome_version goes with a name that ends in .ome.zarr")
    if job.arguments.siblings and (entry.is_folder or not entry.has_keys):
        raise Unsupported(
            f"{out}: several poolings are written to .npz, .h5 or .safetensors, or joined "
            "by stack (--stack)"
        )
    levels = [(each.plans[0], each.metadata[0]) for each in job.pyramids]
    for each, metadata in levels or [(own, job.metadata) for own in job.siblings or [first]]:
        entry.code.check(suffix, output_shape(each, job.regions), each.output_dtypes, metadata)
    if (options.chunks or options.shards) and job.regions is None:
        asked_chunking(options, chunks_for(first), job.metadata if suffix == ".ome.zarr" else None)
