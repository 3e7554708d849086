"""One HTTP request and its answer."""

import json
import socket
import struct
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit


class Refusal(Exception):
    """An error answer. Without `body` it has the API's form."""

    def __init__(self, status, message="", body=None, headers=None):
        self.status, self.headers = status, headers
        self.body = {"code": status, "message": message} if body is None else body


class Hangup(Exception):
    """Closes the connection with nothing more said."""


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def begin(self):
        url = urlsplit(self.path)
        self.route_path, self.query = url.path, dict(parse_qsl(url.query))
        self.fault, self.entry = {}, {}
        if self.headers.get("Transfer-Encoding") == "chunked":
            self.body = b"".join(iter(self._read_chunk, b""))
        else:
            length = int(self.headers.get("Content-Length", 0))
            self.body = self.rfile.read(length)
            if len(self.body) < length:
                raise Hangup

    def _read_chunk(self):
        if not (line := self.rfile.readline()):
            raise Hangup
        return self.rfile.read(int(line, 16) + 2)[:-2]

    def json(self):
        try:
            return json.loads(self.body)
        except ValueError as error:
            raise Refusal(400, f"Error when parsing request: {error}") from None

    def _head(self, status, headers):
        self.entry["status"] = status
        if self.fault.get("lose_answer"):
            raise Hangup
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, status, body=b"", headers=None):
        """Bytes and text go as they are, with no type; anything else as JSON."""
        headers = dict(headers or {})
        if isinstance(body, str):
            body = body.encode()
        elif not isinstance(body, bytes):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        self._head(status, headers | ({} if status == 204 else {"Content-Length": len(body)}))
        self.wfile.write(body)

    def begin_stream(self):
        self._head(200, {"Content-Type": "application/connect+json", "Transfer-Encoding": "chunked"})

    def send_chunks(self, data):
        step = self.fault.get("split") or len(data)
        for start in range(0, len(data), step):
            chunk = data[start : start + step]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def send_frame(self, message, flags=0):
        payload = json.dumps(message).encode()
        self.send_chunks(struct.pack(">BI", flags, len(payload)) + payload)

    def end_stream(self, closing=None):
        """Without a closing frame, the body just stops."""
        if closing is not None:
            self.send_frame(closing, flags=2)
        self.wfile.write(b"0\r\n\r\n")

    def client_left(self):
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
