"""Device names."""

import re
from typing import NamedTuple

from poolq_shared.errors import NotFound, Unsupported, invalid

CUPY_FIX = 'install poolq with its cuda12 or cuda13 extra, as in: pip install ".[cuda13]"'

_NAME = re.compile(r"CPU|(?:GPU|CUDA)(?:[.:]([0-9]{1,4}))?")
_OTHER_KINDS = re.compile(r"(FPGA|NPU|NNRT)(?:\.[0-9]+)?")


class Device(NamedTuple):
    """The CPU, any GPU, or the GPU with one number."""

    kind: str
    number: int | None = None

    def __str__(self) -> str:
        return self.kind if self.number is None else f"{self.kind}.{self.number}"


CPU = Device("CPU")


def parse_device(text: object) -> Device:
    """Reads `CPU`, `GPU`, `GPU.1` or `cuda:1`, in any letter case."""
    if not isinstance(text, str):
        raise invalid("device", text, "a name such as CPU, GPU or GPU.1")
    name = text.strip().upper()
    if match := _NAME.fullmatch(name):
        return CPU if name == "CPU" else Device("GPU", int(match[1]) if match[1] else None)
    if match := _OTHER_KINDS.fullmatch(name):
        raise Unsupported(f"poolq has no {match[1]} back end; use CPU or GPU")
    raise NotFound(f"there is no device called {text!r:.80}; use CPU, GPU or GPU.<number>")
