"""Turns the Compose file of an Inspect task into the options of one sandbox, and refuses what a sandbox cannot give."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from ._sandbox import SandboxOptions

_USED = {"image", "working_dir", "user", "environment", "network_mode", "command", "entrypoint"}
_USED |= {"cpus", "mem_limit", "pids_limit", "deploy"}
_WITHOUT_EFFECT = {"build", "init", "tty", "stdin_open", "restart", "stop_grace_period", "pull_policy", "platform"}
_WITHOUT_EFFECT |= {"mem_reservation", "memswap_limit", "expose"}
_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?)-([^${}]*))?\}|\{)")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmg]?)i?b?", re.IGNORECASE)


def interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    """Fills in $NAME, ${NAME}, ${NAME-default} and ${NAME:-default}, in every text of a document."""

    def replace(match: re.Match[str]) -> str:
        dollar, bare, braced, colon, default = match.groups()
        if dollar:
            return "$"
        if not (name := bare or braced):
            raise ValueError(f"{value!r}: sandfleet fills in only $NAME, ${{NAME}} and ${{NAME:-default}}")
        found = variables.get(name)
        return (default or "") if found is None or (colon and not found) else found

    if isinstance(value, dict):
        return {key: interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables) for item in value]
    return _VARIABLE.sub(replace, value) if isinstance(value, str) else value


def _megabytes(size: object) -> int:
    if not (match := _SIZE.fullmatch(str(size))):
        raise ValueError(f"{size!r} is not an amount of memory, such as 512m or 2g")
    return math.ceil(float(match[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[match[2].lower()] / (1 << 20))


def _environment(stated: list[str] | dict[str, Any]) -> dict[str, str]:
    """A name without a value takes this process's, as in Compose."""
    if isinstance(stated, list):
        stated = {name: value if equals else None for name, equals, value in (line.partition("=") for line in stated)}
    values = {name: os.environ.get(name) if value is None else value for name, value in stated.items()}
    texts = {name: str(value).lower() if isinstance(value, bool) else value for name, value in values.items()}
    return {name: str(value) for name, value in texts.items() if value is not None}


def _words(command: str | list[str] | None) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else command or []


def read_service(document: Mapping[str, Any]) -> tuple[SandboxOptions, list[str]]:
    """The options of the document's one service, and the command that it starts with, which may be empty."""
    services = document.get("services") or {}
    if len(services) != 1:
        raise ValueError(f"sandfleet runs one service, as sandboxes cannot reach each other; this has {len(services)}")
    (service,) = services.values()
    resources = service.get("deploy", {}).get("resources", {})
    unsupported = [key for key in service if key not in _USED | _WITHOUT_EFFECT and not key.startswith("x-")]
    unsupported += ["devices"] if resources.get("reservations", {}).get("devices") else []
    unsupported += ["network_mode"] if service.get("network_mode") not in (None, "none", "bridge") else []
    if unsupported:
        raise ValueError(f"sandfleet cannot give a Compose service its {', '.join(unsupported)}")
    limits = resources.get("limits", {})
    memory = service.get("mem_limit") or limits.get("memory")
    options = {
        "image": service.get("image"),
        "workdir": service.get("working_dir"),
        "run_as": str(service["user"]) if "user" in service else None,
        "env": _environment(service.get("environment", {})) or None,
        "network": service.get("network_mode") != "none" and "hosts" not in service.get("x-sandfleet", {}),
        "cpus": service.get("cpus") or limits.get("cpus"),
        "memory_mb": _megabytes(memory) if memory else None,
        "max_processes": service.get("pids_limit"),
        **service.get("x-sandfleet", {}),
    }
    if not options["image"]:
        raise ValueError("sandfleet builds no images: push the service's image, and name it in `image`")
    return SandboxOptions.model_validate(options), _words(service.get("entrypoint")) + _words(service.get("command"))
