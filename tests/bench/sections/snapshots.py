"""Snapshots on gVisor: a live fork, and a start from a template."""

import json
import subprocess
import time

from harness.client import unique
from harness.gvisor import runsc

from .. import contenders
from ..driver import CELL, names

IMPORTS = "import pandas"
# The generator shows that a copy came from the snapshot, since no ordinary checkpoint can hold it.
PARENT = f"{IMPORTS}\nframe = pandas.DataFrame({{'x': range(1000)}})\nzeroes = (0 for _ in range(9))"
IN_COPY = f"next(zeroes)\n{CELL}"


def runsc_run(bench, fleet):
    """Milliseconds until a new sandbox with no limits has printed its answer. Its removal is not counted."""
    bundle = fleet.directory / "bundle"
    bundle.mkdir(exist_ok=True)
    cell, expected = contenders.question()
    process = {"args": ["python3", "-u", "-c", f"{IMPORTS}\n{cell}"], "cwd": "/", "user": {"uid": 0, "gid": 0}}
    process["env"] = ["PATH=/usr/bin", "OPENBLAS_NUM_THREADS=1"]
    root = {"path": str(bench.image.root), "readonly": True}
    (bundle / "config.json").write_text(json.dumps({"ociVersion": "1.0.2", "root": root, "process": process}))
    flags = ["--root=state", "--platform=systrap", "--network=none", "--ignore-cgroups", "--overlay2=none"]
    started = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([runsc(), *flags, "run", unique("c")], cwd=bundle, text=True, **pipes) as sandbox:
        output = sandbox.stdout.readline()
        elapsed = time.perf_counter() - started
    contenders.check(output, expected)
    return elapsed * 1000


def run(bench):
    ours = bench.driver("gvisor", preload="pandas")
    [parent] = ours.open(1, PARENT)
    docker = contenders.Docker(bench, bench.fleet(workers=0))

    def close(sessions):
        ours.run(sessions, len(sessions), code=None, job={"op": "close"}, silent=True)

    def fork(with_first_job):
        copy = names(1)
        [forking] = ours.run([parent], 1, code=None, job={"op": "fork", "into": copy}, silent=True).ms
        [first_job] = ours.run(copy, 1, IN_COPY, expect={"session_state": "restored"}).ms
        close(copy)
        return forking + first_job if with_first_job else forking

    def start():
        session = names(1)
        ms = ours.run(session, 1, f"{IMPORTS}\n{CELL}", expect={"session_state": "new"}).ms
        close(session)
        return ms

    turns = {
        "Live fork with pandas, to its answer": lambda: fork(False),
        "Live fork with pandas, to the copy's first result": lambda: fork(True),
        "docker run --rm, a bare Python": lambda: contenders.measure(docker.run, 1).ms,
        "First job with pandas on gVisor, from a template": start,
        "runsc run, importing pandas": lambda: runsc_run(bench, ours.fleet),
    }
    samples = bench.interleave(turns, bench.size(15, 5, 1), settle_s=3)
    forked, _, docker_run, preloaded, cold = bench.figures(samples, "ms")
    bench.target("Live fork with pandas, to its answer: speed against docker run --rm", docker_run / forked, "over", 1)
    bench.target("Preloaded start on gVisor: speed against runsc run", cold / preloaded, "at least", 3)
