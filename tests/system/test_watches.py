"""Watching a folder, and reading its events as a program's output."""

import json

import pytest

from harness import images
from harness.fleet import any_backend
from harness.gate import Gate


class Watch:
    def __init__(self, session, name="w", **fields):
        self.session, self.name, self.offset = session, name, 0
        session.ok(op="watch", process=name, **fields)

    def read(self):
        self.last = self.session.ok(op="process", process=self.name, stdout_offset=self.offset, wait_s=60)
        self.offset = self.last["value"]["stdout_offset"]
        return [json.loads(line) for line in self.last["stdout"].splitlines()]

    def until(self, last):
        """The events as text, up to that one."""
        seen = []
        while last not in seen:
            events = self.read()
            assert events, seen
            seen += [f"{event['event']} {event['path']}" for event in events]
        return seen


def sh(session, script):
    session.ok(op="command", argv=["sh", "-c", script], collect=[])


def test_each_kind_of_change(session):
    sh(session, "mkdir -p d/below")
    watch = Watch(session, path="d")
    sh(session, "cd d; echo 1 >a; touch below/unseen ../unseen; chmod 600 a; mv a 'b\"é'; rm b*é")
    expected = ["create a", "write a", "chmod a", "rename a", 'create b"é', 'remove b"é']
    assert watch.until(expected[-1]) == expected
    session.ok(op="write_files", files=[{"path": "d/f", "text": "1"}])
    assert watch.until("write f") == ["create f", "chmod f", "write f"]
    sh(session, "rm -r d")
    watch.until("remove .")
    assert watch.last["value"]["running"] is False


@any_backend
def test_a_recursive_watch_follows_new_and_moved_folders(session):
    sh(session, "mkdir -p top/old outside/inner; echo 1 >outside/inner/f; ln -s ../outside top/link")
    watch = Watch(session, path="top", recursive=True)
    sh(session, "touch outside/unseen; rm outside/unseen; mkdir -p top/a/b; echo 1 >top/a/b/f")
    assert {"create a", "create a/b", "create a/b/f"} < set(watch.until("write a/b/f"))
    sh(session, "mv outside top/in; mv top/old left; mkdir top/mark")
    assert {"create in/inner/f", "rename old"} < set(watch.until("create mark"))
    sh(session, "touch left/unseen; rm top/in/inner/f")
    assert watch.until("remove in/inner/f") == ["remove in/inner/f"]


@any_backend
def test_it_starts_beside_a_cell_and_has_details(session):
    gate = Gate(session, after="open('f', 'w').write('abc')")
    watch = Watch(session, concurrent=True, details=True)
    gate.finish()
    event = watch.read()[0]
    assert (event["event"], event["entry"]["absolute_path"]) == ("create", "/workspace/f")
    [listed] = session.ok(op="list_processes")["value"]
    assert (listed["watch"], listed["running"], "pid" in listed) == ("/workspace", True, False)
    assert session.job(op="process", process="w", stdin="x")["error"]["name"] == "StdinClosed"
    assert session.ok(op="process", process="w", signal="TERM")["value"]["running"] is False


@pytest.mark.parametrize("backend", ["bwrap"])
def test_a_flood_costs_the_oldest_events_and_never_half_a_line(new_session):
    session = new_session(sandbox={"memory_mb": 128})
    watch = Watch(session)
    session.ok(
        "import os\nfor n in range(15_000): os.mkdir(f'{n:0200}'); os.rmdir(f'{n:0200}')", collect=[], timeout_s=170
    )
    assert len(watch.read()) > 100
    assert watch.last["value"]["stdout_dropped"] > 0
    while watch.last["value"]["more"]:
        watch.read()
    sh(session, "mkdir last")
    watch.until("create last")


@any_backend
def test_refusals(session):
    sh(session, "touch f; ln -s /etc out")
    for path, expected in ("absent", "FileNotFound"), ("f", "InvalidPath"), ("out", "InvalidPath"):
        assert session.job(op="watch", path=path)["error"]["name"] == expected
    for number in range(16):
        Watch(session, f"w{number}")
    assert session.job(op="watch", process="w0")["error"]["name"] == "ProcessExists"
    assert session.job(op="watch")["error"]["name"] == "TooManyProcesses"
    session.ok(op="reset")
    assert session.ok(op="list_processes")["value"] == []


def test_events_outlive_a_worker(new_fleet):
    fleet = new_fleet("bwrap", images.minimal())
    first = fleet.start_worker()
    session = fleet.client().session()
    watch = Watch(session)
    sh(session, "mkdir before")
    first.kill()
    fleet.start_worker()
    sh(session, "mkdir after")
    assert watch.until("create after") == ["create before", "create after"]


@pytest.mark.parametrize("backend", ["bwrap"])
def test_it_knows_how_far_it_was_read_and_can_have_a_time_limit(session):
    watch = Watch(session)
    sh(session, "mkdir a")
    watch.read()
    first = watch.offset
    sh(session, "mkdir b")
    watch.read()
    assert session.ok(op="process", process="w", stdout_offset=10**15)["value"]["read_offset"] == first
    brief = Watch(session, "brief", kill_after_s=0.01)
    assert (brief.read(), brief.last["value"]["timed_out"]) == ([], True)


@pytest.mark.parametrize("backend", ["bwrap"])
def test_folders_are_watched_even_if_their_events_do_not_fit(session):
    code = "import os\nfor n in range(3000): os.makedirs(f'big/{n:0200}/inner')\nos.mkdir('top')"
    session.ok(code, collect=[], timeout_s=170)
    watch = Watch(session, path="top", recursive=True)
    sh(session, "mv big top")
    watch.until("overflow .")
    session.ok("for n in range(3000): os.mkfifo(f'top/big/{n:0200}/inner/f')\nos.mkdir('top/last')", collect=[])
    assert len(watch.until("create last")) == 3001
