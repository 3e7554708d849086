"""The servers for tests of `hosts`, all on loopback: a site, a decoy, a resolver and an outbound proxy."""

import collections
import contextlib
import os
import random
import socket
import socketserver
import struct
import sys
import threading
import urllib.parse
from pathlib import Path

from ..machine import SUDO, free_port, run
from .web import WebServer

SITE_IP, DECOY_IP = "127.0.0.1", "127.0.0.2"
BLOCK = bytes(range(256)) * 4096
# A worker would otherwise dial through this machine's own proxy, if it has one.
NO_PROXIES = {case(f"{kind}_proxy"): None for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)}
Seen = collections.namedtuple("Seen", "method path headers body")


def _serve(stack, server):
    server.daemon_threads = True
    server.handle_error = lambda *arguments: None
    threading.Thread(target=stack.enter_context(server).serve_forever, args=[0.05], daemon=True).start()
    stack.callback(server.shutdown)


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True


class Site(WebServer):
    """Serves the files in `folder` and the paths below, at `port` and `tls_port`. `seen` lists the requests."""

    otherwise = None  # The status for any other path, which by default gets "hello".

    def __init__(self, folder, tls):
        self.folder, self.seen, self.sent_bytes = Path(folder), [], 0
        self.abandoned, self.released = threading.Event(), threading.Event()
        super().__init__(tls)
        self.port, self.tls_port = (urllib.parse.urlsplit(url).port for url in (self.url, self.tls_url))

    def serve(self, request):
        while request.headers["Transfer-Encoding"] and (size := int(request.rfile.readline(), 16)):
            request.body += request.rfile.read(size + 2)[:-2]
        self.seen.append(Seen(request.command, request.path, request.headers, request.body))
        path, _, query = request.path.removeprefix("/base").partition("?")
        file = self.folder / path[1:] / ("index.html" if path.endswith("/") else "")
        if path == "/raw":  # The query is the whole response.
            request.wfile.write(urllib.parse.unquote_to_bytes(query))
            request.close_connection = not query.startswith("HTTP/1.1%20101")
            while not request.close_connection and (data := request.rfile.read1()):
                request.wfile.write(data.upper())
        elif path == "/reset":
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nthe start")
            self.released.wait(120)
            request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            request.rfile.close()
            request.connection.close()
            request.close_connection = True
        elif path == "/blocks":
            self._send(request, [BLOCK] * int(query))
        elif self.otherwise and not file.is_file():
            request.answer(self.otherwise, "")
        else:
            self._send(request, [file.read_bytes() if file.is_file() else b"hello"])

    def _send(self, request, pieces):
        request.send_response(200)
        request.send_header("Content-Length", sum(map(len, pieces)))
        request.send_header("Content-Type", "text/html" if request.path.endswith("/") else "text/plain")
        request.end_headers()
        try:
            for piece in [] if request.command == "HEAD" else pieces:
                request.wfile.write(piece)
                self.sent_bytes += len(piece)
        except OSError:
            self.abandoned.set()
            raise


class Decoy(contextlib.ExitStack):
    """Counts `connections` at DECOY_IP on those ports, and at both addresses on its own `port`."""

    def __init__(self, *ports):
        super().__init__()
        self.port, self.connections = free_port(), []
        for address in (SITE_IP, self.port), *((DECOY_IP, port) for port in (self.port, *ports)):
            _serve(self, _Listener(address, lambda *arguments, address=address: self.connections.append(address)))


class Resolver(contextlib.ExitStack):
    """The only DNS server of a worker that is started with `prefix`. `asked` lists the names of its A queries.

    `names` maps a name to its IPv4 addresses, or to a function that returns them. Any other does not exist.
    """

    _BIND = "import socket, sys; s = socket.socket(type=socket.SOCK_DGRAM); s.bind((sys.argv[1], 53)); "
    _BIND += "socket.send_fds(socket.socket(fileno=0), [b'x'], [s.fileno()])"

    def __init__(self, folder, names):
        super().__init__()
        self.names, self.asked = names, []
        ip = f"127.53.{random.randint(1, 254)}.{random.randint(1, 254)}"
        server = socketserver.ThreadingUDPServer((ip, 53), self._answer, bind_and_activate=False)
        ours, theirs = socket.socketpair()
        with ours, theirs, server.socket:
            run(*SUDO, sys.executable, "-c", self._BIND, ip, stdin=theirs)
            server.socket = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        _serve(self, server)
        Path(folder, "resolv.conf").write_text(f"nameserver {ip}\nsearch .\noptions timeout:30 attempts:1\n")
        Path(folder, "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
        script = 'for f in resolv.conf nsswitch.conf; do mount --bind "$0/$f" "/etc/$f" || exit; done; exec "$@"'
        self.prefix = ["unshare", "--mount", "--propagation=slave", "sh", "-c", script, folder]
        if os.geteuid() != 0:
            self.prefix[1:1] = ["--map-current-user", "--keep-caps"]
            self.prefix += ["setpriv", "--ambient-caps=-all", "--inh-caps=-all"]

    def _answer(self, request, client, server):
        query, labels, at = request[0], [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        name, addresses = ".".join(labels), []
        if query[at + 1 : at + 3] == b"\0\1":
            self.asked.append(name)
            addresses = self.names.get(name, [])
            addresses = addresses() if callable(addresses) else addresses
        head = query[:2] + struct.pack("!5H", 0x8180 if name in self.names else 0x8183, 1, len(addresses), 0, 0)
        records = [struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address) for address in addresses]
        server.socket.sendto(head + query[12 : at + 5] + b"".join(records), client)


class OutboundProxy(contextlib.ExitStack):
    """Takes CONNECT, and joins each tunnel to that port of the site, whatever the host. `heads` lists the requests."""

    def __init__(self, site):
        super().__init__()
        self.heads, self._ports = [], (site.port, site.tls_port)
        self.address = f"127.0.0.1:{(port := free_port())}"
        _serve(self, _Listener(("127.0.0.1", port), self._tunnel))

    def _tunnel(self, near, client, server):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := near.recv(1)):
            head += byte
        self.heads.append(head.decode())
        port = int(head.split()[1].rpartition(b":")[2])
        assert port in self._ports
        with socket.create_connection((SITE_IP, port)) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self._pump, args=[near, far], daemon=True).start()
            self._pump(far, near)

    @staticmethod
    def _pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
