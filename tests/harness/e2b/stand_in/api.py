"""The control plane."""

import base64
import re
from datetime import UTC, datetime
from urllib.parse import unquote_plus

from .cloud import TEMPLATES
from .exchange import Refusal

NO_ROUTE = "validation error: no matching operation was found"


def _time(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _names(sandbox):
    template = sandbox.request["templateID"]
    return {
        "sandboxID": sandbox.id,
        "templateID": f"id{template.replace('-', '')}",
        "alias": template,
        "clientID": "6532622b",
        "envdVersion": sandbox.envd_version,
    }


def _access(sandbox):
    return {"domain": None} | ({"envdAccessToken": sandbox.token} if sandbox.token else {})


def _connection(sandbox):
    return _names(sandbox) | _access(sandbox) | {"trafficAccessToken": sandbox.traffic_token}


def listed(sandbox):
    times = {"startedAt": _time(sandbox.started_at), "endAt": _time(sandbox.end_at)}
    metadata = {"metadata": sandbox.request["metadata"]} if sandbox.request.get("metadata") else {}
    state = {"state": "running", "pausedRetentionSeconds": None, "expiresAt": None}
    return _names(sandbox) | times | sandbox.size | metadata | state


def _check_timeout(account, seconds):
    if type(seconds) is not int or seconds <= 0:
        raise Refusal(400, "Timeout must be a positive integer")
    if seconds > account.plan["max_run_s"]:
        raise Refusal(400, f"Timeout cannot be greater than {account.plan['max_run_s'] // 3600} hours")


def _create(exchange, cloud, account, v2):
    request = {"timeout": 300 if v2 else 15} | exchange.json()
    _check_timeout(account, request["timeout"])
    for name in ("metadata", "envVars"):
        if not all(isinstance(value, str) for value in request.get(name, {}).values()):
            raise Refusal(400, f"{name} must map strings to strings")
    if request.get("templateID") not in TEMPLATES:
        raise Refusal(404, f"template '{request.get('templateID')}' not found")
    secure = v2 or request.get("secure", False)
    if request.get("network", {}).get("allowPublicTraffic") is False and not secure:
        raise Refusal(400, "You cannot create a sandbox without public access unless you enable secure envd access")
    if len(account.sandboxes) >= account.plan["max_sandboxes"]:
        raise Refusal(429, "you have reached the maximum number of concurrent E2B sandboxes")
    exchange.answer(201, _connection(cloud.create(account, request, secure)))


def _filters(text):
    """The query's own decoding was the first of three."""
    pairs = [pair.split("=") for pair in unquote_plus(text).split("&")] if text else []
    if any(len(pair) != 2 for pair in pairs):
        raise Refusal(400, "Error when parsing metadata: invalid key value pair in query")
    return {unquote_plus(key): unquote_plus(value) for key, value in pairs}


def _list(exchange, account, paged):
    wanted = _filters(exchange.query.get("metadata"))
    found = [s for s in list(account.sandboxes.values()) if wanted.items() <= s.request.get("metadata", {}).items()]
    found.sort(key=lambda sandbox: sandbox.started_at, reverse=True)
    if "running" not in exchange.query.get("state", "running").split(","):
        found = []
    headers = {}
    if paged:
        limit = int(exchange.query.get("limit", 100))
        if not 1 <= limit <= 100:
            raise Refusal(400, "limit must be from 1 to 100")
        limit = min(limit, account.plan["page_size"])
        if token := exchange.query.get("nextToken"):
            if not token.startswith("+/&="):
                raise Refusal(400, "Invalid next token")
            found = [sandbox for sandbox in found if sandbox.started_at < float(base64.b64decode(token[4:]))]
        if len(found) > limit:  # The token's start survives the way back only if it is escaped.
            headers["X-Next-Token"] = "+/&=" + base64.b64encode(repr(found[limit - 1].started_at).encode()).decode()
        found = found[:limit]
    exchange.answer(200, [listed(sandbox) for sandbox in found], headers)


def _act(exchange, cloud, account, sandbox, action):
    match exchange.command, action:
        case "GET", None:
            internet = {"allowInternetAccess": sandbox.request.get("allow_internet_access")}
            exchange.answer(200, listed(sandbox) | _access(sandbox) | internet)
        case "DELETE", None:
            cloud.kill(account, sandbox.id)
            exchange.answer(204)
        case "POST", "timeout":
            sandbox.set_timeout(exchange.json()["timeout"], may_shorten=True)
            exchange.answer(204)
        case "POST", "refreshes":
            if (seconds := exchange.json().get("duration", 0)) > 3600:
                raise Refusal(400, "duration must be at most 3600")
            sandbox.set_timeout(max(seconds, 15), may_shorten=False)
            exchange.answer(204)
        case "POST", "connect":
            seconds = (exchange.json() if exchange.body else {}).get("timeout", 300)
            _check_timeout(account, seconds)
            sandbox.set_timeout(seconds, may_shorten=False)
            exchange.answer(200, _connection(sandbox))
        case _:
            raise Refusal(404, NO_ROUTE)


def serve(exchange, cloud, account):
    if not (route := re.fullmatch(r"(/v2)?/sandboxes(?:/([^/]+)(?:/(\w+))?)?", exchange.route_path)):
        raise Refusal(404, NO_ROUTE)
    v2, sandbox_id, action = bool(route[1]), route[2], route[3]
    if not sandbox_id and exchange.command == "GET":
        if v2 and not account.plan["paged_list"]:
            raise Refusal(404, NO_ROUTE)
        return _list(exchange, account, paged=v2)
    if v2 and (account.plan["old_routes_only"] or (sandbox_id and action != "connect")):
        known_path = not sandbox_id and account.plan["paged_list"]
        raise Refusal(400, "validation error: method not allowed") if known_path else Refusal(404, NO_ROUTE)
    if not sandbox_id:
        return _create(exchange, cloud, account, v2)
    if not (sandbox := account.sandboxes.get(sandbox_id)):
        raise Refusal(404, f"sandbox \"{sandbox_id}\" doesn't exist or you don't have access to it")
    return _act(exchange, cloud, account, sandbox, action)
