"""What the machine and its processes use."""

import os
import platform
import re
import time
from pathlib import Path

from harness.machine import SUDO, run
from harness.servers.kafka import jars


def cpu_seconds(pid):
    """Of all the process's threads, without its children."""
    return time.clock_gettime((~pid << 3) | 2)  # clock_getcpuclockid(), which Python lacks.


def pss_mb(pids):
    rollups = run(*SUDO, "cat", *(f"/proc/{pid}/smaps_rollup" for pid in pids))
    return sum(map(int, re.findall(r"^Pss:\s+(\d+)", rollups, re.MULTILINE))) / 1024


def memory_mb():
    """What the machine has in use, not counting caches that it could drop, and what it has in all."""
    sizes = {name: int(kb) / 1024 for name, kb in re.findall(r"(\w+):\s+(\d+)", Path("/proc/meminfo").read_text())}
    return sizes["MemTotal"] - sizes["MemAvailable"], sizes["MemTotal"]


def family(pid):
    """The process and its descendants."""
    children = [word for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split()]
    return [pid, *(member for child in children for member in family(int(child)))]


def busy_share():
    """How much of all the cores is in use, over a tenth of a second."""

    def ticks():
        fields = list(map(int, Path("/proc/stat").read_text().split()[1:9]))
        return sum(fields), fields[3] + fields[4]

    total, idle = ticks()
    time.sleep(0.1)
    later_total, later_idle = ticks()
    return 1 - (later_idle - idle) / max(later_total - total, 1)


def describe(services):
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    with_version = {
        "Kafka": next(jars().glob("kafka-clients-*.jar")).stem,
        "librdkafka": run("pkg-config", "--modversion", "rdkafka"),
        "Redis": run("redis-server", "--version"),
        "Docker": services.docker.cli("version", "--format", "{{.Server.Version}}"),
        "Bubblewrap": run("bwrap", "--version"),
        "Python": (services.images["standard"].root / "usr/bin/python3").readlink().name,
    }
    return {
        "cores": len(os.sched_getaffinity(0)),
        "processor": model[1] if model else platform.machine(),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "system": f"{platform.freedesktop_os_release()['PRETTY_NAME']}, Linux {platform.release().split('-')[0]}",
        "cgroups": 2 if Path("/sys/fs/cgroup/cgroup.controllers").exists() else 1,
        "versions": {name: re.search(r"\d+(\.\d+)+", text)[0] for name, text in with_version.items()},
    }


def name(pid):
    return Path(f"/proc/{pid}/comm").read_text().strip()


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
