"""A coding agent's work from end to end, in a writable sandbox of an image as a benchmark has it."""

import contextlib
import json
import re
import subprocess

import httpx
import pytest

import sandfleet
from harness import images
from harness.client import unique
from harness.examples import examples
from harness.fleet import Fleet
from harness.gateway import Gateway, key_of
from harness.machine import ROOT, program, wait_until
from harness.program import environment
from harness.terminal import Terminal

PYTEST = "python3 -m pytest -qq --tb=short"  # With -qq it prints no times.
FIRST_PATCH = "number in (11, 12, 13, 111)"
PATCHES = {
    "number % 10 in (1, 2, 3)": False,
    "11 <= number % 100 <= 13": True,
    "number % 1000 in (11, 12, 13)": False,
    "str(number)[-2:-1] == '1'": True,
}


@pytest.fixture(scope="module")
def task_fleet(services):
    """Its tests may replace the worker."""
    quick = {"lease": "3s", "kafka_options": "group.instance.id=only"}  # Spares the wait for Kafka's session timeout.
    with Fleet(services, "docker", image=images.task_image(), allow_writable=True, **quick) as fleet:
        fleet.worker = fleet.start_worker(listen="127.0.0.1:0")
        fleet.gateway = Gateway(fleet, ["alice"])
        yield fleet


@pytest.fixture
def session(task_fleet):
    with sandfleet.Client(task_fleet.gateway.url, api_key=key_of("alice"), patience_s=120) as client:
        with client.session(writable=True) as session:
            yield session
    task_fleet.check()


def replace_worker(fleet):
    fleet.worker.kill()
    fleet.worker = fleet.start_worker(listen="127.0.0.1:0")


class InSession:
    """A machine for the agent. `run` gives the exit code, stdout and stderr."""

    def __init__(self, session, fleet, stack):
        self.session, self.fleet, self.stack = session, fleet, stack

    def run(self, line, disturb=False):
        job = self.session.submit(op="command", argv=["sh", "-c", line], timeout_s=170)
        if disturb:
            wait_until(lambda: self.session.read_file("/tmp/runs", concurrent=True).ok, "the command to start")
            replace_worker(self.fleet)
            self.session.write_files({"/tmp/go": ""}, concurrent=True).raise_for_status()
        result = job.result()
        assert result.session_state in ("new", "kept", "restored"), result.raw
        if disturb:
            assert result.ran_on["worker"] == self.fleet.worker.id
        return result.exit_code, result.stdout, result.stderr

    def fork(self, count):
        return [InSession(self.stack.enter_context(copy), self.fleet, self.stack) for copy in self.session.fork(count)]


class InContainer:
    """The same with nothing but Docker."""

    def __init__(self, image, fleet, stack):
        self.fleet, self.stack, self.docker = fleet, stack, fleet.docker
        label = f"sandfleet.namespace={fleet.namespace}-plain"
        self.id = self.docker.cli("run", "--detach", "--network=none", "--label", label, image, "sleep", "900").strip()
        stack.callback(self.docker.cli, "rm", "--force", self.id)

    def run(self, line, disturb=False):
        if disturb:
            self.docker.cli("exec", self.id, "touch", "/tmp/go")
        argv = [program("docker", "docker-cli"), "--host", self.docker.host, "exec", self.id, "sh", "-c", line]
        done = subprocess.run(argv, capture_output=True, text=True, env=environment(), check=False)
        return done.returncode, done.stdout, done.stderr

    def fork(self, count):
        image = self.docker.cli("commit", self.id).strip()
        self.stack.callback(self.docker.cli, "rmi", image)
        return [InContainer(image, self.fleet, self.stack) for _ in range(count)]


def fix_the_bug(machine):
    """The agent. It returns each command with its outcome, and which of its patches passed."""
    transcript = []

    def run(place, line, **options):
        transcript.append((line, *place.run(line, **options)))
        return transcript[-1][1:3]

    run(machine, 'id; pwd; umask; echo "$HOME $TASK $LANG $PATH"; git status; git log --oneline')
    code, report = run(machine, PYTEST)
    assert code == 1, transcript[-1]
    function = re.search(r"assert .*inflection\.(\w+)\(", report)[1]
    _, source = run(machine, f"git grep -n -A30 '^def {function}('")
    file, line = re.search(r"^(\S+?)-(\d+)- +if number in", source, re.MULTILINE).groups()

    def patch(place, condition):
        run(place, f'sed -i "{line}s/if .*:/if {condition}:/" {file} && sed -n {line}p {file}')

    patch(machine, FIRST_PATCH)
    run(machine, "git rm -q docs/Makefile; echo notes >NOTES; chown 1:2 NOTES; chmod +x setup.py")
    gate = "echo run >>/tmp/runs; until [ -e /tmp/go ]; do sleep 0.05; done"
    assert run(machine, f"{gate}; cat /tmp/runs; {PYTEST}", disturb=True)[0] == 1
    passed = {}
    for rollout, condition in zip(machine.fork(len(PATCHES)), PATCHES, strict=True):
        patch(rollout, condition)
        passed[condition] = run(rollout, f"{PYTEST} --failed-first -k ordinal")[0] == 0
        assert f"+    if {condition}:" in run(rollout, "git diff")[1]
        run(rollout, "git status --short; stat -c '%u:%g %a %n' NOTES setup.py inflection; ls docs")
    assert f"+    if {FIRST_PATCH}:" in run(machine, "git diff")[1]
    return transcript, passed


@pytest.mark.timeout(600)
def test_an_agent_fixes_a_bug_and_sees_what_docker_exec_shows(task_fleet, session):
    with contextlib.ExitStack() as stack:
        ours, passed = fix_the_bug(InSession(session, task_fleet, stack))
        plain, _ = fix_the_bug(InContainer(task_fleet.image, task_fleet, stack))
    assert passed == PATCHES
    assert ours == plain


def make_package(folder):
    """The tree of a Debian package whose program is a web server."""
    files = {
        "DEBIAN/control": "Package: greeter\nVersion: 1.0\nArchitecture: all\nMaintainer: T <t@example.test>\n"
        "Description: Serves a greeting\n",
        "DEBIAN/postinst": "#!/bin/sh -e\nmkdir /srv/www\ncd /srv/www\necho hello >index.html\nchown -R www-data .\n",
        "usr/bin/greeter": "#!/bin/sh\nexec python3 -u -m http.server --bind 127.0.0.1 --directory /srv/www 8080\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).parent.chmod(0o755)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)
    return folder


@pytest.mark.timeout(600)
def test_a_package_a_server_a_repl_and_tmux_outlive_a_worker(task_fleet, session, tmp_path):
    session.upload(make_package(tmp_path), "/tmp/greeter")
    session.command(["dpkg-deb", "--build", "/tmp/greeter", "/tmp/greeter.deb"]).raise_for_status()
    session.command(["dpkg", "-i", "/tmp/greeter.deb"]).raise_for_status()
    assert "Status: install ok installed" in session.command(["dpkg", "-s", "greeter"]).stdout

    server = session.spawn(["greeter"], name="server", run_as="www-data")
    repl = session.spawn(["python3", "-q"], terminal=True, env={"TERM": "dumb"})
    tmux = session.spawn(["tmux", "new-session", "bash"], terminal=(30, 100), env={"TERM": "xterm"})
    server.read_until("Serving HTTP")
    repl.read_until(">>> ")
    repl.write("x = 41\nimport time; print('slee' + 'ping'); time.sleep(600)\n")
    repl.read_until("sleeping")
    tmux.read_until("/testbed#")
    tmux.write("word=kept; echo size $(stty size)\r")
    tmux.read_until("size 29 100")

    place = ["--session", f"alice/{session.name}", "--user=alice"]
    with task_fleet.gateway.http("alice") as http, contextlib.closing(Terminal(task_fleet.env, *place)) as shell:

        def page():
            response = http.get(session.port_url(8080))
            return response.text if response.status_code == 200 else None

        assert page() == "hello\n"
        link = httpx.URL(session.port_link(8080))
        with task_fleet.gateway.http(headers={"Host": link.netloc.decode()}, follow_redirects=True) as browser:
            assert browser.get(link.raw_path.decode()).text == "hello\n"
        shell.expect(b"/testbed#")
        shell.type(b"echo before $((1 + 1))")
        shell.expect(b"1))")
        task_fleet.worker.kill()
        shell.type(b" and after; exit 5\r")
        replace_worker(task_fleet)
        shell.expect(b"before 2 and after\r\n")
        assert shell.exit_code() == 5
        session.write_files({"/srv/www/index.html": "again\n"}, run_as="www-data").raise_for_status()
        assert wait_until(page, "the port to be forwarded again") == "again\n"

    repl.write("\x03")
    repl.read_until("KeyboardInterrupt")
    repl.write("x + 1\n")
    assert repl.read_until("42\r\n").endswith("\n42\r\n")
    repl.write("\x04")
    assert repl.wait(90) == 0
    tmux.resize(40, 120)
    tmux.write("until [ $(stty size | tr -d ' ') = 39120 ]; do sleep 0.05; done; echo was $word\r")
    tmux.read_until("was kept")
    tmux.write("\x02d")
    assert tmux.wait(90) == 0
    server.signal("TERM")
    assert server.wait(90) == 143
    assert b"".join(output.stderr for output in server).count(b'"GET / HTTP/1.1" 200') == 3


@pytest.mark.parametrize(
    "example", examples("README.md", "python") + examples("docs/using/coding-agents.md", "python"), ids=str
)
def test_the_examples(task_fleet, example, tmp_path):
    gateway = Gateway(task_fleet)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/check").write_text("#!/bin/sh\necho checked\n")
    (tmp_path / "tools/check").chmod(0o755)
    env = {"PYTHONPATH": ROOT / "common/python", "SANDFLEET_URL": gateway.url}
    assert example.run(tmp_path, env)
    gateway.process.stop()


def test_run_has_flags_for_it(task_fleet):
    def run(*argv):
        done = task_fleet.command("run", "--session", name, "--user=ada", *argv)
        return done.returncode, done.stdout, done.stderr

    name = unique("s")
    cell = ["--writable", "--workdir=/srv/job", "-e", "A=b=c", "-l", "bash", "-c", "id -u; pwd; echo $A >a; touch b"]
    code, stdout, stderr = run(*cell, "--collect=a*")
    assert (code, stdout, re.findall(r"artifact (\w+)", stderr)) == (0, "0\n/srv/job\n", ["a"])
    argv = ["--exec", "--run-as=www-data", "--cwd=/etc", "--stdin-path=a", "--", "sh", "-c", "id -un; pwd; cat"]
    assert run(*argv) == (0, "www-data\n/etc\nb=c\n", "")
    assert run("--exec", "--collect=", "--", "touch", "c") == (0, "", "")
    assert run("--exec", "--cpu-timeout=0.2", "--timeout=150", "--", "sh", "-c", "while :; do :; done")[0] == 124


def test_mcp_and_the_file_routes_reach_the_whole_machine(task_fleet):
    name = unique("s")
    with task_fleet.gateway.http("alice") as http:

        def call(tool, **arguments):
            params = {"name": tool, "arguments": {"session_id": name, **arguments}}
            message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            result = http.post("/mcp", json=message).json()["result"]
            assert not result["isError"], json.dumps(result)
            return result["content"][0]["text"]

        call("open_session", writable=True)
        call("edit_file", path=f"/testbed/{images.TASK_FILE}", old_text=images.TASK_BUG, new_text=images.TASK_CORRECT)
        assert call("run_command", command="git diff --numstat") == f"1\t1\t{images.TASK_FILE}\n"
        files = f"/v1/sessions/{name}/files"
        assert http.put(f"{files}//tmp/mine?run_as=www-data", content=b"x").status_code == 200
        assert call("run_command", command="stat -c %U mine; id -un", cwd="/tmp") == "www-data\nroot\n"
        assert http.put(f"{files}//etc/key?mode=600", content=b"secret").status_code == 200
        assert http.get(f"{files}//etc/key?concurrent=true").text == "secret"
        assert http.get(f"{files}//etc/key?run_as=www-data").status_code == 409
        http.delete(f"/v1/sessions/{name}")
