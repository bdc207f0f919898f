import os
import sys
import time
import types
from pathlib import Path
from unittest import mock

import psutil
import pytest

from fkat_core import Cgroup, RunFolder
from fkat_core.testing import FakeRun
from fkat_hardware._plugin import Hardware
from harness.jobs import wait_until

MB = 1_000_000
V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/memory.max": 800 * MB,
    "sys/fs/cgroup/job/memory.current": 300 * MB,
    "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {100 * MB}",
    "sys/fs/cgroup/job/cpu.max": "50000 100000",
    "sys/fs/cgroup/job/cpu.stat": "usage_usec 3000000",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",  # the host's path, as Docker shows it
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 800 * MB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 300 * MB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MB}",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/cpu,cpuacct/cpuacct.usage": 3 * 10**9,
}
UNLIMITED_V1 = V1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
}
UNLIMITED_V2 = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/cpu.max": "max 100000"}


def sample(tmp_path, tree=None):
    for name, content in (tree or {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    with FakeRun(tmp_path / "runs", {"hardware": None}, hardware={"root": tmp_path, "interval": "60ms"}) as run:
        wait_until(lambda: "hardware/cpu_percent" in run.summary()["metrics"])
    summary = run.summary()
    assert summary["plugin_errors"] == []
    assert abs(run.sink.metrics[-1].time - time.time()) < 300
    return {name.removeprefix("hardware/"): value for name, value in (summary["metrics"] | summary["tags"]).items()}


@pytest.mark.parametrize(("tree", "source"), [(V1, "cgroup v1"), (V2, "cgroup v2")])
def test_percentages_are_of_the_containers_limit(tmp_path, tree, source):
    found = sample(tmp_path, tree)
    assert (found["ram_limit_bytes"], found["ram_used_bytes"], found["ram_percent"]) == (800 * MB, 200 * MB, 25)
    assert (found["cpu_limit"], found["cpu_percent"]) == (0.5, 0)
    assert found["memory_source"] == found["cpu_source"] == source
    assert Cgroup(tmp_path).cpu() == (0.5, 3, source)


@pytest.mark.parametrize("tree", [UNLIMITED_V1, UNLIMITED_V2, None])
def test_without_a_limit_they_are_of_the_host(tmp_path, tree):
    found = sample(tmp_path, tree)
    assert (found["ram_limit_bytes"], found["memory_source"]) == (psutil.virtual_memory().total, "host")
    assert found["cpu_limit"] == len(os.sched_getaffinity(0))


UUIDS = ["GPU-aaaa-0", "GPU-bbbb-1", "GPU-cccc-2", "GPU-dddd-3"]


@pytest.fixture
def nvml(monkeypatch):
    """Four GPUs whose use is 10 % times their index, and which cannot tell their temperature."""

    def unsupported(*_):
        raise LookupError

    stub = types.SimpleNamespace(
        NVMLError=LookupError,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=range(4).__getitem__,
        nvmlDeviceGetHandleByUUID=unsupported,
        nvmlDeviceGetUUID=UUIDS.__getitem__,
        nvmlDeviceGetUtilizationRates=lambda handle: types.SimpleNamespace(gpu=10 * handle),
        nvmlDeviceGetMemoryInfo=lambda handle: types.SimpleNamespace(used=5, total=9),
        nvmlDeviceGetPowerUsage=lambda handle: 250_000,
        nvmlDeviceGetTemperature=unsupported,
    )
    monkeypatch.setitem(sys.modules, "pynvml", stub)


@pytest.mark.usefixtures("nvml")
@pytest.mark.parametrize(
    ("visible", "percent"),
    [("1", 10), ("3,2", 30), ("GPU-cccc-2", 20), ("GPU-bb", 10), ("", None), ("-1", None), ("7", None)],
)
def test_the_visible_gpu_is_the_one_sampled(tmp_path, monkeypatch, visible, percent):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = sample(tmp_path)
    assert (found.get("gpu_percent"), found.get("gpu_power_watts")) == (percent, percent and 250)


@pytest.mark.usefixtures("nvml")
def test_once_cuda_is_up_its_uuid_decides(tmp_path, monkeypatch):
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        memory_reserved=lambda index: 1,
        get_device_properties=lambda index: types.SimpleNamespace(uuid="dddd-3", total_memory=8),
        memory_stats=lambda index: {"allocated_bytes.all.current": 1, "allocated_bytes.all.peak": 2},
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # CUDA's first device need not be NVML's
    found = sample(tmp_path)
    assert [found[f"gpu_{name}"] for name in ("percent", "allocated_bytes", "peak_bytes", "total_bytes")] == [
        30,
        1,
        2,
        8,
    ]


@pytest.mark.gpu
def test_a_real_gpu(tmp_path):
    import torch

    held = torch.ones(10**6, device="cuda")
    found = sample(tmp_path)
    assert found["gpu_allocated_bytes"] >= held.nbytes
    assert found["gpu_temperature_celsius"] > 0


def test_each_rank_counts_its_own_workers_and_one_speaks_for_the_node(jobs):
    script = Path(__file__).with_name("jobs") / "with_workers.py"
    jobs.run_ranks(2, script, FKAT_PLUGINS="hardware,crash", FKAT_HARDWARE_SCHEDULE="every 2 steps")
    first, second = (
        max((metrics.values for metrics in process.metrics()), key=lambda values: values.get("hardware/workers", 0))
        for process in RunFolder(jobs.run_folder).ranks.values()
    )
    assert first["hardware/workers"] == second["hardware/workers"] == 2
    assert 0 < first["hardware/workers_pss_bytes"] < 2 * first["hardware/process_rss_bytes"]
    assert ("hardware/ram_percent" in first, "hardware/ram_percent" in second) == (True, False)


def test_validations_are_followed_by_a_sample_only_while_there_is_time(tmp_path):
    plugin = Hardware(Hardware.Options())
    with FakeRun(tmp_path, {"hardware": plugin}) as run:
        run.simulate(1)
        account = run.budget.account("hardware")
        with mock.patch.object(plugin._timer, "trigger") as trigger:
            account.spend(-3600)
            run.simulate(1, "validation")
            assert trigger.call_count == 1

            account.spend(3600)
            for _ in range(100):
                run.simulate(1, "validation")
            assert trigger.call_count == 1
