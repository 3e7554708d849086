"""What is particular to Docker: pulling, TLS, runtimes, an image's own settings, and a full container."""

import json
import os

import pytest

from harness import images
from harness.certificates import Certificates
from harness.machine import program, wait_until
from harness.servers.docker import Docker
from harness.servers.registry import Registry

BASH = {"language": "bash"}


@pytest.fixture(scope="module")
def engine(certificates, tmp_path_factory):
    """Takes only mutual TLS on its port, and has a runtime named `noting` that notes its calls."""
    runtime = tmp_path_factory.mktemp("runtime") / "noting"
    runtime.write_text(f'#!/bin/sh\necho "$*" >>"$0.calls"\nexec {program("runc", "docker.io")} "$@"\n')
    runtime.chmod(0o755)
    with Docker(tls=certificates, options=[f"--add-runtime=noting={runtime}"]) as docker:
        docker.runtime_calls = runtime.with_suffix(".calls")
        yield docker


def test_a_missing_image_is_pulled_with_the_saved_login(engine, private, new_fleet):
    registry = private(Registry())
    name, other, absent = (f"{registry.address}/team/{image}" for image in ("shell", "shell:other", "absent"))
    changes = ["ENV FROM_IMAGE=yes", "VOLUME /data", "USER root", 'ENTRYPOINT ["/missing"]', 'CMD ["--wrong"]']
    engine.cli("import", *(f"--change={change}" for change in changes), images.only_bash().tar, name)
    engine.cli("import", images.only_bash().tar, other)
    for image in (name, other):
        engine.cli("--config", registry.login, "push", image)
        engine.cli("rmi", image)

    fleet = new_fleet("docker", name, docker=engine, allowed_images=[other, absent], env={"DOCKER_CONFIG": "/missing"})
    stranger = fleet.start_worker(wait=False)
    wait_until(lambda: f"pull the image {name}" in stranger.output(), "the refusal")
    assert not stranger.logs("ready")
    stranger.kill()

    worker, client = fleet.start_worker(env={"DOCKER_CONFIG": registry.login}), fleet.client()
    assert [entry["image"] for entry in worker.logs("pulled")] == [name]
    session = client.session(sandbox={"disk_mb": 1})
    assert session.ok("echo $FROM_IMAGE $UID", **BASH)["stdout"] == "yes 65534\n"
    assert "No space left" in session.run("printf %2000000s >/data/big", **BASH)["stderr"]
    assert session.run("1")["error"]["name"] == "LanguageUnavailable"

    jobs = [client.send({"code": "true", "sandbox": {"image": other}, **BASH}) for _ in range(3)]
    assert [client.result(job)["status"] for job in jobs] == ["ok"] * 3
    assert len(worker.logs("pulling", image=other)) == 1
    refused = client.run("true", sandbox={"image": absent}, **BASH)
    assert (refused["status"], absent in refused["error"]["message"]) == ("rejected", True)
    assert registry.secret not in worker.output()


def test_a_worker_elsewhere_adopts_over_tls_and_a_stranger_is_refused(engine, services, new_fleet, tmp_path):
    fleet = new_fleet("docker", images.only_bash(), docker=engine)
    first = fleet.start_worker()
    session = fleet.client().session(**BASH)
    session.ok("x=41")
    first.stop()
    second = fleet.start_worker(docker=services.docker, env={"DOCKER_CERT_PATH": engine.tls.directory})
    result = session.ok("echo $((x + 1))")
    assert (result["stdout"], result["session_state"], result["ran_on"]["worker"]) == ("42\n", "kept", second.id)

    ours, theirs = engine.tls, Certificates(tmp_path)
    for ca, holder in ((ours, theirs), (theirs, ours)):  # Each end checks the other.
        folder = tmp_path / f"mixed-{ca is ours}"
        folder.mkdir()
        for file in (ca.ca, holder.client_cert, holder.client_key):
            (folder / file.name).symlink_to(file)
        stranger = fleet.start_worker(env={"DOCKER_CERT_PATH": folder}, wait=False)
        wait_until(lambda log=stranger.output: f"the engine at {engine.environment['DOCKER_HOST']}" in log(), "a fault")
        assert not stranger.logs("ready")
        stranger.stop()


def test_the_runtime_is_the_one_that_is_named(engine, new_fleet):
    fleet = new_fleet("docker", images.only_bash(), docker=engine)
    fleet.start_worker(docker_runtime="noting")
    fleet.client().session().ok("true", **BASH)
    (container,) = fleet.containers()
    assert container in engine.runtime_calls.read_text()
    mistaken = fleet.start_worker(docker_runtime="absent", wait=False)
    assert mistaken.wait() != 0
    assert "--docker-runtime: the engine has no runtime named absent" in mistaken.output()


def test_nesting_in_an_image_without_bwrap_runs_nothing(new_fleet):
    fleet = new_fleet("docker", images.only_bash(), nested_bwrap=True)
    fleet.start_worker()
    result = fleet.client().run("echo ran", **BASH)
    assert (result["status"], result["stdout"]) == ("rejected", "")
    assert "the image has no bwrap" in result["error"]["message"]


HOLD_EVERY_PROCESS = """
import os, threading, time
def fill():
    for _ in range(6000):
        try:
            os.posix_spawn('/bin/sleep', ['sleep', '100'], {}) if len(os.listdir('/proc')) < 150 else None
        except OSError:
            full.set()
        time.sleep(0.01)
full = threading.Event()
threading.Thread(target=fill, daemon=True).start()
full.wait(30)
"""


def test_a_container_with_no_process_to_spare_is_adopted(new_fleet):
    fleet = new_fleet("docker", images.minimal())
    first = fleet.start_worker()
    session = fleet.client().session(sandbox={"max_processes": 10})
    assert session.ok(HOLD_EVERY_PROCESS)["value"] is True

    def limit():
        return json.loads(fleet.docker.cli("inspect", *fleet.containers()))[0]["HostConfig"]["PidsLimit"]

    usual = limit()
    first.stop()
    fleet.start_worker()
    assert session.ok("full.is_set()")["session_state"] == "kept"
    wait_until(lambda: limit() == usual, "the limit to be put back")


SURVEY = """
import glob, os, socket
with socket.create_server(('localhost', 0)) as server:
    socket.create_connection(server.getsockname()).close()
assert not any(os.access(path, os.W_OK) for path in ('/.sandfleet/doors', '/.sandfleet/guest', '/etc/hosts'))
assert not os.access('/.sandfleet/doors', os.R_OK)
relayed = any(b'attach' in open(path, 'rb').read().split(bytes(1)) for path in glob.glob('/proc/[0-9]*/cmdline'))
relayed, sorted(line.split()[1].split('/')[2] for line in open('/proc/self/mounts') if ' /.sandfleet/' in line)
"""


def settles_on(session, relayed, mounts):
    """A relay that has handed over, or has been replaced, takes a moment to exit."""
    wait_until(lambda: session.run(SURVEY).get("value") == [relayed, mounts], f"relayed={relayed} and {mounts}")


def test_a_worker_beside_its_engine_needs_no_relay_and_any_other_can_still_adopt(new_fleet):
    fleet = new_fleet("docker", images.minimal())
    session = fleet.client().session()
    for settings, relayed in (({}, False), ({"run_dir": fleet.directory / "other"}, True), ({}, False)):
        worker = fleet.start_worker(**settings)
        settles_on(session, relayed, ["doors", "guest"])
        worker.stop()
    assert not [path for path in fleet.directory.glob("*/docker/*") if path.is_socket()]


@pytest.mark.parametrize(
    ("mount", "relayed", "mounts"),
    [('-t tmpfs -o mode=700 hidden "$0"', True, []), ('--bind -o noexec "$0" "$0"', False, ["doors"])],
    ids=["unseen", "noexec"],
)
def test_a_run_directory_that_the_engine_cannot_use_costs_only_speed(new_fleet, mount, relayed, mounts):
    fleet = new_fleet("docker", images.minimal())
    fleet.run_dir.mkdir(mode=0o700)
    apart = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    worker = fleet.start_worker(prefix=[*apart, "sh", "-c", f'mount {mount} && exec "$@"', fleet.run_dir])
    for _ in range(2):
        settles_on(fleet.client().session(), relayed, mounts)
    assert len(worker.logs("relayed")) == relayed
