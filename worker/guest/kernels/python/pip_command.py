"""pip's command line, for `%pip install` in a cell and for the stand-in ../pip/pip.py in any other process.

Packages that are asked for by name come from the fleet. What lies in the sandbox is left to the image's pip, and so
is an install that can reach its index, through `network` or `hosts`.
"""

from __future__ import annotations

import email
import importlib.metadata
import os
import re
import shlex
import sys
import sysconfig
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import packages, pip_index, wheels
from .packages import InstallError

FILES_MAX_COUNT = 100  # Of requirements, which may include one another.
FILE_MAX_BYTES = 1 << 20
NO_VALUE = {
    *("-q", "-v", "-U", "-I", "--quiet", "--verbose", "--upgrade", "--user", "--no-cache-dir", "--no-cache"),
    *("--no-input", "--disable-pip-version-check", "--break-system-packages", "--no-color", "--isolated", "--pre"),
    *("--no-warn-script-location", "--no-warn-conflicts", "--no-python-version-warning", "--prefer-binary"),
    *("--force-reinstall", "--ignore-installed", "--compile", "--no-compile", "--no-build-isolation", "--use-pep517"),
    *("--no-deps", "--no-dependencies", "--no-index", "--no-clean", "-y", "--yes"),
}
WITH_VALUE = {
    *("--progress-bar", "--root-user-action", "--timeout", "--default-timeout", "--retries", "--cache-dir"),
    *("--only-binary", "--upgrade-strategy", "--exists-action", "--trusted-host"),
    *("--requirement", "--editable", "--find-links", "--target", "--prefix", "--root", "--config-settings"),
}
LONG_FORMS = {"-r": "--requirement", "-e": "--editable", "-f": "--find-links", "-t": "--target"}
NAME = re.compile(r"\s*([A-Za-z0-9][\w.-]*)")
PLAIN = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:==\s*([\w.!+]+)\s*)?")
PATH = re.compile(r"[.~/].*|[^\s:@;]*(/[^\s:@;]*|\.(whl|zip|tgz|tar\.gz)(\[.*\])?)")


class Request:
    """The arguments of `pip install` or `pip uninstall`, with those of the requirements files that they name."""

    def __init__(self, arguments: list[str], may_read_files: bool = True) -> None:
        self.names: list[str] = []  # Requirements, which the worker checks.
        self.paths: list[str] = []
        self.options: set[str] = set()
        self._files_left = FILES_MAX_COUNT if may_read_files else None
        self._take(arguments, "")

    def _take(self, arguments: list[str], folder: str) -> None:
        words = arguments[::-1]
        while words:
            word = words.pop()
            if not word.startswith("-"):
                (self.paths if PATH.fullmatch(word) else self.names).append(word)
                continue
            option, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
            option = LONG_FORMS.get(option, option)
            self.options.add(option)
            if option in NO_VALUE:
                words += [f"-{value}"] if value and len(option) == 2 else []
                continue
            if option not in WITH_VALUE:
                raise InstallError(f"pip's option {option} is not supported here, where the fleet picks the wheels")
            if not value and not words:
                raise InstallError(f"{option} needs a value")
            value = value or words.pop()
            if "://" in value and not value.startswith("file:"):
                raise InstallError(f"{option} cannot take a URL here")
            if option == "--requirement":
                self._read(os.path.join(folder, os.path.expanduser(value)))
            elif option == "--editable":
                self.paths.append(value)

    def _read(self, path: str) -> None:
        if self._files_left is None:
            raise InstallError(f"cannot read {path}: this session has filesystem: false")
        if not self._files_left:
            raise InstallError(f"over {FILES_MAX_COUNT} requirements files were read; does {path} include itself?")
        self._files_left -= 1
        try:
            with open(path, "rb") as file:
                data = file.read(FILE_MAX_BYTES + 1)
            if len(data) > FILE_MAX_BYTES:
                raise ValueError("it is over 1 MiB")
            text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            lines = (re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines())
            for line in "\n".join(lines).replace("\\\n", "").splitlines():
                line = re.sub(r"\$\{(\w+)\}", lambda match: os.environ.get(match[1], match[0]), line)
                requirement, *options = re.split(r"(?:^|\s)(?=-)", line.strip(), maxsplit=1)
                words = [requirement.strip()] if requirement else []
                self._take(words + shlex.split("".join(options)), os.path.dirname(path))
        except (OSError, ValueError) as reason:
            raise InstallError(f"Could not open requirements file {path}: {reason}") from None

    def has(self, *options: str) -> bool:
        return not self.options.isdisjoint(options)


def _name_of(requirement: str) -> str:
    match = NAME.match(requirement)
    return wheels.normalize(match[1]) if match else ""


def _is_met(requirement: str, installed: dict[str, str]) -> bool:
    """Whether the requirement is a bare name or an exact version that is already installed."""
    match, name = PLAIN.fullmatch(requirement), _name_of(requirement)
    return bool(match and (name in installed or name == "pip") and match[2] in (None, installed.get(name)))


def _missing_needs(paths: list[str], installed: dict[str, str]) -> list[str]:
    """The requirements of the local wheels that are neither installed, in any version, nor among those wheels."""
    needs, known = [], set(installed)
    for path in filter(zipfile.is_zipfile, paths):
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                if re.fullmatch(r"[^/]+\.dist-info/METADATA", member):
                    metadata = email.message_from_bytes(archive.read(member))
                    known.add(_name_of(metadata.get("Name", "")))
                    needs += metadata.get_all("Requires-Dist", [])
    return [need for need in needs if _name_of(need) not in known and not packages.EXTRA_ONLY.search(need)]


def install(request: Request, fetch: Callable[..., list[wheels.Wheel]], quiet: bool = False) -> list[str]:
    """`fetch` is packages.install() with its socket and folder filled in. If the image's pip has work left, returns the
    options to add for it."""
    if not request.names and not request.paths and not request.has("--requirement"):
        raise InstallError("You must give at least one requirement to install")
    offline = ["--no-index", "--no-build-isolation"]
    if request.has("--no-index", "--find-links"):
        return offline
    if request.names and request.has("--target", "--prefix", "--root"):
        raise InstallError("--target, --prefix and --root work here only for files that are in the sandbox")
    installed, alone = packages.installed()["installed"], request.has("--no-deps", "--no-dependencies")
    wanted = request.names + ([] if alone else _missing_needs(request.paths, installed))
    only = set(map(_name_of, wanted)) if alone else None
    unpacked = []
    # Exact versions are requested even if they are installed, so that the other packages cannot change them.
    if not all(_is_met(one, installed) for one in wanted):
        unpacked = fetch([one for one in wanted if "==" in one or not _is_met(one, installed)], only)
    if unpacked and not quiet:
        print("Successfully installed", *(f"{wheel.name}-{wheel.version}" for wheel in unpacked))
    elif request.names and not quiet:
        print("Requirement already satisfied:", *request.names)
    return offline if request.paths else []


def _install_from_process(request: Request, socket_name: str, folder: str) -> list[str]:
    left = install(request, partial(packages.install, socket_name, folder), request.has("-q", "--quiet"))
    if folder == sysconfig.get_path("purelib"):  # A virtual environment's.
        for script in Path(folder).glob("bin/*"):
            if not os.path.lexists(link := Path(sysconfig.get_path("scripts"), script.name)):
                link.symlink_to(script)
    return left


def _uninstall(request: Request, folder: str) -> list[str]:
    """Returns the names that the fleet did not install."""
    removed = wheels.uninstall(set(map(_name_of, request.names)), folder)
    for wheel in () if request.has("-q", "--quiet") else removed:
        print(f"Successfully uninstalled {wheel.name}-{wheel.version}")
    return [name for name in request.names if _name_of(name) not in {wheel.name for wheel in removed}]


def _answer_without_pip(command: str, arguments: list[str]) -> None:
    versions = sorted(packages.installed()["installed"].items())
    names = [word for word in arguments if not word.startswith("-")]
    if command == "freeze" or (command == "list" and "--format=freeze" in arguments):
        print(*(f"{name}=={version}\n" for name, version in versions), sep="", end="")
    elif command == "list":
        width = max(len(name) for name, _ in [("Package", ""), *versions])
        for name, version in [("Package", "Version"), ("-" * width, "-------"), *versions]:
            print(name.ljust(width), version)
    elif command == "show" and names:
        for name in names:
            if _name_of(name) not in dict(versions):
                raise InstallError(f"Package(s) not found: {name}")
            found = importlib.metadata.distribution(_name_of(name).replace("-", "_"))
            print(f"Name: {found.metadata['Name']}\nVersion: {found.version}\nLocation: {found.locate_file('')}")
    elif not command and {"-V", "--version"} & {*arguments}:
        print(f"pip (sandfleet's stand-in, python {sysconfig.get_python_version()})")
    else:
        raise InstallError("this image has no pip, so there are only install by name, uninstall, list, freeze and show")


def _run(
    arguments: list[str], socket_name: str, folder: str, has_pip: bool, online: bool, hosts: list[str]
) -> list[str]:
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        at += 2 if arguments[at] in WITH_VALUE else 1
    command, rest = "".join(arguments[at : at + 1]), arguments[:at] + arguments[at + 1 :]
    if command not in ("install", "uninstall") or {"-h", "--help"} & {*rest}:
        if has_pip:
            return arguments
        _answer_without_pip(command, rest)
    elif command == "uninstall":
        request = Request(rest)
        others = _uninstall(request, folder)
        if has_pip and (others or not request.names):
            return [command, *sorted(request.options & NO_VALUE), *others]
        for name in others:
            print(f"WARNING: Skipping {name} as this session did not install it.", file=sys.stderr)
    elif (online and has_pip) or pip_index.is_within(hosts, rest):
        return arguments
    else:
        options = _install_from_process(Request(rest), socket_name, folder)
        if options and not has_pip:
            raise InstallError("installing from files in the sandbox needs pip, which this image lacks")
        if options:
            return arguments + options
    sys.exit()


def main(
    arguments: list[str], socket_name: str, folder: str, has_pip: bool, online: bool, hosts: list[str]
) -> list[str]:
    """Exits, or returns the arguments for the image's pip."""
    if sys.prefix != sys.base_prefix and os.access(sys.prefix, os.W_OK):
        folder = sysconfig.get_path("purelib")
    try:
        return _run(arguments, socket_name, folder, has_pip, online, hosts)
    except (InstallError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"ERROR: {error}")
