"""Named interpreters beside each language's own."""

import pytest

from harness.fleet import any_backend
from harness.gate import Gate

CELLS = {
    "python": ("x = {}", "import os; print(x, os.getcwd())"),
    "javascript": ("let x = {}", "console.log(x, process.cwd())"),
    "bash": ("x={}", "echo $x $PWD"),
    "r": ("x <- {}", "cat(x, getwd())"),
}


def start(session, name, **fields):
    return session.ok(op="start_interpreter", interpreter=name, **fields)["value"]


def names(session, **fields):
    """Of the named ones, which follow the languages' own."""
    listed = [each["interpreter"] for each in session.ok(op="list_interpreters", **fields)["value"]]
    assert listed[:4] == ["python", "bash", "javascript", "r"]
    return listed[4:]


def error_of(session, **job):
    result = session.job(**job)
    return result["status"], result["error"]["name"]


@pytest.mark.parametrize("backend", ["bwrap"])
@pytest.mark.parametrize("language", CELLS)
def test_each_has_its_own_variables_and_folder_and_a_checkpoint_keeps_them(session, language):
    assign, show = CELLS[language]
    session.ok(op="make_folder", path="sub")
    start(session, "gone", language=language)
    assert start(session, "a/b", language=language, cwd="sub") == {
        "interpreter": "a/b",
        "language": language,
        "cwd": "/workspace/sub",
        "running": True,
    }
    session.ok(op="stop_interpreter", interpreter="gone")
    session.ok(assign.format(1), language=language)
    session.ok(assign.format(2), interpreter="a/b")
    for _ in range(2):
        assert session.ok(show, interpreter=language)["stdout"].strip() == "1 /workspace"
        assert session.ok(show, interpreter="a/b")["stdout"].strip() == "2 /workspace/sub"
        session.ok(op="suspend")


@any_backend
def test_restart_stop_and_reset(session):
    start(session, "a")
    session.ok("x = 1")
    child = session.ok("import subprocess; subprocess.Popen(['sleep', '600']).pid", interpreter="a")
    assert (child["cell_number"], session.ok("y = 1", interpreter="a")["cell_number"]) == (1, 2)
    assert session.ok(op="restart_interpreter", interpreter="a")["interpreter_lost"] is False
    assert error_of(session, code="y", interpreter="a") == ("error", "NameError")
    session.ok(f"import os, time\nwhile os.path.exists('/proc/{child['value']}'): time.sleep(0.01)")
    assert session.ok("x")["value"] == 1
    session.ok(op="restart_interpreter", interpreter="python")
    assert error_of(session, code="x") == ("error", "NameError")
    gate = Gate(session)
    assert names(session, concurrent=True) == ["a"]
    gate.finish()
    session.ok(op="stop_interpreter", interpreter="a")
    assert error_of(session, code="1", interpreter="a") == ("rejected", "InterpreterNotFound")
    start(session, "a", language="bash")
    session.ok(op="reset", keep_files=True)
    assert names(session) == []


@any_backend
def test_one_that_dies_starts_again_even_without_its_folder(session):
    session.ok(op="make_folder", path="sub")
    start(session, "a", cwd="sub")
    assert session.job(code="import os; os.rmdir(os.getcwd()); os._exit(3)", interpreter="a")["interpreter_lost"]
    assert session.ok("import os; rows = (n for n in [1]); os.getcwd()", interpreter="a")["value"] == "/workspace"
    start(session, "unused", language="bash")
    session.ok(op="suspend")
    assert session.ok(op="open")["lost"] == ["a: rows"]
    assert names(session) == ["a", "unused"]


@pytest.mark.parametrize("backend", ["bwrap"])
def test_refusals_leave_no_interpreter(session, new_session):
    begin = {"op": "start_interpreter"}
    assert error_of(session, **begin, interpreter="bash") == ("rejected", "InterpreterExists")
    assert error_of(session, **begin, interpreter="a", cwd="absent") == ("rejected", "FileNotFound")
    session.ok(op="make_folder", path="locked", mode="000")
    assert error_of(session, **begin, interpreter="a", cwd="locked") == ("rejected", "InvalidPath")
    for op in "restart_interpreter", "stop_interpreter":
        assert error_of(session, op=op, interpreter="a") == ("rejected", "InterpreterNotFound")
    for number in range(32):
        start(session, f"i{number}", language="bash")
    assert error_of(session, **begin, interpreter="more") == ("rejected", "TooManyInterpreters")
    assert error_of(session, code="1", interpreter="i0", language="python") == ("rejected", "InvalidJob")
    guarded = new_session(sandbox={"allowed_imports": ["math"]})
    assert error_of(guarded, **begin, interpreter="a", language="bash") == ("rejected", "NotAllowed")
    start(guarded, "a")
    assert error_of(guarded, code="import os", interpreter="a") == ("error", "ImportError")


@pytest.mark.parametrize("backend", ["bwrap"])
def test_run_names_an_interpreter(fleet, session):
    start(session, "shell", language="bash")
    assert (
        fleet.command("run", "--session", session.name, "--interpreter=shell", "-c", "echo $((6 * 7))").stdout == "42\n"
    )
