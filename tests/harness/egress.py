"""Workers whose sandboxes may reach the servers of servers/egress.py, and code that talks to their proxy."""

import contextlib
import json
from pathlib import Path

from .certificates import Certificates
from .servers.egress import DECOY_IP, NO_PROXIES, SITE_IP, Decoy, Resolver, Site

SECRET = "s3cr3t-of-the-operator"

# For a session's first cell.
CLIENT = r"""
import os, socket, ssl, urllib.request
def proxy():
    return socket.create_connection(('127.0.0.1', int(os.environ['https_proxy'].rpartition(':')[2])))
def head_on(link):
    head = b''
    while not head.endswith(b'\r\n\r\n') and (byte := link.recv(1)):
        head += byte
    return head.decode()
def rest_of(link):
    return b''.join(iter(lambda: link.recv(65536), b'')).decode('latin-1')
def ask(text):
    with proxy() as link:
        link.sendall(text.encode('latin-1'))
        return rest_of(link)
def get(url, more=''):
    return ask(f'GET {url} HTTP/1.1\r\n{more}\r\n')
def tunnel(target):
    link = proxy()
    link.sendall(f'CONNECT {target} HTTP/1.1\r\n\r\n'.encode('latin-1'))
    return link, head_on(link)
def fetch(url):
    return urllib.request.urlopen(url, context=ssl.create_default_context(cafile='/tmp/ca.pem')).read()
"""


class Network(contextlib.ExitStack):
    """`site.test` leads to the site, and `decoy.test` to the decoy. The operator allows every name on
    the site's ports and the decoy's, the site's address on its own ports, and the upstreams `mirror` (over TLS, below
    /base), `untrusted` and `local`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self.tls = Certificates(self.folder / "tls", ["DNS:site.test", "DNS:*.site.test"])
        self.site = self.enter_context(Site(self.folder / "files", self.tls))
        self.decoy = self.enter_context(Decoy(self.site.port, self.site.tls_port))
        self.resolver = self.enter_context(Resolver(self.folder, {"site.test": [SITE_IP], "decoy.test": [DECOY_IP]}))
        self.plain, self.secure = f"site.test:{self.site.port}", f"site.test:{self.site.tls_port}"
        headers = {"Authorization": f"Bearer {SECRET}"}
        upstreams = {
            "mirror": {"url": f"https://{self.secure}/base/", "headers": headers, "ca_file": str(self.tls.ca)},
            "untrusted": {"url": f"https://{self.secure}", "headers": headers},
            "local": {
                "url": self.site.url,
                "headers": headers | {"X-Key": 'id="an0ther-s3cr3t" ', "Accept": "text/plain"},
            },
        }
        (self.folder / "upstreams.json").write_text(json.dumps(upstreams))
        ports = self.site.port, self.site.tls_port
        allowed = [f"*:{port}" for port in (*ports, self.decoy.port)] + [f"{SITE_IP}:{port}" for port in ports]
        self.settings = {"allowed_hosts": [*allowed, "*.internal"], "upstreams_file": self.folder / "upstreams.json"}

    def start_worker(self, fleet, env=None, **settings):
        env = NO_PROXIES | (env or {})
        return fleet.start_worker(prefix=self.resolver.prefix, env=env, **self.settings | settings)

    def open(self, session, hosts=None, **sandbox):
        """Gives a new session those hosts, by default the site's, with CLIENT and the site's authority."""
        sandbox["hosts"] = [self.plain, self.secure] if hosts is None else hosts
        session.ok(CLIENT, sandbox=sandbox, files=[{"path": "/tmp/ca.pem", "text": self.tls.ca.read_text()}])
        return session
