"""Holds the requests that the stand-in recorded against the official SDK's own models."""

import base64
import inspect
import json
import re
import struct

from e2b.api.client import models
from e2b.api.client.api.sandboxes import (
    delete_sandboxes_sandbox_id,
    get_sandboxes,
    get_sandboxes_sandbox_id,
    get_v2_sandboxes,
    post_sandboxes,
    post_sandboxes_sandbox_id_refreshes,
    post_sandboxes_sandbox_id_timeout,
    post_v2_sandboxes,
)
from e2b.envd.process import process_pb

OPERATIONS = {
    "POST /v2/sandboxes": (post_v2_sandboxes, models.NewSandboxV2),
    "POST /sandboxes": (post_sandboxes, models.NewSandbox),
    "GET /v2/sandboxes": (get_v2_sandboxes, None),
    "GET /sandboxes": (get_sandboxes, None),
    "GET /sandboxes/ID": (get_sandboxes_sandbox_id, None),
    "DELETE /sandboxes/ID": (delete_sandboxes_sandbox_id, None),
    "POST /sandboxes/ID/refreshes": (post_sandboxes_sandbox_id_refreshes, models.SandboxRefreshRequest),
    "POST /sandboxes/ID/timeout": (post_sandboxes_sandbox_id_timeout, models.SandboxTimeoutRequest),
}


def name(request):
    """Such as "POST /sandboxes/ID/timeout"."""
    return f"{request['method']} {re.sub('(?<=/sandboxes/)[^/]+', 'ID', request['path'])}"


def _check_model(model):
    """The generated models keep what they do not know and check no type, so both are checked here."""
    assert not model.additional_properties, f"{type(model).__name__} has no {list(model.additional_properties)}"
    for field, kind in inspect.get_annotations(type(model)).items():
        value = getattr(model, field)
        if type(value) in (bool, int, float, str):
            assert type(value).__name__ in str(kind), f"{field} must be {kind}"
        elif hasattr(value, "additional_properties"):
            _check_model(value)


def _check_api(request, body):
    operation, model = OPERATIONS[name(request)]
    arguments = {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in request["query"].items()}
    if "ID" in name(request):
        arguments["sandbox_id"] = request["path"].split("/")[2]
    if model:
        arguments["body"] = model.from_dict(json.loads(body))
        _check_model(arguments["body"])
    theirs = operation._get_kwargs(**arguments)
    assert (theirs["method"].upper(), theirs["url"]) == (request["method"], request["path"])
    assert request["query"].items() <= theirs.get("params", {}).items()
    assert theirs.get("headers", {}).get("Content-Type") == request["headers"].get("content-type")


def _check_rpc(request, body):
    method = request["path"].removeprefix("/process.Process/")
    if method == "Start":
        assert body[:5] == struct.pack(">BI", 0, len(body) - 5)
        body = body[5:]
    getattr(process_pb, f"{method}Request").from_json(body)  # Refuses unknown fields and wrong types.


def validate(request):
    """Bodies too large to have been recorded are passed over."""
    to_sandbox = "e2b-sandbox-id" in request["headers"]
    assert ("x-api-key" in request["headers"], "x-access-token" in request["headers"]) == (not to_sandbox, to_sandbox)
    if request["body"] is None:
        return
    body = base64.b64decode(request["body"])
    (_check_rpc if to_sandbox else _check_api)(request, body)
