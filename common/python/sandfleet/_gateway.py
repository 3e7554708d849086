"""The transport that sends jobs through the HTTP gateway.

Each request in flight has a thread and a connection, and both are reused.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import http.client
import io
import json
import os
import socket
import ssl
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from ._errors import GatewayError, NoWorker, Unreachable
from ._results import Artifact
from ._transport import CLOSE_WAIT_S, Call

FIRST_PATIENCE_S = 3.0  # An address that has never given a result is more likely wrong than restarting.
SILENCE_S = 40.0  # After that, it checks that the gateway lives, and asks again.
LONG_ATTEMPT_S = 5.0
IDLE_S = 30.0
POST_PAUSE_S = 0.5
SIGNAL_CONNECTIONS = 8  # Extra connections for cancels and tool answers, which other calls may be waiting for.
RETRIED = (408, 429, 502, 503, 504)


def _parse(body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(document := json.loads(body), dict):
            return document
    return {}


def _refusal(status: int, document: dict[str, Any]) -> GatewayError:
    stated = document.get("error")
    fields = stated if isinstance(stated, dict) else {"message": "the answer is not a sandfleet gateway's"}
    error = GatewayError(f"HTTP {status}: {fields.get('message')}")
    error.status, error.name = status, str(fields.get("name", ""))
    return error


def _ports_path(session: str) -> str:
    return f"/v1/sessions/{urllib.parse.quote(session, safe='')}/ports"


class _Pool:
    """Runs calls on up to `size` threads. If it is `ordered`, a session's calls run one after another."""

    def __init__(self, size: int, work: Callable[[Iterator[Call]], None], ordered: bool = False) -> None:
        self._size, self._work, self._ordered = size, work, ordered
        self._lock = threading.Condition()
        self._ready: collections.deque[Call] = collections.deque()
        self._behind: dict[str, collections.deque[Call]] = {}
        self._threads = self._idle = 0
        self._closed = False

    def add(self, call: Call) -> None:
        with self._lock:
            if call.session in self._behind:
                self._behind[call.session].append(call)
                return
            if self._ordered and call.session is not None:
                self._behind[call.session] = collections.deque()
            self._ready.append(call)
            self._lock.notify()
            if len(self._ready) > self._idle and self._threads < self._size:
                self._threads += 1
                threading.Thread(target=self._work, args=[self._calls()], name="sandfleet-http", daemon=True).start()

    def _calls(self) -> Iterator[Call]:
        session = None
        while True:
            with self._lock:
                if session is not None and self._behind[session]:
                    self._ready.append(self._behind[session].popleft())
                elif session is not None:
                    del self._behind[session]
                self._idle += 1
                self._lock.wait_for(lambda: self._ready or self._closed, IDLE_S)
                self._idle -= 1
                if not self._ready:
                    self._threads -= 1
                    return
                call = self._ready.popleft()
            yield call
            session = call.session if self._ordered else None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify_all()


class GatewayTransport:
    reply_to: str | None = None

    def __init__(
        self,
        url: str,
        patience_s: float,
        api_key: str | None = None,
        ca_file: str | None = None,
        max_connections: int = 128,
    ) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("url must be http://HOST[:PORT][/PATH] or https://...; give Kafka's address as brokers=")
        key = (api_key or os.environ.get("SANDFLEET_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("api_key must be printable ASCII")
        if max_connections < 1:
            raise ValueError("max_connections must be at least 1")
        self._connect: Callable[..., http.client.HTTPConnection] = (
            functools.partial(
                http.client.HTTPSConnection, parts.netloc, context=ssl.create_default_context(cafile=ca_file)
            )
            if parts.scheme == "https"
            else functools.partial(http.client.HTTPConnection, parts.netloc)
        )
        self._url, self._base, self._patience_s = url, parts.path.rstrip("/"), patience_s
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._jobs = _Pool(max_connections, self._work, ordered=True)
        self._concurrent = _Pool(max_connections, self._work)  # A read that waits must not hold up a write.
        self._signals = _Pool(SIGNAL_CONNECTIONS, self._work)
        self._lock = threading.Condition()
        self._calls: set[Call] = set()
        self._connections: set[http.client.HTTPConnection] = set()
        self._closed = threading.Event()
        self._proven = False

    def send(self, call: Call) -> None:
        with self._lock:
            self._calls.add(call)
        (self._signals if call.signal else self._concurrent if call.concurrent else self._jobs).add(call)

    def _work(self, calls: Iterator[Call]) -> None:
        with contextlib.closing(self._connect(timeout=self._patience_s)) as connection:
            with self._lock:
                self._connections.add(connection)
            for call in calls:
                try:
                    self._carry(connection, call)
                except Exception as error:
                    connection.close()
                    call.fail(f"the request to {self._url} failed: {error}")
                with self._lock:
                    self._calls.discard(call)
                    self._lock.notify_all()
            with self._lock:
                self._connections.discard(connection)

    def _current_patience_s(self) -> float:
        return self._patience_s if self._proven else min(self._patience_s, FIRST_PATIENCE_S)

    def _carry(self, connection: http.client.HTTPConnection, call: Call) -> None:
        """Sends the job again and again until it has a result. That is safe, because a job takes effect once."""
        failing_since, pause_s = None, 0.0
        while not self._closed.wait(pause_s):
            began, kind = time.monotonic(), Unreachable
            try:
                call.deliver(self._attempt(connection, call))
                self._proven = True
                return
            except ssl.SSLCertVerificationError:
                raise
            except GatewayError as error:
                if error.status not in RETRIED:
                    call.deliver(error)
                    return
                reason, told = str(error), bool(error.name)
                kind = NoWorker if error.name == "NoWorker" else Unreachable
                self._proven |= error.status == 429
            except (OSError, http.client.HTTPException) as error:
                reason, told = f"cannot reach the gateway at {self._url} ({error})", False
            connection.close()
            now = time.monotonic()
            if not told and now - began >= LONG_ATTEMPT_S and self._is_alive():
                # The gateway is alive, so a long job merely outlasted a timeout on the way.
                failing_since, pause_s = None, 0.0
                continue
            failing_since = failing_since or now
            if now - failing_since >= self._current_patience_s():
                call.fail(reason.partition("; the job ")[0], kind)
                return
            pause_s = min(2 * pause_s + 0.02, 1.0)
        call.fail("the client is closed")

    def _attempt(self, connection: http.client.HTTPConnection, call: Call) -> dict[str, Any]:
        if not connection.sock:
            connection.connect()
        connection.sock.settimeout(SILENCE_S)
        accept = "text/event-stream" if call.has_events else "application/json"
        was_sent, call.sent = call.sent, True
        headers = {**self._headers, "Content-Type": "application/json", "Accept": accept}
        with contextlib.suppress(BrokenPipeError):  # A refusal may be waiting to be read.
            connection.request("POST", f"{self._base}/v1/jobs", call.record, headers)
        with connection.getresponse() as response:
            if response.getheader("Content-Type") != "text/event-stream":
                status, document = response.status, _parse(response.read())
            else:
                status, document = 503, self._follow(response, call)
        if document.get("type") == "result":
            return document
        error = _refusal(status, document)
        call.sent = was_sent or (status != 429 and document.get("sent") is not False)
        raise error

    def _follow(self, response: http.client.HTTPResponse, call: Call) -> dict[str, Any]:
        """Delivers the events, and returns what ends them."""
        for line in response:
            if line.startswith(b"data:") and line.endswith(b"\n"):
                document = _parse(line[5:])
                if document.get("type", "result") == "result":
                    response.read()
                    return document
                call.deliver(document)
        raise ConnectionError("the stream ended early")

    @contextlib.contextmanager
    def _get(self, path: str) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(self._connect(timeout=self._patience_s)) as connection:
            connection.request("GET", self._base + path, headers=self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise _refusal(response.status, _parse(response.read()))
                yield response

    def _is_alive(self) -> bool:
        with contextlib.suppress(OSError, http.client.HTTPException, GatewayError), self._get("/health"):
            return True
        return False

    def open_artifact(self, artifact: Artifact) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self._get(f"/v1/artifacts?{urllib.parse.urlencode({'uri': artifact.uri})}")

    def list_sessions(self, labels: Mapping[str, str]) -> list[dict[str, Any]]:
        if any("=" in name for name in labels):
            raise ValueError("a label whose name has = cannot be searched for")
        sessions: list[dict[str, Any]] = []
        query: dict[str, Any] = {"limit": 1000, "label": [f"{name}={value}" for name, value in labels.items()]}
        while True:
            encoded = urllib.parse.urlencode(query, doseq=True, quote_via=urllib.parse.quote)
            try:
                with self._get(f"/v1/sessions?{encoded}") as response:
                    page = json.load(response)
            except (OSError, http.client.HTTPException) as error:
                failure = Unreachable(f"cannot reach the gateway at {self._url} ({error})")
                failure.sent = False
                raise failure from error
            sessions += page["sessions"]
            if page["next"] is None:
                return sessions
            query["after"] = page["next"]

    def _post_once(self, path: str, file: IO[bytes], size: int) -> dict[str, Any]:
        with contextlib.closing(self._connect(timeout=max(self._patience_s, SILENCE_S))) as connection:
            headers = {**self._headers, "Content-Length": str(size)}
            connection.request("POST", self._base + path, headers=headers)
            file.seek(0)
            with contextlib.suppress(ConnectionError, ssl.SSLError):  # A refusal may be waiting to be read.
                connection.sock.sendfile(file, count=size)
            with connection.getresponse() as response:
                document = _parse(response.read())
        if response.status not in (200, 201):
            raise _refusal(response.status, document)
        return document

    def _post(self, path: str, file: IO[bytes], size: int) -> dict[str, Any]:
        """For a request that is not a job, and that is safe to repeat."""
        deadline = None
        while True:
            try:
                return self._post_once(path, file, size)
            except (OSError, http.client.HTTPException, GatewayError) as error:
                if isinstance(error, GatewayError) and error.status not in RETRIED:
                    raise
                deadline = deadline or time.monotonic() + self._current_patience_s()
                if time.monotonic() >= deadline or self._closed.wait(POST_PAUSE_S):
                    failure = Unreachable(f"cannot reach the gateway at {self._url} ({error})")
                    failure.sent = False
                    raise failure from error

    def upload(self, file: IO[bytes], size: int) -> str:
        """Puts the file in the store, and returns its uri."""
        return str(self._post("/v1/artifacts", file, size)["uri"])

    def port_link(self, session: str, port: int, ttl_s: int) -> str:
        body = json.dumps({"port": port, "ttl_s": ttl_s}).encode()
        return str(self._post(_ports_path(session), io.BytesIO(body), len(body))["url"])

    def port_url(self, session: str, port: int) -> str:
        if isinstance(port, bool) or not isinstance(port, int) or not 1 <= port <= 65535:
            raise ValueError(f"port must be a number from 1 to 65535, not {port!r}")
        return f"{self._url.rstrip('/')}{_ports_path(session)}/{port}/"

    def close(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not any(call.brief for call in self._calls), CLOSE_WAIT_S)
            self._closed.set()
            sockets = [connection.sock for connection in self._connections]
        for pool in self._jobs, self._concurrent, self._signals:
            pool.close()
        for sock in filter(None, sockets):
            with contextlib.suppress(OSError):
                # Shut down the socket beneath any TLS layer, since another thread is reading that layer.
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
