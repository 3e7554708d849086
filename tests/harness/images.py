"""Sandbox images, built without a registry and cached by their recipe."""

import functools
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from .machine import ROOT, SUDO, cached, conda, install, program, run, say

SUITE = "trixie"  # As in deploy/images/sandbox.Dockerfile.
DPKG_OPTIONS = ["force-unsafe-io", *(f"path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale"))]
TASK_PROJECT = "inflection==0.5.1"
TASK_FILE = "inflection/__init__.py"
TASK_CORRECT, TASK_BUG = "number % 100 in (11, 12, 13)", "number in (11, 12, 13)"
TASK_LIBRARY, TASK_OLDER_LIBRARY = "tabulate==0.9.0", "tabulate==0.8.10"


@dataclass(frozen=True)
class Image:
    directory: Path
    changes: tuple[str, ...] = ()  # Dockerfile instructions, such as WORKDIR, that an engine applies as it loads it.

    @property
    def tag(self):
        """Its name in an engine that has loaded it."""
        name, _, recipe = self.directory.name.rpartition("-")
        return f"sandfleet-test-{name}:{recipe}"

    @property
    def root(self):
        """Its root directory, for Bubblewrap."""
        return self.directory / "root"

    @property
    def tar(self):
        return self.directory / "root.tar"


def _debian(name, packages, suite=SUITE):
    def build(directory):
        image = Image(directory)
        install("mmdebstrap", "debian-archive-keyring")
        say(f"Building the {name} image from Debian's packages: {' '.join(packages)}")
        options = ["--quiet", "--variant=essential", f"--include={','.join(packages)}"]
        options += [f"--dpkgopt={option}" for option in DPKG_OPTIONS]
        with open(image.tar, "wb") as tar:
            subprocess.run([*SUDO, "nice", "mmdebstrap", *options, suite, "-"], stdout=tar, check=True)
        image.root.mkdir()
        # Without devices or set-id bits: other users of this machine can reach the directory.
        run("tar", "-xf", image.tar, "-C", image.root, "--exclude=./dev/*", "--no-same-permissions", umask=0o022)

    return Image(cached(name, (suite, packages), build))


def pack(image):
    run("tar", "-cf", image.tar, "-C", image.root, "--owner=0", "--group=0", ".")


@functools.cache
def minimal():
    """Python, bash and coreutils."""
    return _debian("minimal", ["bash", "coreutils", "python3"])


@functools.cache
def base(suite=SUITE):
    """A bare Debian with apt, in place of its official slim image."""
    return _debian(suite, ["apt"], suite)


@functools.cache
def engine():
    """Debian's Docker, in place of docker:dind."""
    return _debian("engine", ["docker.io", "docker-cli", "iptables", "mount"])


@functools.cache
def with_accounts():
    """The minimal image with adduser and ps."""
    return _debian("accounts", ["bash", "coreutils", "python3", "adduser", "procps"])


@functools.cache
def with_compilers():
    """The minimal image with gcc, g++ and pytest."""
    return _debian("compilers", ["bash", "coreutils", "python3", "g++", "python3-pytest"])


@functools.cache
def standard():
    """What deploy/images/sandbox.Dockerfile builds."""
    lines = (ROOT / "deploy/images/sandbox.packages").read_text().splitlines()
    return _debian("standard", [line for line in lines if line and not line.startswith("#")])


@functools.cache
def with_python(version):
    """The minimal image with conda-forge's Python of that version in /usr/local, as its python3."""

    def build(directory):
        image = Image(directory)
        prefix = conda(f"python{version}", f"python={version}")
        run("cp", "-al", minimal().root, image.root)
        run("rm", "-r", image.root / "usr/local")
        run("cp", "-al", prefix, image.root / "usr/local")
        run("ln", "-sf", "../local/bin/python3", image.root / "usr/bin/python3")
        pack(image)

    return Image(cached(f"python{version}", minimal().tag, build))


@functools.cache
def with_bubblewrap():
    """The minimal image with this machine's bwrap, whose libraries it has."""

    def build(directory):
        image = Image(directory)
        run("cp", "-al", minimal().root, image.root)
        run("cp", program("bwrap", "bubblewrap"), image.root / "usr/bin")
        pack(image)

    return Image(cached("bubblewrap", minimal().tag, build))


@functools.cache
def only_bash():
    """A few megabytes, for a test that copies an image."""

    def build(directory):
        image = Image(directory)
        patterns = ["lib", "lib64", "usr/bin/bash", "usr/lib*/ld-linux*", "usr/lib/*/ld-linux*"]
        patterns += ["usr/lib/*/libc.so.6", "usr/lib/*/libtinfo.so*"]
        files = [path.relative_to(minimal().root) for pattern in patterns for path in minimal().root.glob(pattern)]
        image.root.mkdir()
        run("cp", "-a", "--parents", *files, image.root, cwd=minimal().root)
        pack(image)

    return Image(cached("bash", minimal().tag, build))


@functools.cache
def with_many_files(count):
    """The minimal image with that many more empty files in its WORKDIR, 20 to a folder. Only an engine can use it."""

    def build(directory):
        image = Image(directory)
        run("cp", minimal().tar, image.tar)
        with tarfile.open(image.tar, "a", format=tarfile.GNU_FORMAT) as tar:
            for number in range(count):  # The engine makes the folders.
                tar.addfile(tarfile.TarInfo(f"./repository/{number // 1000}/{number // 20}/{number}.py"))

    return Image(cached("files", (minimal().tag, count), build), ("WORKDIR /repository",))


def _plant_task(testbed):
    """Makes a Git repository of the project's source, with the bug in its only commit."""
    options = ["--no-deps", "--no-build-isolation", "--no-binary=:all:", "--dest", testbed.parent]
    run(sys.executable, "-m", "pip", "download", *options, TASK_PROJECT)
    (source,) = testbed.parent.glob("*.tar.gz")
    testbed.mkdir()
    run("tar", "-xf", source, "-C", testbed, "--strip-components=1", "--no-same-owner", "--exclude=__pycache__")
    source.unlink()
    code = (testbed / TASK_FILE).read_text()
    assert code.count(TASK_CORRECT) == 1
    (testbed / TASK_FILE).write_text(code.replace(TASK_CORRECT, TASK_BUG))
    (testbed / ".gitignore").write_text("__pycache__/\n")
    identity = {"NAME": "Task", "EMAIL": "task@example.test", "DATE": "2020-01-01T00:00:00Z"}
    env = {f"GIT_{role}_{name}": value for role in ("AUTHOR", "COMMITTER") for name, value in identity.items()}
    env |= {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for argv in ["init", "--initial-branch=main"], ["add", "."], ["commit", "--message=Import the project"]:
        run(program("git", "git"), "-C", testbed, *argv, env=env)


@functools.cache
def task_image(library=TASK_LIBRARY):
    """An image as a coding benchmark has it: git, pytest, tmux and dpkg, and a project with a bug at /testbed.

    The bug makes ordinal(111) "st". With TASK_OLDER_LIBRARY, tabulate lacks the table format "rounded_grid".
    """
    tools = _debian("task-tools", ["bash", "coreutils", "python3", "git", "python3-pytest", "tmux"])

    def build(directory):
        image, layer = Image(directory), directory / "layer"
        say(f"Building the task image, with {TASK_PROJECT} and {library} from PyPI")
        site = "usr/lib/python3/dist-packages"
        run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", layer / site, library)
        _plant_task(layer / "testbed")
        run("chmod", "-R", "a+rX,go-w", layer)
        run("cp", tools.tar, image.tar)  # Unlike its root directory, this has the true modes and owners.
        added = ["./testbed", *(f"./{site}/{name}" for name in os.listdir(layer / site))]  # Docker refuses a repeat.
        run("tar", "-rf", image.tar, "-C", layer, "--owner=0", "--group=0", *added)
        run("cp", "-al", tools.root, image.root)
        run("cp", "-al", f"{layer}/.", image.root)

    recipe = (tools.tag, TASK_PROJECT, TASK_CORRECT, TASK_BUG, library)
    return Image(cached("task", recipe, build), ("WORKDIR /testbed", "ENV TASK=inflection"))


def oldest_python():
    return with_python("3.9")


def newest_python():
    return with_python("3.15")
