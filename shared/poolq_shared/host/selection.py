"""Chooses the device that a worker is pinned to."""

import re
from collections.abc import Sequence
from importlib.util import find_spec

from poolq_shared.config.devices import CPU, CUPY_FIX, Device, parse_device
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import NetworkNotLoaded, NotFound, OutOfBounds, ParameterMismatch
from poolq_shared.host.gpus import Gpu, list_gpus


def has_cupy() -> bool:
    return find_spec("cupy") is not None


def usable_devices() -> list[Device]:
    """The CPU, and each GPU that a worker could use."""
    return [CPU, *(Device("GPU", gpu.number) for gpu in (list_gpus() if has_cupy() else ()))]


def local_devices(config: ModelConfig) -> list[Device]:
    """This host's devices that the config allows, in its order. With none, it raises the reason."""
    if config.devices == ["CPU"]:  # Spares asking the driver.
        return [CPU]
    usable = usable_devices()
    named = [d for name in config.devices for d in usable if name in (str(d), d.kind)]
    if config.devices and not named:
        choose_device(config.devices[0])
    return list(dict.fromkeys(named or usable))


def choose_device(name: str, match: Sequence[str] = ()) -> Device:
    """The one device of this host that `name` and `match` mean, if a worker can use it."""
    device = parse_device(("GPU" if match else "CPU") if name == "" else name)
    if device == CPU:
        if match:
            raise ParameterMismatch("--match chooses among GPUs; leave out -d CPU")
        return CPU
    gpu = choose_gpu(list_gpus(), device.number, match)
    if not has_cupy():
        raise NetworkNotLoaded(f"a GPU worker needs CuPy; {CUPY_FIX}")
    return Device("GPU", gpu.number)


def choose_gpu(gpus: Sequence[Gpu], number: int | None, match: Sequence[str] = ()) -> Gpu:
    """The GPU with this number whose name or UUID holds every text of `match`, in any case.

    With neither, it is the first.
    """
    if not gpus:
        raise NotFound(
            "no GPU is visible; check the NVIDIA driver with nvidia-smi, and "
            "CUDA_VISIBLE_DEVICES, or use the device CPU"
        )
    if (number or 0) >= len(gpus):
        raise OutOfBounds(f"there is no GPU.{number}; choose among {_listing(gpus)}")
    found = [
        gpu
        for gpu in (gpus if number is None else [gpus[number]])
        if all(_bare(text) in f"{gpu.name}\n{gpu.uuid}".lower() for text in match)
    ]
    if not found:
        raise NotFound(f"no GPU matches {' and '.join(match)}; choose among {_listing(gpus)}")
    if match and len(found) > 1:
        raise ParameterMismatch(
            f"several GPUs match {' and '.join(match)}; choose among {_listing(found)}"
        )
    return found[0]


def _listing(gpus: Sequence[Gpu]) -> str:
    return ", ".join(f"GPU.{gpu.number} ({gpu.name}, {gpu.uuid})" for gpu in gpus)


def _bare(text: str) -> str:
    """A UUID without its label, which is GPU or MIG by who prints it."""
    return re.sub(r"^(gpu|mig)-(?=[0-9a-f]{8})", "", text.lower())
