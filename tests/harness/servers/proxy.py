"""A TCP proxy on loopback that a test can break."""

import contextlib
import socket
import threading

from ..machine import free_port


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards `address` to a loopback port, or to a Unix socket given by its path."""

    def __init__(self, target):
        self._target = target
        self._lock = threading.Lock()
        self._connections = set()
        self._flowing = threading.Event()
        self._listener = None
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.restore()

    def cut(self):
        """Closes every connection and refuses new ones."""
        with self._lock:
            listener, self._listener = self._listener, None
            for connection in self._connections:
                _shut(connection)
        if listener:
            _shut(listener)
            self._acceptor.join()
            listener.close()
        self._flowing.set()

    def stall(self):
        """Holds back every byte and closes nothing, like a network that drops packets."""
        self._flowing.clear()

    def restore(self):
        self._flowing.set()
        if not self._listener:
            self._listener = socket.create_server(("127.0.0.1", self.port))
            self._acceptor = threading.Thread(target=self._accept, args=[self._listener], daemon=True)
            self._acceptor.start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, near):
        tcp = isinstance(self._target, int)
        with near, socket.socket(socket.AF_INET if tcp else socket.AF_UNIX) as far, contextlib.suppress(OSError):
            far.connect(("127.0.0.1", self._target) if tcp else str(self._target))
            for connection in (near, far) if tcp else (near,):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                if not self._listener:
                    return
                self._connections |= {near, far}
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()
            with self._lock:
                self._connections -= {near, far}

    def _pump(self, source, sink):
        try:
            while True:
                data = source.recv(65536)
                self._flowing.wait()
                if not data:
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(data)
        except OSError:
            _shut(source)
            _shut(sink)

    close = cut

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
