"""envd's process service, over Connect RPC with JSON."""

import base64
import contextlib
import json
import queue
import signal
import struct
import subprocess
import threading
import time

from . import faults
from .exchange import Hangup, Refusal
from .vm import PATH, USERS

STATUSES = {"invalid_argument": 400, "unauthenticated": 401, "not_found": 404, "internal": 500, "unimplemented": 501}
REMEMBERED_S = 30
# Tells the pid as the sandbox sees it. Through a shell a missing program exits with 127, as under envd.
LAUNCH = 'cd "$0" 2>/dev/null || exit; unset OLDPWD; echo $$; exec "$@"'


def _error(code, message):
    return Refusal(STATUSES[code], body={"code": code, "message": message})


class Stream:
    """A reader of one process. While it lags, the process's writes stall."""

    def __init__(self):
        self.events = queue.Queue(8)
        self.open = True
        self.fault = None

    def offer(self, event):
        while self.open:
            with contextlib.suppress(queue.Full):
                return self.events.put(event, timeout=0.1)
        return None


class Process:
    def __init__(self, sandbox, request, user):
        self.vm, self.config, self.tag = sandbox.vm, request["process"], request.get("tag")
        self.streams, self.end, self.ended_at = [], None, None
        self.lock, self.writing = threading.Lock(), threading.Lock()
        home = USERS[user][1]
        env = {"PATH": PATH, "HOME": home, "USER": user, "LOGNAME": user}
        env |= sandbox.request.get("envVars", {}) | self.config.get("envs", {})
        cwd = self.config.get("cwd") or home
        argv = ["/bin/sh", "-c", LAUNCH, cwd, self.config["cmd"], *self.config.get("args", [])]
        stdin = subprocess.PIPE if request.get("stdin", True) else subprocess.DEVNULL
        self.child = self.vm.spawn(argv, user, env, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        if not (line := self.child.stdout.readline()):
            raise _error("invalid_argument", f"cwd '{cwd}' does not exist: {self.child.communicate()[1].decode()}")
        self.pid = int(line)

    def _pump(self, name):
        with getattr(self.child, name) as pipe:
            while data := pipe.read1(32768):
                for stream in list(self.streams):  # With none, the output is lost.
                    stream.offer({"data": {name: base64.b64encode(data).decode()}})

    def watch(self):
        errors = threading.Thread(target=self._pump, args=["stderr"], daemon=True)
        errors.start()
        self._pump("stdout")
        errors.join()
        code = self.child.wait()
        if code < 0:
            end = {"exitCode": -1, "status": f"signal: {signal.strsignal(-code).lower()}"}
        else:
            end = {"exited": True, "status": f"exit status {code}"} | ({"exitCode": code} if code else {})
        with self.lock:
            self.ended_at = time.monotonic()
            self.end = {"end": end | ({"error": end["status"]} if code else {})}
        for stream in list(self.streams):
            stream.offer(self.end)
        self.close_stdin()

    def attach(self):
        stream = Stream()
        with self.lock:
            self.streams.append(stream)
            if self.end:
                stream.offer(self.end)
        return stream

    def end_streams(self, how):
        for stream in list(self.streams):
            stream.fault = how

    def signal(self, name):
        self.vm.shell('kill -s "$1" "$2"', name, str(self.pid))

    def write(self, data):
        if not self.child.stdin:
            raise _error("internal", "stdin not enabled or closed")
        try:
            with self.writing:
                self.child.stdin.write(data)
                self.child.stdin.flush()
        except (OSError, ValueError) as error:
            raise _error("internal", f"error writing to stdin: {error}") from None

    def close_stdin(self):
        if self.child.stdin:
            with contextlib.suppress(OSError):
                self.child.stdin.close()


def _find(sandbox, request, ended_too=False):
    selector = request.get("process", {})
    for process in reversed(list(sandbox.processes.values())):
        chosen = process.pid == selector["pid"] if "pid" in selector else process.tag == selector.get("tag", "")
        if chosen and (not process.end or (ended_too and time.monotonic() - process.ended_at < REMEMBERED_S)):
            return process
    raise _error("not_found", f"process {selector} not found")


def _user(exchange):
    credentials = exchange.headers.get("Authorization", "").removeprefix("Basic ")
    if (user := base64.b64decode(credentials).decode().partition(":")[0] or "user") not in USERS:
        raise _error("unauthenticated", f"invalid username: '{user}'")
    return user


def _relay(exchange, process, stream, deadline):
    keepalive_s = int(exchange.headers.get("Keepalive-Ping-Interval", 90))
    fault, output_bytes, last_sent = exchange.fault, 0, time.monotonic()
    exchange.send_frame({"event": {"start": {"pid": process.pid}}})
    while True:
        try:
            event = stream.events.get(timeout=0.1)
        except queue.Empty:
            if exchange.client_left():
                raise Hangup from None
            event = {"keepalive": {}} if time.monotonic() - last_sent > keepalive_s else {}
        output_bytes += len(event.get("data", {}).get("stdout", "")) * 3 // 4
        if stream.fault or ("end" in fault and output_bytes > fault["after_bytes"]):
            stream.open = False
            return faults.end_stream(exchange, stream.fault or fault["end"])
        if deadline and time.monotonic() >= deadline:
            return exchange.end_stream({"error": {"code": "deadline_exceeded", "message": "context deadline exceeded"}})
        if event:
            exchange.send_frame({"event": event})
            last_sent = time.monotonic()
        if "end" in event:
            return exchange.end_stream({})


def _stream(exchange, sandbox, method):
    if "end" in exchange.fault and "after_bytes" not in exchange.fault:
        exchange.begin_stream()
        return faults.end_stream(exchange, exchange.fault["end"])
    timeout_s = int(exchange.headers.get("Connect-Timeout-Ms", 0)) / 1000
    deadline = timeout_s and time.monotonic() + timeout_s
    try:
        if exchange.body[:5] != struct.pack(">BI", 0, max(len(exchange.body) - 5, 0)):
            raise _error("invalid_argument", "protocol error: incomplete envelope")
        request = json.loads(exchange.body[5:])
        process = Process(sandbox, request, _user(exchange)) if method == "Start" else _find(sandbox, request, True)
    except Refusal as refusal:
        exchange.begin_stream()
        return exchange.end_stream({"error": refusal.body})
    stream = process.attach()
    if method == "Start":
        sandbox.processes[process.pid] = process
        threading.Thread(target=process.watch, daemon=True).start()
        if deadline:
            timer = threading.Timer(timeout_s, lambda: process.end or process.signal("KILL"))
            timer.daemon = True
            timer.start()
    try:
        exchange.begin_stream()
        return _relay(exchange, process, stream, deadline)
    finally:
        stream.open = False
        process.streams.remove(stream)


def _list(sandbox):
    running = [process for process in list(sandbox.processes.values()) if not process.end]
    found = [{"config": p.config, "pid": p.pid} | ({"tag": p.tag} if p.tag else {}) for p in running]
    return {"processes": found} if found else {}


def serve(exchange, sandbox, method):
    streaming = method in ("Start", "Connect")
    if exchange.headers.get_content_type() != ("application/connect+json" if streaming else "application/json"):
        raise Refusal(415, body=b"")
    if streaming:
        return _stream(exchange, sandbox, method)
    request = exchange.json()
    match method:
        case "List":
            return exchange.answer(200, _list(sandbox))
        case "SendInput":
            _find(sandbox, request).write(base64.b64decode(request["input"].get("stdin", ""), validate=True))
        case "CloseStdin" if sandbox.envd_version >= "0.5.2":
            _find(sandbox, request).close_stdin()
        case "SendSignal" if request.get("signal") in ("SIGNAL_SIGKILL", "SIGNAL_SIGTERM"):
            _find(sandbox, request).signal(request["signal"].removeprefix("SIGNAL_SIG"))
        case _:
            raise _error("unimplemented", f"{method} is not implemented")
    return exchange.answer(200, {})
