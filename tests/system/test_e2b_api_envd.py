"""Commands, terminals and files of E2B's API, through the official Python SDK."""

import base64
import contextlib
import gzip
import hashlib
import io
import json
import random
import select
import struct
from http.client import HTTPResponse

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    TimeoutException,
)

from harness.gateway import E2BGateway
from harness.machine import wait_until

UNTIL_TOLD = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def sandbox(new_sandbox):
    return new_sandbox(request_timeout=150)


@pytest.fixture
def envd(e2b_gateway, sandbox):
    with e2b_gateway.http(
        headers={"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    ) as http:
        yield http


def frame(message):
    data = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(data)) + data


def stream(envd, method, body):
    """The messages of the answer, with the closing one last."""
    headers = {"Content-Type": "application/connect+json"}
    data, messages = envd.post(f"/process.Process/{method}", content=body, headers=headers).content, []
    while data:
        end = 5 + struct.unpack(">I", data[1:5])[0]
        messages.append(json.loads(data[5:end]))
        data = data[end:]
    return messages


def test_a_command_has_its_user_folder_variables_and_exit_code(sandbox):
    run = sandbox.commands.run
    assert run("echo $USER $PWD $A; cat", user="root", envs={"A": "$1 'x'"}).stdout == "root /root $1 'x'\n"
    assert run("pwd", cwd="..").stdout == "/home\n"
    with pytest.raises(CommandExitException) as failure:
        run("setsid sh -c 'echo é >&2; exit 3'")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "é\n")
    with pytest.raises(InvalidArgumentException, match="cwd 'gone' does not exist"):
        run("true", cwd="gone")
    with pytest.raises(AuthenticationException, match="nobody-here"):
        run("true", user="nobody-here")


def test_a_command_is_listed_killed_and_timed_out_even_with_no_client(sandbox):
    command = sandbox.commands.run("echo $$; exec sleep 600", background=True, timeout=0, envs={"A": "1"}, cwd="/tmp")
    assert next(iter(sandbox.commands.connect(command.pid)))[0] == f"{command.pid}\n"
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.cmd, listed.envs, listed.cwd) == (command.pid, "/bin/bash", {"A": "1"}, "/tmp")
    assert command.kill()
    with pytest.raises(CommandExitException, match="signal: killed|code -1"):
        command.wait()
    assert not command.kill()
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(99999)
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 600", timeout=1)
    wait_until(lambda: not sandbox.commands.list(), "the timeout to kill the command")


def test_more_input_and_output_than_the_sandbox_keeps_arrive_whole(sandbox):
    data = random.Random(1).randbytes(6_000_000)
    command = sandbox.commands.run("sleep 1; sha256sum; seq 1000000", background=True, stdin=True, timeout=0)
    command.send_stdin(data[:1_000_000])
    sandbox.commands.stream_input(command.pid, (data[at : at + 99_999] for at in range(1_000_000, len(data), 99_999)))
    command.close_stdin()
    digest, _, *numbers = command.wait().stdout.split()
    assert digest == hashlib.sha256(data).hexdigest() and numbers == [str(n + 1) for n in range(1_000_000)]


@pytest.mark.parametrize("method", ["SendInput", "StreamInput"])
def test_input_that_waits_counts_against_the_limit_on_bodies(served, sandbox, method):
    gateway = E2BGateway(served)
    pid = sandbox.commands.run("sleep 600", background=True, stdin=True, timeout=0).pid
    message = {"process": {"pid": pid}, "input": {"stdin": base64.b64encode(bytes(6_000_000)).decode()}}
    kind, body = ("json", json.dumps(message).encode()) if method == "SendInput" else ("connect+json", frame(message))
    head = (
        f"POST /process.Process/{method} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n"
        f"E2b-Sandbox-Id: {sandbox.sandbox_id}\r\nX-Access-Token: {sandbox._envd_access_token}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    whole = head.encode() + body
    waiting = whole if method == "SendInput" else whole[:-1]  # A stream's frame stays unfinished.
    with contextlib.ExitStack() as stack:
        connections = []
        for request in *[waiting] * 4, whole:  # Half of alice's share is 24 MiB.
            connections.append(stack.enter_context(gateway.raw(b"")))
            with contextlib.suppress(ConnectionError):
                connections[-1].sendall(request)
        answered, _, _ = select.select(connections, [], [], 90)
        with HTTPResponse(answered[0]) as answer:
            answer.begin()
            assert b"resource_exhausted" in answer.read()
    gateway.process.stop()


def test_a_terminal_is_resized_and_its_bytes_are_exact(sandbox):
    terminal, seen = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0), []
    terminal.disconnect()
    sandbox.pty.resize(terminal.pid, PtySize(rows=9, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; printf '\\377\\376'; exit\n")
    sandbox.pty.connect(terminal.pid, timeout=0).wait(on_pty=seen.append)
    assert b"9 99\r\n\xff\xfe" in b"".join(seen)


def test_output_survives_a_reconnect_a_gateways_death_and_a_workers(new_fleet):
    fleet = new_fleet("bwrap", allow_writable=True)
    worker, first, second = fleet.start_worker(), E2BGateway(fleet), E2BGateway(fleet)
    sandbox = Sandbox.create(**first.options())
    command = sandbox.commands.run(
        f"echo one; read; echo two; {UNTIL_TOLD}; echo three", background=True, stdin=True, timeout=0
    )
    command.disconnect()
    sandbox.commands.send_stdin(command.pid, "\n")
    first.process.kill()

    sandbox = Sandbox.connect(sandbox.sandbox_id, request_timeout=150, **second.options())
    followed = sandbox.commands.connect(command.pid, timeout=0)
    worker.kill()
    fleet.start_worker()
    sandbox.files.write("go", "")
    assert followed.wait().stdout == "one\ntwo\nthree\n"
    assert sandbox.commands.connect(command.pid).wait().stdout == "one\ntwo\nthree\n"


def test_a_process_is_found_by_its_tag_and_bad_calls_are_named(envd):
    events = stream(envd, "Start", frame({"process": {"cmd": "echo", "args": ["hi"]}, "tag": "t"}))
    assert stream(envd, "Connect", frame({"process": {"tag": "t"}}))[-2:] == events[-2:]
    assert events[-2]["event"]["end"]["status"] == "exit status 0" and events[-1] == {}
    for method, body, code, cause in [
        ("Connect", frame({"process": {"tag": "u"}}), "not_found", "tag"),
        ("Connect", frame({}), "invalid_argument", "pid or a tag"),
        ("Start", frame({"process": {"cmd": "missing"}}), "invalid_argument", "missing: command not found"),
        ("Start", frame({"process": {"cmd": "echo", "args": 1}}), "invalid_argument", "args"),
        ("Start", frame({}) * 2, "invalid_argument", "one frame"),
        ("Start", b"\1" + frame({})[1:], "invalid_argument", "flags"),
        ("StreamInput", b"\0\xff\xff\xff\xff", "invalid_argument", "limit"),
        ("StreamInput", frame({})[:-1], "invalid_argument", "inside a frame"),
        ("Other", frame({}), "unimplemented", "does not offer"),
    ]:
        (closing,) = stream(envd, method, body)
        assert closing["error"]["code"] == code and cause in closing["error"]["message"], (method, body)


def test_files_are_made_listed_moved_and_removed(sandbox):
    files = sandbox.files
    assert files.write("/opt/a b/é+%.txt", "one", metadata={"k": "v"}).metadata == {"k": "v"}
    assert (files.make_dir("~/d/e"), files.make_dir("d/e")) == (True, False)
    moved = files.rename("/opt/a b", "d/new/place")
    assert (moved.path, moved.type, moved.owner) == ("/home/user/d/new/place", FileType.DIR, "user")
    sandbox.commands.run("ln -s new/place d/link")
    listed = {entry.path.removeprefix("/home/user/d/"): entry for entry in files.list("d", depth=3)}
    assert list(listed) == ["e", "link", "new", "new/place", "new/place/é+%.txt"]
    file = listed["new/place/é+%.txt"]
    assert (file.size, file.permissions, file.group, file.metadata) == (3, "-rw-r--r--", "user", {"k": "v"})
    assert (listed["link"].type, listed["link"].symlink_target) == (FileType.SYMLINK, moved.path)
    assert files.read("../user/d/link/é+%.txt") == "one"
    assert files.get_info(files.write("mine", "", user="root").path).owner == "root"
    files.remove("d")
    files.remove("d")
    with pytest.raises(FileNotFoundException):
        files.read("d/link")
    with pytest.raises(InvalidArgumentException, match="directory"):
        files.read("/tmp")


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_a_large_file_arrives_whole(sandbox, options):
    data = random.Random(1).randbytes(1_000_000) + b"\r\n--" * 1_000_000
    sandbox.files.write("large", io.BytesIO(data) if options else data, **options)
    assert sandbox.files.read("large", "bytes") == data


def test_a_form_has_many_files_of_any_size(sandbox):
    sizes = [0, 1, 256 * 1024 - 1, 256 * 1024, 700_000, *[3000] * 1500]
    entries = [{"path": f"many/{n:04}\\;", "data": random.Random(n).randbytes(size)} for n, size in enumerate(sizes)]
    assert [info.path for info in sandbox.files.write_files(entries)] == [f"/home/user/{e['path']}" for e in entries]
    assert [entry.size for entry in sandbox.files.list("many")] == sizes
    digest = hashlib.sha256(b"".join(entry["data"] for entry in entries)).hexdigest()
    assert sandbox.commands.run("cat many/* | sha256sum").stdout.split()[0] == digest


def test_a_broken_upload_writes_nothing(served, sandbox, envd):
    form, plain = {"Content-Type": "multipart/form-data; boundary=b"}, {"Content-Type": "application/octet-stream"}
    packed = plain | {"Content-Encoding": "gzip"}
    for headers, body, cause in [
        (form, b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nhalf', "ends early"),
        (form, b"--b\r\n" + b"x" * 20_000, "16 KiB"),
        ({"Content-Type": "multipart/form-data"}, b"", "boundary"),
        ({"Content-Type": "text/plain"}, b"", "Content-Type"),
        (packed, gzip.compress(b"whole")[:-1], "ends early"),
        (packed, b"not gzip", "not valid gzip"),
    ]:
        answer = envd.post("/files?path=broken", content=body, headers=headers)
        assert answer.status_code == 400 and cause in answer.json()["message"], body
    small = E2BGateway(served, max_upload_mb=1)
    answer = envd.post(f"{small.url}/files?path=broken", content=gzip.compress(bytes(2_000_000)), headers=packed)
    small.process.stop()
    assert answer.status_code == 413 and not sandbox.files.exists("broken")


def test_a_signed_url_does_one_thing_until_it_expires(e2b_gateway, sandbox):
    data = random.Random(1).randbytes(600_000)
    with e2b_gateway.http() as http:
        written = http.post(sandbox.upload_url("a+b"), files={"file": ("other", data)})
        assert [entry["path"] for entry in written.json()] == ["/home/user/a+b"]
        url = sandbox.download_url("a+b", use_signature_expiration=600)
        answer = http.get(url)
        assert (answer.content, answer.headers["Content-Disposition"].split(";")[0]) == (data, "attachment")
        assert http.post(url, files={"file": b""}).status_code == 401
        for changed in url.replace("path=a", "path=c"), f"{url}0", f"{url}&username=root", "/files?path=a%2Bb":
            assert http.get(changed).status_code == 401
        expired = http.get(sandbox.download_url("a+b", use_signature_expiration=-5))
        assert expired.json() == {"code": 401, "message": "signature is already expired"}
