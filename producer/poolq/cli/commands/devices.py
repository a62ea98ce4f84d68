"""`poolq devices`."""

import json
import platform
import re
from contextlib import suppress
from pathlib import Path

import click

from poolq.cli import options
from poolq.cli.display.terminal import human_bytes, say, table
from poolq_shared.config.devices import CUPY_FIX
from poolq_shared.host.cores import usable_cores
from poolq_shared.host.gpus import list_gpus
from poolq_shared.host.selection import has_cupy


@click.command()
@options.json_option
def devices(as_json: bool) -> None:
    """List this host's devices, by the names that `poolq worker -d` takes."""
    name, cores, gpus, usable = _cpu_name(), usable_cores(), list_gpus(), has_cupy()
    if as_json:
        cpu = {"device": "CPU", "name": name, "cores": cores, "usable": True}
        rest = ({"device": f"GPU.{gpu.number}", **gpu._asdict(), "usable": usable} for gpu in gpus)
        print(json.dumps([cpu, *rest]))
        return
    rows = [(f"GPU.{gpu.number}", gpu.name, human_bytes(gpu.memory), gpu.uuid) for gpu in gpus]
    print(table(("Device", "Name", "Size", "UUID"), [("CPU", name, f"{cores} cores", ""), *rows]))
    if gpus and not usable:
        say(f"The GPUs need CuPy; {CUPY_FIX}")


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()
