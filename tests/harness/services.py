"""The services that all tests share, and the tests/services command."""

import argparse
import functools
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from . import gvisor, images, machine
from .cluster.node import INSIDE, Node
from .e2b.server import E2B
from .servers.docker import Docker
from .servers.kafka import Kafka, class_archive
from .servers.redis import Redis
from .servers.s3 import S3, minio

# SFTEST_NAME_IMAGE names each in the engine, and SFTEST_NAME_ROOT its root directory.
IMAGES = {
    "minimal": images.minimal,
    "standard": images.standard,
    "oldest_python": images.oldest_python,
    "newest_python": images.newest_python,
}


class NodeKafka(Kafka):
    ip = Node.ip


class NodeRedis(Redis):
    ip = Node.ip

    def __init__(self, directory):
        super().__init__(directory, settings={"protected-mode": "no"})


class NodeS3(S3):
    ip = Node.ip


# Inside a node's network, they listen where its pods reach them too. The engine has a Unix socket, and serves all.
NODE = os.environ.get(INSIDE)
SERVERS = [NodeKafka, NodeRedis, NodeS3, E2B] if NODE else [Kafka, Redis, S3, E2B]


def _directory(kind):
    folder = Node(NODE).directory / "services" if NODE and not issubclass(kind, Docker) else machine.home() / "shared"
    return folder / kind.__name__.lower()


def _start(kind):
    server = kind(_directory(kind))
    if not server.pid:
        machine.say(f"Starting {kind.__name__}")
        if not issubclass(kind, Docker):  # Drops stale data, and ports that may have been taken since.
            server.close()
            server = kind(_directory(kind))
    return server.start()


def install():
    """Gets what the servers need, and leaves none running."""
    for download in (class_archive, Redis.executable, minio, gvisor.runsc):
        download()


def engine():
    with machine.locked("services"):
        return _start(Docker)


def stop_servers(folder):
    """Ends those that have their state in that folder."""
    for kind in (Kafka, Redis, S3, E2B, NodeKafka, NodeRedis, NodeS3):
        if (directory := folder / kind.__name__.lower()).exists():
            kind(directory).close()


class Services:
    """Starts whatever is not running yet. Tests never stop these; they start private ones for that.

    `node` is the Kubernetes node in whose network this process is, if any.
    """

    def __init__(self):
        with machine.locked("services"), ThreadPoolExecutor(8) as pool:
            built = {name: pool.submit(build) for name, build in IMAGES.items()}
            runsc = pool.submit(gvisor.runsc)
            self.kafka, self.redis, self.s3, self.e2b, self.docker = pool.map(_start, [*SERVERS, Docker])
            self.images = {name: image.result() for name, image in built.items()}
            self.runsc = runsc.result()
            list(pool.map(self.docker.load, self.images.values()))
        self.node = NODE and Node(NODE, self.docker)
        self.environment = {
            "SANDFLEET_BROKERS": self.kafka.brokers,
            "SANDFLEET_REDIS": self.redis.url,
            "SANDFLEET_IMAGE": self.images["standard"].tag,
            **self.docker.environment,
            **self.s3.environment,
            **self.e2b.environment,
            "SFTEST_BUCKET": self.s3.bucket,
        }
        for name, image in self.images.items():
            self.environment[f"SFTEST_{name.upper()}_IMAGE"] = image.tag
            self.environment[f"SFTEST_{name.upper()}_ROOT"] = str(image.root)

    @functools.cached_property
    def runsc_docker(self):
        """A second engine, with gVisor as a runtime. It starts when a test first asks for it."""
        with machine.locked("runsc-docker"):
            engine = _start(gvisor.RunscDocker)
            for name in ("minimal", "standard"):
                engine.load(self.images[name])
        return engine


def up():
    for name, value in Services().environment.items():
        print(f"export {name}={shlex.quote(value)}")


def down():
    with machine.locked("services"):
        stop_servers(machine.home() / "shared")
        for kind in (Docker, gvisor.RunscDocker):
            kind(_directory(kind)).shut_down()


def status():
    running = {kind.__name__: kind(_directory(kind)).pid for kind in (*SERVERS, Docker, gvisor.RunscDocker)}
    for name, pid in running.items():
        print(f"{name}: {f'running, pid {pid}' if pid else 'stopped'}")
    sys.exit(0 if any(running.values()) else 3)


def main():
    commands = {"up": up, "down": down, "status": status, "python": lambda: print(machine.python())}
    parser = argparse.ArgumentParser(
        prog="tests/services",
        description="up installs runsc, installs and starts Kafka, Redis, Docker, S3 and the stand-in for E2B, and "
        "prints export lines; down stops them; status exits with 3 if none runs; python prints the "
        "path of the tests' interpreter.",
    )
    parser.add_argument("command", choices=commands)
    try:
        commands[parser.parse_args().command]()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"tests/services: {error}")


if __name__ == "__main__":
    main()
