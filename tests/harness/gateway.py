"""A running `sandfleet serve`, and ways to talk to it."""

import contextlib
import http.client
import json
import re
import socket
import urllib.parse

import httpx

from .machine import wait_until
from .program import flags

# A --wait for tests that let it run out. Kafka, or a live worker, must answer within it or it is blamed instead.
SHORT_WAIT_S = 10


def key_of(user):
    return f"secret-of-{user}-0123456789"


class Gateway:
    """Settings are flags. `users` get keys in the fleet's namespace, unless they are (namespace, user) pairs."""

    key_of = staticmethod(key_of)

    def __init__(self, fleet, users=(), env=None, command="serve", prefix=(), **settings):
        pairs = [user if isinstance(user, tuple) else (fleet.namespace, user) for user in users]
        keys = ",".join(f"{namespace}:{user}:{self.key_of(user)}" for namespace, user in pairs)
        env = {"SANDFLEET_API_KEYS": keys or None} | (env or {})
        settings = {"listen": "127.0.0.1:0", "log_level": "info"} | settings
        self.process = fleet.spawn(command, *flags(settings), env=env, prefix=prefix)
        self.url = self.process.wait_for("ready", count=2 if command == "dev" else 1)["url"]  # Its worker is first.
        self.port = urllib.parse.urlsplit(self.url).port

    def http(self, user=None, headers=None, **options):
        headers = ({"Authorization": f"Bearer {self.key_of(user)}"} if user else {}) | (headers or {})
        return httpx.Client(base_url=self.url, headers=headers, timeout=90, trust_env=False, **options)

    def metric(self, name):
        with self.http() as client:
            return float(re.search(rf"^sandfleet_gateway_{name} (\S+)", client.get("/metrics").text, re.MULTILINE)[1])

    def wait_for_metric(self, name, value):
        wait_until(lambda: self.metric(name) == value, f"{name} to be {value}")

    def raw(self, data):
        """A connection on which those bytes have been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=90)
        connection.sendall(data)
        return connection

    def send(self, job, headers=""):
        """Posts a job without waiting."""
        body = json.dumps(job)
        return self.raw(
            f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )


class E2BGateway(Gateway):
    """For E2B's SDKs. Both URLs are always the gateway's, and the domain is on loopback, so nothing dials E2B."""

    def __init__(self, fleet, users=("alice", "bob"), **settings):
        super().__init__(fleet, users, **settings)

    @staticmethod
    def key_of(user):
        return f"e2b_{user.encode().hex():0<40}"  # Older SDKs insist on this form.

    def options(self, user="alice"):
        """Keyword arguments for the Python SDK."""
        return {"api_key": self.key_of(user), "api_url": self.url, "sandbox_url": self.url, "domain": "localhost"}

    def env(self, user="alice"):
        return {f"E2B_{name.upper()}": value for name, value in self.options(user).items()}


def answer_on(connection):
    """The status and the JSON body of the response. Closes the connection."""
    with connection, contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read())


def events_of(response):
    """The data of each server-sent event, as it comes."""
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
