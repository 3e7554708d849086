"""What is particular to Docker: pulling, TLS, runtimes, an image's own settings, other engines, a full container."""

import base64
import json
import os

import pytest

from harness import images
from harness.certificates import Certificates
from harness.machine import program, wait_until
from harness.servers.docker import Docker, MockEngine
from harness.servers.registry import PASSWORD, USER, Registry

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
    changes = ["ENV FROM_IMAGE=yes", "USER root", 'ENTRYPOINT ["/missing"]', 'CMD ["--wrong"]']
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
    session = client.session()
    assert session.ok("echo $FROM_IMAGE $UID", **BASH)["stdout"] == "yes 65534\n"
    assert session.run("1")["error"]["name"] == "LanguageUnavailable"

    jobs = [client.send({"code": "true", "sandbox": {"image": other}, **BASH}) for _ in range(3)]
    assert [client.result(job)["status"] for job in jobs] == ["ok"] * 3
    assert len(worker.logs("pulling", image=other)) == 1
    refused = client.run("true", sandbox={"image": absent}, **BASH)
    assert (refused["status"], absent in refused["error"]["message"]) == ("rejected", True)
    assert registry.secret not in worker.output()


def login_folder(folder, config):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return {"DOCKER_CONFIG": folder}


def test_a_login_may_be_a_name_and_password_under_a_url(engine, private, new_fleet, tmp_path):
    registry = private(Registry())
    name = f"{registry.address}/team/shell"
    engine.cli("import", images.only_bash().tar, name)
    engine.cli("--config", registry.login, "push", name)
    engine.cli("rmi", name)
    config = {"auths": {f"https://{registry.address}/v2/": {"username": USER, "password": PASSWORD}}}
    worker = new_fleet("docker", name, docker=engine).start_worker(env=login_folder(tmp_path, config), wait=False)
    wait_until(lambda: worker.logs("pulled") or worker.logs("dependency_error"), "the pull to end")
    assert worker.logs("pulled")


def failed_pull(new_fleet, tmp_path, config):
    """The output of a worker whose pull a mock engine refuses, and the login that the engine was given."""
    with MockEngine({"/images/create": (403, {"message": "denied"})}) as mock:
        fleet = new_fleet("docker", "registry.test/shell", env=mock.environment | login_folder(tmp_path, config))
        worker = fleet.start_worker(wait=False)
        assert worker.wait() != 0
    header = mock.asked("/images/create")[0]["headers"]["X-Registry-Auth"]
    assert "hunter2" not in worker.output()
    return worker, header and json.loads(base64.urlsafe_b64decode(header))


def test_an_identity_token_reaches_the_engine(new_fleet, tmp_path):
    entry = {"auth": base64.b64encode(b"someone:").decode(), "identitytoken": "hunter2"}
    _, login = failed_pull(new_fleet, tmp_path, {"auths": {"registry.test": entry}})
    assert (login["username"], login.get("identitytoken")) == ("someone", "hunter2")


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"credHelpers": {"registry.test": "cloud"}}, "credential helper"), ('{"auths": hunter2', "is not JSON")],
    ids=["helper", "broken"],
)
def test_a_login_that_cannot_be_used_is_named(new_fleet, tmp_path, config, cause):
    worker, login = failed_pull(new_fleet, tmp_path, config)
    assert login is None
    assert cause in worker.logs("pulling")[0].get("login_error", "")
    assert cause in worker.logs()[-1]["error"]


def test_podman_is_refused(new_fleet):
    with MockEngine({"/images/.*": (200, {"Id": "sha256:0"})}, headers={"Libpod-Api-Version": "5.4.2"}) as mock:
        worker = new_fleet("docker", "any", env=mock.environment).start_worker(wait=False)
        wait_until(lambda: not worker.alive or worker.logs("ready"), "the worker to start or stop")
        assert not worker.logs("ready")
        assert worker.wait() != 0
    assert "is Podman, which is not supported" in worker.output()


def test_a_dropped_swap_limit_is_logged_and_swapping_is_turned_off(new_fleet):
    kept = {"Memory": 1 << 30, "MemorySwap": -1, "CpuQuota": 100000, "PidsLimit": 264}
    answers = {
        "/images/.*": (200, {"Id": "sha256:0"}),
        "/containers/create": (201, {"Warnings": ["Memory limited without swap."]}),
        "/containers/[^/]+/json": (200, {"HostConfig": kept}),
        "/containers/[^/]+/archive": (400, {"message": "a mock runs nothing"}),
    }
    with MockEngine(answers, info={"SwapLimit": False}) as mock:
        fleet = new_fleet("docker", "any", env=mock.environment)
        worker = fleet.start_worker()
        assert "a mock runs nothing" in fleet.client().run("1", sandbox={"memory_mb": 1024})["error"]["message"]
        worker.stop()
    assert [entry["option"] for entry in worker.logs("limit_dropped")] == ["swap"]
    assert json.loads(mock.asked("/containers/create")[0]["body"])["HostConfig"]["MemorySwappiness"] == 0


def test_files_in_an_images_volumes_are_carried_to_a_fork_or_named_as_lost(engine, new_fleet):
    carried, others = ["/workspace", "/workspace/cache"], ["/data", "/data/inner", "/workspace/../up", "/var/tmp"]
    changes = [f"--change=VOLUME {path}" for path in (*carried, *others, "/tmp", "/unused", "/unused/inner")]
    engine.cli("import", *changes, images.minimal().tar, "with-volumes")
    fleet = new_fleet("docker", "with-volumes", docker=engine)
    fleet.start_worker()
    client = fleet.client()
    parent, copy = client.session(), client.session()
    parent.ok(op="open", sandbox={"disk_mb": 1, "durable": True})
    write, read = (
        f"for path in {' '.join(carried + others)}; do {command}; done; true"
        for command in ("echo $path >$path/note && echo $path", "cat $path/note")
    )
    assert parent.ok(write, **BASH)["stdout"].split() == carried + others
    overfill = "printf %2000000s >/workspace/cache/big; rm /workspace/cache/big"
    assert "No space left" in parent.ok(overfill, **BASH)["stderr"]
    parent.ok(op="fork", into=[copy.name])
    result = copy.ok(read, **BASH)
    assert result["stdout"].split() == carried
    assert sorted(result["lost"]) == [f"the files in {path}" for path in ("/data", "/data/inner", "/up", "/var/tmp")]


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
