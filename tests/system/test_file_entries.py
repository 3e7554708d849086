"""The file ops that describe, make and move files, the fields `owner` and `attributes`, and a session's own user."""

import os

import pytest

from harness.client import unique
from harness.fleet import any_backend
from harness.gate import Gate

AS_USER = {"writable": True, "run_as": "user", "workdir": "/home/user"}


@pytest.fixture
def writable(new_session, backend):
    if backend == "bwrap" and os.geteuid():
        pytest.skip("writable sandboxes on Bubblewrap take a worker that runs as root")
    return new_session(sandbox=AS_USER)


def sh(session, script, **fields):
    return session.ok(op="command", argv=["sh", "-c", script], **fields)["stdout"]


def stat(session, path, **fields):
    return session.ok(op="stat_file", path=path, **fields)["value"]


def some(entry, *names):
    return tuple(entry.get(name) for name in names)


def cause(result):
    return result["status"], result["error"] and result["error"]["name"]


def test_stat_describes_files_folders_and_links(session):
    sh(session, "printf abc >f; chmod 640 f; mkdir -m 1750 d; ln -s ../f d/link; ln -s d/link far; ln -s no dangling")
    uid, name = sh(session, "id -u; id -un || true").split()[:2]
    file = stat(session, "f")
    assert some(file, "path", "absolute_path", "type", "size", "mode") == ("f", "/workspace/f", "file", 3, 0o640)
    assert some(file, "uid", "owner", "target") == (int(uid), name, None)
    assert some(stat(session, "d"), "type", "mode") == ("directory", 0o1750)
    assert some(stat(session, "."), "path", "absolute_path") == (".", "/workspace")
    target = "target", "target_path", "target_type", "target_mode", "target_size"
    assert some(stat(session, "far"), "type", *target) == ("symlink", "d/link", "/workspace/f", "file", 0o640, 3)
    assert some(stat(session, "dangling"), *target) == ("no", None, None, None, None)
    sh(session, "ln -s /etc/passwd out")
    assert some(stat(session, "out"), *target) == ("/etc/passwd", None, None, None, None)
    assert cause(session.job(op="stat_file", path="absent")) == ("rejected", "FileNotFound")
    assert cause(session.job(op="stat_file", path="/etc/passwd")) == ("rejected", "InvalidJob")


@any_backend
def test_a_listing_goes_to_a_depth(session):
    sh(session, "mkdir -p a/b/c; touch a/b/c/f a/g; ln -s a link")

    def paths(**fields):
        return [entry["path"] for entry in session.ok(op="list_files", **fields)["value"]]

    assert paths(depth=1) == paths() == ["a", "link"]
    assert paths(depth=2) == ["a", "a/b", "a/g", "link"]
    assert paths(depth=128) == paths(recursive=True) == ["a", "a/b", "a/b/c", "a/b/c/f", "a/g", "link"]
    assert session.ok(op="list_files", path="a", details=True)["value"] == [stat(session, "a/b"), stat(session, "a/g")]
    assert session.ok(op="list_files", path="a/g", details=True)["value"] == [stat(session, "a/g")]
    assert cause(session.job(op="list_files", path="a/g", depth=1)) == ("rejected", "InvalidPath")


@any_backend
def test_folders_are_made_and_files_moved(session):
    made = session.ok(op="make_folder", path="a/b", mode="700")["value"]
    assert some(made, "path", "type", "mode", "created") == ("a/b", "directory", 0o700, True)
    assert some(session.ok(op="make_folder", path="a")["value"], "mode", "created") == (0o755, False)
    sh(session, "echo 1 >a/b/f; echo 2 >g; ln -s /etc out")
    assert session.ok(op="move_file", path="a/b", to="x/y/z")["value"]["absolute_path"] == "/workspace/x/y/z"
    session.ok(op="move_file", path="g", to="x/y/z/f")
    assert sh(session, "cat x/y/z/f; ls") == "2\na\nout\nx\n"
    for job, expected in [
        ({"op": "make_folder", "path": "x/y/z/f"}, "InvalidPath"),
        ({"op": "make_folder", "path": "x/y/z/f/below"}, "InvalidPath"),
        ({"op": "make_folder", "path": "out/new"}, "InvalidPath"),
        ({"op": "move_file", "path": "absent", "to": "new/name"}, "FileNotFound"),
        ({"op": "move_file", "path": "x", "to": "x/new/inside"}, "InvalidPath"),
        ({"op": "move_file", "path": "x", "to": "out/x"}, "InvalidPath"),
        ({"op": "move_file", "path": "x", "to": "/etc/x"}, "InvalidPath"),
        ({"op": "move_file", "path": "/tmp", "to": "tmp"}, "InvalidPath"),
        ({"op": "make_folder", "path": "new", "owner": "root"}, "InvalidJob"),
    ]:
        assert cause(session.job(**job)) == ("rejected", expected), job
    assert "run mv" in session.job(op="move_file", path="x", to="/tmp/x")["error"]["message"]
    assert sh(session, "find . -name new") == ""


@any_backend
def test_they_run_beside_a_cell_and_take_effect_once(session):
    session.ok(op="write_files", files=[{"path": "a", "text": "1"}])
    gate = Gate(session)
    move = {"id": unique("move"), "op": "move_file", "path": "a", "to": "d/b", "concurrent": True}
    assert session.ok(op="make_folder", path="d", concurrent=True)["value"]["created"]
    assert session.ok(**move)["value"] == session.ok(**move)["value"] == stat(session, "d/b", concurrent=True)
    assert gate.finish()["artifacts"] == []


def test_the_sessions_user_is_added_to_the_image(writable, new_session):
    expected = "user\nuser\n/home/user\n/home/user\nuser\n"
    script = "id -un; id -gn; pwd; echo $HOME; stat -c %U /home/user"
    assert sh(writable, script) == expected
    assert writable.ok("import getpass, os; x = os.getuid(); open('mine', 'w').close(); x")["value"] >= 1000
    assert sh(writable, "id -un", run_as="root") == "root\n"
    assert writable.job(op="command", argv=["touch", "/etc/new"])["status"] == "error"
    writable.ok(op="suspend")
    assert writable.ok("x == os.stat('mine').st_uid == os.getuid()")["value"] is True
    assert sh(writable, script + "; grep -c ^user: /etc/passwd") == expected + "1\n"
    assert sh(new_session(sandbox={"writable": True, "run_as": "www-data"}), "id -u") == "33\n"
    refused = new_session(sandbox={"writable": True, "run_as": "x:0:0\u00e9"}).job(code="1")
    assert (cause(refused), refused["error"]["message"][:14]) == (("rejected", "InvalidJob"), "sandbox.run_as")
    assert "needs sandbox.writable" in new_session(sandbox={"run_as": "user"}).job(code="1")["error"]["message"]


def test_root_makes_files_for_an_owner(writable):
    given = {"run_as": "root", "owner": "user"}
    files = [{"path": "/opt/new/deep/f", "text": "1"}, {"path": "~/g", "text": "2"}]
    written = writable.ok(op="write_files", files=files, details=True, **given)["value"]
    assert [some(entry, "absolute_path", "owner", "group") for entry in written] == [
        ("/opt/new/deep/f", "user", "user"),
        ("/home/user/g", "user", "user"),
    ]
    writable.ok(op="make_folder", path="/srv/a/b", **given)
    writable.ok(op="move_file", path="~/g", to="/mnt/c/g", **given)
    assert sh(writable, "stat -c %U /opt /opt/new /srv/a /srv/a/b /mnt/c").split() == ["root"] + ["user"] * 4
    assert cause(writable.job(op="make_folder", path="~/x", owner="absent")) == ("rejected", "InvalidJob")
    assert cause(writable.job(op="make_folder", path="/tmp/x", owner="root")) == ("error", "FileError")
    assert cause(writable.job(op="stat_file", path="/tmp/x")) == ("rejected", "FileNotFound")


def test_attributes_are_written_shown_and_kept(writable):
    attributes = {"user.a": "é", "user.b.c": ""}
    writable.ok(op="write_files", files=[{"path": "f", "text": "1", "attributes": attributes}])
    writable.ok("import os; os.setxattr('f', 'user.binary', b'\\xff'); os.symlink('f', 'link')")
    assert stat(writable, "f")["attributes"] == stat(writable, "link")["attributes"] == attributes
    writable.ok(op="suspend")
    assert writable.ok("os.getxattr('f', 'user.a').decode()")["value"] == "é"
    writable.ok(op="write_files", files=[{"path": "link", "text": "2"}])
    assert "attributes" not in stat(writable, "f")
