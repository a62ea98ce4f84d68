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

    @classmethod
    def from_napi(cls, code: int) -> "StatusCode":
        """The status for an error code of MindSpore Lite. An unknown code is a ValueError.

        >>> StatusCode.from_napi(1000201)
        <StatusCode.REQUEST_BUSY: -8>
        """
        if code not in _NAPI:
            raise ValueError(f"{code!r} is none of MindSpore Lite's codes: {list(_NAPI)}")
        return _NAPI[code]


_NAPI = {
    0: StatusCode.OK,
    401: StatusCode.PARAMETER_MISMATCH,
    1000101: StatusCode.PARAMETER_MISMATCH,
    1000102: StatusCode.NOT_ALLOCATED,
    1000103: StatusCode.INFER_NOT_STARTED,
    1000104: StatusCode.NOT_IMPLEMENTED,
    1000105: StatusCode.RESULT_NOT_READY,
    1000201: StatusCode.REQUEST_BUSY,
    1000301: StatusCode.GENERAL_ERROR,
}
