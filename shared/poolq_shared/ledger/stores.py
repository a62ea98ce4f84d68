"""Tensors in Redis: raw bytes, in the fields of a hash called a store."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from poolq_shared.dtypes import DTYPES, Array
from poolq_shared.errors import NetworkNotRead, NotAllocated, PoolqError
from poolq_shared.ledger.server import Command, Server
from poolq_shared.messages import Tensor

# Just under a size class of Redis's allocator, which a full megabyte and its header would pass.
CHUNK = 2**20 - 64
# What one round trip carries. It bounds the buffers on both sides.
_TRIP = 4 * CHUNK

Chunk = bytes | memoryview
Field = tuple[str, Chunk]


def to_fields(job: int, arrays: Iterable[Array]) -> list[Field]:
    """A job's arrays as fields. One within a chunk is copied; a larger one is only viewed."""
    chunks: list[Chunk] = []
    for array in arrays:
        if array.nbytes <= CHUNK:
            chunks.append(array.tobytes())
        else:
            view = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            chunks += [view[start : start + CHUNK] for start in range(0, len(view), CHUNK)]
    return [(f"{job}:{number}", chunk) for number, chunk in enumerate(chunks)]


def writes(store: str, fields: Sequence[Field]) -> Iterator[Command]:
    """The commands that write `fields`, one for each round trip."""
    command: list[Chunk | str] = ["HSET", store]
    size = 0
    for name, chunk in fields:
        if size + len(chunk) > _TRIP and size:
            yield command
            command, size = ["HSET", store], 0
        command += name, chunk
        size += len(chunk)
    if fields:
        yield command


def read_jobs(
    server: Server, store: str, jobs: Sequence[tuple[int, Sequence[Tensor]]]
) -> list[list[Array] | PoolqError]:
    """The arrays of each job, or the reason why they cannot be had."""
    sizes = [[_size(tensor) for tensor in tensors] for _, tensors in jobs]
    if all(size <= CHUNK for job in sizes for size in job):
        return _read_small(server, store, jobs, sizes)
    found: list[list[Array] | PoolqError] = []
    for job, tensors in jobs:
        try:
            found.append(_read_large(server, store, job, tensors))
        except PoolqError as error:
            if not isinstance(error, NotAllocated | NetworkNotRead):
                raise
            found.append(error)
    return found


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize


def _read_small(
    server: Server,
    store: str,
    jobs: Sequence[tuple[int, Sequence[Tensor]]],
    sizes: list[list[int]],
) -> list[list[Array] | PoolqError]:
    names = [f"{job}:{number}" for job, tensors in jobs for number in range(len(tensors))]
    chunks = iter(server.call("HMGET", store, *names) if names else ())
    found: list[list[Array] | PoolqError] = []
    for (_, tensors), job_sizes in zip(jobs, sizes, strict=True):
        arrays: list[Array] = []
        fault = None
        for tensor, size, chunk in zip(tensors, job_sizes, chunks, strict=False):
            if chunk is not None and len(chunk) == size:
                array: Array = np.ndarray(tensor.shape, DTYPES[tensor.dtype], bytearray(chunk))
                arrays.append(_restored(tensor, array))
            else:
                fault = _fault(chunk is None, tensor)
        found.append(fault or arrays)
    return found


def _read_large(server: Server, store: str, job: int, tensors: Sequence[Tensor]) -> list[Array]:
    arrays, first = [], 0
    for tensor in tensors:
        size = _size(tensor)
        count = max(1, -(-size // CHUNK))
        # The last chunk vouches for the size before that much is allocated.
        lookups = [("HEXISTS", store, f"{job}:0"), ("HSTRLEN", store, f"{job}:{first + count - 1}")]
        exists, last = server.persist(lambda: server.exchange(lookups))  # noqa: B023
        if not exists or last != size - (count - 1) * CHUNK:
            raise _fault(not exists, tensor)
        try:
            array = np.empty(tensor.shape, DTYPES[tensor.dtype])
        except MemoryError as error:
            raise NotAllocated(f"out of memory: {error}") from error
        view = array.reshape(-1).view(np.uint8).data
        for number in range(count):
            chunk = server.call("HGET", store, f"{job}:{first + number}")
            part = view[number * CHUNK : (number + 1) * CHUNK]
            if chunk is None or len(chunk) != len(part):
                raise _fault(chunk is None, tensor)
            part[:] = chunk
        arrays.append(_restored(tensor, array))
        first += count
    return arrays


def _restored(tensor: Tensor, array: Array) -> Array:
    return array.astype(np.float32) if tensor.halved else array


def _fault(missing: bool, tensor: Tensor) -> PoolqError:
    if missing:
        return NotAllocated(
            "the tensor is gone from Redis: another handle collected it, or it expired or was "
            "evicted; submit the job again"
        )
    return NetworkNotRead(
        f"the bytes in Redis do not match the stated shape {tensor.shape} and dtype {tensor.dtype}"
    )
