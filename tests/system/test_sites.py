"""What a worker knows of its own site: whether it works, and how much memory is free there."""

import re
import shutil

from harness import images
from harness.cgroups import MemoryCgroup
from harness.client import outcome
from harness.machine import run, wait_until
from harness.program import BINARY, environment
from harness.servers.docker import Docker, MockEngine
from harness.servers.proxy import Proxy

BASH = {"language": "bash"}
NO_FLEET = {"SANDFLEET_BROKERS": None, "SANDFLEET_REDIS": None}


def memory_finding(fleet, *argv, env=None, prefix=()):
    doctor = fleet.spawn(
        "doctor", "--json", f"--run-dir={fleet.run_dir}", *argv, env=NO_FLEET | (env or {}), prefix=prefix
    )
    doctor.wait()
    (finding,) = doctor.logs(check=f"{fleet.backend}.memory")
    return finding


def free_mb(finding):
    return int(re.search(r"could use (\d+) MB", finding["detail"])[1])


def test_free_memory_is_what_the_enclosing_cgroup_allows(private, new_fleet, backend):
    cgroup = private(MemoryCgroup(600, for_engine=backend == "docker"))
    engine = private(Docker(options=cgroup.engine_options)) if backend == "docker" else None
    prefix = () if engine else cgroup.prefix
    fleet = new_fleet(backend, images.minimal(), docker=engine, memory_headroom_mb=0)
    fleet.start_worker(prefix=prefix, env={"ASAN_OPTIONS": "quarantine_size_mb=0"})
    session = fleet.client().session()
    session.ok("1")
    roomy = memory_finding(fleet, "--memory-headroom-mb=300", prefix=prefix)
    assert (roomy["verdict"], 300 < free_mb(roomy) <= 600) == ("ok", True), roomy

    session.ok("held = b'x' * (200 << 20); [open(path, 'wb').write(bytes(50 << 20)) for path in ('file', '/tmp/file')]")
    short = memory_finding(fleet, "--memory-headroom-mb=300", prefix=prefix)
    assert (short["verdict"], 260 < free_mb(roomy) - free_mb(short) < 340) == ("warn", True), short
    assert "--memory-headroom-mb" in short["remedy"]


def test_the_embedded_stack_runs_a_job_with_little_memory_free(private):
    cgroup = private(MemoryCgroup(300))
    argv = [*cgroup.prefix, BINARY, "run", "--backend=bwrap", "--image", images.minimal().root, "-c", "print(6 * 7)"]
    assert run(*argv, env=environment({"ASAN_OPTIONS": "quarantine_size_mb=0"})).split() == ["42"]


def test_cached_files_count_as_free(private, new_fleet):
    cgroup, fleet = private(MemoryCgroup(400)), new_fleet("bwrap", images.minimal())
    before = free_mb(memory_finding(fleet, prefix=cgroup.prefix))
    run(*cgroup.prefix, "sh", "-c", 'head -c 150M /dev/zero >"$0"', fleet.directory / "cached")
    # The kernel charges a page at once, but may take two seconds to count it as cached.
    wait_until(lambda: free_mb(memory_finding(fleet, prefix=cgroup.prefix)) > before - 75, "the file to count", 10)


def test_an_engine_elsewhere_is_not_measured_by_this_machine(new_fleet):
    fleet = new_fleet("docker")
    with MockEngine(info={"MemTotal": 8 << 30, "KernelVersion": "another"}) as engine:
        unbounded, capped, few = (
            memory_finding(fleet, "--memory-mb=1024", flag, env=engine.environment)
            for flag in ("--max-sandboxes=100", "--total-memory-mb=8000", "--max-sandboxes=16")
        )
    assert [each["verdict"] for each in (unbounded, capped, few)] == ["warn", "ok", "ok"]
    assert "102400 MB on a machine of 8192 MB" in unbounded["detail"]
    assert "cannot be measured" in capped["detail"]


def health_of(worker):
    return [entry["event"] == "site_healthy" for entry in worker.logs() if entry["event"].startswith("site_")]


def test_an_engine_that_is_cut_off_or_silent_is_noticed_with_no_job(private, new_fleet, services):
    proxy = private(Proxy(services.docker.socket))
    fleet = new_fleet("docker", images.only_bash(), env={"DOCKER_HOST": f"tcp://{proxy.address}"})
    worker = fleet.start_worker()
    for count, fault in enumerate((proxy.cut, proxy.stall), 1):
        fault()
        worker.wait_for("site_unhealthy", count)
        proxy.restore()
        worker.wait_for("site_healthy", count)
    assert fleet.client().run("echo ran", **BASH)["stdout"] == "ran\n"
    assert health_of(worker) == [False, True] * 2


def test_a_creation_ends_when_its_engine_falls_silent(new_fleet):
    """And not after the minute for which one request may take."""
    answers = {"/images/.*": (200, {"Id": "sha256:0"})}
    with MockEngine(answers, hangs_from="/containers/create") as engine:
        fleet = new_fleet("docker", "any", env=engine.environment, slot_timeout="1s")
        worker = fleet.start_worker()
        assert fleet.client().run("1")["status"] == "unavailable"
        assert "has answered nothing" in worker.wait_for("dependency_error", dependency="docker")["error"]
        assert health_of(worker) == [False]
        worker.stop()


def test_one_jobs_image_or_options_leave_the_site_healthy(new_fleet):
    answers = {
        "/images/any/json": (200, {"Id": "sha256:0"}),
        "/images/create": (500, {"message": "the registry is down"}),
        "/containers/create": (400, {"message": "no such limit"}),
    }
    with MockEngine(answers) as engine:
        fleet = new_fleet("docker", "any", env=engine.environment, allowed_images="other", slot_timeout="1s")
        worker, client = fleet.start_worker(), fleet.client()
        assert outcome(client.run("1", sandbox={"image": "other"})) == ("unavailable", "BackendUnavailable")
        assert client.run("1")["status"] == "rejected"
        worker.stop()
    assert health_of(worker) == []


def test_a_run_directory_that_breaks_and_is_mended(new_fleet):
    fleet = new_fleet("bwrap", images.only_bash(), slot_timeout="1s")
    worker, client = fleet.start_worker(), fleet.client()
    shutil.rmtree(fleet.run_dir)
    fleet.run_dir.touch()
    assert client.run("true", **BASH)["status"] == "unavailable"
    assert "--run-dir" in worker.wait_for("site_unhealthy")["error"]
    fleet.run_dir.unlink()
    worker.wait_for("site_healthy")
    wait_until(lambda: client.run("true", **BASH)["status"] == "ok", "a job to run")
