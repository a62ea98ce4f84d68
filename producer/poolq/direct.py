"""Pools in this process, with no queue."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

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
from poolq_shared.jobs.run_tile import PoolTile
from poolq_shared.limits import MAX_FILE_BYTES, MAX_TENSOR_BYTES
from poolq_shared.pooling.plan import Plan, plan_for
from poolq_shared.pooling.pooling import Pooling, require_pooling
from poolq_shared.pooling.readings import doubts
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
    pooling: Pooling,
    *,
    device: str | None = None,
    indices: Any = None,
    mask: Any = None,
    out: Any = None,
    num_threads: int = 0,
) -> Any:
    """Pools `x` here and now: NumPy in, NumPy out; CuPy in, CuPy out with no host copy.

    A memory map, or an array of h5py or Zarr, is read a tile at a time.
    `device` defaults to where `x` lies. `out` is an array to fill. `num_threads` caps the CPU
    threads, and 0 allows every core. With `save_index`, it returns `(output, indices)`.

    >>> pool(np.array([1, 5, 2, 4]), Pooling("max", 2))
    array([5, 4])
    """
    require_pooling(pooling)
    cupy = sys.modules.get("cupy")
    is_large = type(x) is not np.ndarray and is_stored(x) and x.nbytes > TILE_BYTES
    if cupy is not None and isinstance(x, cupy.ndarray):
        target, array_type = _device_of(x, device), cupy.ndarray
        inputs = Inputs(x, _beside(x, mask, cupy), _beside(x, indices, cupy))
    elif is_large:
        target, array_type = _named(device) or CPU, np.ndarray
        inputs = host_inputs((), mask, indices)._replace(x=x)
    else:
        target, array_type = _named(device) or CPU, np.ndarray
        inputs = host_inputs(x, mask, indices)
    resolved = plan_for(pooling, *inputs, MAX_FILE_BYTES if is_large else MAX_TENSOR_BYTES)
    if mask is not None or pooling.layout:
        shape = None if mask is None else inputs.mask.shape
        for doubt in doubts(shape, resolved.fine_shape, resolved.pooled, resolved.layout):
            warnings.warn(doubt, stacklevel=2)
    if out is not None:
        _check_out(out, array_type, resolved)
    threads = whole_number("num_threads", num_threads, 0)
    if not threads:
        threads = usable_cores() if target == CPU and inputs.x.nbytes > _ONE_THREAD_BYTES else 1
    if is_large:
        arrays = _pool_in_tiles(target, resolved, inputs, out, threads)
    else:
        arrays = _engine(target).pool(resolved, inputs, out, threads)
    return arrays if len(arrays) > 1 else arrays[0]


def _pool_in_tiles(
    device: Device, plan: Plan, inputs: Inputs, out: Any, threads: int
) -> Sequence[Any]:
    """Holds one tile of the input at a time."""
    from poolq_worker.engine import Tuning, pool_tile

    file, mask = source_of_array(inputs.x), inputs.mask
    mask = None if mask is None else np.array(mask, bool, copy=None, ndmin=len(plan.fine_shape))
    source = TileSource(
        file.shape,
        lambda box: file.read(box).astype(plan.problem.dtype, copy=False),
        mask,
        inputs.indices,
    )
    memory = min(request_memory(device, 1), _MOST_BYTES_OF_TILES)
    chunks = file.chunks if plan.pooling.color == "RAW" else None
    grid = choose_grid(plan, plan.output_shape, memory, None, chunks)
    is_direct = out is not None and not (
        isinstance(inputs.x, np.memmap) and np.may_share_memory(inputs.x, out)
    )
    assembly = MemoryAssembly(Step.plain(plan, file.shape, grid), out=out if is_direct else None)
    while tiles := assembly.pending():
        for tile in tiles:
            arrays, _ = pool_tile(_engine(device), Tuning(threads), [plan], tile, source, memory)
            assembly.put(tile, arrays)
    if out is not None and not is_direct:
        out[...], assembly.arrays[0] = assembly.arrays[0], out
    return tuple(assembly.arrays)


@cache
def _engine(device: Device) -> "Engine":
    from poolq_worker.engine import engine_for

    return engine_for(device)


def tile_pooler(config: ModelConfig) -> PoolTile:
    """Pools tiles in this process, on the first of the config's devices that this host has."""
    from poolq_worker.engine import Tuning, pool_tile

    device = local_devices(config)[0]
    tuning = Tuning(config.num_threads or usable_cores(), streams_on(config.num_streams, device))
    return partial(pool_tile, _engine(device), tuning, memory=request_memory(device, 1))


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


def _check_out(out: Any, array_type: type[Any], resolved: Plan) -> None:
    shape, dtype = resolved.output_shape, resolved.problem.out_dtype
    fits = isinstance(out, array_type) and (out.shape, out.dtype) == (shape, dtype)
    if not fits or not getattr(out.flags, "writeable", True):
        raise ParameterMismatch(
            f"out must be a writable {array_type.__module__} array of shape {shape} and "
            f"dtype {dtype}"
        )
