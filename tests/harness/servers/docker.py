"""A private Docker Engine, and a mock one for what a real engine here would never say."""

import contextlib
import http.client
import http.server
import json
import os
import re
import secrets
import socket
import threading
import urllib.parse
from pathlib import Path

from ..machine import SUDO, digest, program, run
from .server import Server


def docker(host, *argv, **options):
    """Runs the docker command against one engine, whatever the environment says, and returns its output."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")}
    return run(program("docker", "docker-cli"), "--host", host, *argv, env=env, **options)


def _ask(host, method, path, **query):
    """Asks the engine's API directly, since the docker command takes longer to start than most requests take."""
    with contextlib.closing(http.client.HTTPConnection("engine")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.connect(host.removeprefix("unix://"))
            connection.request(method, f"{path}?{urllib.parse.urlencode(query)}")
            answer = connection.getresponse()
            body = answer.read()
        except (OSError, http.client.HTTPException) as error:
            raise RuntimeError(f"{host} did not answer {method} {path}: {error}") from error
    if answer.status >= 400:
        raise RuntimeError(f"{host} answered {method} {path} with {answer.status}: {body.decode()}")
    return json.loads(body or "null")


def describe_containers(host, label=None):
    """The API's listing of an engine's containers, running or not."""
    return _ask(host, "GET", "/containers/json", all=1, filters=json.dumps({"label": [label]} if label else {}))


def containers(host, label=None):
    """Their ids."""
    return [container["Id"] for container in describe_containers(host, label)]


def _has_interface(wanted):
    return any(name == wanted for _, name in socket.if_nameindex())


class Docker(Server):
    """`host` is its Unix socket, and `environment` points a worker at it: over mutual TLS if `tls` is given.

    The engine lives in a network namespace of its own, where a container with a network reaches `gateway` and
    nothing of this machine. With `tls` or `host_network` it shares our loopback instead, say to reach a registry
    there, and then containers have no network. It runs as root, so by way of sudo for other users.
    """

    sudo = SUDO
    gateway = "172.30.0.1"

    def __init__(self, directory=None, images=(), live_restore=False, tls=None, host_network=False, options=()):
        super().__init__(directory)
        self.images, self.live_restore, self.tls = images, live_restore, tls
        self.options = options
        self.host_network = host_network or bool(tls)
        self.socket = self.directory / "docker.sock"
        self.host = f"unix://{self.socket}"
        self.environment = {"DOCKER_HOST": self.host}
        if tls:
            self.port = self.port_for("tls")
            self.environment = {
                "DOCKER_HOST": f"tcp://127.0.0.1:{self.port}",
                "DOCKER_TLS_VERIFY": "1",
                "DOCKER_CERT_PATH": str(tls.directory),
            }
        self._name = f"sf{digest(str(self.directory))}"
        self._exec = self.directory / "x"

    def cli(self, *argv, **options):
        return docker(self.host, *argv, **options)

    def load(self, image):
        if not _ask(self.host, "GET", "/images/json", filters=json.dumps({"reference": [image.tag]})):
            changes = [f"--change={change}" for change in ("ENV LANG=C.UTF-8", *image.changes)]
            self.cli("import", *changes, image.tar, image.tag)

    def in_network(self):
        """The prefix of a command that runs in the engine's network namespace, say to listen on `gateway`."""
        return [*SUDO, "nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def _idle_bridge(self):
        """--bridge=none deletes docker0, so beside a system engine name a bridge that stays unused."""
        if not _has_interface("docker0"):
            return "none"
        if not _has_interface(self._name):
            ip = [*SUDO, program("ip", "iproute2")]
            run(*ip, "link", "add", self._name, "type", "bridge")
            run(*ip, "address", "add", f"198.18.{secrets.randbelow(256)}.1/24", "dev", self._name)
        return self._name

    def configuration(self):
        return {}

    def launch(self):
        argv = [program("dockerd", "docker.io"), "--host", self.host, "--group", os.getegid(), *self.options]
        config = self.directory / "daemon.json"
        config.write_text(json.dumps(self.configuration()))
        pidfile = self.directory / "docker.pid"
        # containerd dies with the engine, which takes a zombie or a reused pid for a live one.
        run(*SUDO, "rm", "-f", pidfile, self._exec / "containerd/containerd.pid")
        argv += ["--config-file", config, "--pidfile", pidfile, "--data-root", self.data, "--exec-root", self._exec]
        argv += ["--containerd-namespace", self._name, "--containerd-plugins-namespace", f"{self._name}-plugins"]
        argv += ["--iptables=false", "--ip6tables=false", "--ip-forward=false", "--ip-masq=false"]
        argv += ["--shutdown-timeout=1", "--log-level=warn", f"--live-restore={str(self.live_restore).lower()}"]
        if self.tls:
            argv += ["--host", self.environment["DOCKER_HOST"], "--tlsverify", "--tlscacert", self.tls.ca]
            argv += ["--tlscert", self.tls.server_cert, "--tlskey", self.tls.server_key]
        if self.host_network:
            self.spawn(*argv, f"--bridge={self._idle_bridge()}")
        else:
            self.spawn("unshare", "--net", *argv, f"--bip={self.gateway}/16")

    def answers(self):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(5)
            connection.connect(str(self.socket))
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            return b" 200 " in connection.recv(64)

    def start(self):
        super().start()
        for image in self.images:
            self.load(image)
        return self

    def shut_down(self):
        """Stops the engine and leaves no container, helper process or mount. Images stay."""
        if not self.pid and self._exec.exists():
            super().start()  # Only the engine can find what an earlier one left running.
        if self.pid:
            self.thaw()
            if left := containers(self.host):
                self.cli("rm", "--force", "--volumes", *left)
            self.stop()
        mounts = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
        for mount in sorted((m for m in mounts if Path(m).is_relative_to(self.directory)), reverse=True):
            run(*SUDO, "umount", "--lazy", mount)
        if self._exec.exists():
            run(*SUDO, "rm", "-rf", "--one-file-system", self._exec)
        if _has_interface(self._name):
            run(*SUDO, program("ip", "iproute2"), "link", "delete", self._name)

    def wipe(self):
        self.shut_down()
        run(*SUDO, "rm", "-rf", "--one-file-system", self.data)

    def close(self):
        self.wipe()
        super().close()


class _MockHandler(http.server.BaseHTTPRequestHandler):
    def serve(self):
        engine = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.removeprefix(f"/v{engine.VERSION}").partition("?")[0]
        engine.requests.append({"path": path, "headers": self.headers, "body": body})
        engine.hung |= path == engine.hangs_from
        if engine.hung:
            engine.closing.wait()
            return
        answers = (answer for pattern, answer in engine.answers.items() if re.fullmatch(pattern, path))
        status, answer = next(answers, (404, {"message": "No such object"}))
        content = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"API-Version": engine.VERSION, "Content-Length": len(content), **engine.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *arguments):
        pass


class MockEngine(http.server.ThreadingHTTPServer):
    """Runs nothing, and records `requests`. `answers` maps a pattern of paths to a status and a JSON body.

    `info` changes what it says of itself, and `headers` are added to every answer. From the first request for the
    path `hangs_from`, it answers nothing.
    """

    VERSION = "1.41"

    def __init__(self, answers=None, info=None, headers=None, hangs_from=None):
        super().__init__(("127.0.0.1", 0), _MockHandler)
        limits = dict.fromkeys(("MemoryLimit", "SwapLimit", "CpuCfsQuota", "PidsLimit"), True)
        self.answers = {"/_ping": (200, "OK"), "/info": (200, {"ID": "mock", **limits, **(info or {})})} | (
            answers or {}
        )
        self.headers, self.requests = headers or {}, []
        self.hangs_from, self.hung, self.closing = hangs_from, False, threading.Event()
        self.environment = {"DOCKER_HOST": f"tcp://127.0.0.1:{self.server_port}"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def asked(self, path):
        return [request for request in self.requests if request["path"] == path]
