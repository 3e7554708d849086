"""An image registry on loopback, which wants a password."""

import base64
import json
import socket

from ..machine import program
from .server import Server

USER, PASSWORD = "puller", "open sesame"
PASSWORD_BCRYPT = "$2b$04$pSEcgCQI/OC.dxw5seiEwu9BXmbVnqkulIfnYokCno/KawXTpzSV2"


class Registry(Server):
    """`address` begins an image's name, and `login` is a DOCKER_CONFIG folder as `docker login` would leave it."""

    def __init__(self, directory=None):
        super().__init__(directory)
        self.port = self.port_for("registry")
        self.address = f"127.0.0.1:{self.port}"
        self.login = self.directory / "login"
        self.secret = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()

    def launch(self):
        self.login.mkdir(exist_ok=True)
        (self.login / "config.json").write_text(json.dumps({"auths": {self.address: {"auth": self.secret}}}))
        users, config = self.directory / "htpasswd", self.directory / "config.yml"
        users.write_text(f"{USER}:{PASSWORD_BCRYPT}\n")
        settings = {
            "version": "0.1",
            "http": {"addr": self.address},
            "storage": {"filesystem": {"rootdirectory": str(self.data)}},
            "auth": {"htpasswd": {"realm": "test", "path": str(users)}},
        }
        config.write_text(json.dumps(settings))
        self.spawn(program("docker-registry", "docker-registry"), "serve", config)

    def answers(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
        return True
