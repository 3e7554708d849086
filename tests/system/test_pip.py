"""`pip` from a shell, a subprocess and a cell, as docs/using/packages.md describes it."""

import json
import threading

import pytest

from harness import images
from harness.machine import wait_until
from harness.servers.package_index import PackageIndex, make_wheel

bwrap_only = pytest.mark.parametrize("backend", ["bwrap"])
NAMES = ["one", "two", "three", "four", "five"]
WHEEL = {"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"}


def script_of(name):
    return {
        "{info}/entry_points.txt": f"[console_scripts]\nrun-{name} = {name}.cli:main\n",
        f"{name}/cli.py": f"def main(): print('ran {name}')",
    }


@pytest.fixture
def start(new_fleet, backend, tmp_path):
    for name in [*NAMES, "unlisted"]:
        for version in "12":
            make_wheel(tmp_path, name, version, files=script_of(name))
    make_wheel(tmp_path, "app", "1", "Requires-Dist: one")

    def client(**settings):
        fleet = new_fleet(backend, **{"wheelhouse": tmp_path, "allowed_packages": ",".join([*NAMES, "app"])} | settings)
        fleet.start_worker()
        return fleet.client()

    return client


def bash(session, code, **fields):
    return session.ok(code, language="bash", **fields)["stdout"]


def test_every_way_to_run_pip_installs_for_every_process(start):
    client = start()
    session = client.session()
    assert session.run("import one")["error"]["name"] == "ModuleNotFoundError"
    assert bash(session, "pip install --upgrade pip one==1 --no-cache-dir") == "Successfully installed one-1\n"
    assert bash(session, "pip3 -q install -qU two && run-two") == "ran two\n"
    login = session.ok(op="command", argv=["bash", "-lc", "python -m pip install -q three && run-three"])
    assert (login["stdout"], login["stderr"], login["artifacts"]) == ("ran three\n", "", [])
    session.ok("system('pip install four')", language="r")
    cell = "import subprocess, sys\nsubprocess.check_call([sys.executable, '-m', 'pip', 'install', 'five'])\n"
    assert session.ok(cell + "import one, four, five\none.version + five.version")["value"] == "12"
    assert client.run(cell + "import five\nfive.version")["value"] == "2"
    assert client.run(cell + "import five\nprint(five.version)", script=True)["stdout"].endswith("five-2\n2\n")
    assert (
        client.call({"id": "alone", "op": "command", "argv": ["pip", "install", "one"]})["stdout"]
        == "Successfully installed one-2\n"
    )

    elsewhere = "pip install -q app; python -c 'import app, one; print(one.version)'"
    assert bash(session, elsewhere, env={"PYTHONPATH": "src"}) == "1\n"
    assert "one==1" in bash(session, "pip freeze").splitlines()
    assert "Version: 2" in bash(session, "pip show two")
    assert "/usr/lib/python3" in bash(session, "pip --version")
    assert session.ok("import pip\n[pip.main(['install', 'one']), pip.__version__ > '2']")["value"] == [0, True]
    assert bash(session, "pip uninstall -y two; run-two || python -c 'import two' || echo gone") == (
        "Successfully uninstalled two-2\ngone\n"
    )
    session.ok(op="reset")
    again = session.ok(op="command", argv=["sh", "-lc", "pip install -q one && run-one"])
    assert again["stdout"] == "ran one\n"


@bwrap_only
@pytest.mark.parametrize("image", [images.minimal, images.oldest_python])
def test_requirements_files_and_refusals(start, image):
    session = start(image=image()).session()
    files = {
        "needs/all.txt": "# Ours.\n--prefer-binary\n-r base.txt\ntwo \\\n  < 2  # Old.\nunlisted; os_name == 'nt'\n",
        "needs/base.txt": "\ufeffone == ${ONE}\r\n",
        "loop.txt": "-r loop.txt",
        "index.txt": "--extra-index-url http://user:secret@127.0.0.1/\nthree",
        "empty.txt": "",
    }
    session.ok(op="write_files", files=[{"path": path, "text": text} for path, text in files.items()])
    assert bash(session, "pip install -rneeds/all.txt", env={"ONE": "1"}) == "Successfully installed one-1 two-1\n"
    assert bash(session, "pip install --requirement=empty.txt") == ""
    for arguments, words in {
        "three unlisted": "unlisted is not on this fleet's allowlist",
        "three==9": "the newest are 2, 1",
        "-r absent.txt": "Could not open requirements file absent.txt",
        "-r /dev/zero": "over 1 MiB",
        "-r loop.txt": "include itself",
        "-r index.txt": "--extra-index-url is not supported",
        "-r": "--requirement needs a value",
        "--target lib three": "--target",
        "git+https://user:secret@127.0.0.1/three": "URLs, paths and archives are refused",
        "": "at least one requirement",
    }.items():
        result = session.run(f"pip install {arguments}", language="bash")
        assert (result["status"], result["exit_code"]) == ("error", 1) and words in result["stderr"], result
        error = session.run(f"%pip install {arguments}")["error"]
        assert error["name"] == "InstallError" and words in error["message"]
        assert "secret" not in result["stderr"] + error["message"]
    assert {"one==1", "two==1"} <= {*bash(session, "pip freeze").split()}
    assert "Version: 1" in bash(session, "pip show two")
    assert bash(session, "pip uninstall -qy one; pip install --no-deps app") == "Successfully installed app-1\n"
    assert {"app", "two"} == {"app", *NAMES} & {*bash(session, "pip list").split()}


@bwrap_only
def test_a_removed_pip_command_comes_back_with_the_next_kernel(start):
    session = start(image=images.minimal()).session()
    bash(session, "rm /tmp/.sandfleet/bin/pip3")
    assert session.run("import os\nos._exit(1)")["status"] == "error"
    session.ok("pass")
    assert bash(session, "pip3 install one") == "Successfully installed one-2\n"


@bwrap_only
def test_local_wheels_and_virtual_environments(start, tmp_path):
    session = start().session()
    (tmp_path / "local").mkdir()
    for name in "mine", "ours":
        wheel = make_wheel(tmp_path / "local", name, "1", "Requires-Dist: one", files=WHEEL | script_of(name))
        source = f"open({wheel.name!r}, 'wb').write(bytes.fromhex({wheel.read_bytes().hex()!r}))"
        session.ok(source)
    assert bash(session, "pip install -q mine-1-py3-none-any.whl && run-mine && run-one") == "ran mine\nran one\n"
    assert session.ok("import mine\nmine.version")["value"] == "1"
    assert session.ok("%pip install ./ours-1-py3-none-any.whl\nimport ours\nours.version")["value"] == "1"
    assert session.run("%pip install ./absent.whl")["error"]["name"] == "InstallError"
    assert "Successfully uninstalled mine-1" in bash(session, "pip uninstall -y mine")
    assert bash(session, "python -m venv --without-pip v; v/bin/python -m pip install -q two; v/bin/run-two") == (
        "ran two\n"
    )
    assert session.run("import two")["error"]["name"] == "ModuleNotFoundError"


@bwrap_only
def test_with_a_network_the_images_pip_installs_everything(start, private, tmp_path):
    (tmp_path / "own").mkdir()
    make_wheel(tmp_path / "own", "mine", "1", files=WHEEL)
    make_wheel(tmp_path / "own", "one", "7", files=WHEEL)
    index = private(PackageIndex(tmp_path / "own"))
    session = start(allow_network=True).session(sandbox={"network": True})
    code = "pip install -q one && pip install -q mine && python -c 'import one, mine; print(one.version, mine.version)'"
    assert bash(session, code, env={"PIP_INDEX_URL": index.url}) == "7 1\n"


def test_a_writable_sandbox_keeps_its_images_pip(start):
    session = start(allow_writable=True).session(sandbox={"writable": True})
    assert "externally-managed-environment" in session.run("pip install one", language="bash")["stderr"]
    session.ok("%pip install one")
    assert session.ok(op="command", argv=["bash", "-lc", "run-one"])["stdout"] == "ran one\n"


@bwrap_only
def test_a_cell_installs_with_guard_rails_and_no_subprocesses(start):
    session = start().session(sandbox={"subprocesses": False, "filesystem": False})
    assert session.ok("%pip install one\nimport one\none.version")["value"] == "2"
    assert "filesystem: false" in session.run("%pip install -r /etc/hosts")["error"]["message"]


@bwrap_only
def test_installs_take_turns_and_one_that_is_killed_holds_up_none(start, private, tmp_path):
    index, asked, released = private(PackageIndex(tmp_path)), threading.Event(), threading.Event()
    index.before = lambda path: asked.set() or (not released.wait(120) and 503)
    client = start(wheelhouse=None, package_index=index.url)
    session = client.session()
    code = "pip install one & until [ -e go ]; do sleep 0.05; done; kill -9 $!; wait; touch killed\n"
    job = session.send(code + "for name in two three four; do pip install $name & done; wait", language="bash")
    assert asked.wait(120)
    session.ok(op="write_files", files=[{"path": "go", "text": ""}], concurrent=True)
    wait_until(lambda: session.job(op="read_file", path="killed", concurrent=True)["status"] == "ok", "the kill")
    released.set()
    assert client.result(job)["status"] == "ok"
    assert bash(session, "pip freeze | grep -E '^(one|two|three|four)='").split() == ["four==2", "three==2", "two==2"]
    assert bash(session, "ls /tmp/.sandfleet/wheels") == ""

    waiting = "until [ -e late ]; do sleep 0.05; done; pip install five"
    session.ok(op="spawn", process="late", argv=["sh", "-c", waiting])
    session.ok(op="write_files", files=[{"path": "late", "text": ""}])
    assert "only while a job runs code" in session.ok(op="process", process="late", wait_s=60)["stderr"]


@bwrap_only
def test_rscript_installs_into_a_library_that_cells_share(session):
    description = "Package: seven\nVersion: 1.0\nTitle: Seven\nDescription: Gives seven.\nLicense: MIT\n"
    description += "Author: Nobody\nMaintainer: Nobody <nobody@example.org>\n"
    files = {"DESCRIPTION": description, "NAMESPACE": "export(seven)\n", "R/seven.R": "seven <- function() 7\n"}
    session.ok(op="write_files", files=[{"path": f"seven/{path}", "text": text} for path, text in files.items()])
    install = "install.packages('seven', repos = NULL, INSTALL_opts = c('--no-test-load', '--no-docs'))"
    session.ok(op="command", argv=["Rscript", "-e", install], timeout_s=120)
    assert session.ok("seven::seven()", language="r")["value"] == 7


ASK = """
import json, socket
from _sandfleet import job
def ask(text):
    with socket.socket(socket.AF_UNIX) as link, link.makefile() as lines:
        link.connect(chr(0) + job.setup['installs'])
        lines.readline()
        try:
            link.sendall(text.encode() + b'\\n')
        except BrokenPipeError:
            pass
        return json.loads(lines.readline())['error']['message']
"""


@bwrap_only
def test_a_bad_request_gets_an_error_and_changes_no_status(start):
    session = start().session()
    session.ok(ASK)
    for request, words in {
        "'not JSON'": "one line of JSON",
        "'x' * (2 << 20)": "at most 1 MiB",
        repr(json.dumps({"type": "done", "status": "unavailable"})): "must be resolve",
        repr(json.dumps({"type": "resolve", "route": 1, "count": 0})): "malformed",
        "json.dumps({'type': 'resolve', 'packages': ['x' * 600_000]})": "512 KiB",
    }.items():
        assert words in session.ok(f"ask({request})")["value"]
    session.ok("idle = socket.socket(socket.AF_UNIX); idle.connect(chr(0) + job.setup['installs']); idle.recv(9)")
    assert bash(session, "pip install unlisted || pip install -q one; run-one") == "ran one\n"
