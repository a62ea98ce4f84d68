"""Plans a job from its input's header, and checks that its output can hold the result."""

import math
from collections.abc import Mapping
from dataclasses import replace
from posixpath import join

import numpy as np

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import native
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import OutOfBounds, ParameterMismatch, PoolqError, Unsupported
from poolq_shared.formats.chunking import asked_chunking
from poolq_shared.formats.dataset import Dataset
from poolq_shared.formats.interface import Source
from poolq_shared.jobs.arguments import Arguments, extras_of
from poolq_shared.jobs.input_files import File
from poolq_shared.jobs.job_input import JobInput
from poolq_shared.jobs.meaning import hinted_layout, with_meaning
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.jobs.pyramid import Pyramid, for_pyramid, plan_label, plan_pyramid
from poolq_shared.jobs.voxels import auto_kernel, guessed_layout, with_element_size, with_voxel_size
from poolq_shared.limits import (
    MAX_FILE_BYTES,
    MAX_TENSOR_BYTES,
    MAX_TINY_CHUNKS,
    MIN_STORED_SHARE,
    TINY_CHUNK,
)
from poolq_shared.pooling.layout import pooled_axes
from poolq_shared.pooling.plan import plan_for
from poolq_shared.pooling.pooling import AUTO, Pooling
from poolq_shared.tiling.sizing import chunks_for


def plan_job(
    arguments: Arguments, config: ModelConfig, source: Source, found: JobInput
) -> PreparedJob:
    file, dataset = found.file, found.dataset
    mask, indices = extras_of(arguments)
    if arguments.levels:
        if mask is not None or arguments.row is not None:
            raise ParameterMismatch("levels does not combine with mask or stack")
        pooling = for_pyramid(arguments.pooling)
        if dataset is None:
            pooling, source = _with_axes(arguments, pooling, source)
            pyramids = [plan_pyramid(arguments, pooling, source)]
        else:
            pyramids = _plan_dataset(arguments, pooling, dataset, found.sources)
        for each in pyramids:
            _check_chunks(each.source, file)
            plan_for(each.plans[0].pooling, each.source, None, indices, _most_bytes(file))
        source, plans = pyramids[0].source, pyramids[0].plans
    else:
        pooling, source = _with_axes(arguments, arguments.pooling, source)
        if pooling.kernel == AUTO:
            axes = pooled_axes(pooling.layout, source.shape, None)
            pooling = replace(pooling, kernel=auto_kernel(source.shape, source.metadata, axes))
        _check_chunks(source, file)
        plans, pyramids = [plan_for(pooling, source, mask, indices, _most_bytes(file))], []
    mask_shape = None if mask is None else mask.shape
    if mask is not None:
        mask = np.array(mask, bool, copy=None, ndmin=len(plans[0].fine_shape))
    if indices is not None:
        indices = indices.astype(native(indices.dtype), copy=False)
    return PreparedJob(
        arguments,
        config,
        pooling,
        plans,
        source,
        mask,
        indices,
        file,
        pyramids,
        dataset,
        found.sources,
        found.slice_axes,
        mask_shape,
    )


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
    if source.metadata.attributes:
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
    if out is None and first.output_bytes > MAX_TENSOR_BYTES:
        raise OutOfBounds(f"its output of {first.output_bytes:,} bytes needs a file; give out")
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
    for plan, metadata in [(each.plans[0], each.metadata[0]) for each in job.pyramids] or [
        (first, job.metadata)
    ]:
        entry.code.check(suffix, plan.output_shape, plan.output_dtypes, metadata)
    if options.chunks or options.shards:
        asked_chunking(options, chunks_for(first), job.metadata if suffix == ".ome.zarr" else None)
