import pytest

import poolq
from poolq_shared.host.cores import cpu_quota, parse_cores, prefer_cores, slots_and_threads
from poolq_shared.host.gpus import Gpu
from poolq_shared.host.memory import host_memory
from poolq_shared.host.selection import choose_gpu

GPUS = [
    Gpu(0, "NVIDIA A100", "GPU-aa11", 2**35),
    Gpu(1, "NVIDIA H100 PCIe", "GPU-bb22", 2**36),
    Gpu(2, "NVIDIA H100 NVL", "GPU-cc33", 2**36),
]


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("number", "match", "chosen"),
    [
        (None, [], 0),
        (2, [], 2),
        (None, ["a100"], 0),
        (None, ["h100", "NVL"], 2),
        (None, ["GPU-bb"], 1),
        (1, ["H100"], 1),
    ],
)
def test_a_gpu_is_chosen_by_number_name_or_uuid(number, match, chosen):
    assert choose_gpu(GPUS, number, match).number == chosen


@pytest.mark.parametrize(
    ("number", "match", "error", "listed"),
    [
        (3, [], poolq.OutOfBounds, [0, 1, 2]),
        (None, ["V100"], poolq.NotFound, [0, 1, 2]),
        (0, ["H100"], poolq.NotFound, [0, 1, 2]),
        (None, ["H100"], poolq.ParameterMismatch, [1, 2]),
    ],
)
def test_a_failed_choice_lists_the_candidates(number, match, error, listed):
    with pytest.raises(error) as raised:
        choose_gpu(GPUS, number, match)
    assert [g.number for g in GPUS if f"GPU.{g.number} ({g.name}" in raised.value.message] == listed


def test_big_or_little_cores_come_first(tmp_path):
    capacities = enumerate([400, 1024, 400, 1024, 800])
    write_files(tmp_path, {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": c for n, c in capacities})
    assert prefer_cores(range(5), "big", 0, tmp_path) == {1, 3}
    assert prefer_cores(range(5), "big", 3, tmp_path) == {1, 3, 4}
    assert prefer_cores(range(1, 5), "little", 0, tmp_path) == {2}


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "250000 100000"}, 2),
        ({"a/cpu.max": "50000 100000", "a/b/cpu.max": "800000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_the_tightest_container_quota_counts(tmp_path, files, quota):
    write_files(tmp_path, {"proc/self/cgroup": "3:cpu,cpuacct:/a\n0::/a/b"})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quota(tmp_path) == quota


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
def test_automatic_slots_and_threads_never_oversubscribe(kind):
    for cores in range(1, 200):
        for given in [(0, 0), (1, 0), (cores, 0), (0, 1), (0, cores), (0, (cores + 1) // 2)]:
            slots, threads = slots_and_threads(kind, cores, *given)
            assert 1 <= slots * threads <= cores
    assert slots_and_threads(kind, 64, 0, 0) == {"CPU": (16, 4), "GPU": (2, 32)}[kind]


def test_core_lists():
    assert parse_cores("0-2, 5", range(8)) == {0, 1, 2, 5}
    with pytest.raises(poolq.OutOfBounds, match=r"core 4 .* 0,1,2,3"):
        parse_cores("2-9", range(4))
    with pytest.raises(poolq.ParameterMismatch):
        parse_cores("3-1", range(4))


def test_a_cgroups_memory_high_counts_as_its_limit(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.high": "300000000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == 300_000_000


@pytest.mark.parametrize("label", ["GPU", "MIG"])
def test_a_mig_device_is_matched_by_the_uuid_that_nvidia_smi_prints(label):
    gpus = [Gpu(n, "NVIDIA H100 MIG 1g.10gb", f"{label}-{n}c0ffee0-1111", 10) for n in range(2)]
    assert choose_gpu(gpus, None, ["MIG-1c0ffee0-1111"]).number == 1
