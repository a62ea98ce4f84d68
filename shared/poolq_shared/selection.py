"""Chooses the device that a worker is pinned to."""

from collections.abc import Sequence
from importlib.util import find_spec

from poolq_shared.devices import CPU, CUPY_FIX, Device, parse_device
from poolq_shared.errors import NetworkNotLoaded, NotFound, OutOfBounds
from poolq_shared.gpus import Gpu, list_gpus


def has_cupy() -> bool:
    return find_spec("cupy") is not None


def usable_devices() -> list[Device]:
    """The CPU, and each GPU that a worker could use."""
    return [CPU, *(Device("GPU", gpu.number) for gpu in (list_gpus() if has_cupy() else ()))]


def choose_device(name: str) -> Device:
    """The one device of this host that `name` means, if a worker can use it."""
    device = parse_device(name)
    if device == CPU:
        return CPU
    gpu = choose_gpu(list_gpus(), device.number)
    if not has_cupy():
        raise NetworkNotLoaded(f"a GPU worker needs CuPy; {CUPY_FIX}")
    return Device("GPU", gpu.number)


def choose_gpu(gpus: Sequence[Gpu], number: int | None) -> Gpu:
    if not gpus:
        raise NotFound(
            "no GPU is visible; check the NVIDIA driver with nvidia-smi, and "
            "CUDA_VISIBLE_DEVICES, or use the device CPU"
        )
    if (number or 0) >= len(gpus):
        raise OutOfBounds(f"there is no GPU.{number}; choose among {_listing(gpus)}")
    return gpus[number or 0]


def _listing(gpus: Sequence[Gpu]) -> str:
    return ", ".join(f"GPU.{gpu.number} ({gpu.name}, {gpu.uuid})" for gpu in gpus)
