"""Pools in this process, with no queue."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.arrays.inputs import Inputs, host_inputs
from poolq_shared.checks import whole_number
from poolq_shared.config.devices import CPU, Device, parse_device
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.placement import streams_on
from poolq_shared.errors import ParameterMismatch
from poolq_shared.formats.held import is_stored, source_of_array
from poolq_shared.host.cores import usable_cores
from poolq_shared.host.memory import request_memory
from poolq_shared.host.selection import local_devices
from poolq_shared.jobs.run_here import Pooler
from poolq_shared.jobs.run_tile import run_rounds
from poolq_shared.limits import MAX_FILE_BYTES, MAX_TENSOR_BYTES
from poolq_shared.pooling.masks import aligned
from poolq_shared.pooling.plan import Plan, plan_for
from poolq_shared.pooling.plan import plan as plan_of
from poolq_shared.pooling.pooling import Pooling, require_pooling, require_poolings
from poolq_shared.pooling.readings import doubts
from poolq_shared.pooling.regions import Regions, output_shape, regions_of, table_of
from poolq_shared.tiling.assembly import MemoryAssembly
from poolq_shared.tiling.blueprint import Step
from poolq_shared.tiling.sizing import TILE_BYTES, choose_grid
from poolq_shared.tiling.tiles import TileSource

if TYPE_CHECKING:
    from poolq_worker.engine import Engine

# Asking the system for the cores would be most of a call this small, which uses one anyway.
_ONE_THREAD_BYTES = 2**16
_MOST_BYTES_OF_TILES = 8 * TILE_BYTES


def pool(
    x: Any,
    pooling: Pooling | Sequence[Pooling],
    *,
    device: str | None = None,
    indices: Any = None,
    mask: Any = None,
    regions: Any = None,
    offsets: Any = None,
    out: Any = None,
    num_threads: int = 0,
) -> Any:
    """Pools `x` here and now: NumPy in, NumPy out; CuPy in, CuPy out with no host copy.

    A memory map, or an array of h5py or Zarr, is read a tile at a time.
    `device` defaults to where `x` lies. `out` is an array to fill. `num_threads` caps the CPU
    threads, and 0 allows every core. With `save_index`, it returns `(output, indices)`, and for a
    list of poolings a list. `regions` or `offsets` name parts of `x` to pool apart.

    >>> pool(np.array([1, 5, 2, 4]), Pooling("max", 2))
    array([5, 4])
    """
    is_usual = (
        device is regions is offsets is out is None
        and type(pooling) is Pooling
        and type(num_threads) is int
        and num_threads >= 0
    )
    if is_usual and type(x) is np.ndarray and mask is indices is None:
        run = _host_engine().shortcut(pooling, x.shape, x.dtype)
        if run is not None and (y := run(x, num_threads)) is not None:
            return y
    cupy = sys.modules.get("cupy")
    if cupy and is_usual and type(x) is cupy.ndarray:
        y = _by_shortcut(cupy, x, pooling, mask, indices)
        if y is not None:
            return y
    siblings = () if isinstance(pooling, Pooling) else require_poolings(pooling)
    first = siblings[0] if siblings else require_pooling(pooling)
    is_large = type(x) is not np.ndarray and is_stored(x) and x.nbytes > TILE_BYTES
    if cupy is not None and isinstance(x, cupy.ndarray):
        target, xp = _device_of(x, device), cupy
        inputs = Inputs(x, _beside(x, mask, cupy), _beside(x, indices, cupy))
    elif is_large:
        target, xp = _named(device) or CPU, np
        inputs = host_inputs((), mask, indices)._replace(x=x)
    else:
        target, xp = _named(device) or CPU, np
        inputs = host_inputs(x, mask, indices)
    most = MAX_FILE_BYTES if is_large else MAX_TENSOR_BYTES
    if mask is not None or first.layout:
        inputs = _with_aligned_mask(plan_of(first, inputs.x.shape, inputs.x.dtype, most), inputs)
    resolved = plan_for(first, *inputs, most)
    threads = whole_number("num_threads", num_threads, 0)
    if not threads:
        threads = usable_cores() if xp is np and inputs.x.nbytes > _ONE_THREAD_BYTES else 1
    if siblings or first.skip_first or regions is not None or offsets is not None:
        plans = [plan_for(each, *inputs, most) for each in siblings] or [resolved]
        table = table_of(regions, offsets, resolved)
        parts = None if table is None else regions_of(table, plans)
        if out is not None and siblings:
            raise ParameterMismatch("out goes with one pooling, not with a list")
        _check_out(out, xp, output_shape(resolved, parts), resolved)
        outputs = _pool_siblings(target, xp, plans, inputs, parts, threads, is_large=is_large)
        if out is not None:
            out[...], outputs = outputs[0], [out]
        return outputs if siblings else outputs[0]
    if out is not None:
        _check_out(out, xp, resolved.output_shape, resolved)
    if is_large:
        arrays = _pool_in_tiles(target, resolved, inputs, out, threads)
    else:
        arrays = _engine(target).pool(resolved, inputs, out, threads)
    return arrays if len(arrays) > 1 else arrays[0]


def _by_shortcut(cupy: Any, x: Any, pooling: Any, mask: Any, indices: Any) -> Any:
    """None if the call has to go the long way, which also names the cause of any error."""
    number = cupy.cuda.runtime.getDevice()
    for each in (x, mask, indices):
        if each is not None and not (
            type(each) is cupy.ndarray and each.data.device_id == number and each.flags.c_contiguous
        ):
            return None
    if (mask is not None and mask.dtype.kind not in "biu") or (
        indices is not None and indices.shape != x.shape
    ):
        return None
    like, mask_at = ((None, 1), 0) if mask is None else ((mask.shape, mask.itemsize), mask.data.ptr)
    index_type, indices_at = (None, 0) if indices is None else (indices.dtype, indices.data.ptr)
    if run := shortcut(pooling, x.shape, x.dtype, number, *like, index_type):
        with suppress(MemoryError):
            y = cupy.ndarray(run.shape, run.dtype)
            run(x.data.ptr, y.data.ptr, mask_at, indices_at)
            return y
    return None


def _with_aligned_mask(resolved: Plan, inputs: Inputs) -> Inputs:
    shape = None if inputs.mask is None or resolved.pooling.mask_layout else inputs.mask.shape
    mask = None if inputs.mask is None else aligned(inputs.mask, resolved)
    for doubt in doubts(shape, resolved.fine_shape, resolved.pooled, resolved.layout):
        warnings.warn(doubt, stacklevel=3)
    return Inputs(inputs.x, mask, inputs.indices)


def _pool_siblings(
    device: Device,
    xp: ModuleType,
    plans: Sequence[Plan],
    inputs: Inputs,
    regions: Regions | None,
    threads: int,
    *,
    is_large: bool,
) -> list[Any]:
    from poolq_worker.engine import Tuning, pool_each, pool_siblings

    engine = _engine(device)
    if is_large:
        source, memory = _source_of(plans[0], inputs), _memory_for_tiles(device)
        return [*pool_siblings(engine, Tuning(threads), plans, regions, source, memory).arrays]
    if xp is np:
        return [*engine.run_each(plans, inputs, regions, Tuning(threads)).arrays]
    with inputs.x.device:
        return pool_each(
            xp, lambda own, part: engine.pool(own, part, None, threads)[0], plans, inputs, regions
        )


def _source_of(resolved: Plan, inputs: Inputs) -> TileSource:
    file, dtype = source_of_array(inputs.x), resolved.problem.dtype
    return TileSource(
        file.shape, lambda box: file.read(box).astype(dtype, copy=False), *inputs[1:], None, file
    )


def _memory_for_tiles(device: Device) -> int:
    return min(request_memory(device, 1), _MOST_BYTES_OF_TILES)


def _pool_in_tiles(
    device: Device, plan: Plan, inputs: Inputs, out: Any, threads: int
) -> Sequence[Any]:
    """Holds one tile of the input at a time."""
    from poolq_worker.engine import DevicePooler, Tuning

    source, memory = _source_of(plan, inputs), _memory_for_tiles(device)
    chunks = source.file.chunks if source.file and plan.pooling.color == "RAW" else None
    grid = choose_grid(plan, plan.output_shape, memory, None, chunks)
    is_direct = out is not None and not (
        isinstance(inputs.x, np.memmap) and np.may_share_memory(inputs.x, out)
    )
    assembly = MemoryAssembly(Step.plain(plan, source.shape, grid), out=out if is_direct else None)
    run_rounds(assembly, source.opened, DevicePooler(_engine(device), Tuning(threads), memory).tile)
    if out is not None and not is_direct:
        out[...], assembly.arrays[0] = assembly.arrays[0], out
    return tuple(assembly.arrays)


@cache
def _engine(device: Device) -> "Engine":
    from poolq_worker.engine import engine_for

    return engine_for(device)


@cache
def _host_engine() -> Any:
    return _engine(CPU)


@cache
def gpu_engine(number: int) -> Any:
    return _engine(Device("GPU", number))


@lru_cache(maxsize=1024)
def shortcut(
    pooling: Pooling,
    shape: Shape,
    dtype: DType,
    number: int,
    mask_shape: Shape | None,
    mask_bytes: int,
    index_type: DType | None = None,
) -> Any:
    """The GPU's shortcut for arrays of this kind, or None. A mask holds bool or integers."""
    x, mask = np.broadcast_to(np.empty((), dtype), shape), None
    resolved = plan_of(pooling, shape, dtype)
    if mask_shape is not None:
        mask = aligned(np.empty(mask_shape, bool), resolved)
    given = None if pooling.mask_layout else mask_shape
    is_moved = mask is not None and not mask.flags.c_contiguous
    if is_moved or doubts(given, resolved.fine_shape, resolved.pooled, resolved.layout):
        return None
    indices = None if index_type is None else np.broadcast_to(np.empty((), index_type), shape)
    resolved = plan_for(pooling, x, mask, indices)
    problem = resolved.problem
    if problem.dtype != dtype or str(problem.index_dtype) != str(index_type):
        return None
    return gpu_engine(number).shortcut(resolved, None if mask is None else mask.shape, mask_bytes)


def pooler_for(config: ModelConfig) -> Pooler:
    """On the first of the config's devices that this host has."""
    from poolq_worker.engine import DevicePooler, Tuning

    device = local_devices(config)[0]
    tuning = Tuning(config.num_threads or usable_cores(), streams_on(config.num_streams, device))
    return DevicePooler(_engine(device), tuning, request_memory(device, 1))


def _named(device: str | None) -> Device | None:
    return None if device is None or str(device).upper() == "AUTO" else parse_device(device)


def _device_of(x: Any, device: str | None) -> Device:
    own = Device("GPU", x.device.id)
    if device is not None and _named(device) not in (None, own, Device("GPU")):
        raise ParameterMismatch(f"the input lies on {own}, but device is {device}; move it first")
    return own


def _beside(x: Any, other: Any, cupy: Any) -> Any:
    """`other` on the GPU of `x`."""
    if other is None or (type(other) is cupy.ndarray and other.data.device_id == x.data.device_id):
        return other
    with x.device:
        return cupy.asarray(other)


def _check_out(out: Any, xp: ModuleType, shape: Shape, resolved: Plan) -> None:
    dtype = resolved.problem.out_dtype
    fits = isinstance(out, xp.ndarray) and (out.shape, out.dtype) == (shape, dtype)
    if out is not None and not (fits and getattr(out.flags, "writeable", True)):
        raise ParameterMismatch(
            f"out must be a writable {xp.__name__} array of shape {shape} and dtype {dtype}"
        )
