"""The `invoke` op: loads a job's code as a fresh module, and calls its handler as AWS Lambda does."""

from __future__ import annotations

import builtins
import inspect
import sys
from time import monotonic
from types import ModuleType, SimpleNamespace
from typing import Any

from . import cell, job, plain

MODULE = "lambda_function"


class LambdaContext:
    def __init__(self, current: job.Job) -> None:
        self._deadline_s = current.deadline_s
        self.function_name = "sandfleet"
        self.function_version = "$LATEST"
        self.invoked_function_arn = "arn:aws:lambda:local:000000000000:function:sandfleet"
        self.memory_limit_in_mb = str(job.options.get("memory_mb"))  # Text in Lambda too.
        self.aws_request_id = current.request["id"]
        self.log_group_name = "/aws/lambda/sandfleet"
        self.log_stream_name = current.request["id"]
        self.identity = SimpleNamespace(cognito_identity_id=None, cognito_identity_pool_id=None)
        self.client_context: SimpleNamespace | None = None
        for name, value in (current.request.get("context") or {}).items():
            if name == "identity" and isinstance(value, dict):
                value = SimpleNamespace(**{**vars(self.identity), **value})
            elif name == "client_context" and isinstance(value, dict):
                client = SimpleNamespace(**value["client"]) if isinstance(value.get("client"), dict) else None
                value = SimpleNamespace(**{"custom": None, "env": None, **value, "client": client})
            vars(self)[name] = value

    def get_remaining_time_in_millis(self) -> int:
        return max(0, int((self._deadline_s - monotonic()) * 1000))

    def log(self, message: object) -> None:
        sys.stdout.write(str(message))

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"LambdaContext({', '.join(fields)})"


def new_module() -> ModuleType:
    module = sys.modules[MODULE] = ModuleType(MODULE)
    vars(module).update(__builtins__=builtins, __file__=f"{job.initial['folder']}/{MODULE}.py")
    return module


def _accepts(handler: Any, count: int) -> bool:
    try:
        inspect.signature(handler).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def call_handler(current: job.Job, module: ModuleType) -> object:
    request = current.request
    source = cell.normalize(request["code"])
    exec(compile(source, cell.remember(source, "handler"), "exec", dont_inherit=True), vars(module))
    name = request.get("handler") or "handler"
    handler = vars(module).get(name.rpartition(".")[2])  # Lambda's own setting is `file.function`.
    if not callable(handler):
        others = [key for key, one in vars(module).items() if inspect.isfunction(one) and one.__module__ == MODULE]
        hint = f"; set `handler` to one of {', '.join(others[:10])}" if others else ""
        raise job.NamedError("HandlerNotFound", f"the code defines no function named {name!r}{hint}")
    arguments = (request.get("event"), LambdaContext(current))
    value = handler(*arguments[: 1 if _accepts(handler, 1) and not _accepts(handler, 2) else 2])
    if inspect.isawaitable(value):
        from . import awaiting

        value = awaiting.wait(value)
    return value


def report(current: job.Job, value: object) -> None:
    try:
        current.set_value(plain.encode(value, job.max_part_bytes()))
    except plain.TooLarge as reason:
        raise job.NamedError("ValueTooLarge", f"the handler's result is {reason}") from None
    except plain.NotPlain as reason:
        raise job.NamedError("ResultNotPlain", f"the handler's result must be plain data, but holds {reason}") from None
