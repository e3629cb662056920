import tempfile
from types import SimpleNamespace

import psutil
import pytest

from quantizer import BudgetError
from quantizer.resources import memory_usage, tensor_cache
from quantizer.resources.memory_usage import MemoryUsage


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def test_smallest_cgroup_limit_applies_without_file_cache(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "0::/pod/job\n"})
    for directory, limit in (("pod/job", "max"), ("pod", 5000), ("", 9000)):
        group = {"memory.max": limit, "memory.current": 3000, "memory.stat": "anon 2500\ninactive_file 500\n"}
        write_files(tmp_path / "sys/fs/cgroup" / directory, group)
    assert memory_usage.get_available_host_bytes(tmp_path) == 2500


def test_cgroup_v1_limit(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n"})
    group = {"memory.limit_in_bytes": 4000, "memory.usage_in_bytes": 1000, "memory.stat": "total_inactive_file 100\n"}
    write_files(tmp_path / "sys/fs/cgroup/memory", group)
    assert memory_usage.get_available_host_bytes(tmp_path) == 3100


def test_directory_in_ram_is_skipped_or_rejected(tmp_path, monkeypatch):
    ram, disk = tmp_path.resolve() / "ram", tmp_path.resolve() / "ram/disk"
    disk.mkdir(parents=True)
    mounts = [SimpleNamespace(mountpoint=str(p), fstype=t) for p, t in (("/", "ext4"), (ram, "tmpfs"), (disk, "xfs"))]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(ram))
    assert not tensor_cache.find_spill_directory(None).is_relative_to(ram)
    assert tensor_cache.find_spill_directory(disk) == disk
    with pytest.raises(BudgetError, match="held in RAM"):
        tensor_cache.find_spill_directory(ram)


@pytest.mark.parametrize(("later_mark", "peak"), [(900, 50), (1000, 900)], ids=["an old mark", "a new mark"])
def test_peak_uses_high_water_mark_only_if_raised(monkeypatch, later_mark, peak):
    machine = SimpleNamespace(resident=100, mark=900)
    monkeypatch.setattr(MemoryUsage, "_get_used_bytes", lambda self: machine.resident)
    monkeypatch.setattr(MemoryUsage, "_get_high_water_mark", lambda self: machine.mark)
    usage = MemoryUsage()
    usage.close()
    machine.resident = 150
    assert usage.measure_usage() == 50
    machine.resident, machine.mark = 120, later_mark
    assert usage.measure_peak() == peak


def test_cgroup_memory_high_limit(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "0::/job\n"})
    group = {"memory.max": "max", "memory.high": 4000, "memory.current": 1000, "memory.stat": "inactive_file 0\n"}
    write_files(tmp_path / "sys/fs/cgroup/job", group)
    assert memory_usage.get_available_host_bytes(tmp_path) == 3000
