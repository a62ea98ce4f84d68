"""OpenVINO on one CPU thread, computing in float32, with no copy of inputs or outputs."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cases import Case, Contender

# Its model converter sends telemetry when imported. The runtime works without either.
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None

import openvino as ov  # noqa: E402
from openvino import opset13 as ops  # noqa: E402

NAME = "OpenVINO"
VERSION = ov.__version__.split("-")[0]

_CORE = ov.Core()
_SETTINGS = {
    "INFERENCE_NUM_THREADS": 1,
    "INFERENCE_PRECISION_HINT": "f32",
    "PERFORMANCE_HINT": "LATENCY",
    "ENABLE_CPU_PINNING": False,  # Pinning would outlast its turn, and bind the others too.
}


def contenders(case: Case, x: Any) -> Iterator[Contender]:
    """It is given a channels-first copy, made off the clock."""
    # It takes seconds to find indices, which the other peers do in milliseconds.
    if x.dtype.kind != "f" or case.with_indices or not case.is_plain:
        return
    x = np.ascontiguousarray(case.channels_first(x))
    for way in (_pool, _reduce) if case.is_global else (_pool,):
        source = ops.parameter(x.shape, x.dtype)
        outputs = way(case, source).outputs()[:1]
        model = _CORE.compile_model(ov.Model(outputs, [source]), "CPU", _SETTINGS)
        run = partial(model.create_infer_request().infer, x, share_inputs=True, share_outputs=True)
        yield Contender(NAME, run, lambda run=run: run().to_tuple())


def _pool(case: Case, source: Any) -> Any:
    kernel, stride, pad, ones = ([n] * case.rank for n in (case.kernel, case.stride, case.pad, 1))
    if case.mode == "max":
        return ops.max_pool(source, stride, ones, pad, pad, kernel)
    return ops.avg_pool(source, stride, pad, pad, kernel, exclude_pad=case.mode == "average")


def _reduce(case: Case, source: Any) -> Any:
    reduce = ops.reduce_max if case.mode == "max" else ops.reduce_mean
    return reduce(source, np.arange(2, 2 + case.rank), keep_dims=True)
