"""The state behind a client or a session.

It adds their default fields to each job, and remembers whether the session exists, in order to set `continues`.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ._encoding import check_name, new_name
from ._errors import SandfleetError
from ._exchange import Exchange
from ._gateway import GatewayTransport
from ._transport import SIGNAL_OPS, Reply, Transport, is_concurrent

DEFAULT_URL = "http://127.0.0.1:8000"


class ClientOptions(TypedDict, total=False):
    api_key: str
    ca_file: str
    max_connections: int
    brokers: str
    namespace: str
    kafka_options: Mapping[str, Any]
    reply_to: str
    patience_s: float


class SessionOptions(TypedDict, total=False):
    user: str
    continues: bool
    if_lost: Literal["fail", "restart"]
    backend: Literal["docker", "bwrap", "e2b", "kubernetes", "gvisor"]
    image: str
    memory_mb: int
    cpus: float
    disk_mb: int
    max_processes: int
    subprocesses: bool
    network: bool
    hosts: Sequence[str]
    idle_timeout_s: float
    durable: bool
    allowed_imports: Sequence[str]
    filesystem: bool
    writable: bool
    workdir: str
    run_as: str | int
    env: Mapping[str, str]


def _choose_transport(url: str | None, options: ClientOptions) -> Transport:
    rest: dict[str, Any] = {"patience_s": 30.0, **{name: item for name, item in options.items() if item is not None}}
    if url and "brokers" in rest:
        raise TypeError("give either a gateway's url or brokers, not both")
    if not url and "brokers" not in rest:
        url = os.environ.get("SANDFLEET_URL")
        if not url and os.environ.get("SANDFLEET_BROKERS"):
            rest["brokers"] = os.environ["SANDFLEET_BROKERS"]
    if "brokers" not in rest:
        return GatewayTransport(url or DEFAULT_URL, **rest)
    try:
        from ._kafka import KafkaTransport
    except ModuleNotFoundError as error:
        raise ImportError("Kafka needs confluent-kafka: install sandfleet with its [kafka] extra") from error
    return KafkaTransport(**rest)


def _close(transport: Transport, pid: int) -> None:
    if pid == os.getpid():
        transport.close()


class Connection:
    """A transport that is closed with its last user, or when the program ends."""

    def __init__(self, url: str | None, options: ClientOptions) -> None:
        self._url, self._options = url, options
        self._open()

    def _open(self) -> None:
        self._transport, self._pid = _choose_transport(self._url, self._options), os.getpid()
        self.close = weakref.finalize(self, _close, self._transport, self._pid)

    @property
    def transport(self) -> Transport:
        if self._pid != os.getpid():  # Its threads did not survive the fork.
            self._open()
        return self._transport


class Scope:
    def __init__(self, connection: Connection, name: str | None = None, options: SessionOptions | None = None) -> None:
        self.connection = connection
        self.name = None if name is None else check_name("session", name)
        self.options: SessionOptions = options or {}
        sandbox = dict(self.options)
        self._exists = bool(sandbox.pop("continues", False))
        self._fields = {"session": self.name, "user": sandbox.pop("user", None)}
        self._fields |= {"if_lost": sandbox.pop("if_lost", None)}
        self._sandbox = sandbox
        self._closes = 0
        self._unfinished: set[Exchange] = set()
        self._lock = threading.RLock()

    def start(self, fields: Mapping[str, Any], post: Callable[[Reply], None]) -> Exchange:
        op = fields.get("op")
        in_queue = op not in SIGNAL_OPS and not is_concurrent(fields)
        if op in SIGNAL_OPS:
            usual = {"user": self._fields["user"]}
        # A concurrent job may overtake the job that creates or closes the session, so it gets no sandbox options and no
        # `continues`.
        elif not in_queue:
            usual = {"user": self._fields["user"], "session": self.name}
        else:  # Options that the fleet refuses must not stand in the way of a close.
            usual = {**self._fields, "sandbox": None if op == "close" else self._sandbox or None}

        def ended(exchange: Exchange, reply: Reply) -> None:
            with self._lock:
                self._unfinished.discard(exchange)
                # A result from before a close says nothing of the session that comes after.
                if self.name and in_queue and isinstance(reply, dict) and closes == self._closes:
                    self._exists |= bool(reply.get("session_state"))

        exchange = Exchange(self.connection.transport, {**usual, **fields}, post, ended)
        with self._lock:
            closes = self._closes
            if op == "close":
                self._closes += 1
                self._exists = False
            # A reset asks for an empty session, so it loses nothing if there was none.
            continues = self._exists and op != "reset"
        exchange.start(continues if in_queue else None)
        with self._lock:
            if not exchange.finished:
                self._unfinished.add(exchange)
        return exchange

    def abandon(self) -> None:
        """Cancels the jobs and closes the session, without waiting for either."""
        with self._lock:
            unfinished = list(self._unfinished)
        for exchange in unfinished:
            exchange.cancel()
        self.start({"op": "close"}, lambda reply: None)

    def port_gateway(self) -> GatewayTransport:
        transport = self.connection.transport
        if not isinstance(transport, GatewayTransport):
            raise SandfleetError("ports are forwarded by a gateway, and this client talks to Kafka")
        return transport

    def list_sessions(self, labels: Mapping[str, str] | None) -> list[dict[str, Any]]:
        transport = self.connection.transport
        if not isinstance(transport, GatewayTransport):
            raise SandfleetError("sessions are listed by a gateway, and this client talks to Kafka")
        return transport.list_sessions(labels or {})

    def copies(self, into: int | str | Sequence[str]) -> list[Scope]:
        if isinstance(into, int):
            into = [new_name() for _ in range(into)]
        names = [into] if isinstance(into, str) else into
        return [Scope(self.connection, name, {**self.options, "continues": True}) for name in names]
