import pytest

import poolq
from poolq_shared.config.devices import CPU, Device
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.placement import streams_on
from poolq_shared.errors import ParameterMismatch
from poolq_shared.status import StatusCode


@pytest.mark.parametrize(
    ("device", "devices", "limit"),
    [
        ("auto", [], 0),
        ("cuda:1", ["GPU.1"], 0),
        ("hetero:gpu.1, cpu", ["GPU.1", "CPU"], 0),
        ("MULTI:GPU(4),CPU(2)", ["GPU", "CPU"], 6),
    ],
)
def test_devices_are_listed_in_order(device, devices, limit):
    config = ModelConfig(device=device)
    assert (config.devices, config.max_async_requests) == (devices, limit)
    assert ModelConfig(device=device, max_async_requests=3).max_async_requests == 3


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        *(({"device": name}, poolq.Unsupported) for name in ("FPGA", "npu", "HETERO:NNRT,CPU")),
        *(({"device": name}, poolq.NotFound) for name in ("TPU", "", "GPU.-1", "MULTI:GPU,XPU")),
        *(
            ({"device": name}, ParameterMismatch)
            for name in (1, "MULTI:", "MULTI:CPU,CPU", "HETERO:GPU(2)")
        ),
        *(
            ({"num_streams": junk}, ParameterMismatch)
            for junk in (-1, "-1", "two", "CPU:", "1,,2", 1.5)
        ),
        ({"max_async_requests": -1}, ParameterMismatch),
        ({"priority": "urgent"}, ParameterMismatch),
        ({"time_limit": 0}, ParameterMismatch),
        ({"queue_timeout": 1e12}, poolq.OutOfBounds),
    ],
)
def test_a_bad_setting_has_its_status(settings, error):
    with pytest.raises(error):
        ModelConfig(**settings)


@pytest.mark.parametrize(
    ("nstreams", "cpu", "gpu"),
    [
        ("", 0, 0),
        ("3", 3, 3),
        ("CPU:2,GPU:4", 2, 4),
        ("2,gpu:4", 2, 4),
        ("GPU:4,2", 2, 2),
        ("GPU.1:5,GPU:4", 0, 4),
        ("GPU:4,GPU.1:5", 0, 5),
    ],
)
def test_a_bare_number_of_streams_sets_every_device_and_a_later_entry_wins(nstreams, cpu, gpu):
    setting = ModelConfig.user("AUTO", nstreams=nstreams).num_streams
    assert (streams_on(setting, CPU), streams_on(setting, Device("GPU", 1))) == (cpu, gpu)


def test_an_fpga_architecture_must_exist_and_then_is_unsupported(tmp_path):
    with pytest.raises(poolq.NotFound, match="a10"):
        ModelConfig.user("HETERO:FPGA,CPU", arch=str(tmp_path / "a10.arch"))
    (tmp_path / "a10.arch").touch()
    with pytest.raises(poolq.Unsupported):
        ModelConfig.user("HETERO:FPGA,CPU", arch=str(tmp_path / "a10.arch"))


def test_legacy_strings_read_back():
    config = ModelConfig(
        device="MULTI:GPU,CPU",
        max_async_requests=3,
        num_streams="CPU:2,GPU:4",
        num_threads=5,
        priority="low",
        performance="latency",
        precision="preferred_fp16",
        queue_timeout=1.5,
        time_limit=9,
    )
    strings = config.legacy_config()
    assert all(isinstance(value, str) for value in strings.values())
    assert ModelConfig.from_dict({"compiledModelConfig": strings}) == config


def test_from_dict_reads_openvinos_names_and_refuses_others():
    compiled = {
        "CPU_THROUGHPUT_STREAMS": "2",
        "GPU_THROUGHPUT_STREAMS": "4",
        "CPU_THREADS_NUM": "8",
    }
    given = {"deviceName": "CPU", "maxAsyncRequests": 2, "compiledModelConfig": compiled}
    assert ModelConfig.from_dict(given) == ModelConfig.user("CPU", 2, "CPU:2,GPU:4", 8)
    with pytest.raises(ParameterMismatch, match="did you mean 'priority'"):
        ModelConfig.from_dict({"priorty": "high"})
    with pytest.raises(ParameterMismatch, match="given twice"):
        ModelConfig.from_dict({"device": "CPU", "deviceName": "GPU"})


def test_napi_codes():
    codes = [401, 1000101, 1000102, 1000103, 1000104, 1000105, 1000201, 1000301]
    assert [StatusCode.from_napi(code) for code in codes] == [-4, -4, -10, -11, -2, -9, -8, -1]
    with pytest.raises(ValueError, match="7 is none"):
        StatusCode.from_napi(7)


def test_an_error_prints_its_status_and_is_cut_to_4096_bytes():
    assert str(poolq.NotFound("no job")) == "[ NOT_FOUND ] no job"
    assert poolq.GeneralError("€" * 5000).message == "€" * 1365
