"""The status codes that every job ends in."""

from enum import IntEnum


class StatusCode(IntEnum):
    """How a job stands. The values are those of OpenVINO's Inference Engine.

    >>> StatusCode(-5)
    <StatusCode.NOT_FOUND: -5>
    """

    OK = 0
    GENERAL_ERROR = -1
    NOT_IMPLEMENTED = -2
    NETWORK_NOT_LOADED = -3
    PARAMETER_MISMATCH = -4
    NOT_FOUND = -5
    OUT_OF_BOUNDS = -6
    UNEXPECTED = -7
    REQUEST_BUSY = -8
    RESULT_NOT_READY = -9
    NOT_ALLOCATED = -10
    INFER_NOT_STARTED = -11
    NETWORK_NOT_READ = -12
    INFER_CANCELLED = -13
