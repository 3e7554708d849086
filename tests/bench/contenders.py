"""What the contenders share, and those that start a process for each cell. All use sandfleet's image."""

import itertools
import re
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from harness.machine import cached, program, run, say

from .driver import CELL, Outcome

_numbers = itertools.count(1)


def question(code=CELL):
    """A cell that no contender has seen, and its output."""
    n = next(_numbers)
    return code.replace("{n}", str(n)), f"{n + 1}\n"


def check(output, expected):
    if output != expected:
        raise RuntimeError(f"wrong answer: {output!r:.2000} instead of {expected!r}")


def measure(execute, count, in_flight=1, code=CELL):
    """execute(code, number) returns the code's output."""

    def one(number):
        cell, expected = question(code)
        started = time.perf_counter()
        output = execute(cell, number)
        elapsed = time.perf_counter() - started
        check(output, expected)
        return elapsed * 1000

    started = time.perf_counter()
    with ThreadPoolExecutor(in_flight) as pool:
        latencies = list(pool.map(one, range(count)))
    return Outcome(time.perf_counter() - started, latencies)


def output_of(*argv, env=None):
    """Not run(timeout=...), which would add its polling to the time."""
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, env=env) as process:
        if not select.select([process.stdout], [], [], 120)[0]:
            process.kill()
        return process.stdout.read()


class Docker:
    """Containers with no network, log or limits, which is the fastest. The fleet removes them with its own."""

    def __init__(self, bench, fleet):
        self.command = [program("docker", "docker-cli"), "--host", fleet.docker.host]
        self.run_command = [*self.command, "run", "--network=none", "--log-driver=none"]
        self.run_command += ["--label", f"sandfleet.namespace={fleet.namespace}-contender"]
        self._image = bench.image.tag

    def start(self, *options, program=("sleep", "3600")):
        return output_of(*self.run_command, "--detach", *options, self._image, *program).strip()

    def run(self, code, _number):
        return output_of(*self.run_command, "--rm", self._image, "python3", "-c", code)

    def exec_in(self, count):
        with ThreadPoolExecutor(4) as pool:
            containers = list(pool.map(lambda _: self.start(), range(count)))
        return lambda code, number: output_of(*self.command, "exec", containers[number % count], "python3", "-c", code)


def in_image(image, *options):
    """The start of a command that sees the image's files. It isolates nothing unless the options do."""
    argv = [program("bwrap", "bubblewrap"), "--die-with-parent", "--dev", "/dev", "--tmpfs", "/tmp"]
    for name in ("usr", "etc"):
        argv += ["--ro-bind", image.root / name, f"/{name}"]
    for name in ("bin", "lib", "lib64"):
        argv += ["--symlink", f"usr/{name}", f"/{name}"]
    argv += ["--clearenv", "--setenv", "PATH", "/usr/bin", "--setenv", "HOME", "/tmp", "--chdir", "/tmp"]
    return [*argv, "--setenv", "LANG", "C.UTF-8", *options, "--proc", "/proc"]


def packages(image, requirement):
    """A directory with that package from PyPI, for the image's Python."""
    version = (image.root / "usr/bin/python3").readlink().name.removeprefix("python")

    def build(directory):
        say(f"Installing {requirement} from PyPI into {directory}")
        options = ["--target", directory, "--python-version", version, "--only-binary=:all:", "--no-compile"]
        run(sys.executable, "-m", "pip", "install", *options, requirement)

    return cached(re.match(r"[\w-]+", requirement)[0], (requirement, version), build)


def importing(directory):
    """Options of in_image(). It is writable, so that the first process leaves compiled modules for the others."""
    return ["--bind", directory, directory, "--setenv", "PYTHONPATH", directory]


def bwrap(image):
    argv = in_image(image, "--unshare-all")
    return lambda code, _number: output_of(*argv, "python3", "-c", code)
