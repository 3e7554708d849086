"""`install` and `%pip install`, as docs/using/packages.md describes them."""

import threading

import pytest

from harness import images
from harness.servers.package_index import PackageIndex, make_wheel

bwrap_only = pytest.mark.parametrize("backend", ["bwrap"])


def start(new_fleet, backend, **settings):
    fleet = new_fleet(backend, image=images.minimal(), **settings)
    worker = fleet.start_worker()
    return fleet, worker, fleet.client()


def install(session, *packages):
    return {one["name"]: one["version"] for one in session.ok(op="install", packages=packages)["value"]}


def refusal(session, *packages):
    result = session.job(op="install", packages=packages)
    assert result["error"], result
    return result["status"], result["error"]["name"], result["error"]["message"]


def test_a_wheelhouse_gives_a_package_and_what_it_needs(new_fleet, backend, tmp_path):
    needs = ["Requires-Dist: Base.Lib (>=1.0)", "Requires-Dist: windows-only; sys_platform == 'win32'"]
    needs += ["Provides-Extra: draw", "Requires-Dist: pen; extra == 'draw'"]
    script = {"{info}/entry_points.txt": "[console_scripts]\ngreet = my_app.cli:main\n"}
    script["my_app/cli.py"] = "import base_lib\ndef main(): print('hello', base_lib.version)"
    make_wheel(tmp_path, "my-app", "1.0", *needs, files=script)
    make_wheel(tmp_path, "my-app", "2.0", "Requires-Dist: base-lib>=9")
    make_wheel(tmp_path, "my-app", "3.0rc1")
    make_wheel(tmp_path, "my-app", "4.0", tag="cp27-cp27m-win32")
    make_wheel(tmp_path, "my-app", "5.0", "Requires-Python: <3")
    make_wheel(tmp_path, "base-lib", "1.9", files={"base_lib/old.py": ""})
    make_wheel(tmp_path, "base-lib", "1.10")
    make_wheel(tmp_path, "pen", "1.0")
    make_wheel(tmp_path, "pen", "2.0")
    _, _, client = start(new_fleet, backend, wheelhouse=tmp_path, allowed_packages="my-app,base-lib,pen<2")
    session = client.session()

    assert session.run("kept = 1\nimport my_app")["error"]["name"] == "ModuleNotFoundError"
    assert install(session, "My_App") == {"my-app": "1.0", "base-lib": "1.10"}
    assert session.ok("import my_app\n[kept, my_app.version]")["value"] == [1, "1.0"]
    assert session.ok("greet", language="bash")["stdout"] == "hello 1.10\n"
    assert session.ok(op="command", argv=["python3", "-c", "import my_app"])["artifacts"] == []
    assert session.ok("!python3 -c 'import base_lib; print(base_lib.version)'")["stdout"] == "1.10\n"
    assert install(session, "my.app") == {}
    cell = session.ok("%pip install -q 'my-app[draw]'\nimport pen\npen.version")
    assert (cell["value"], cell["stdout"]) == ("1.0", "Successfully installed pen-1.0\n")

    assert install(session, "base-lib==1.9") == {"base-lib": "1.9"}
    session.ok("import base_lib.old")
    newer = session.ok(op="install", packages=["base-lib>1.9"])
    assert "base-lib was imported before" in newer["stderr"]
    session.ok(op="reset", keep_files=True)
    assert session.ok("import base_lib; base_lib.version")["value"] == "1.10"
    assert session.run("import base_lib.old")["error"]["name"] == "ModuleNotFoundError"
    session.ok(op="reset")
    assert session.run("import my_app")["error"]["name"] == "ModuleNotFoundError"
    assert install(session, "my-app>=3.0rc1") == {"my-app": "3.0rc1"}
    assert client.run("import my_app")["error"]["name"] == "ModuleNotFoundError"


@bwrap_only
def test_an_upgrade_does_not_silently_break_what_is_installed(new_fleet, backend, tmp_path):
    make_wheel(tmp_path, "app", "1", "Requires-Dist: core<3")
    make_wheel(tmp_path, "plugin", "1", "Requires-Dist: core>=2")
    for version in "123":
        make_wheel(tmp_path, "core", version)
    _, _, client = start(new_fleet, backend, wheelhouse=tmp_path, allowed_packages="*")
    session = client.session()
    install(session, "app", "core==1")
    assert install(session, "plugin") == {"plugin": "1", "core": "2"}
    forced = session.ok(op="install", packages=["core==3"])
    assert "app 1 needs core<3" in forced["stderr"]


@bwrap_only
def test_each_refusal_names_its_cause_and_installs_nothing(new_fleet, backend, tmp_path):
    make_wheel(tmp_path, "good", "1", "Provides-Extra: more", "Requires-Dist: other; extra == 'more'")
    make_wheel(tmp_path, "other", "1")
    make_wheel(tmp_path, "linked", "1", "Requires-Dist: other @ file:///other.whl")
    make_wheel(tmp_path, "strict", "1", "Requires-Dist: good>1")
    make_wheel(tmp_path, "climber", "1", files={"../outside.py": ""})
    make_wheel(tmp_path, "swelling", "1", files={"swelling/data": "0" * 20_000_000})
    (tmp_path / "source-1.tar.gz").touch()
    (tmp_path / "damaged-1-py3-none-any.whl").write_text("not a zip file")
    allowed = "good,linked,strict,climber,swelling,source,damaged,absent"
    _, _, client = start(new_fleet, backend, wheelhouse=tmp_path, allowed_packages=allowed)
    session = client.session(sandbox={"disk_mb": 8})
    for package, status, name, words in [
        ("other", "rejected", "NotAllowed", "other is not on this fleet's allowlist"),
        ("goodies", "rejected", "NotAllowed", "goodies"),
        ("good[more]", "rejected", "NotAllowed", "needs other"),
        ("good[less]", "rejected", "PackageNotFound", "no extra called less"),
        ("good>1", "rejected", "PackageConflict", "the newest are 1"),
        ("strict", "rejected", "PackageConflict", "needed by strict 1"),
        ("linked", "rejected", "PackageConflict", "from a URL"),
        ("absent", "rejected", "PackageNotFound", "do not have it"),
        ("source", "rejected", "PackageNotFound", "source builds are refused"),
        ("damaged", "rejected", "PackageNotFound", "not a zip file"),
        ("climber", "error", "BadWheel", "leaves the package folder"),
        ("swelling", "error", "DiskFull", "19 MB"),
    ]:
        found = refusal(session, "good", package)
        assert found[:2] == (status, name) and words in found[2], (package, found)
    forms = ["good @ file:///g.whl", "git+https://user:secret@host.invalid/good", "./good", "good-1.whl", "-r x"]
    for package in [*forms, "good --no-deps", "good; touch x", "good\nother", "good=1", "göod", " "]:
        status, _, message = refusal(session, package)
        assert status == "rejected" and "secret" not in message, package
    assert "--index-url" in session.run("%pip install --index-url x good")["error"]["message"]
    assert session.run("!pip install other")["error"]["name"] == "InstallError"
    assert session.run("import good")["error"]["name"] == "ModuleNotFoundError"
    assert install(session, "good") == {"good": "1"}


@bwrap_only
def test_an_index_is_checked_cached_and_its_password_kept(new_fleet, backend, private, tmp_path):
    index = private(PackageIndex(tmp_path))
    for name in "app", "tampered", "later":
        make_wheel(tmp_path, name, "1")
    index.attributes[make_wheel(tmp_path, "app", "2").name] = "data-yanked"
    index.attributes[make_wheel(tmp_path, "app", "3").name] = 'data-requires-python="&lt;3"'
    index.hashes["tampered-1-py3-none-any.whl"] = "0" * 64
    _, worker, client = start(new_fleet, backend, package_index=index.url, allowed_packages="*")
    session = client.session()

    assert install(session, "app") == {"app": "1"}
    assert install(client.session(), "app") == {"app": "1"}
    assert index.requests == ["/simple/app/", "/files/app-1-py3-none-any.whl"]
    assert install(session, "app==2") == {"app": "2"}
    assert refusal(session, "absent")[:2] == ("rejected", "PackageNotFound")
    assert "sha256" in refusal(session, "tampered")[2]

    index.before = lambda path: 503
    job = {"id": "again", "session": session.name, "op": "install", "packages": ["later"]}
    down = client.call(job)
    assert (down["status"], down["error"]["name"]) == ("unavailable", "PackageSourceFailed")
    index.before = lambda path: None
    assert client.call(job)["value"] == [{"name": "later", "version": "1"}]
    seen = worker.output() + str([record.value for record in client.replies.read_all()])
    assert "index/password" not in seen and "index%2Fpassword" not in seen


@bwrap_only
def test_an_index_may_answer_403_for_what_it_lacks(new_fleet, backend, private, tmp_path):
    indexes = {}
    for name in "torch", "numpy":
        (tmp_path / name).mkdir()
        indexes[name] = private(PackageIndex(tmp_path / name))
    make_wheel(tmp_path / "torch", "torch", "2+cpu", "Requires-Dist: numpy")
    make_wheel(tmp_path / "torch", "torchaudio", "2+cpu")
    make_wheel(tmp_path / "numpy", "numpy", "1")
    indexes["torch"].before = lambda path: None if "torch" in path and "/torchaudio-" not in path else 403
    urls = ",".join(index.url for index in indexes.values())
    session = start(new_fleet, backend, package_index=urls, allowed_packages="*")[2].session()
    assert install(session, "torch") == {"torch": "2+cpu", "numpy": "1"}
    status, name, message = refusal(session, "absent")
    assert (status, name) == ("rejected", "PackageNotFound") and "403" in message
    assert refusal(session, "torchaudio")[:2] == ("unavailable", "PackageSourceFailed")  # The file itself.
    indexes["torch"].before = lambda path: 401
    assert refusal(session, "absent")[:2] == ("unavailable", "PackageSourceFailed")


@bwrap_only
def test_a_slow_index_holds_up_nothing_and_an_install_outlives_its_worker(new_fleet, backend, private, tmp_path):
    index = private(PackageIndex(tmp_path))
    make_wheel(tmp_path, "app", "1")
    asked, released = threading.Event(), threading.Event()
    index.before = lambda path: asked.set() or (not released.wait(120) and 503)
    fleet, worker, client = start(
        new_fleet,
        backend,
        package_index=index.url,
        allowed_packages="app",
        kafka_options="group.instance.id=only",
    )
    session = client.session()
    while not asked.is_set():  # On a crowded machine, the time may be up before the index is asked.
        assert session.job(op="install", packages=["app"], timeout_s=0.5)["status"] == "timeout"
    asked.clear()
    job = session.send("%pip install app\nimport app\napp.version")
    assert asked.wait(60)
    assert client.run("6 * 7")["value"] == 42
    worker.kill()
    released.set()
    fleet.start_worker()
    assert client.result(job)["value"] == "1"


@bwrap_only
def test_pips_own_settings_are_the_default_and_a_bad_one_of_ours_is_named(new_fleet, backend, tmp_path):
    make_wheel(tmp_path, "seaborn", "1")
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = yes\nfind-links =\n    {tmp_path}\n")
    env = {"PIP_CONFIG_FILE": tmp_path / "pip.conf", "PIP_FIND_LINKS": None, "PIP_NO_INDEX": None}
    fleet, _, client = start(new_fleet, backend, env=env)
    assert install(client.session(), "seaborn") == {"seaborn": "1"}
    for flag, value in ("--wheelhouse", tmp_path / "absent"), ("--allowed-packages", "a @ b"):
        done = fleet.command("worker", flag, value)
        assert done.returncode != 0 and flag in done.stderr
