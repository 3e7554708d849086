"""Artifacts and the file ops, as docs/using/files.md describes them."""

import base64
import hashlib

import pytest

from harness.fleet import any_backend


@pytest.fixture
def shell(session):
    return lambda code, **fields: session.ok(code, language="bash", **fields)


def paths(items):
    return [item["path"] for item in items]


def content(session, path, **fields):
    return base64.b64decode(session.ok(op="read_file", path=path, **fields)["artifacts"][0]["data"])


def test_artifacts_are_the_files_that_the_job_made_or_changed(session, shell):
    for code, expected in (
        ("mkdir -p a/b; echo 1 >a/b/deep; echo 1 >top; echo 1 >.hidden", [".hidden", "a/b/deep", "top"]),
        ("cat top a/b/deep; chmod 600 top", []),
        ("echo 2 >top", ["top"]),
        ("cp -p top /tmp/was; echo 3 >top; touch -r /tmp/was top", ["top"]),
        ("mv top moved", ["moved"]),
        ("mv a c", ["c/b/deep"]),
        ("echo 2 >>c/b/deep", ["c/b/deep"]),
        ("echo 1 >brief; rm brief moved; ln -s /etc/passwd link; mkfifo pipe; mkdir empty", []),
    ):
        assert paths(shell(code)["artifacts"]) == expected, code

    failed = session.run("open('partial', 'w').write('abc')\n1 / 0", files=[{"path": "input", "text": "12"}])
    assert [(item["path"], item["sha256"]) for item in failed["artifacts"]] == [
        ("partial", hashlib.sha256(b"abc").hexdigest())
    ]
    assert session.ok("import mmap\nfile = open('input', 'r+b')\nview = mmap.mmap(file.fileno(), 0)")["artifacts"] == []
    for byte in (65, 66):
        assert paths(session.ok(f"view[0] = {byte}")["artifacts"]) == ["input"]


@any_backend
def test_files_are_written_read_listed_and_deleted(session, shell):
    files = [{"path": "d/é b.txt", "text": "0123456789"}, {"path": "d/e/bin", "data": "AP8=", "mode": "700"}]
    assert session.ok(op="write_files", files=files)["artifacts"] == []
    session.ok(op="write_files", files=[{"path": "d/e/bin", "data": "/wA="}, {"path": "empty", "text": ""}])
    assert shell("stat -c %a d/e/bin empty; ln -s d/e link")["stdout"] == "700\n644\n"
    assert content(session, "link/bin") == b"\xff\x00"
    assert content(session, "/workspace/d/é b.txt", offset=2, length=3) == b"234"
    assert content(session, "d/é b.txt", offset=99) == b""

    listing = session.ok(op="list_files", recursive=True)["value"]
    assert [(item["path"], item["type"], item["size"]) for item in listing] == [
        ("d", "directory", 0),
        ("d/e", "directory", 0),
        ("d/e/bin", "file", 2),
        ("d/é b.txt", "file", 10),
        ("empty", "file", 0),
        ("link", "symlink", 3),
    ]
    session.ok(op="delete_file", path="link")
    assert paths(session.ok(op="list_files", path="d")["value"]) == ["d/e", "d/é b.txt"]
    session.ok(op="delete_file", path="d")
    assert paths(session.ok(op="list_files")["value"]) == ["empty"]


def job_for(op, path):
    if op == "write_files":
        return {"op": op, "files": [{"path": "first/ok", "text": "x"}, {"path": path, "text": "x"}]}
    return {"op": op, "path": path}


@any_backend
def test_each_op_names_its_failure_and_changes_nothing(session, shell):
    shell("mkdir d locked; touch f secret locked/x; chmod 0 secret; chmod 500 locked; mkfifo pipe; ln -s loop loop")
    before = session.ok(op="list_files", recursive=True)["value"]
    for op, path, name in (
        ("read_file", "missing", "FileNotFound"),
        ("read_file", "d", "InvalidPath"),
        ("read_file", "pipe", "InvalidPath"),
        ("read_file", "loop", "InvalidPath"),
        ("read_file", "secret", "FileError"),
        ("list_files", "missing", "FileNotFound"),
        ("list_files", "f/x", "InvalidPath"),
        ("delete_file", "missing", "FileNotFound"),
        ("delete_file", "locked/x", "FileError"),
        ("write_files", "d", "InvalidPath"),
        ("write_files", "f/x", "InvalidPath"),
        ("write_files", "first/ok/x", "InvalidPath"),
        ("write_files", "locked/y", "FileError"),
    ):
        error = session.job(**job_for(op, path))["error"]
        assert (error["name"], path.split("/")[0] in error["message"]) == (name, True), (op, path, error)
    assert session.ok(op="list_files", recursive=True)["value"] == before


def test_no_path_leaves_the_workspace(session, shell):
    shell("mkdir /tmp/out; echo kept >/tmp/out/f; ln -s /tmp/out abs; ln -s ../tmp/out rel; ln -s rel chain")
    for op in ("read_file", "list_files", "delete_file", "write_files"):
        for path in ("../tmp/out/f", "a/../../tmp/out/f", "/etc/passwd", "abs/f", "rel/f", "chain/f"):
            assert session.job(**job_for(op, path))["status"] == "rejected", (op, path)
    assert session.run("1", files=[{"path": "abs/new", "text": "x"}])["status"] == "rejected"
    session.ok(op="delete_file", path="abs")
    assert shell("cat /tmp/out/*; ls")["stdout"] == "kept\nchain\nrel\n"


def test_a_path_in_a_folder_named_like_home_can_be_sent_back(session, shell):
    (artifact,) = shell("echo home >~/note; mkdir ./~; echo workdir >./~/note")["artifacts"]
    (read,) = session.ok(op="read_file", path=artifact["path"])["artifacts"]
    assert (read["path"], base64.b64decode(read["data"])) == ("~/note", b"workdir\n")
    session.ok(op="delete_file", path=artifact["path"])
    assert shell("ls ./~; cat ~/note")["stdout"] == "home\n"


def test_tmp_and_home_are_open_but_no_path_leaves_them(session, shell):
    files = [{"path": path, "text": path} for path in ("/tmp/in/a", "~/b", "/mnt/data/c", "d")]
    assert shell("cat /tmp/in/a ~/b c d", files=files)["stdout"] == "/tmp/in/a~/b/mnt/data/cd"
    for path, shown in ("/tmp/in/a", "/tmp/in/a"), ("~/b", "~/b"), ("/mnt/data/c", "c"):
        (artifact,) = session.ok(op="read_file", path=path)["artifacts"]
        assert (artifact["path"], base64.b64decode(artifact["data"]).decode()) == (shown, path)
    assert paths(session.ok(op="list_files", path="/tmp/in")["value"]) == ["/tmp/in/a"]
    session.ok(op="delete_file", path="/tmp/in")

    shell("ln -s /workspace /tmp/out; ln -s .. ~/up; ln -s /proc/1 /tmp/guest; test ! -e /tmp/in")
    for op in ("read_file", "list_files", "delete_file", "write_files"):
        for path in ("/tmp/out/c", "~/up/home", "/tmp/guest/environ"):
            assert session.job(**job_for(op, path))["error"]["name"] == "InvalidPath", (op, path)
    for root in ("/tmp", "~", "/mnt/data"):
        assert session.job(op="delete_file", path=root)["status"] == "rejected"
    shell("rm -r ~; ln -s /etc ~")
    assert session.job(op="read_file", path="~/passwd")["error"]["name"] == "InvalidPath"


@pytest.mark.parametrize("backend", ["bwrap"])
def test_a_workspace_that_was_locked_is_watched_again(shell):
    shell("touch a")
    shell("chmod 0 /workspace")
    shell("chmod 755 /workspace")
    assert paths(shell("echo >b")["artifacts"]) == ["b"]


@any_backend
def test_collect_chooses_artifacts_before_they_are_counted(shell):
    result = shell("mkdir -p out/a; touch {1..300}.o out/r.csv out/a/s.csv", collect=["**/*.csv"])
    assert (paths(result["artifacts"]), result.get("artifacts_omitted")) == (["out/a/s.csv", "out/r.csv"], None)
    assert shell("touch b.o", collect=[])["artifacts"] == []
    assert paths(shell("touch c.o")["artifacts"]) == ["c.o"]


@any_backend
def test_an_artifact_keeps_its_execute_bit(session, new_session, shell):
    plain, program = shell("echo 'echo ran' | tee plain >program; chmod +x program")["artifacts"]
    assert (plain.get("executable"), program["executable"]) == (None, True)
    assert session.ok(op="read_file", path="program")["artifacts"][0]["uri"] == program["uri"]
    files = [
        {"path": "a", "uri": program["uri"]},
        {"path": "b", "uri": plain["uri"]},
        {"path": "c", "uri": program["uri"], "mode": "600"},
    ]
    result = new_session().ok("./a; stat -c %a a b c", language="bash", files=files)
    assert result["stdout"] == "ran\n755\n644\n600\n"


@any_backend
def test_a_hundred_thousand_files_get_a_bounded_reply(session, shell):
    result = shell("mkdir many; cd many; seq 100000 | xargs touch; cd ..")
    assert len(result["artifacts"]) + result["artifacts_omitted"] == 100_000
    assert paths(shell("echo x >many/77777")["artifacts"]) == ["many/77777"]
    listing = session.job(op="list_files", path="many")
    assert (listing["error"]["name"], "100000 entries" in listing["error"]["message"]) == ("TooManyFiles", True)
    session.ok(op="delete_file", path="many")
    assert shell("ls")["stdout"] == ""


@pytest.mark.parametrize("backend", ["bwrap"])
def test_deep_trees_and_odd_names_do_no_harm(session):
    odd = session.ok("import os\nopen(b'caf\\xe9\\n', 'w').write('x')")
    assert [item["size"] for item in odd["artifacts"]] == [1]
    long = session.ok("p = '/'.join(['d' * 250] * 15)\nos.makedirs(p)\nfor n in range(256): open(f'{p}/{n}', 'w')")
    assert len(long["artifacts"]) + long["artifacts_omitted"] == 256
    session.ok("for _ in range(3000): os.mkdir('n'); os.chdir('n')\nos.chdir('/workspace')")
    session.ok(op="delete_file", path="n")
    assert session.ok("os.path.exists('n')")["value"] is False


@pytest.mark.parametrize("backend", ["docker", "bwrap"])  # E2B cannot set that limit.
def test_a_full_disk_is_named_and_can_be_emptied(new_session):
    session = new_session(sandbox={"disk_mb": 4})
    filled = session.run("head -c 8000000 /dev/zero >/tmp/big; head -c 8000000 /dev/zero >big", language="bash")
    assert "No space left" in filled["stderr"]
    refused = session.job(op="write_files", files=[{"path": "new/file", "text": "x" * 100_000}])
    assert (refused["status"], refused["error"]["name"]) == ("error", "DiskFull")
    assert session.run("import os\nos.abort()")["interpreter_lost"]
    assert session.ok("import os\nprint('x' * 100_000)\nos.listdir()")["value"] == ["big"]
    session.ok(op="delete_file", path="big")
    session.ok(op="write_files", files=[{"path": "file", "text": "x" * 100_000}])
