"""The state of standard modules that a checkpoint keeps: the decimal context and logging's set-up.

Each part is saved like a variable, so it still shares its objects with variables, and is named in `lost` if it fails.
"""

from __future__ import annotations

import contextlib
import importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DECIMAL = "decimal.getcontext()"


def _logger(logging: Any, logger: Any) -> dict[str, Any] | None:
    """A logger's settings, or None if nothing has configured it. A NullHandler does not count, since libraries add that
    themselves."""
    handlers = [handler for handler in logger.handlers if type(handler) is not logging.NullHandler]
    if logger.parent and logger.propagate and not (handlers or logger.level or logger.filters or logger.disabled):
        return None
    owner = logger.name.partition(".")[0]
    return {
        "name": logger.name,
        "owner": owner if handlers and owner in sys.modules else None,
        "level": logger.level,
        "handlers": handlers,
        "attributes": {"filters": logger.filters, "disabled": logger.disabled, "propagate": logger.propagate},
    }


def read() -> dict[str, object]:
    """The parts, by names that no cell would give a variable."""
    parts: dict[str, object] = {}
    with contextlib.suppress(KeyError, AttributeError):
        parts[DECIMAL] = sys.modules["decimal"].getcontext()
    with contextlib.suppress(KeyError, AttributeError):
        logging = sys.modules["logging"]
        parts["logging settings"] = {
            "disabled": logging.root.manager.disable,
            "level_names": dict(logging._levelToName),
            "captures_warnings": logging._warnings_showwarning is not None,
        }
        for logger in logging.root, *logging.root.manager.loggerDict.copy().values():
            if isinstance(logger, logging.Logger) and (state := _logger(logging, logger)):
                name = "" if logger is logging.root else repr(logger.name)
                parts[f"logging.getLogger({name})"] = state
    return parts


def _restore_logger(logging: Any, state: dict[str, Any]) -> None:
    if state["owner"]:  # Import the logger's library now. Imported later, it would add its handler a second time.
        with contextlib.suppress(Exception):
            importlib.import_module(state["owner"])
    logger = logging.getLogger(state["name"])
    logger.setLevel(state["level"])
    vars(logger).update(state["attributes"])
    logger.handlers[:] = [handler for handler in logger.handlers if type(handler) is logging.NullHandler]
    for handler in state["handlers"]:
        handler.createLock()  # Also registers it, so that a fork gets a free lock.
        logger.addHandler(handler)


def restore(name: str, state: Any) -> None:
    if name == DECIMAL:
        importlib.import_module("decimal").setcontext(state)
        return
    logging = importlib.import_module("logging")
    if "handlers" in state:
        _restore_logger(logging, state)
        return
    logging.disable(state["disabled"])
    logging.captureWarnings(state["captures_warnings"])
    for level, level_name in state["level_names"].items():
        logging.addLevelName(level, level_name)
