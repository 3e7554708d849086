"""Decides whether a `pip install` is left to the image's pip because the sandbox's `hosts` lead to its index.

This only chooses between two ways to install. The worker decides what may be reached.
"""

from __future__ import annotations

import configparser
import contextlib
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator, Sequence

FILES_MAX_COUNT = 100
FILE_MAX_BYTES = 1 << 20
URL = re.compile(r"https?://[^\s'\"]+")
INDEX = re.compile(r"(?:^|\s)(?:-i\s*|--index-url[=\s]\s*)(\S+)")
REQUIREMENTS = re.compile(r"(?:^|\s)(?:-r\s*|--requirement[=\s]\s*)(\S+)")


def _covers(hosts: Sequence[str], url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        name, port = (parts.hostname or "").rstrip("."), parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return False
    name = f"[{name}]" if ":" in name else name
    for pattern in hosts:
        pattern_name, *ports = re.split(r":(\d+)$", pattern)[:2]
        matches = name.endswith(pattern_name[1:]) if pattern.startswith("*") else name == pattern_name
        if name and matches and str(port) in (ports or ["80", "443"]):
            return True
    return False


def _read(path: str) -> str:
    if not os.path.isfile(path):  # Reading a pipe here would use up input that the install needs.
        return ""
    try:
        with open(path, errors="replace") as file:
            return file.read(FILE_MAX_BYTES)
    except OSError:
        return ""


def _texts(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, and then the requirements files that they lead to."""
    waiting = [(" ".join(arguments), "")]
    for text, folder in waiting:
        yield text
        for name in REQUIREMENTS.findall(text)[: FILES_MAX_COUNT - len(waiting)]:
            path = os.path.join(folder, os.path.expanduser(name))
            waiting.append((os.path.expandvars(re.sub(r"(^|\s)#.*", "", _read(path))), os.path.dirname(path)))


def _configured(option: str) -> str:
    if value := os.environ.get("PIP_" + option.upper().replace("-", "_")):
        return value
    own = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    files = "/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", f"{own}/pip/pip.conf", f"{sys.prefix}/pip.conf"
    config = configparser.RawConfigParser()
    for path in *files, os.environ.get("PIP_CONFIG_FILE", ""):
        with contextlib.suppress(configparser.Error):
            config.read_string(_read(os.path.expanduser(path)))
    values = (config.get(section, option, fallback="") for section in ("install", "global"))
    return next(filter(None, values), "")


def is_within(hosts: Sequence[str], arguments: Sequence[str]) -> bool:
    """Whether the image has a pip, and `hosts` covers its index or a URL that the install names."""
    sources = (_read(f"{folder or '.'}/pip/_internal/models/index.py") for folder in sys.path)
    if not hosts or not (source := next(filter(None, sources), "")):
        return False
    text = "\n".join(_texts(arguments))
    usual = URL.findall(source.partition("\nPyPI =")[2])
    index = next(filter(None, [*INDEX.findall(text)[-1:], _configured("index-url"), *usual]), "")
    named = URL.findall(" ".join([text, _configured("extra-index-url"), _configured("find-links")]))
    return any(_covers(hosts, url) for url in [index, *named])
