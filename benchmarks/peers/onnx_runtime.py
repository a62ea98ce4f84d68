"""ONNX Runtime on one CPU thread."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from benchmarks.cases import Case, Contender

NAME = "ONNX Runtime"
VERSION = ort.__version__

ort.disable_telemetry_events()


def contenders(case: Case, x: Any) -> Iterator[Contender]:
    """It has only channels-first pooling, so it is given such a copy, made off the clock."""
    if x.dtype.kind != "f" or not case.is_plain:
        return
    x = np.ascontiguousarray(case.channels_first(x))
    levels = ort.GraphOptimizationLevel
    for level in (levels.ORT_ENABLE_BASIC, levels.ORT_ENABLE_ALL):
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = level
        session = ort.InferenceSession(_model(case, x), options, ["CPUExecutionProvider"])

        def run(session: Any = session) -> Any:
            return session.run(None, {"x": x})

        def result(run: Any = run) -> Any:
            y, *indices = run()
            # Its indices count within the whole input.
            return (y, indices[0] % x[0, 0].size) if indices else y

        yield Contender(NAME, run, result)


def _model(case: Case, x: Any) -> bytes:
    operator = "MaxPool" if case.mode == "max" else "AveragePool"
    settings: dict[str, Any] = {
        "kernel_shape": [case.kernel] * case.rank,
        "strides": [case.stride] * case.rank,
        "pads": [case.pad] * 2 * case.rank,
    }
    if case.mode == "average_inclusive":
        settings["count_include_pad"] = 1
    if case.is_global:
        operator, settings = f"Global{operator}", {}
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    outputs = {"y": element} | ({"indices": TensorProto.INT64} if case.with_indices else {})
    graph = helper.make_graph(
        [helper.make_node(operator, ["x"], list(outputs), **settings)],
        "pool",
        [helper.make_tensor_value_info("x", element, x.shape)],
        [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()
