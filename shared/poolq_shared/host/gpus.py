"""Lists this host's GPUs without starting CUDA in the calling process.

Run as a script, this file asks the driver and prints the list, so it imports nothing of poolq's.
"""

import ctypes
import json
import subprocess
import sys
import uuid
from functools import cache
from typing import NamedTuple

_DRIVER = "libcuda.so.1"


class Gpu(NamedTuple):
    number: int
    name: str
    uuid: str
    memory: int


@cache
def list_gpus() -> tuple[Gpu, ...]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves visible, numbered as CUDA numbers them."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return ()
    probe = subprocess.run([sys.executable, "-I", "-S", __file__], capture_output=True, check=False)
    return tuple(Gpu(*row) for row in json.loads(probe.stdout)) if probe.returncode == 0 else ()


def _ask_driver() -> list[Gpu]:
    driver = ctypes.CDLL(_DRIVER)
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    gpus = []
    for number in range(count.value):
        device, memory = ctypes.c_int(), ctypes.c_size_t()
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetUuid_v2(identity, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        label = f"{'MIG' if b' MIG ' in name.value else 'GPU'}-{uuid.UUID(bytes=identity.raw)}"
        gpus.append(Gpu(number, name.value.decode(errors="replace"), label, memory.value))
    return gpus


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
