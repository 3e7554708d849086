"""An API server on loopback with one namespace, for the faults that a real one does not give on demand.

Its pods are real guests under Bubblewrap, each on a loopback address of its own. Nothing closes their network.
"""

import contextlib
import datetime
import http.server
import json
import os
import re
import secrets
import select
import signal
import ssl
import subprocess
import threading
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path

from .. import images
from ..machine import program
from ..program import BINARY

NAMESPACE = "boxes"
DIGEST = "sha256:" + "5" * 64


def refusal(code, message, **details):
    return code, {"kind": "Status", "status": "Failure", "code": code, "message": message, "details": details}


@dataclass
class Fault:
    """Applies to the next `times` requests of a verb. With `lost`, each has its effect and gets no answer."""

    verb: str
    times: float
    answer: tuple | None = None
    headers: dict = field(default_factory=dict)
    lost: bool = False


def _selects(selector, pod):
    wanted = dict(term.split("=") for term in selector.split(",") if term)
    return wanted.items() <= pod["metadata"]["labels"].items()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def _answer(self, code, body, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(code)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, events):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            line = json.dumps(event).encode() + b"\n"
            for piece in (line[:40], line[40:]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def _serve(self):
        api, url = self.server.api, urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        pods, name = re.fullmatch(rf"/api/v1/namespaces/{NAMESPACE}(/pods)?(?:/(.+))?", url.path).groups()
        reading = "namespace" if not pods else "get" if name else "watch" if "watch" in query else "list"
        verb = {"POST": "create", "DELETE": "delete"}.get(self.command, reading)
        fault = api.take_fault(verb, query)
        if self.headers["Authorization"] != f"Bearer {api.token}":
            self._answer(*refusal(401, "Unauthorized"))
        elif fault and fault.answer:
            self._answer(*fault.answer, fault.headers)
        elif verb == "watch":
            self._stream(api.watch(query))
        else:
            with api.changed:
                code, answer = getattr(api, f"_{verb}")(name, query, body)
                answer = json.dumps(answer).encode()
            self.close_connection = bool(fault)
            if not fault:
                self._answer(code, answer)

    do_GET = do_POST = do_DELETE = _serve


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        with contextlib.suppress(OSError):  # A worker hangs up on a watch that it no longer wants.
            raise  # noqa: PLE0704


class MockApi(contextlib.AbstractContextManager):
    """`pending`, if set, is the status of each new pod, which then does not start. `quota` bounds the pods."""

    def __init__(self, directory, certificates):
        self.pods, self.requests, self.created = {}, [], []
        self.pending, self.quota, self.page_size = None, 1000, 1000
        self.changed = threading.Condition()
        self._events, self._oldest_version, self._faults, self._guests, self._closed = [], 0, [], {}, False
        self._token_file = Path(directory, "token")
        self.rotate_token()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.api = self
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificates.server_cert, certificates.server_key)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.kubeconfig = Path(directory, "kubeconfig")
        self.kubeconfig.write_text(
            f"current-context: mock\n"
            f"contexts: [{{name: mock, context: {{cluster: mock, user: worker, namespace: {NAMESPACE}}}}}]\n"
            f"clusters:\n- name: mock\n  cluster:\n    server: https://127.0.0.1:{self._server.server_port}\n"
            f"    certificate-authority: {certificates.ca}\n"
            f"users:\n- name: worker\n  user:\n    tokenFile: token\n"
        )
        self.environment = {
            "SANDFLEET_KUBECONFIG": self.kubeconfig,
            "SANDFLEET_KUBERNETES_GUEST_IMAGE": "guest",
            "SANDFLEET_KUBERNETES_ALLOW_OPEN_NETWORK": "true",
        }

    def rotate_token(self):
        """The old one stops working at once."""
        self.token = secrets.token_hex(16)
        self._token_file.with_suffix(".new").write_text(self.token + "\n")
        self._token_file.with_suffix(".new").rename(self._token_file)

    def fail(self, verb, answer=None, times=float("inf"), **options):
        """The verbs are namespace, create, get, list, watch and delete."""
        with self.changed:
            self._faults.append(Fault(verb, times, answer, **options))

    def mend(self):
        with self.changed:
            self._faults.clear()

    def take_fault(self, verb, query):
        with self.changed:
            self.requests.append((verb, query))
            fault = next((each for each in self._faults if each.verb == verb and each.times), None)
            if fault:
                fault.times -= 1
            return fault

    def count(self, verb):
        return sum(each == verb for each, _ in self.requests)

    def _record(self, kind, pod):
        pod["metadata"]["resourceVersion"] = str(len(self._events) + 1)
        self._events.append(json.loads(json.dumps({"type": kind, "object": pod})))
        self.changed.notify_all()

    def forget_history(self):
        """As a compaction does: no watch or list can go on from before now. Hold `changed` to hide changes so."""
        with self.changed:
            self._record("BOOKMARK", {"metadata": {"labels": {}}})
            self._oldest_version = len(self._events)

    def watch(self, query):
        at = int(query.get("resourceVersion", len(self._events)))
        while query.get("timeoutSeconds") != "1":
            with self.changed:
                self.changed.wait_for(lambda at=at: self._closed or at < len(self._events))
                expired, events, at = at < self._oldest_version, self._events[at:], len(self._events)
            if expired:
                yield {"type": "ERROR", "object": refusal(410, "too old resource version")[1]}
            if expired or self._closed:
                return
            yield from (event for event in events if _selects(query["labelSelector"], event["object"]))

    def _namespace(self, name, query, body):
        return 200, {"kind": "Namespace", "metadata": {"name": NAMESPACE, "uid": str(self.kubeconfig)}}

    def _get(self, name, query, body):
        return (200, self.pods[name]) if name in self.pods else refusal(404, f'pods "{name}" not found', name=name)

    def _list(self, name, query, body):
        version, _, after = query.get("continue", f"{len(self._events)}/+").partition("/+")
        if int(version) < self._oldest_version:
            return refusal(410, "The provided continue parameter is too old")
        names = sorted(n for n, pod in self.pods.items() if n > after and _selects(query.get("labelSelector", ""), pod))
        page = names[: min(self.page_size, int(query["limit"]))]
        metadata = {"resourceVersion": version} | ({"continue": f"{version}/+{page[-1]}"} if page != names else {})
        return 200, {"kind": "PodList", "metadata": metadata, "items": [self.pods[name] for name in page]}

    def _create(self, name, query, pod):
        name = pod["metadata"]["name"]
        if len(self.pods) >= self.quota:  # As in Kubernetes, admission comes before the name is looked at.
            return refusal(403, f'pods "{name}" is forbidden: exceeded quota: few, limited: pods={self.quota}')
        if name in self.pods:
            return refusal(409, f'pods "{name}" already exists', name=name)
        if "dryRun" not in query:
            self.created.append(name)
            self.add(pod | {"status": self.pending or {"phase": "Pending"}})
            if not self.pending:
                threading.Thread(target=self._run, args=[name], daemon=True).start()
        return 201, pod

    def add(self, pod):
        """Only the object, with no guest."""
        with self.changed:
            self.pods[pod["metadata"]["name"]] = pod
            self._record("ADDED", pod)

    def set_status(self, name, status):
        with self.changed:
            if name in self.pods:
                self.pods[name]["spec"]["nodeName"] = "mock"
                self.pods[name]["status"] = self.pods[name]["status"] | status
                self._record("MODIFIED", self.pods[name])

    def _start_guest(self, container, address):
        """Returns Bubblewrap's process, and the guest's pid."""
        _, *arguments = (word.replace("$(SANDFLEET_POD_ADDRESS)", address) for word in container["command"])
        argv = [program("bwrap", "bubblewrap"), "--unshare-user", "--unshare-pid", "--unshare-ipc", "--as-pid-1"]
        argv += ["--die-with-parent", "--uid", "65534", "--dev", "/dev", "--proc", "/proc", "--clearenv"]
        for folder in ("usr", "etc", "bin", "lib", "lib64"):
            argv += ["--ro-bind-try", images.minimal().root / folder, f"/{folder}"]
        for folder in ("/workspace", "/tmp", "/dev/shm"):
            argv += ["--tmpfs", folder]
        for variable in container["env"]:
            argv += ["--setenv", variable["name"], variable.get("value", address)]
        argv += ["--ro-bind", BINARY.parent / "worker/guest/guest", "/guest", "--info-fd", "1", "/guest", *arguments]
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        info = b""
        with process.stdout:  # Bubblewrap dies if this closes before it has written all, and leaves its child waiting.
            while not info.endswith(b"}\n") and (line := process.stdout.readline()):
                info += line
        return process, json.loads(info)["child-pid"]

    def _run(self, name):
        address = "127." + ".".join(str(1 + secrets.randbelow(250)) for _ in range(3))
        with self.changed:
            if name not in self.pods or self._closed:
                return
            (container,) = self.pods[name]["spec"]["containers"]
        process, pid = self._start_guest(container, address)  # Slow on a busy machine, so requests go on meanwhile.
        with self.changed:
            self._guests[name] = pid
            if name not in self.pods:
                self.kill(name)
            state = {"name": container["name"], "imageID": f"example.test/image@{DIGEST}", "state": {"running": {}}}
            self.set_status(name, {"phase": "Running", "podIP": address, "containerStatuses": [state]})
        code = process.wait()
        with self.changed:
            if self._guests.pop(name, None):
                self.report_end(name, code)

    def report_end(self, name, code, reason="Error", status=None):
        state = {"name": "sandbox", "state": {"terminated": {"exitCode": code, "reason": reason}}}
        phase = "Failed" if code else "Succeeded"
        self.set_status(name, {"phase": phase, "containerStatuses": [state]} | (status or {}))

    def signal(self, name, number):
        os.kill(self._guests[name], number)

    def kill(self, name):
        """Kills all of the pod's processes at once, and leaves its status as it is. Returns once they have ended."""
        with (
            self.changed,
            contextlib.suppress(KeyError, ProcessLookupError),
            open(os.pidfd_open(self._guests.pop(name))) as guest,
        ):
            signal.pidfd_send_signal(guest.fileno(), signal.SIGKILL)
            assert select.select([guest], [], [], 60)[0], "the guest did not end"

    def mark_evicted(self, name, grace_s):
        """Only in the API. The guest gets no signal, and is not killed."""
        ends = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=grace_s)
        with self.changed:
            self.pods[name]["metadata"] |= {
                "deletionTimestamp": ends.strftime("%Y-%m-%dT%H:%M:%SZ"),
                "deletionGracePeriodSeconds": grace_s,
            }
            self._record("MODIFIED", self.pods[name])

    def _delete(self, name, query, body):
        answer = self._get(name, query, body)
        if name in self.pods and "dryRun" not in query:
            self.kill(name)
            self._record("DELETED", self.pods.pop(name))
        return answer

    def load(self, image):
        """Every pod has the minimal image, whatever it names."""

    def sandboxes(self, namespace):
        return set(self.pods)

    def destroy_sandboxes(self):
        with self.changed:
            for name in list(self.pods):
                self._delete(name, {}, None)

    def __exit__(self, *exception):
        with self.changed:
            self._closed = True
            self.destroy_sandboxes()
            self.changed.notify_all()
        self._server.shutdown()
        self._server.server_close()
