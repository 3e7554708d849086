"""The Python package, over both transports."""

import asyncio
import multiprocessing
import shutil
import subprocess
import sys
import threading

import pytest

import sandfleet
from harness.client import unique
from harness.gateway import Gateway, key_of
from harness.machine import ROOT, free_port, run

SLEEP = "import time; print('started', flush=True); time.sleep(600)"


@pytest.fixture(params=["kafka", "gateway"])
def options(request, served):
    if request.param == "kafka":
        return {"brokers": served.kafka.brokers, "namespace": served.namespace}
    return {"url": served.keyed.url, "api_key": key_of("alice")}


@pytest.fixture
def session(options):
    with sandfleet.Client(**options) as client, client.session() as session:
        yield session


def test_every_op(session, tmp_path):
    assert session.open().session_state == "new"
    assert session.execute("print(input()); x = 41", stdin="é\n").stdout == "é\n"
    assert session.invoke("def handler(event): return event['n'] + 1", {"n": 1}).value == 2
    assert session.write_files({"a/t": "text", "b": b"\0\xff"}).ok
    assert session.command(["cat", "a/t"]).stdout == "text"
    assert session.read_file("a/t", offset=1, length=2).artifacts[0].data == b"ex"
    assert (session.download("b"), session.delete_file("b").ok) == (b"\0\xff", True)
    assert [entry["path"] for entry in session.list_files(recursive=True).value] == ["a", "a/t"]
    assert session.history(limit=50).value
    large = session.execute("open('large', 'wb').write(b'x' * 3_000_000); ['y' * 99] * 20_000")
    assert (len(large.value), large.artifacts[0].data) == (20_000, None)
    assert session.save(large.artifacts[0], tmp_path).read_bytes() == b"x" * 3_000_000
    assert session.execute("len(open('copy').read())", files={"copy": large.artifacts[0]}).value == 3_000_000
    with session.fork()[0] as copy:
        assert (copy.execute("x += 1; x").value, session.execute("x").value) == (42, 41)
    assert session.reset(keep_files=True).ok
    assert (session.execute("x").error.name, session.download("a/t")) == ("NameError", b"text")


def test_callables_become_tools(session):
    given = {"data": [3, 4], "multiply": lambda x, y: x * y, "bad": lambda: 1 / 0, "odd": object}
    assert session.execute("multiply(data[0], y=data[1])", globals=given).value == 12
    assert "ZeroDivisionError" in session.execute("bad()", globals=given).error.message
    assert "plain data" in session.execute("odd()", globals=given).error.message


def test_streams_order_resends_and_cancels(session):
    with session.stream(SLEEP, timeout_s=600) as job:
        assert next(iter(job)).text.startswith("started")
    assert job.result().status == "cancelled"
    session.execute("seen = []")
    jobs = [session.submit(code=f"seen.append({n})") for n in range(20)]
    for _ in "ab":
        assert session.execute("seen.append('once')", id=f"once-{session.name}").ok
    assert (session.execute("seen").value, jobs[0].result().ok) == ([*range(20), "once"], True)


def test_raise_for_status(session, options):
    for kind, result in [
        (TimeoutError, session.execute("while True: pass", timeout_s=0.2)),
        (MemoryError, session.execute("raise MemoryError")),
        (ImportError, session.execute("import absent")),
        (PermissionError, session.execute("raise PermissionError")),
        (PermissionError, session.install("not-on-the-list")),
        (FileNotFoundError, session.read_file("absent")),
        (sandfleet.JobError, session.execute("1", language="cobol")),
    ]:
        with pytest.raises(kind) as raised:
            result.raise_for_status()
        assert (raised.value.result, result.error.message in str(raised.value)) == (result, True)
    with sandfleet.Client(**options) as other:
        other.session(session.name).close()
    with pytest.raises(sandfleet.SessionLost):
        session.execute("1").raise_for_status()
    for bad in {"globals": {"x": float("nan")}}, {"id": ""}, {"stdin": "x" * 1_000_000}:
        with pytest.raises(ValueError, match="must be|the limit"):
            session.execute("1", **bad)


def test_asyncio(options):
    async def main():
        started = asyncio.Event()

        async def begin():
            started.set()

        async with sandfleet.AsyncClient(**options) as client, client.session() as session:
            results = await asyncio.gather(*(client.execute(f"{n} * 2") for n in range(4)))
            assert [result.value for result in results] == [0, 2, 4, 6]
            task = asyncio.create_task(session.execute(f"begin(); {SLEEP}", globals={"begin": begin}, timeout_s=600))
            await started.wait()
            task.cancel()
            assert "".join([piece.text async for piece in session.stream("print(open('f', 'w').write('ab'))")]) == "2\n"
            assert await session.download("f") == b"ab"

    asyncio.run(main())


def test_a_client_works_in_a_forked_child(served):
    with sandfleet.Client(served.open.url) as client:
        client.execute("1")
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(client.execute("7").value))
        child.start()
        child.join(90)
        child.kill()
        assert child.exitcode == 7


def test_a_job_is_resent_and_runs_once_when_its_gateway_dies(served):
    address = f"127.0.0.1:{free_port()}"
    gateways = [Gateway(served, listen=address)]

    def replace():
        gateways[0].process.kill()
        gateways.append(Gateway(served, listen=address))

    with sandfleet.Client(gateways[0].url, patience_s=90) as client, client.session() as session:
        session.execute("n = 0")
        code = "n += 1; print('a', flush=True); replace(); print(double(21))"
        job = session.stream(code, tools={"replace": replace, "double": lambda x: 2 * x}, timeout_s=150)
        assert "".join(piece.text for piece in job) == "a\n42\n"
        assert (session.execute("n").value, len(gateways)) == (1, 2)
    gateways[1].process.stop()


def test_tool_calls_reach_whoever_sends_the_job_again(options):
    job = {"id": unique("j"), "code": "ask() + 1", "timeout_s": 150}
    called = threading.Event()

    async def ask_and_never_answer():
        called.set()
        await asyncio.Event().wait()

    async def leave():
        async with sandfleet.AsyncClient(**options) as client:
            client.submit(**job, tools={"ask": ask_and_never_answer})
            assert await asyncio.to_thread(called.wait, 90)

    asyncio.run(leave())
    with sandfleet.Client(**options) as client:
        assert client.submit(**job, tools={"ask": lambda: 41}).result().value == 42


def test_nobody_is_left_waiting(served, new_fleet):
    empty = new_fleet("bwrap")
    for kind, options in [
        (sandfleet.NoWorker, {"url": Gateway(empty).url}),
        (sandfleet.NoWorker, {"brokers": empty.kafka.brokers, "namespace": empty.namespace, "patience_s": 10}),
        (sandfleet.Unreachable, {"url": f"http://127.0.0.1:{free_port()}"}),
    ]:
        client = sandfleet.Client(
            **{"patience_s": 1, **options}
        )  # A broker must have time to say that it lacks a topic.
        with client, pytest.raises(kind, match="j was not sent") as raised:
            client.execute("1", id="j")
        assert (raised.value.job_id, raised.value.sent) == ("j", False)
    with sandfleet.Client(served.keyed.url, api_key="wrong") as client, pytest.raises(sandfleet.GatewayError) as raised:
        client.execute("1")
    assert raised.value.status == 401


def test_tls_is_verified(served, certificates):
    gateway = Gateway(served, tls_cert=certificates.server_cert, tls_key=certificates.server_key)
    with sandfleet.Client(gateway.url, ca_file=str(certificates.ca)) as client:
        assert client.execute("1").value == 1
    with sandfleet.Client(gateway.url) as client, pytest.raises(sandfleet.Unreachable, match="CERTIFICATE_VERIFY"):
        client.execute("1")
    gateway.process.stop()


def test_it_installs_from_a_checkout_a_wheel_and_a_git_url(served, tmp_path):
    checkout, pip = tmp_path / "checkout", [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    shutil.copytree(ROOT / "common/python", checkout / "common/python", ignore=shutil.ignore_patterns("__pycache__"))
    for argv in ["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.test", "commit", "-m", "t"]:
        run("git", "-C", checkout, *argv)
    offline = ["--no-build-isolation", "--no-index"]
    run(*pip, "wheel", *offline, "-w", tmp_path, checkout / "common/python")
    sources = [checkout / "common/python", *tmp_path.glob("*.whl"), f"git+file://{checkout}#subdirectory=common/python"]
    assert len(sources) == 3
    for number, source in enumerate(sources):
        target = tmp_path / str(number)
        run(*pip, "install", *offline, "--target", target, source)
        assert (target / "sandfleet/py.typed").exists()
        code = f"import sandfleet; print(sandfleet.Client({served.open.url!r}).execute('6 * 7').value)"
        assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=target, env={}, text=True) == "42\n"
