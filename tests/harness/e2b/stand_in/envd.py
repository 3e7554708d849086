"""The data plane: the proxy's checks, and envd's plain endpoints."""

import email.parser
import email.policy
import gzip
import json
import posixpath

from . import processes
from .exchange import Refusal
from .vm import USERS

UPLOAD = """set -e
make() { [ -d "$1" ] || { make "$(dirname "$1")" "$2"; mkdir "$1"; chown "$2:" "$1"; }; }
make "$(dirname "$1")" "$2"
cat >"$1"
chown "$2:" "$1"
"""
DOWNLOAD = '[ -e "$1" ] || exit 44; [ -d "$1" ] && exit 40; cat "$1"'


def not_found(sandbox_id):
    return Refusal(502, body={"sandboxId": sandbox_id, "message": "The sandbox was not found", "code": 502})


def _resolve(path, user):
    return posixpath.normpath(posixpath.join(USERS[user][1], path.removeprefix("~/")))


def _uploads(exchange, sandbox):
    body = gzip.decompress(exchange.body) if exchange.headers.get("Content-Encoding") == "gzip" else exchange.body
    kind, path = exchange.headers.get("Content-Type", ""), exchange.query.get("path")
    if kind == "application/octet-stream" and path and sandbox.envd_version >= "0.5.7":
        return [(path, body)]
    if not kind.startswith("multipart/form-data"):
        raise Refusal(400, f"unsupported content type: {kind}")
    boundary = b"--" + exchange.headers.get_param("boundary").encode()
    files = []
    for part in (b"\r\n" + body).split(b"\r\n" + boundary)[1:-1]:
        head, _, content = part.partition(b"\r\n\r\n")
        headers = email.parser.BytesHeaderParser(policy=email.policy.HTTP).parsebytes(head.lstrip())
        if headers.get_param("name", header="Content-Disposition") == "file":
            files.append((path or headers.get_filename(), content))
    return files


def _files(exchange, sandbox):
    if (user := exchange.query.get("username", "user")) not in USERS:
        raise Refusal(401, f"error looking up user '{user}'")
    if exchange.command == "GET":
        path = _resolve(exchange.query["path"], user)
        code, content = sandbox.vm.shell(DOWNLOAD, path)
        if code:
            raise Refusal({44: 404, 40: 400}.get(code, 500), f"path '{path}' does not exist or is a directory")
        return exchange.answer(200, content)
    written = []
    for name, content in _uploads(exchange, sandbox):
        path = _resolve(name, user)
        code, message = sandbox.vm.shell(UPLOAD, path, user, input=content)
        if code:
            raise Refusal(507 if b"No space" in message else 500, message.decode())
        written.append({"name": posixpath.basename(path), "path": path, "type": "file"})
    return exchange.answer(200, json.dumps(written))


def serve(exchange, cloud, account):
    sandbox_id = exchange.headers["E2b-Sandbox-Id"]
    if not (sandbox := account.sandboxes.get(sandbox_id)):
        raise not_found(sandbox_id)
    if exchange.headers.get("E2b-Sandbox-Port") != "49983":
        raise Refusal(400, body="Invalid sandbox port")
    if exchange.route_path == "/health":
        return exchange.answer(204)
    if sandbox.token and exchange.headers.get("X-Access-Token") != sandbox.token:
        raise Refusal(401, "unauthorized access, please provide a valid access token or method signing if supported")
    if exchange.route_path == "/files":
        return _files(exchange, sandbox)
    if exchange.route_path.startswith("/process.Process/") and exchange.command == "POST":
        return processes.serve(exchange, sandbox, exchange.route_path.rpartition("/")[2])
    raise Refusal(404, body="404 page not found\n")
