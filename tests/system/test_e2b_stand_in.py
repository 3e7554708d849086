"""The official SDK against the stand-in, so that the stand-in is more than our own reading of the protocol."""

import time

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    NotFoundException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    TimeoutException,
)

from harness.machine import wait_until


@pytest.fixture
def account(services, monkeypatch):
    with services.e2b.account(page_size=2, max_run_s=600) as account:
        for name, value in account.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("E2B_DEBUG", raising=False)
        yield account


def test_commands(account):
    sandbox = Sandbox.create(envs={"FROM_CREATE": "1"})
    done = sandbox.commands.run("id -un; pwd; echo $FROM_CREATE $MINE; echo é >&2", envs={"MINE": "2"})
    assert (done.stdout, done.stderr, done.exit_code) == ("user\n/home/user\n1 2\n", "é\n", 0)
    assert sandbox.commands.run("id -u; ls /sys 2>&-; wc -l </proc/net/dev", user="root").stdout == "0\n3\n"
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("touch /run/mine || exit 3")
    assert failure.value.exit_code == 3
    with pytest.raises(TimeoutException):
        sandbox.commands.run("exec sleep 60", timeout=1)
    wait_until(lambda: not sandbox.commands.list(), "the deadline to kill the process")
    account.inject("Start", split=3)
    assert sandbox.commands.run("seq 3").stdout == "1\n2\n3\n"


def test_input_and_reconnecting(account):
    sandbox = Sandbox.create()
    # The blanks overflow the pipe, so the first line has left it by the time that they are written.
    script = "read a; echo $a; printf %300000s; touch said; read b; echo $b; cat"
    command = sandbox.commands.run(script, background=True, stdin=True)
    account.end_streams("cut")
    with pytest.raises(Exception, match=r"(?i)connection|body|stream"):
        command.wait()
    sandbox.commands.send_stdin(command.pid, "lost\n")
    wait_until(lambda: sandbox.commands.run("ls").stdout, "the first line to be written")

    again = Sandbox.connect(sandbox.sandbox_id)
    assert [process.pid for process in again.commands.list()] == [command.pid]
    command = again.commands.connect(command.pid)
    again.commands.send_stdin(command.pid, "heard\n")
    again.commands.close_stdin(command.pid)
    assert command.wait().stdout.lstrip() == "heard\n"

    command = again.commands.run("exec sleep 60", background=True)
    assert again.commands.kill(command.pid)
    with pytest.raises(CommandExitException) as failure:
        command.wait()
    assert failure.value.exit_code == -1
    assert not again.commands.kill(command.pid)


def test_files(account):
    sandbox = Sandbox.create()
    content = bytes(range(256)) * 1000 + b"\r\n"
    assert sandbox.files.write("a/b.bin", content).path == "/home/user/a/b.bin"
    assert sandbox.files.read("a/b.bin", format="bytes") == content
    assert sandbox.commands.run("stat -c '%U %a' a a/b.bin").stdout == "user 755\nuser 644\n"
    with pytest.raises(NotFoundException):
        sandbox.files.read("missing")


def test_listing_pages_and_filters(account):
    label = {"a key": "x y&z=50%+é"}
    wanted = {Sandbox.create(metadata=label).sandbox_id for _ in range(3)}
    Sandbox.create(metadata={"a key": "x"})
    pages = Sandbox.list(SandboxQuery(metadata=label))
    first = pages.next_items()
    assert (len(first), pages.has_next) == (2, True)
    assert {found.sandbox_id for found in first + pages.next_items()} == wanted
    assert not pages.has_next


def test_timeouts_and_killing(account):
    with pytest.raises(SandboxException, match="400"):
        Sandbox.create(timeout=601)
    sandbox = Sandbox.create(timeout=60)
    sandbox.set_timeout(5000)
    info = sandbox.get_info()
    assert (info.end_at - info.started_at).total_seconds() == pytest.approx(600, abs=0.01)
    before = time.monotonic()
    sandbox.set_timeout(1)
    wait_until(lambda: not sandbox.is_running(), "the sandbox to expire")
    assert time.monotonic() - before >= 1
    assert not sandbox.kill()
    with pytest.raises(NotFoundException):
        sandbox.get_info()
    assert Sandbox.create().kill()
    assert account.sandboxes() == []


def test_memory_is_the_templates(account):
    sandbox = Sandbox.create("small")
    assert sandbox.get_info().memory_mb == 256
    assert sandbox.commands.run("python3 -c 'b\"x\" * (400 << 20)'; echo $?").stdout == "137\n"


def test_refusals(account):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "1" * 40)
    account.inject("POST", status=429, headers={"Retry-After": "0"}, times=-1)
    with pytest.raises(RateLimitException):
        Sandbox.create()
