"""What the plug-ins for Inspect, Harbor and mini-swe-agent share. test_frameworks.py runs the harnesses themselves."""

import asyncio

import pytest

from harness import images
from harness.gateway import Gateway
from harness.machine import wait_until
from sandfleet._gateway import GatewayTransport
from sandfleet.frameworks import FleetError, SandboxOptions, _compose
from sandfleet.frameworks._sandbox import OUTPUT_MAX, TaskSandbox

AWAIT_GO = "touch started; until [ -e go ]; do sleep 0.05; done; echo went"


def in_sandbox(gateway, scenario, **options):
    async def main():
        sandbox = TaskSandbox(SandboxOptions(url=gateway and gateway.url, **options))
        await sandbox.start()
        try:
            await scenario(sandbox)
        finally:
            await sandbox.close()

    asyncio.run(main())


def shell(sandbox, line, **options):
    return asyncio.ensure_future(sandbox.run(["sh", "-c", line], **options))


async def await_file(sandbox, name):
    assert (await shell(sandbox, f"until [ -e {name} ]; do sleep 0.05; done", timeout_s=90)).exit_code == 0


def test_commands_run_side_by_side(served):
    async def scenario(sandbox):
        waiting = shell(sandbox, AWAIT_GO)
        await await_file(sandbox, "started")
        many = await asyncio.gather(*(shell(sandbox, f"echo {number}") for number in range(80)))
        assert [int(done.stdout) for done in many] == list(range(80))
        await shell(sandbox, "touch go")
        assert (await waiting).stdout == "went\n"

    in_sandbox(served.open, scenario)


def test_what_a_command_leaves_in_the_background_runs_on(served):
    async def scenario(sandbox):
        line = "(until [ -e go ]; do sleep 0.05; done; seq 200000 && echo >&2 && touch went) & echo left"
        assert (await shell(sandbox, line)).stdout == "left\n"
        assert (await shell(sandbox, "touch go")).stdout == ""
        await await_file(sandbox, "went")
        assert len((await sandbox._send(op="list_processes")).value) == 1

    in_sandbox(served.open, scenario)


def test_a_command_is_killed_at_its_limit_and_when_it_is_cancelled(served):
    async def scenario(sandbox):
        late = await shell(sandbox, "sleep 170", timeout_s=0.2)
        assert (late.timed_out, late.exit_code) == (True, 137)
        doomed = shell(sandbox, "echo $$ >pid.new; mv pid.new pid; sleep 170")
        await await_file(sandbox, "pid")
        doomed.cancel()
        gone = await shell(sandbox, 'while kill -0 "$(cat pid)"; do sleep 0.05; done', timeout_s=90)
        assert not gone.timed_out

    in_sandbox(served.open, scenario)


def test_long_output_keeps_its_end(served):
    async def scenario(sandbox):
        whole = "".join(f"{number}\n" for number in range(1, 1_000_001))
        assert (await shell(sandbox, "seq 1000000")).stdout == whole[-OUTPUT_MAX:]

    in_sandbox(served.open, scenario)


def test_it_works_over_kafka(served, monkeypatch):
    async def scenario(sandbox):
        assert (await shell(sandbox, "cat >copy", stdin=b"\xff" * 2_000_000)).exit_code == 0
        assert await sandbox.read("copy", 3_000_000) == b"\xff" * 2_000_000

    monkeypatch.delenv("SANDFLEET_URL", raising=False)
    for name in "SANDFLEET_BROKERS", "SANDFLEET_NAMESPACE":
        monkeypatch.setenv(name, served.env[name])
    in_sandbox(None, scenario)


def test_a_task_s_own_mistakes_are_results(served):
    async def scenario(sandbox):
        for argv, options, exit_code, cause in [
            (["absent"], {}, 127, "absent"),
            (["true"], {"cwd": "absent"}, 126, "absent"),
            (["true"], {"user": "absent"}, 126, "absent"),
            (["true"], {"user": "absent", "stdin": b"x" * 200_000}, 126, "absent"),
            (["echo", "\0"], {}, 126, "NUL"),
            (["python3", "-c", "b'x' * (1 << 30)"], {}, 137, ""),
        ]:
            done = await sandbox.run(argv, **options)
            assert done.exit_code == exit_code and cause in done.stderr, done
        assert (await shell(sandbox, "echo fine")).stdout == "fine\n"

    in_sandbox(served.open, scenario, memory_mb=128)


def test_a_refused_sandbox_is_no_outcome(served):
    with pytest.raises(FleetError, match=r"rejected: InvalidJob: sandbox\.image"):
        in_sandbox(served.open, None, image="unlisted")


def test_an_upload_that_the_fleet_s_settings_prevent_is_no_outcome(served, monkeypatch):
    def check_upload(cause):
        with pytest.raises(FleetError, match=cause):
            in_sandbox(served.open, lambda sandbox: shell(sandbox, "cat", stdin=b"x" * 2_000_000))

    with monkeypatch.context() as patch:
        patch.setattr("sandfleet.frameworks._sandbox.TRANSFER_TIMEOUT_S", 2 * 3600)  # Past the default --timeout-cap.
        check_upload("InvalidJob: timeout_s")

    def upload_and_lose(transport, file, size):
        uri = upload(transport, file, size)
        stored = [path for path in served.store.rglob(uri.rpartition("/")[2]) if path.is_file()]
        assert stored, uri
        for path in stored:
            path.unlink()
        return uri

    upload = GatewayTransport.upload
    monkeypatch.setattr(GatewayTransport, "upload", upload_and_lose)
    check_upload("FileNotFound: files: uri")


@pytest.mark.parametrize("transfer", ["upload", "save"])
def test_a_restore_that_lands_on_a_transfer_is_no_outcome(served, tmp_path, transfer):
    async def scenario(sandbox):
        await shell(sandbox, "touch file")
        (await sandbox._session.submit(op="suspend").result()).raise_for_status()
        with pytest.raises(FleetError, match="restored"):
            await (sandbox.save("file", tmp_path, 0) if transfer == "save" else sandbox.upload(tmp_path, "copy", 0))
        with pytest.raises(FleetError, match="restored"):
            await shell(sandbox, "true")

    in_sandbox(served.open, scenario)


def test_an_outage_is_waited_out_or_ends_the_task(new_fleet):
    quick = {"lease": "3s", "kafka_options": "group.instance.id=only"}  # Spares the wait for Kafka's session timeout.
    fleet = new_fleet("bwrap", image=images.minimal(), allow_writable=True, **quick)
    workers = [fleet.start_worker()]
    gateway = Gateway(fleet, wait="3s")

    def replace_worker():
        workers.pop().kill()
        with gateway.http() as http:
            wait_until(lambda: http.get("/ready").status_code == 503, "the gateway to miss its worker")
        workers.append(fleet.start_worker())

    async def short_outage(sandbox):
        waiting = shell(sandbox, AWAIT_GO)
        await await_file(sandbox, "started")
        await asyncio.to_thread(replace_worker)
        await shell(sandbox, "touch go")
        assert (await waiting).stdout == "went\n"

    async def long_outage(sandbox):
        workers.pop().kill()
        with pytest.raises(FleetError, match="worker"):
            await shell(sandbox, "true", timeout_s=1)
        workers.append(await asyncio.to_thread(fleet.start_worker))
        with pytest.raises(FleetError, match="worker"):
            await shell(sandbox, "true")

    in_sandbox(gateway, short_outage)
    in_sandbox(gateway, long_outage, patience_s=2)


def read_service(**service):
    return _compose.read_service({"services": {"default": {"image": "task"} | service}})


def test_a_compose_service_becomes_options(monkeypatch):
    monkeypatch.setenv("PASSED", "on")
    options, command = read_service(
        working_dir="/app",
        user=1000,
        environment=["A=b=c", "PASSED", "UNSET"],
        network_mode="none",
        deploy={"resources": {"limits": {"memory": "1.5gb", "cpus": "0.5"}}},
        command="tail -f '/dev/null'",
        init=True,
        **{"x-sandfleet": {"disk_mb": 900}},
    )
    stated = {"workdir": "/app", "run_as": "1000", "env": {"A": "b=c", "PASSED": "on"}, "network": False}
    assert options == SandboxOptions(image="task", memory_mb=1536, cpus=0.5, disk_mb=900, **stated)
    assert command == ["tail", "-f", "/dev/null"]
    assert read_service()[0].network
    text = "$A ${A} ${B:-x} ${E:-x} ${E-x} $$A $B."
    assert _compose.interpolate({"k": [text, 1]}, {"A": "$A", "E": ""}) == {"k": ["$A $A x x  $A .", 1]}


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: read_service(volumes=["a:/b"], privileged=True), "volumes, privileged"),
        (lambda: read_service(network_mode="host"), "network_mode"),
        (lambda: read_service(image=None, build="."), "builds no images"),
        (lambda: read_service(mem_limit="lots"), "amount of memory"),
        (lambda: read_service(**{"x-sandfleet": {"disc_mb": 1}}), "disc_mb"),
        (lambda: _compose.read_service({"services": {"a": {}, "b": {}}}), "one service"),
        (lambda: _compose.interpolate("${A:?needed}", {}), "fills in only"),
    ],
)
def test_what_a_sandbox_cannot_give_is_refused(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()
