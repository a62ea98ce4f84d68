"""Lends PyTorch's OpenMP threads to the engine."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from poolq_shared.host.threads import Team, lent_team

_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# GNU's, LLVM's and Intel's OpenMP all have it.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
# After a fork, it would wait for the parent's threads.
_PROCESS = os.getpid()


@contextmanager
def on_pytorchs_threads() -> Iterator[None]:
    size = torch.get_num_threads()

    def run(call: Callable[[], None]) -> None:
        assert _parallel is not None
        _parallel(_Body(lambda _: call()), None, size, 0)

    token = lent_team.set(Team(size, run) if _parallel and os.getpid() == _PROCESS else None)
    try:
        yield
    finally:
        lent_team.reset(token)
