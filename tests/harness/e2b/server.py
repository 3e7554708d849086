"""Starts the stand-in for E2B, and gives each test an account of its own on it."""

import http.client
import json
import secrets

from .. import images
from ..machine import ROOT, SUDO, program
from ..servers.server import Server
from .stand_in.cloud import DEFAULT_KEY


class Account:
    """`environment` points a worker or the SDK at it. Closing it kills its sandboxes."""

    template = "base"

    def __init__(self, port, key):
        self.port, self.key = port, key
        url = f"http://127.0.0.1:{port}"
        self.environment = {"E2B_API_KEY": key, "E2B_API_URL": url, "E2B_SANDBOX_URL": url}

    def _request(self, method, path, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            headers = {"X-API-Key": self.key, "Content-Type": "application/json"}
            connection.request(method, path, json.dumps(body), headers)
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    def call(self, method, what, body=None):
        status, answer = self._request(method, f"/stand-in/{self.key}/{what}", body)
        assert status == 200, answer
        return json.loads(answer)

    def inject(self, on, **fault):
        """stand_in/faults.py lists the faults."""
        self.call("POST", "faults", {"on": on, "times": 1, **fault})

    def unused_faults(self):
        return [fault for fault in self.call("GET", "faults") if fault["times"] > 0]

    def heal(self):
        self.call("DELETE", "faults")

    def end_streams(self, how):
        self.call("POST", "end-streams", how)

    def requests(self):
        return self.call("GET", "requests")

    def forget_requests(self):
        self.call("DELETE", "requests")

    def sandboxes(self):
        return self.call("GET", "sandboxes")

    def create(self, metadata):
        """Makes a sandbox behind the workers' backs, and returns its id."""
        body = {"templateID": self.template, "timeout": 300, "metadata": metadata, "secure": True}
        status, answer = self._request("POST", "/sandboxes", body)
        assert status == 201, answer
        return json.loads(answer)["sandboxID"]

    def kill_sandboxes(self):
        for sandbox in self.sandboxes():
            self._request("DELETE", f"/sandboxes/{sandbox['sandboxID']}", None)

    def secrets(self):
        """The key, and every token issued under it."""
        return [self.key, *self.call("GET", "tokens")]

    def shell(self, sandbox_id, script):
        """Runs a script as the sandbox's root and returns its output."""
        done = self.call("POST", "shell", {"sandbox": sandbox_id, "script": script})
        assert done["code"] == 0, done
        return done["output"]

    def close(self):
        self.call("DELETE", "account")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class E2B(Server):
    """`environment` holds its two URLs and a dummy key. It maps user ids and makes cgroups, so it runs as root."""

    sudo = SUDO

    def __init__(self, directory=None):
        super().__init__(directory)
        self.port = self.port_for("e2b")
        self._default = Account(self.port, DEFAULT_KEY)
        self.environment = self._default.environment

    def account(self, **plan):
        """A new account. PLAN in stand_in/cloud.py has what may be set."""
        account = Account(self.port, f"e2b_{secrets.token_hex(20)}")
        account.call("PUT", "account", plan)
        return account

    def launch(self):
        program("bwrap", "bubblewrap")
        python = ["env", f"PYTHONPATH={ROOT / 'tests'}", "/usr/bin/python3", "-B"]
        self.spawn(*python, "-m", "harness.e2b.stand_in", self.port, images.standard().root)

    def answers(self):
        return self._default.unused_faults() is not None

    def close(self):
        self.stop()  # Unlike a kill, this lets it remove its cgroups.
        super().close()
