"""Many copies of a writable session at once, against `docker commit` and as many `docker run`."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from harness.machine import wait_until
from harness.monitoring import metric

from .. import contenders
from ..contenders import output_of
from ..driver import CELL, names

# About what installing a small package and editing the system leave behind: 200 files and 4 MB.
CHANGES = """
import os, pathlib
for number in range(200):
    os.makedirs(f"/opt/project/{number // 20}", exist_ok=True)
    pathlib.Path(f"/opt/project/{number // 20}/{number}").write_bytes(os.urandom(20_000))
pathlib.Path("/etc/issue").write_text("changed")
os.remove("/etc/issue.net")
"""
WRITABLE = {"writable": True, "allow_writable": True}
IN_COPY = f"assert open('/etc/issue').read() == 'changed' and len(open('/opt/project/9/199', 'rb').read())\n{CELL}"


def as_command(code):
    """What `docker run` is given too."""
    return {"op": "command", "argv": ["python3", "-c", code]}


def as_cell(code):
    """A copy then starts the kernel and loads the parent's variables too, which an image cannot hold."""
    return {"code": code}


def forks(ours, count, job_of, fill_pool=lambda: None):
    """Milliseconds from the fork to the last copy's first result. Each parent is new, and has never been saved."""
    parent, copies = names(1), names(count)
    ours.run(parent, 1, None, job_of(f"{CHANGES}\n{CELL}") | {"collect": []})
    fill_pool()
    started = time.perf_counter()
    ours.run(parent, 1, None, {"op": "fork", "into": copies}, silent=True)
    ours.run(copies, count, None, job_of(IN_COPY), in_flight=count, expect={"session_state": "restored"})
    elapsed = time.perf_counter() - started
    ours.run(parent + copies, count + 1, None, {"op": "close"}, silent=True, in_flight=4)
    fill_pool()  # Or the next contender would pay for the pool's refill.
    return elapsed * 1000


def commit_and_run(docker, count):
    """The same, to the last container's first output. Each then waits, so that no container's end is in that time."""
    parent = docker.start()
    cell, expected = contenders.question(IN_COPY)
    contenders.check(output_of(*docker.command, "exec", parent, "python3", "-c", f"{CHANGES}\n{cell}"), expected)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(name):
        program = ["python3", "-u", "-c", f"{cell}\nimport time; time.sleep(600)"]
        copy = subprocess.Popen([*docker.run_command, "--rm", "--name", name, image, *program], **pipes)
        return copy, copy.stdout.readline()

    containers = names(count)
    started = time.perf_counter()
    image = output_of(*docker.command, "commit", parent).strip()
    with ThreadPoolExecutor(count) as pool:
        copies = list(pool.map(run, containers))
    elapsed = time.perf_counter() - started
    output_of(*docker.command, "kill", *containers)
    for copy, _ in copies:
        copy.communicate()
    output_of(*docker.command, "rm", "--force", parent)
    output_of(*docker.command, "rmi", image)
    for _, output in copies:
        contenders.check(output, expected)
    return elapsed * 1000


def run(bench):
    count = bench.size(16, 16, 2)
    ours = bench.driver(**WRITABLE)
    pooled = bench.driver(pool_size=count, pool_growth=1, listen="127.0.0.1:0", **WRITABLE)
    docker = contenders.Docker(bench, ours.fleet)

    def fill_pool():
        wait_until(lambda: metric(pooled.fleet.processes[0], "sandfleet_pool_sandboxes") >= count, "a full pool", 120)
        bench.settle(5)

    turns = {
        f"{count} forks of a writable session, each to a command's result": lambda: forks(ours, count, as_command),
        f"{count} forks with variables, each to a cell's result": lambda: forks(ours, count, as_cell),
        f"{count} forks from the pool, each to a command's result": lambda: forks(pooled, count, as_command, fill_pool),
        f"docker commit and {count} docker run": lambda: commit_and_run(docker, count),
    }
    if os.geteuid() == 0:  # Bubblewrap's writable sandboxes take a worker that runs as root.
        on_bwrap = bench.driver("bwrap", **WRITABLE)
        turns[f"{count} forks on Bubblewrap, each to a command's result"] = lambda: forks(on_bwrap, count, as_command)
    samples = bench.interleave(turns, bench.size(5, 1, 1), warm_up=bench.size(True, False, False), settle_s=5)
    forked, _, from_pool, committed, *_ = bench.figures(samples, "ms")
    bench.target(f"{count} forks: speed against docker commit and docker run", committed / forked, "at least", 2)
    bench.target(f"{count} forks from the pool: speed against the same", committed / from_pool, "at least", 2)
